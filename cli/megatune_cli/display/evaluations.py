"""Evaluations: their models side by side, and the rows on which those differ."""

import json
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from megatune_cli.client import Json
from megatune_cli.display import jobs
from megatune_cli.display.console import details_table, list_table, literal

_SHOWN_CHARS = 300


def evaluation_table(evaluations: Iterable[Json]) -> Table:
    table = list_table("ID", "STATUS", "MODELS", "SCORES", "AGE")
    for each in evaluations:
        scores = "\n".join(_figure(result["score"]) for result in each["results"] or ())
        models = literal("\n".join(each["models"]))
        table.add_row(each["id"], jobs.status(each), models, scores or jobs.activity(each), jobs.age(each))
    return table


def comparison(
    results: Sequence[Json], rows: Iterable[Json] | None, most_shown: int
) -> Iterator[RenderableType]:
    """The models are lettered in the order given. With `rows`, each model is also compared with the first."""
    is_compared = rows is not None and len(results) > 1 and results[0]["score"] is not None
    differing = [row for row in rows or () if len({reply["score"] for reply in row["replies"]}) > 1]
    table = list_table("", "MODEL", "LOSS", "SCORE", "95% INTERVAL", *(["AGAINST A"] if is_compared else []))
    for column in table.columns[2:5]:
        column.no_wrap = True
    for index, result in enumerate(results):
        low, high = result["score_low"], result["score_high"]
        interval = "-" if low is None else f"{_figure(low)} to {_figure(high)}"
        cells = [_figure(result["loss"]), _figure(result["score"]), interval]
        against = [_against_first(differing, index)] if index and is_compared else []
        table.add_row(ascii_uppercase[index], literal(result["model"]), *cells, *against)
    yield table

    count = f"{results[0]['rows']:,} {'row' if results[0]['rows'] == 1 else 'rows'}"
    if not is_compared:
        yield Text(f"\nOn {count}.")
        return
    shown = differing[:most_shown]
    more = f" The first {len(shown):,}:" if 0 < len(shown) < len(differing) else ""
    yield Text(f"\nThe scores differ on {len(differing):,} of {count}.{more}")
    for row in shown:
        yield ""
        yield _row(row)


def _against_first(rows: Sequence[Json], index: int) -> str:
    gains = [row["replies"][index]["score"] - row["replies"][0]["score"] for row in rows]
    return f"{sum(gain > 0 for gain in gains):,} better, {sum(gain < 0 for gain in gains):,} worse"


def _row(row: Json) -> Table:
    # A long prompt ends with its question.
    question = " ".join(row["messages"][-1]["content"].split())
    lines: dict[str, str | Text | None] = {
        row["place"]: question if len(question) <= _SHOWN_CHARS else f"…{question[-_SHOWN_CHARS:]}",
        "Expected": row["reference"] and _excerpt(row["reference"]["content"], row["reference"]),
    }
    best = max(reply["score"] for reply in row["replies"])
    for letter, reply in zip(ascii_uppercase, row["replies"], strict=False):
        text = _excerpt(reply["text"] or "", reply) + (f" ({reply['error']})" if "error" in reply else "")
        lines[f"{letter} scores {reply['score']:.3g}"] = literal(
            text, "green" if reply["score"] == best else ""
        )
    return details_table(lines)


def _excerpt(text: str, message: Json) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    line = " ".join([*text.split(), *calls]) or "(nothing)"
    return line if len(line) <= _SHOWN_CHARS else f"{line[:_SHOWN_CHARS]}…"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
