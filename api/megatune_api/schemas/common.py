"""Shapes that several resources share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from megatune_engine.catalog import METHODS

ItemT = TypeVar("ItemT")
RowT = TypeVar("RowT")
ModelT = TypeVar("ModelT", bound=BaseModel)

# Marks a field that was added after the first release. A retry is recognized by a hash of the dumped body, so
# leaving the field out while it is None gives a request the same hash before and after an upgrade.
OMIT_IF_NONE = Field(exclude_if=lambda value: value is None)
_FIRST_RELEASE_METHODS = ("supervised", "dpo", "reward_model", "reinforcement")

Timestamp = Annotated[int, BeforeValidator(int)]
ModelName = Annotated[
    str,
    Field(max_length=512, description="A Hugging Face id, a folder in MEGATUNE_MODELS_DIR, or an ft: name."),
]
Columns = Annotated[
    dict[str, str],
    Field(description='Maps each part, such as "prompt", to the name of the field that holds it.'),
]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Priority = Annotated[
    int, Field(ge=-1_000_000, le=1_000_000, description="Higher starts first. The default is 0.")
]


class RequestModel(BaseModel):
    """A request. What is misspelled or of the wrong type is refused, never guessed at or dropped."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ResponseModel(BaseModel):
    model_config = ConfigDict(from_attributes=True, json_schema_serialization_defaults_required=True)


def with_fields(types: dict[str, Any]) -> Callable[[type[ModelT]], type[ModelT]]:
    """A class decorator that adds fields which are known only at import. Each defaults to None."""
    fields: dict[str, Any] = {name: (kind, None) for name, kind in types.items()}
    return lambda model: create_model(model.__name__, __base__=model, __doc__=model.__doc__, **fields)


def with_methods(plain: type, *, graded: type, taught: type) -> Callable[[type[ModelT]], type[ModelT]]:
    """Adds a field named after each training method, whose type depends on whether it takes a grader or a teacher."""
    types: dict[str, Any] = {}
    for name, method in METHODS.items():
        settings = graded if method.takes_grader else taught if method.takes_teacher else plain
        kind = settings | None
        types[name] = kind if name in _FIRST_RELEASE_METHODS else Annotated[kind, OMIT_IF_NONE]
    return with_fields(types)


class Page(ResponseModel, Generic[ItemT]):
    object: Literal["list"] = "list"
    data: list[ItemT]
    has_more: bool = False


def page_of(rows: Sequence[RowT], limit: int, show: Callable[[RowT], ItemT]) -> Page[ItemT]:
    """Query for `limit + 1` rows: the extra one shows whether there is another page."""
    return Page(data=[show(row) for row in rows[:limit]], has_more=len(rows) > limit)


class Deleted(ResponseModel):
    id: str
    object: str
    deleted: bool = True


class ErrorDetail(ResponseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(ResponseModel):
    error: ErrorDetail
