"""`megatune export`, and `megatune exports ...`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, get_args

import typer
from rich.table import Table
from typer import Option

from megatune_cli import names
from megatune_cli.client import EXPORTS, Client, Json, checkpoint_path, job_path
from megatune_cli.commands import queued
from megatune_cli.commands.download import Best, CheckpointName
from megatune_cli.commands.lists import print_list
from megatune_cli.commands.queued import Id
from megatune_cli.connection import connect
from megatune_cli.display import jobs
from megatune_cli.display.console import details_table, list_table, literal, out, print_json
from megatune_cli.downloads import download_checkpoint
from megatune_cli.errors import InputError
from megatune_cli.options import AsJson, Detach, Limit, Priority
from megatune_engine.exporting.spec import DEFAULT_QUANTIZATION, Quantization

app = typer.Typer(help="List, follow and control exports.", no_args_is_help=True)

_FORMAT_HELP = (
    "merged: one model, with any LoRA adapter merged into its base. gguf: for llama.cpp and Ollama. "
    "as_is: the checkpoint unchanged, for --push-to-hub."
)
_QUANTIZATION_HELP = f"For gguf: {', '.join(get_args(Quantization))}."


def export(
    name: CheckpointName,
    format: Annotated[Literal["merged", "gguf", "as_is"], Option("--format", "-f", help=_FORMAT_HELP)],
    quantization: Annotated[
        str | None,
        Option(
            "--quantization", "-q", metavar="TYPE", help=_QUANTIZATION_HELP, show_default=DEFAULT_QUANTIZATION
        ),
    ] = None,
    best: Best = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Download the result into DIR.")
    ] = None,
    push_to_hub: Annotated[
        str | None, Option(metavar="REPO", help="Push the result to a private Hugging Face repository.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Make that repository public.")] = False,
    priority: Priority = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Merge a model's adapter, convert it to GGUF, or push it to Hugging Face."""
    if public and not push_to_hub:
        raise InputError("--public needs --push-to-hub.")
    queued.prepare_output(output, detach)
    request = {
        "format": format,
        "quantization": quantization and quantization.lower(),  # llama.cpp spells them in capitals
        "push_to_hub": None if push_to_hub is None else {"repo": push_to_hub, "private": not public},
        "priority": priority,
    }
    with queued.connect_to_submit(detach) as client:
        job = client.post(checkpoint_path(names.checkpoint_id(client, name, best=best), "exports"), request)
        job = queued.detach_or_follow(client, job, f"Exporting {job['model']}", detach, as_json)
        if detach:
            return
        if output:
            download_checkpoint(client, job["checkpoint_id"], output)
        if not as_json:
            _show_result(client, job, output)


@app.command("list")
def list_exports(
    limit: Limit = 20,
    job: Annotated[
        str | None, Option(metavar="ID", help="List only the exports of this job's checkpoints.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List exports, newest first."""
    none_yet = f"{job} has no exports" if job else "No exports yet"
    if_empty = f"{none_yet}. Start one with: megatune export {job or 'NAME'} --format gguf"
    print_list(EXPORTS, _table, if_empty, as_json, limit, fine_tuning_job_id=job)


@app.command()
def show(job_id: Id, as_json: AsJson = False) -> None:
    """Show an export and its latest events."""
    with connect() as client:
        job = client.get(job_path(job_id))
        if as_json:
            print_json(job)
            return
        details = {
            "Model": job["model"],
            "Trained by": job.get("fine_tuning_job_id"),
            "Format": _format(job),
            "Checkpoint": job["checkpoint_id"],
            "Pushed to": job["hub_url"],
        }
        out.print(details_table(jobs.status_rows(job) | details))
        queued.print_latest_events(client, job_id)


def _table(exports: Iterable[Json]) -> Table:
    table = list_table("ID", "STATUS", "MODEL", "FORMAT", "SIZE", "AGE")
    for job in exports:
        table.add_row(
            job["id"], jobs.status(job), literal(job["model"]), _format(job), jobs.size(job), jobs.age(job)
        )
    return table


def _format(job: Json) -> str:
    return " ".join(filter(None, [job["format"], job["quantization"]]))


def _show_result(client: Client, job: Json, output: Path | None = None) -> None:
    checkpoint = client.get(checkpoint_path(names.checkpoint_id(client, job["id"])))
    rows = {
        "Model": None if checkpoint["kind"] == "gguf" else checkpoint["fine_tuned_model_checkpoint"],
        "Files": str(output) if output else f"megatune download {job['id']} --output DIR",
        "Pushed to": job["hub_url"],
    }
    out.print("", details_table(rows))


queued.add_shared_commands(app, "export", _show_result)
