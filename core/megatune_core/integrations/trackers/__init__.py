"""Copies jobs from the database to Weights & Biases and MLflow, whose clients run in child processes."""
