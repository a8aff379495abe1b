"""Checks of files and jobs, before a worker gets them."""
