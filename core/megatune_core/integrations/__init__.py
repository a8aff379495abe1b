"""Webhooks and experiment trackers."""
