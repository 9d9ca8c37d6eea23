"""Environments behind one record of pure functions, with an adapter for each suite."""
