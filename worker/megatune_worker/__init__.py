"""The worker: claims jobs and supervises one training process at a time."""
