"""Processes that step host environments, and that are replaced when they die or hang."""
