"""Flags that several commands share. Those that describe a training job are in `job_flags`."""

import sys
from typing import Annotated

import typer
from typer import Option

from megatune_cli.errors import InputError
from megatune_engine.catalog import METHODS

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Detach = Annotated[
    bool, Option("--detach", help="Submit the work, print its id and exit. Needs a running service.")
]
Limit = Annotated[int, Option(min=1, help="How many to list, at most.")]
Priority = Annotated[int | None, Option(help="Work with a higher priority starts first. The default is 0.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]

COLUMN_HELP = "Say which field of the data plays a part, as in prompt=text. Repeatable."
ENCODING_HELP = "The data's text encoding, such as cp1250. Detected unless given."
METHOD_HELP = f"The training method: {', '.join(METHODS)}."


def confirm(question: str, yes: bool) -> None:
    """Ends the command unless the user agrees. A script, which has no terminal, is not asked."""
    if not yes and sys.stdin.isatty():
        typer.confirm(question, abort=True, err=True)


def pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    """The values of a repeatable flag such as `--column prompt=text`."""
    found = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InputError(f"{flag} takes a name, an equals sign and a value, not {text!r}.")
        found[key] = value
    return found
