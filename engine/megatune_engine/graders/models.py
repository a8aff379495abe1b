"""The models that graders load."""

import torch

from megatune_engine.graders.classifier import classifier_bytes
from megatune_engine.spec import ModelSource


def model_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    """The host memory that it takes, from its configuration alone."""
    return classifier_bytes(source, dtype)
