"""Child processes, background threads and their logs."""
