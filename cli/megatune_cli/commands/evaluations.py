"""`megatune eval`, and `megatune evals ...`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from megatune_cli import job_file
from megatune_cli.client import EVALUATIONS, Client, Json, job_path
from megatune_cli.commands import queued
from megatune_cli.commands.queued import Detach, Id, Limit
from megatune_cli.connection import connect
from megatune_cli.display import evaluations as display
from megatune_cli.display import jobs
from megatune_cli.display.console import details_table, note, out, print_json
from megatune_cli.errors import InputError
from megatune_cli.local_models import model_name, with_model_names
from megatune_cli.options import AsJson, pairs
from megatune_cli.uploads import uploaded_source

app = typer.Typer(help="List, follow and control evaluations.", no_args_is_help=True)

_ROWS_SHOWN = 5
_Shown = Annotated[int, Option("--show", min=0, metavar="N", help="Print so many of the rows that differ.")]
_Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", dir_okay=False, help="Save every row's replies, as JSONL."),
]


def evaluate(
    file: Annotated[str, Argument(metavar="FILE", help="The rows: anything that train takes.")],
    models: Annotated[
        list[str],
        Option("--model", "-m", help="A model, a ./folder, a job's id or JOB:best. Give it once for each."),
    ],
    grader: Annotated[
        Path | None,
        Option(metavar="FILE", help="As YAML or JSON. With none, a reply must equal the row's own."),
    ] = None,
    columns: Annotated[
        list[str] | None, Option("--column", metavar="ROLE=NAME", help="Name a field: prompt=text.")
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="The file's text encoding: cp1250.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest reply.", show_default="256")] = None,
    temperature: Annotated[
        float | None, Option(help="0 takes the likeliest token.", show_default="0")
    ] = None,
    limit: Annotated[int | None, Option(help="Only the first so many rows.")] = None,
    seed: Annotated[int | None, Option(help="Seeds sampling.")] = None,
    priority: Annotated[int | None, Option(help="Higher starts first. The default is 0.")] = None,
    shown: _Shown = _ROWS_SHOWN,
    output: _Output = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Compare models on one file: their loss, their scores, and the rows on which they differ."""
    if output and detach:
        raise InputError("--output waits for the results, so it cannot go with --detach.")
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)  # better to fail here than after the work
    config = job_file.read_grader(grader) if grader else None
    given: Json = {
        "columns": pairs("--column", columns) or None,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "limit": limit,
        "seed": seed,
        "priority": priority,
    }
    with queued.connect_to_submit(detach) as client:
        given["models"] = _distinct_names(client, models)
        given["grader"] = config and with_model_names(client, config)
        with uploaded_source(client, file, encoding) as file_id:
            request = {name: value for name, value in given.items() if value is not None}
            evaluation = client.post(EVALUATIONS, request | {"file": file_id})
        evaluation = queued.detach_or_follow(client, evaluation, "Evaluating", detach, as_json)
        if detach:
            return
        _save_rows(client, evaluation, output)
        if not as_json:
            _show_results(client, evaluation, shown)


@app.command("list")
def list_evaluations(limit: Limit = 20, as_json: AsJson = False) -> None:
    """List evaluations, newest first."""
    if_empty = "No evaluations yet. Start one with: megatune eval FILE --model A --model B"
    queued.print_list(EVALUATIONS, limit, display.evaluation_table, if_empty, as_json)


@app.command()
def show(job_id: Id, shown: _Shown = _ROWS_SHOWN, output: _Output = None, as_json: AsJson = False) -> None:
    """Show an evaluation's results, or how far it has got."""
    with connect() as client:
        evaluation = client.get(job_path(job_id))
        _save_rows(client, evaluation, output)
        if as_json:
            print_json(evaluation)
        elif evaluation["results"]:
            _show_results(client, evaluation, shown)
        else:
            out.print(details_table(jobs.standing(evaluation) | {"Models": "\n".join(evaluation["models"])}))
            queued.print_latest_events(client, job_id)


def _distinct_names(client: Client, models: list[str]) -> list[str]:
    """A job's best checkpoint may turn out to be its last."""
    typed: dict[str, str] = {}
    for model in models:
        if (name := model_name(client, model)) in typed:
            note(f"{model} is the same model as {typed[name]}, so it is evaluated once.", "dim")
        typed.setdefault(name, model)
    return list(typed)


def _show_results(client: Client, evaluation: Json, shown: int = _ROWS_SHOWN) -> None:
    rows = _rows(client, evaluation) if evaluation["result_file"] else None
    out.print("", *display.comparison(evaluation["results"], rows, shown), sep="\n")


def _save_rows(client: Client, evaluation: Json, path: Path | None) -> None:
    if path is None:
        return
    with client.stream("GET", _result_path(evaluation)) as response, path.open("wb") as file:
        file.writelines(response.iter_bytes())


def _rows(client: Client, evaluation: Json) -> Iterator[Json]:
    with client.stream("GET", _result_path(evaluation)) as response:
        return map(json.loads, response.read().splitlines())  # as bytes, which only a real line end splits


def _result_path(evaluation: Json) -> str:
    if evaluation["result_file"] is None:
        cause = "Their file was deleted" if evaluation["results"] else f"It is {evaluation['status']}"
        raise InputError(f"{evaluation['id']} has no results by row. {cause}.")
    return f"/files/{evaluation['result_file']}/content"


queued.add_shared_commands(app, _show_results)
