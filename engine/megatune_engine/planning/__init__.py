"""Deciding, before any weight is loaded, how a job will use the memory that the machine has."""
