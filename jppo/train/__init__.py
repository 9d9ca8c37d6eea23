"""Training with PPO, or with any `Algorithm` that changes its stages. Start at `ppo.py`."""
