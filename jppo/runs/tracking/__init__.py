"""Sending what a run has written to Weights & Biases or MLflow."""
