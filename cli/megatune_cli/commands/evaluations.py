"""`megatune eval`, and `megatune evals ...`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from megatune_cli import job_file
from megatune_cli.client import EVALUATIONS, Client, Json, job_path, without_nulls
from megatune_cli.commands import queued
from megatune_cli.commands.lists import print_list
from megatune_cli.commands.queued import Id
from megatune_cli.connection import connect
from megatune_cli.display import evaluations as display
from megatune_cli.display import jobs
from megatune_cli.display.console import details_table, note, out, print_json
from megatune_cli.errors import InputError
from megatune_cli.local_models import model_name, with_model_names
from megatune_cli.options import COLUMN_HELP, ENCODING_HELP, AsJson, Detach, Limit, Priority, pairs
from megatune_cli.uploads import uploaded_source

app = typer.Typer(help="List, follow and control evaluations.", no_args_is_help=True)

_ROWS_SHOWN = 5
_Shown = Annotated[
    int, Option("--show", min=0, metavar="N", help="Print this many of the rows whose scores differ.")
]
_Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", dir_okay=False, help="Save every row's replies, as JSONL."),
]


def evaluate(
    file: Annotated[
        str,
        Argument(metavar="FILE", help="The data: a file, a pattern, a folder or an hf://datasets/ address."),
    ],
    models: Annotated[
        list[str],
        Option("--model", "-m", help="A model's name, a ./folder, a job's id or JOB:best. Repeatable."),
    ],
    grader: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A grader, as YAML or JSON. By default a reply must equal the row's own."
        ),
    ] = None,
    columns: Annotated[list[str] | None, Option("--column", metavar="PART=FIELD", help=COLUMN_HELP)] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help=ENCODING_HELP)] = None,
    max_new_tokens: Annotated[
        int | None, Option(help="The longest reply, in tokens.", show_default="256")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="0 takes the likeliest token.", show_default="0")
    ] = None,
    limit: Annotated[int | None, Option(help="Evaluate only this many rows, from the start.")] = None,
    seed: Annotated[int | None, Option(help="Seeds sampling.")] = None,
    priority: Priority = None,
    shown: _Shown = _ROWS_SHOWN,
    output: _Output = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Compare models on one file: their loss, their scores, and the rows on which they differ."""
    queued.prepare_output(output and output.parent, detach)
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
            evaluation = client.post(EVALUATIONS, without_nulls(given) | {"file": file_id})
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
    print_list(EVALUATIONS, display.evaluation_table, if_empty, as_json, limit)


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
            out.print(
                details_table(jobs.status_rows(evaluation) | {"Models": "\n".join(evaluation["models"])})
            )
            queued.print_latest_events(client, job_id)


def _distinct_names(client: Client, models: list[str]) -> list[str]:
    """The service's name for each model, once each: JOB and JOB:best may be the same checkpoint."""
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
        return map(json.loads, response.read().splitlines())  # as bytes: text would also split at U+2028


def _result_path(evaluation: Json) -> str:
    if evaluation["result_file"] is None:
        cause = "Their file was deleted" if evaluation["results"] else f"It is {evaluation['status']}"
        raise InputError(f"{evaluation['id']} has no results by row. {cause}.")
    return f"/files/{evaluation['result_file']}/content"


queued.add_shared_commands(app, "evaluation", _show_results)
