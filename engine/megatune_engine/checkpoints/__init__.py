"""What a job leaves on disk: a model for its user, and the state from which it can resume."""

from megatune_engine.checkpoints.card import ModelCard
from megatune_engine.checkpoints.saving import CheckpointBytes, checkpoint_bytes, save_checkpoint
from megatune_engine.checkpoints.state import Checkpoint, open_checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointBytes",
    "ModelCard",
    "checkpoint_bytes",
    "open_checkpoint",
    "save_checkpoint",
]
