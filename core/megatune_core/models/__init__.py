"""The models that a job can name."""
