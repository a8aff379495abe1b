"""Queued work: its lifecycle, who runs it, and what it leaves behind."""
