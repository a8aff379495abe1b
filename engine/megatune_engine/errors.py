"""Failures that a user can act on. Anything else that escapes the engine is a bug."""


class EngineError(Exception):
    """Says what is wrong, where, and what to do next. `param` names the field of the job to change."""

    code = "engine_error"

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(EngineError):
    """A setting of the job is out of range, or contradicts another."""

    code = "invalid_configuration"


class DataError(EngineError):
    """A training or validation file cannot be used."""

    code = "invalid_data"


class ModelError(EngineError):
    """The model cannot be found, read or trained."""

    code = "invalid_model"


class DownloadError(ModelError):
    """The model could not be downloaded just now. A later try may succeed."""

    code = "download_failed"


class CapacityError(EngineError):
    """The job needs more memory or disk than the machine has."""

    code = "insufficient_capacity"


class TrainingError(EngineError):
    """Training began and cannot go on."""

    code = "training_failed"


class CheckpointError(EngineError):
    """A checkpoint cannot be written, or is damaged."""

    code = "invalid_checkpoint"
