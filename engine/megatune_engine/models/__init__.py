"""Hugging Face models: finding them, building them without weights, loading and saving."""
