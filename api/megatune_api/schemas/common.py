"""Shapes that several resources share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

Item = TypeVar("Item")
Row = TypeVar("Row")

Seconds = Annotated[int, BeforeValidator(int)]


class Body(BaseModel):
    """A request. What is misspelled or of the wrong type is refused, never guessed at or dropped."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Reply(BaseModel):
    model_config = ConfigDict(from_attributes=True, json_schema_serialization_defaults_required=True)


class Page(Reply, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    has_more: bool = False


def page_of(rows: Sequence[Row], limit: int, show: Callable[[Row], Item]) -> Page[Item]:
    """`rows` were read with one to spare, which says whether there are more."""
    return Page(data=[show(row) for row in rows[:limit]], has_more=len(rows) > limit)


class Deleted(Reply):
    id: str
    object: str
    deleted: bool = True


class ErrorDetail(Reply):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(Reply):
    error: ErrorDetail
