"""The files that users upload."""
