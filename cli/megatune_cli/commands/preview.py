"""`megatune preview`: what a job would learn, before any GPU time is spent."""

from itertools import groupby

from rich.rule import Rule
from rich.text import Text

from megatune_cli.client import JOBS, Json
from megatune_cli.connection import connect
from megatune_cli.display import units
from megatune_cli.display.console import (
    details_table,
    err,
    literal,
    out,
    print_json,
    print_verbatim,
    print_warnings,
)
from megatune_cli.display.memory import memory_plan
from megatune_cli.job_flags import JobFlags, with_flags
from megatune_cli.job_request import find_data, job_request
from megatune_cli.names import method_named
from megatune_cli.options import AsJson

_TRAINED_STYLE = "black on green"
_SIDES = ("Chosen", "Rejected")
_LABELS = {True: ", desirable", False: ", undesirable", None: ""}


@with_flags
def preview(flags: JobFlags, as_json: AsJson = False) -> None:
    """Show what train would do: the text that carries loss, the token counts, the memory and the time."""
    job_file = flags.job()
    data = find_data(job_file)
    with (
        connect() as client,
        job_request(client, job_file, data, keep=False) as request,
        err.status("Tokenizing and planning"),
    ):
        result = client.post(f"{JOBS}/preview", request)
    if as_json:
        print_json(result)
        return

    out.print(Text.assemble("Text that carries loss looks ", _marked("like this"), "."))
    is_pair = method_named(job_file.method).data == "pairs"
    for number, sample in enumerate(result["samples"], start=1):
        out.print(Rule(f"Example {number}{_LABELS[sample.get('label')]}", align="left", style="dim"))
        _print_rows(sample["segments"], is_pair)
    out.print(Rule("Data", align="left", style="dim"), details_table(_counts(result)))
    if result["memory"]:
        out.print(Rule("Memory", align="left", style="dim"), memory_plan(result["memory"]))
    print_warnings(result["warnings"])


def _print_rows(segments: list[Json], is_pair: bool) -> None:
    """An older service does not number the rows, so its samples are shown as one."""
    rows = [list(row) for _, row in groupby(segments, lambda segment: segment.get("row"))]
    for index, row in enumerate(rows):
        if len(rows) > 1:
            out.print(_SIDES[index] if is_pair else f"Sequence {index + 1} of {len(rows)}", style="bold")
        print_verbatim(*map(_segment, row))


def _segment(segment: Json) -> Text:
    return _marked(segment["text"]) if segment["trained"] else literal(segment["text"], "dim")


def _marked(text: str) -> Text:
    """Text that carries loss: in colour, or in brackets where there is none, as in a pipe."""
    coloured = out.color_system is not None and not out.no_color
    return literal(text.replace("\n", "↵\n"), _TRAINED_STYLE) if coloured else literal(f"[[{text}]]")


def _counts(result: Json) -> dict[str, str | Text | None]:
    return {
        "Examples": "{examples:,} ({truncated:,} truncated, {dropped:,} dropped)".format_map(result),
        "Tokens": "{tokens:,} an epoch, of which {trained_tokens:,} carry loss".format_map(result),
        "Steps": f"{result['steps']:,}",
        "Time": f"about {units.duration(seconds)}" if (seconds := result.get("estimated_seconds")) else None,
    }
