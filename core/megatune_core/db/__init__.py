"""The tables, and sessions on SQLite or PostgreSQL."""
