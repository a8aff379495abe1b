"""What a job leaves on disk: a model for its user, and the state from which it can resume."""

from megatune_engine.checkpoints.card import TrainingSummary
from megatune_engine.checkpoints.saving import CheckpointBytes, checkpoint_bytes, save_checkpoint
from megatune_engine.checkpoints.state import ResumableState, open_state

__all__ = [
    "CheckpointBytes",
    "ResumableState",
    "TrainingSummary",
    "checkpoint_bytes",
    "open_state",
    "save_checkpoint",
]
