"""What every `list` command does."""

from collections.abc import Callable
from itertools import islice

from rich.console import RenderableType

from megatune_cli.client import Json
from megatune_cli.connection import connect
from megatune_cli.display.console import note, out, print_json


def print_list(
    path: str,
    draw: Callable[[list[Json]], RenderableType],
    if_empty: str,
    as_json: bool,
    limit: int | None = None,
    **filters: str | None,
) -> None:
    with connect() as client:
        items = list(islice(client.items(path, **filters), limit))
    if as_json:
        print_json(items)
    elif items:
        out.print(draw(items))
    else:
        note(if_empty)
