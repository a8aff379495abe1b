"""From the data that a user names to local files."""
