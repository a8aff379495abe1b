"""The body that creates or previews a job. Types are checked here; ranges are the engine's to check."""

from typing import Annotated, Any, Literal, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from megatune_api.schemas.common import (
    OMIT_IF_NONE,
    Columns,
    ModelName,
    Priority,
    RequestModel,
    Seed,
    with_fields,
    with_methods,
)
from megatune_api.schemas.integrations import Integration
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs.recipes import FileUse
from megatune_engine import spec
from megatune_engine.catalog import DEFAULT_METHOD, METHODS, OWN_HYPERPARAMETERS

_ENGINE_TYPES = get_type_hints(spec.Hyperparameters)
_ENGINE_ADAPTER = TypeAdapter(spec.Hyperparameters)


def _or_auto(kind: Any) -> BeforeValidator:
    """Also accept "auto", and read it as None."""
    return BeforeValidator(
        lambda value: None if value == "auto" else value, json_schema_input_type=kind | Literal["auto"] | None
    )


_OWN_IN_FIRST_RELEASE = {"beta", "group_size", "max_new_tokens", "temperature", "top_p"}
_ADDED_SINCE = {"keep_best", "early_stopping_patience", *OWN_HYPERPARAMETERS} - _OWN_IN_FIRST_RELEASE

IntOrAuto = Annotated[int | None, _or_auto(int)]
FloatOrAuto = Annotated[float | None, _or_auto(float)]


class LoraSettings(RequestModel):
    """Train a LoRA adapter, and not every weight. An empty object asks for the defaults."""

    rank: IntOrAuto = None
    alpha: FloatOrAuto = None
    dropout: FloatOrAuto = None
    target_modules: Annotated[list[str] | None, _or_auto(list[str])] = None
    train_tokens: Annotated[list[str] | None, _or_auto(list[str]), OMIT_IF_NONE] = None
    base_precision: Annotated[spec.BasePrecision | None, OMIT_IF_NONE] = None
    experts: Annotated[bool | None, OMIT_IF_NONE] = None
    merge: bool | None = None


class BasicHyperparameters(RequestModel):
    batch_size: IntOrAuto = None
    learning_rate_multiplier: FloatOrAuto = None
    n_epochs: IntOrAuto = None


def _request_type(name: str, kind: Any) -> Any:
    """The type that a request gives one of the engine's hyperparameters."""
    field: Any = Annotated[kind | None, _or_auto(kind)]
    if settings := OWN_HYPERPARAMETERS.get(name):
        rules = "; ".join(f"in {method} it must be {each.rule.wanted}" for method, each in settings.items())
        field = Annotated[field, Field(description=f"Only some methods have it: {rules}.")]
    return Annotated[field, OMIT_IF_NONE] if name in _ADDED_SINCE else field


_AUTO_FIELDS = {name: _request_type(name, kind) for name, kind in _ENGINE_TYPES.items()}


@with_fields(_AUTO_FIELDS | {"lora": LoraSettings | None})
class Hyperparameters(BasicHyperparameters):
    """A key that is left out, null or "auto" is chosen for you. A key that the job's method lacks is a 400."""


class ReinforcementHyperparameters(Hyperparameters):
    # OpenAI has these two. They do nothing here, so only their defaults are accepted.
    compute_multiplier: Annotated[float | None, Field(ge=1, le=1, exclude=True), _or_auto(Literal[1])] = None
    reasoning_effort: Annotated[Literal["default"] | None, Field(exclude=True)] = None


class MethodSettings(RequestModel):
    hyperparameters: Hyperparameters | None = None


class EnvironmentRequest(RequestModel):
    source: str = Field(description="Python that defines `call(name, arguments, item, state)`.")


class ReinforcementSettings(RequestModel):
    grader: dict[str, Any]
    environment: Annotated[EnvironmentRequest | None, OMIT_IF_NONE] = None
    hyperparameters: ReinforcementHyperparameters | None = None


class DistillationSettings(MethodSettings):
    teacher: ModelName


