"""Stable-Baselines3's saved models, as the config and the weights of the built-in network."""
