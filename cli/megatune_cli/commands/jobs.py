"""`megatune jobs ...`."""

import sys
from itertools import islice
from typing import Annotated

import typer
from typer import Argument, Option

from megatune_cli import watching
from megatune_cli.client import JOBS, Client, Json, job_path
from megatune_cli.connection import connect
from megatune_cli.display import jobs as display
from megatune_cli.display.console import note, out, print_json, print_result
from megatune_cli.options import AsJson

app = typer.Typer(help="List, follow and control jobs.", no_args_is_help=True)

JobId = Annotated[str, Argument(metavar="JOB", help="The job's id.")]
_EVENTS_SHOWN = 10


@app.command("list")
def list_jobs(
    limit: Annotated[int, Option(min=1, help="The most jobs to show.")] = 20, as_json: AsJson = False
) -> None:
    """List jobs, newest first."""
    with connect() as client:
        jobs = list(islice(client.items(JOBS), limit))
    if as_json:
        print_json(jobs)
    elif jobs:
        out.print(display.job_table(jobs))
    else:
        note("No jobs yet. Start one with: megatune train FILE --model MODEL")


@app.command()
def show(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job's settings, curve, checkpoints and latest events."""
    with connect() as client:
        job = client.get(job_path(job_id))
        if as_json:
            print_json(job)
            return
        rows = client.get(job_path(job_id, "metrics"), max_points=watching.CURVE_POINTS)["data"]
        checkpoints = list(client.items(job_path(job_id, "checkpoints")))
        events = list(islice(client.items(job_path(job_id, "events"), type="message"), _EVENTS_SHOWN))
    out.print(display.job_details(job))
    if curve := display.job_curve(job, rows):
        out.print("", curve)
    if checkpoints:
        out.print("", display.checkpoint_table(checkpoints))
    out.print("", *map(display.event_line, reversed(events)), sep="\n")


@app.command()
def watch(job_id: JobId, as_json: AsJson = False) -> None:
    """Follow a job until it stops. Ctrl-C leaves it running."""
    with connect(worker=True, reuse=True) as client:
        _follow(client, job_id, as_json)


@app.command()
def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job for good. Its checkpoints are kept."""
    with connect() as client:
        _report(client.post(job_path(job_id, "cancel")), "cancelled", as_json)


@app.command()
def pause(job_id: JobId, as_json: AsJson = False) -> None:
    """Save a job's state and free its GPU."""
    with connect() as client:
        _report(client.post(job_path(job_id, "pause")), "paused", as_json)


@app.command()
def resume(job_id: JobId, as_json: AsJson = False) -> None:
    """Put a paused or failed job back in the queue."""
    with connect(worker=True) as client:
        job = client.post(job_path(job_id, "resume"))
        if client.embedded:  # the job runs only for as long as this command does
            _follow(client, job_id, as_json)
        else:
            _report(job, job["status"], as_json)


@app.command()
def delete(
    job_id: JobId,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete a job with its checkpoints and curves."""
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {job_id} and the models that it made?", abort=True, err=True)
    with connect() as client:
        deleted = client.delete(job_path(job_id))
    print_result(deleted, f"{job_id} is deleted.", as_json)


def _follow(client: Client, job_id: str, as_json: bool) -> None:
    job = watching.watch(client, job_id)
    if as_json:
        print_json(job)
    watching.require_success(job)
    if not as_json:
        print(job["fine_tuned_model"])


def _report(job: Json, wanted: str, as_json: bool) -> None:
    state = f"is {wanted}" if job["status"] == wanted else f"will be {wanted} shortly"
    print_result(job, f"{job['id']} {state}.", as_json)
