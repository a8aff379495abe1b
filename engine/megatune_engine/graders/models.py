"""The models that graders load, as their configurations describe them."""

import torch

from megatune_engine.checkpoints.loading import frozen_skeleton
from megatune_engine.graders.classifier import is_classifier
from megatune_engine.graders.classifier_loading import classifier_skeleton
from megatune_engine.models.hub import locate
from megatune_engine.spec import ModelSource
from megatune_engine.store.units import Units, group_into_units


def model_units(source: ModelSource, dtype: torch.dtype) -> Units:
    """The weights of a classifier or a local judge, grouped as they are streamed."""
    files = locate(source)
    skeleton_of = classifier_skeleton if is_classifier(files) else frozen_skeleton
    return group_into_units(skeleton_of(files, dtype))


def model_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    """The host memory that a classifier or a local judge takes once it is loaded."""
    return model_units(source, dtype).bytes
