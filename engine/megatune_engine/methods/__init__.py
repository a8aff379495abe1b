"""The training methods, each a small objective on the one streamed step."""
