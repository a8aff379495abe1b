"""The trackers that a job may report to. The limits are the trackers' own, so that a typo is a 400."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from megatune_api.schemas.common import RequestModel

_NOT_IN_WANDB_NAMES = "/\\#?%:"


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("It may not be blank")
    return text


def _wandb_name(text: str) -> str:
    if set(text) & set(_NOT_IN_WANDB_NAMES):
        raise ValueError(f"Weights & Biases allows none of {' '.join(_NOT_IN_WANDB_NAMES)} in it")
    return text


def _mlflow_name(text: str) -> str:
    if "'" in text:
        raise ValueError("MLflow cannot look up an experiment with ' in its name")
    return text


Text = Annotated[str, AfterValidator(_not_blank)]
_WandbName = Annotated[Text, Field(max_length=128), AfterValidator(_wandb_name)]


class WandbSettings(RequestModel):
    project: _WandbName
    entity: _WandbName | None = Field(None, description="A team or user. The default is that of the key.")
    name: Annotated[Text, Field(max_length=128)] | None = Field(
        None, description="The default is the job's id."
    )
    tags: list[Annotated[Text, Field(max_length=64)]] | None = Field(None, max_length=50)


class MlflowSettings(RequestModel):
    experiment: Annotated[
        Text,
        Field(max_length=256, description="Its name. It is created if need be."),
        AfterValidator(_mlflow_name),
    ]


class Integration(RequestModel):
    type: Literal["wandb", "mlflow"]
    wandb: WandbSettings | None = None
    mlflow: MlflowSettings | None = None

    @model_validator(mode="after")
    def _has_only_its_own_settings(self) -> Self:
        given = self.model_dump(exclude_none=True).keys() - {"type"}
        if others := given - {self.type}:
            raise ValueError(
                f"{others.pop()} is set, but type is {self.type}. Give each tracker its own entry"
            )
        if not given:
            needed = "project" if self.type == "wandb" else "experiment"
            raise ValueError(f"{self.type}.{needed} is required")
        return self
