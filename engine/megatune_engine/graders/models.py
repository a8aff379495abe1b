"""The models that graders load."""

import torch

from megatune_engine.generation.loaded_model import frozen_bytes
from megatune_engine.graders.classifier import classifier_bytes, is_classifier
from megatune_engine.models.hub import locate
from megatune_engine.spec import ModelSource


def model_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    """The host memory that a classifier or a judge takes, from its configuration alone."""
    files = locate(source)
    return classifier_bytes(files, dtype) if is_classifier(files) else frozen_bytes(files, dtype)