@with_methods(MethodSettings, graded=ReinforcementSettings, taught=DistillationSettings)
class MethodRequest(RequestModel):
    """`type` names the method, and the field of that name holds its settings."""

    type: spec.Method = DEFAULT_METHOD

    def hyperparameters(self) -> Hyperparameters | None:
        for name in METHODS.keys() - {self.type}:
            if getattr(self, name) is not None:
                raise InvalidRequestError(
                    f"method.{name} is set, but method.type is {self.type}.", param=f"method.{name}"
                )
        settings = getattr(self, self.type)
        return settings and settings.hyperparameters

    def grader(self) -> dict[str, Any] | None:
        return self._required("grader") if METHODS[self.type].takes_grader else None

    def teacher(self) -> str | None:
        return self._required("teacher") if METHODS[self.type].takes_teacher else None

    def environment(self) -> spec.Environment | None:
        given = getattr(getattr(self, self.type), "environment", None)
        return given and spec.Environment(given.source)

    def _required(self, name: str) -> Any:
        if (settings := getattr(self, self.type)) is None:
            raise InvalidRequestError(f"A {self.type} job needs method.{self.type}.{name}.", param=name)
        return getattr(settings, name)


_EXAMPLE = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "training_file": "file-064f1c2a9d3b7e5a1c9f04d2",
    "method": {
        "type": DEFAULT_METHOD,
        DEFAULT_METHOD: {"hyperparameters": {"n_epochs": 2, "lora": {"rank": 16}}},
    },
    "suffix": "support",
}
_Label = Annotated[str, Field(max_length=64)]


class TrainingFileRequest(RequestModel):
    file: str
    repeat: float = Field(
        1, description="How often an epoch reads it. A fraction takes that share of its rows."
    )
    columns: Columns | None = None


_FileEntry = Annotated[
    TrainingFileRequest,
    BeforeValidator(
        lambda value: {"file": value} if isinstance(value, str) else value,
        json_schema_input_type=str | TrainingFileRequest,
    ),
]


class JobRequest(RequestModel):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})  # type: ignore[list-item]

    model: ModelName
    training_file: str | None = Field(None, description="A file's id. Give either this or training_files.")
    training_files: Annotated[
        list[_FileEntry] | None, Field(min_length=1, max_length=spec.MAX_FILES), OMIT_IF_NONE
    ] = None
    validation_file: str | None = None
    validation_split: Annotated[
        float | None,
        Field(description="In place of validation_file: the share of rows to hold out."),
        OMIT_IF_NONE,
    ] = None
    chat_template: Annotated[
        str | None, Field(description="A Jinja template to use in place of the model's."), OMIT_IF_NONE
    ] = None
    new_tokens: Annotated[
        list[str] | None, Field(description="Tokens to add to the vocabulary."), OMIT_IF_NONE
    ] = None
    method: Annotated[MethodRequest, BeforeValidator(lambda value: {} if value is None else value)] = (
        MethodRequest()
    )
    hyperparameters: BasicHyperparameters | None = Field(
        None, description="OpenAI's older place for three of the method's hyperparameters."
    )
    columns: Columns | None = None
    seed: Seed | None = Field(None, description="Random by default.")
    priority: Annotated[Priority | None, OMIT_IF_NONE] = None
    suffix: _Label | None = Field(None, description="A name for the job, which becomes part of its ft: name.")
    metadata: dict[_Label, Annotated[str, Field(max_length=512)]] | None = Field(None, max_length=16)
    integrations: list[Integration] | None = Field(None, max_length=5)

    def file_uses(self) -> tuple[FileUse, ...]:
        return tuple(FileUse(each.file, each.repeat, each.columns) for each in self.training_files or ())

    def engine_hyperparameters(self) -> spec.Hyperparameters:
        """The method's hyperparameters, merged with those given at the top of the body."""
        of_method = self.method.hyperparameters()
        given = of_method.model_dump(exclude_none=True) if of_method else {}
        older = self.hyperparameters.model_dump(exclude_none=True) if self.hyperparameters else {}
        for name in older.keys() & given.keys():
            if older[name] != given[name]:
                raise InvalidRequestError(f"{name} is given twice, with different values.", param=name)
        hyperparameters = _ENGINE_ADAPTER.validate_python(older | given)
        hyperparameters.check_for(self.method.type)
        return hyperparameters


def wire_param(param: str | None, method: str) -> str | None:
    """Where the engine's field is in a request: `beta` becomes `method.dpo.hyperparameters.beta`."""
    head = (param or "").partition(".")[0]
    if head in _ENGINE_TYPES:
        return f"method.{method}.hyperparameters.{param}"
    return f"method.{method}.{param}" if head in ("grader", "environment", "teacher") else param
