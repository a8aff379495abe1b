"""Signed HTTP calls that tell a project when its jobs end."""
