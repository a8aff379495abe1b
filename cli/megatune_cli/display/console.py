"""Results go to standard output; progress and errors go to standard error."""

import json
from typing import Any

from rich.console import Console
from rich.segment import Segments
from rich.table import Column, Table
from rich.text import Text

# Markup is off, so that brackets and colons in a user's text stay what they are.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROLS = {*range(0x20), *range(0x7F, 0xA0), *range(0xD800, 0xE000)} - {ord("\t"), ord("\n")}
_SHOWN_CONTROLS = {code: ascii(chr(code)).strip("'") for code in _CONTROLS}


def literal(text: str, style: str = "") -> Text:
    """Text from a file or a model, with its control characters escaped so that the terminal does not obey them."""
    return Text(text.translate(_SHOWN_CONTROLS), style)


def print_verbatim(*parts: Text, end: str = "\n") -> None:
    """Print without rich's layout, which would wrap lines and turn tabs into spaces."""
    out.print(Segments(Text().join(parts).render(out, end)), crop=False)


def note(text: str, style: str = "") -> None:
    err.print(literal(text, style), soft_wrap=True)


def print_warnings(warnings: list[str]) -> None:
    """Those of a plan or a preview, which are part of its result."""
    for warning in warnings:
        out.print(literal(f"Warning: {warning}", "yellow"), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_result(value: Any, line: str, as_json: bool) -> None:
    """`value` for --json, and otherwise one `line`."""
    print(json.dumps(value, indent=2) if as_json else line)


def details_table(rows: dict[str, str | Text | None]) -> Table:
    """Names beside their values. A row with no value is left out."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        if value:
            table.add_row(name, literal(value) if isinstance(value, str) else value)
    return table


def list_table(*headers: str) -> Table:
    """A table that wraps and never cuts. Its first column, an id, stays on one line to be copied."""
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=None, header_style="dim", pad_edge=False)
    table.columns[0].no_wrap = True
    return table
