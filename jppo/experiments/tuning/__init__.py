"""Searching for a config, in rounds that are experiments."""
