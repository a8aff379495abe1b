"""The `megatune` command."""
