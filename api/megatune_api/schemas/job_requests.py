"""The body that creates or previews a job. Types are checked here; ranges are the engine's to check."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from megatune_api.schemas.common import RequestModel
from megatune_core.errors import InvalidRequestError
from megatune_engine import spec


def _or_auto(kind: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda value: None if value == "auto" else value, json_schema_input_type=kind | Literal["auto"] | None
    )


IntOrAuto = Annotated[int | None, _or_auto(int)]
FloatOrAuto = Annotated[float | None, _or_auto(float)]


class LoraSettings(RequestModel):
    rank: IntOrAuto = None
    alpha: FloatOrAuto = None
    dropout: FloatOrAuto = None
    target_modules: Annotated[list[str] | None, _or_auto(list[str])] = None
    merge: bool | None = None


class BasicHyperparameters(RequestModel):
    batch_size: IntOrAuto = None
    learning_rate_multiplier: FloatOrAuto = None
    n_epochs: IntOrAuto = None


class Hyperparameters(BasicHyperparameters):
    max_steps: IntOrAuto = None
    max_seq_len: IntOrAuto = None
    learning_rate: FloatOrAuto = None
    lr_schedule: Annotated[spec.Schedule | None, _or_auto(spec.Schedule)] = None
    warmup_ratio: FloatOrAuto = None
    weight_decay: FloatOrAuto = None
    max_grad_norm: FloatOrAuto = None
    eval_interval: IntOrAuto = None
    eval_samples: IntOrAuto = None
    checkpoint_interval: IntOrAuto = None
    resumable: Annotated[bool | None, _or_auto(bool)] = None
    lora: LoraSettings | None = None
    optimizer_state: Annotated[spec.StateLayout | None, _or_auto(spec.StateLayout)] = None
    beta: FloatOrAuto = None
    group_size: IntOrAuto = None
    max_new_tokens: IntOrAuto = None
    temperature: FloatOrAuto = None
    top_p: FloatOrAuto = None


class ReinforcementHyperparameters(Hyperparameters):
    # OpenAI's, and without meaning here: only the values that change nothing are accepted.
    compute_multiplier: Annotated[float | None, Field(ge=1, le=1, exclude=True), _or_auto(Literal[1])] = None
    reasoning_effort: Annotated[Literal["default"] | None, Field(exclude=True)] = None


class MethodSettings(RequestModel):
    hyperparameters: Hyperparameters | None = None


class ReinforcementSettings(RequestModel):
    grader: dict[str, Any]
    hyperparameters: ReinforcementHyperparameters | None = None


class MethodRequest(RequestModel):
    type: spec.Method = "supervised"
    supervised: MethodSettings | None = None
    dpo: MethodSettings | None = None
    reward_model: MethodSettings | None = None
    reinforcement: ReinforcementSettings | None = None

    def hyperparameters(self) -> Hyperparameters | None:
        for name in type(self).model_fields.keys() - {"type", self.type}:
            if getattr(self, name) is not None:
                raise InvalidRequestError(
                    f"method.{name} is set, but method.type is {self.type}.", param=f"method.{name}"
                )
        settings = getattr(self, self.type)
        return settings and settings.hyperparameters

    def grader(self) -> dict[str, Any] | None:
        if self.type == "reinforcement" and self.reinforcement is None:
            raise InvalidRequestError(
                "A reinforcement job needs method.reinforcement.grader.", param="grader"
            )
        return self.reinforcement.grader if self.reinforcement else None


_EXAMPLE = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "training_file": "file-064f1c2a9d3b7e5a1c9f04d2",
    "method": {
        "type": "supervised",
        "supervised": {"hyperparameters": {"n_epochs": 2, "lora": {"rank": 16}}},
    },
    "suffix": "support",
}
_Label = Annotated[str, Field(max_length=64)]


class JobRequest(RequestModel):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})  # type: ignore[list-item]

    model: str = Field(
        max_length=512, description="A Hugging Face id, a folder in the models folder, or an ft: name."
    )
    training_file: str
    validation_file: str | None = None
    method: Annotated[MethodRequest, BeforeValidator(lambda value: {} if value is None else value)] = (
        MethodRequest()
    )
    hyperparameters: BasicHyperparameters | None = Field(
        None, description="OpenAI's older place for these three."
    )
    columns: dict[str, str] | None = Field(None, description="Our name for a field, then the file's.")
    seed: int | None = Field(None, ge=0, lt=2**63)
    suffix: _Label | None = None
    metadata: dict[_Label, Annotated[str, Field(max_length=512)]] | None = Field(None, max_length=16)
    integrations: list[Any] | None = Field(None, max_length=0, description="None is supported.")

    def engine_hyperparameters(self) -> spec.Hyperparameters:
        older, given = (
            part.model_dump(exclude_none=True) if part else {}
            for part in (self.hyperparameters, self.method.hyperparameters())
        )
        for name in older.keys() & given.keys():
            if older[name] != given[name]:
                raise InvalidRequestError(f"{name} is given twice, with different values.", param=name)
        if (lora := given.get("lora")) is not None:
            if "target_modules" in lora:
                lora["target_modules"] = tuple(lora["target_modules"])
            given["lora"] = spec.Lora(**lora)
        hyperparameters = spec.Hyperparameters(**older | given)
        hyperparameters.check_for(self.method.type)
        return hyperparameters


def wire_param(param: str | None, method: str) -> str | None:
    head = (param or "").partition(".")[0]
    if head in {field.name for field in fields(spec.Hyperparameters)}:
        return f"method.{method}.hyperparameters.{param}"
    return f"method.reinforcement.{param}" if head == "grader" else param
