"""Shapes that several resources share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

ItemT = TypeVar("ItemT")
RowT = TypeVar("RowT")

Timestamp = Annotated[int, BeforeValidator(int)]


class RequestModel(BaseModel):
    """A request. What is misspelled or of the wrong type is refused, never guessed at or dropped."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ResponseModel(BaseModel):
    model_config = ConfigDict(from_attributes=True, json_schema_serialization_defaults_required=True)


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
