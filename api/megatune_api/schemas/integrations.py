"""The trackers that a job may report to."""

from typing import Literal

from megatune_api.schemas.common import RequestModel


class Integration(RequestModel):
    type: Literal["wandb", "mlflow"]
