"""The models that `score_model` and `label_model` ask: one in host memory, or one on the operator's server."""
