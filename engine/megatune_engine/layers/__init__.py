"""Running one transformers layer that has no weights of its own, and the model's code around the layers."""
