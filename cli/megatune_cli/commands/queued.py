"""The commands that jobs, evaluations and exports share."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated

import typer
from rich.table import Table
from typer import Argument, Option

from megatune_cli import watching
from megatune_cli.client import KINDS, Client, Json, job_path, kind_of
from megatune_cli.connection import connect
from megatune_cli.display import jobs as display
from megatune_cli.display.console import literal, note, out, print_json, print_result, print_verbatim
from megatune_cli.errors import InputError
from megatune_cli.options import AsJson

Limit = Annotated[int, Option(min=1, help="The most to show.")]
Detach = Annotated[bool, Option("--detach", help="Submit it, print its id and leave.")]
ShowResult = Callable[[Client, Json], None]

_EVENTS_SHOWN = 10


def _of_this_group(context: typer.Context, job_id: str) -> str:
    assert context.parent
    kind = kind_of(job_id)
    if kind.command != context.parent.info_name:
        known = job_id.partition("-")[0] in KINDS
        raise InputError(
            f"{job_id} belongs to `megatune {kind.command}`." if known else f"{job_id!r} is not such an id."
        )
    return job_id


Id = Annotated[str, Argument(metavar="ID", help="Its id.", callback=_of_this_group)]


def add_shared_commands(app: typer.Typer, show_result: ShowResult) -> None:
    def follow(client: Client, job_id: str, as_json: bool) -> None:
        job = _run_to_success(client, job_id, as_json)
        if not as_json:
            show_result(client, job)

    @app.command()
    def watch(job_id: Id, as_json: AsJson = False) -> None:
        """Follow it until it stops. Ctrl-C leaves it running."""
        with connect(worker=True, reuse=True) as client:
            follow(client, job_id, as_json)

    @app.command()
    def resume(job_id: Id, as_json: AsJson = False) -> None:
        """Put it back in the queue, after a pause or a failure."""
        with connect(worker=True) as client:
            job = client.post(job_path(job_id, "resume"))
            if client.embedded:  # it runs only for as long as this command does
                follow(client, job_id, as_json)
            else:
                _report_status(job, job["status"], as_json)

    for command in (pause, cancel, log, delete):
        app.command()(command)


def pause(job_id: Id, as_json: AsJson = False) -> None:
    """Save its state and free its GPU."""
    with connect() as client:
        _report_status(client.post(job_path(job_id, "pause")), "paused", as_json)


def cancel(job_id: Id, as_json: AsJson = False) -> None:
    """Stop it for good. Its checkpoints are kept."""
    with connect() as client:
        _report_status(client.post(job_path(job_id, "cancel")), "cancelled", as_json)


def log(job_id: Id, as_json: AsJson = False) -> None:
    """Print the end of its process's output."""
    with connect() as client, client.stream("GET", job_path(job_id, "log")) as response:
        text = response.read().decode()
    if as_json:
        print_json({"id": job_id, "log": text})
    elif text:
        print_verbatim(literal(text), end="")
    else:
        note(f"{job_id} has no log yet.")


def delete(
    job_id: Id,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete it with its checkpoints, curves and results."""
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {job_id} and all that it made?", abort=True, err=True)
    with connect() as client:
        deleted = client.delete(job_path(job_id))
    print_result(deleted, f"{job_id} is deleted.", as_json)


def print_list(
    path: str,
    limit: int,
    table: Callable[[Iterable[Json]], Table],
    if_empty: str,
    as_json: bool,
    **filters: str | None,
) -> None:
    with connect() as client:
        jobs = list(islice(client.items(path, **filters), limit))
    if as_json:
        print_json(jobs)
    elif jobs:
        out.print(table(jobs))
    else:
        note(if_empty)


def print_latest_events(client: Client, job_id: str) -> None:
    events = list(islice(client.items(job_path(job_id, "events"), type="message"), _EVENTS_SHOWN))
    out.print("", *map(display.event_line, reversed(events)), sep="\n")


@contextmanager
def connect_to_submit(detach: bool) -> Iterator[Client]:
    with connect(worker=not detach) as client:
        if detach and client.embedded:
            raise InputError("--detach needs a running service. Start `megatune serve`, or set MEGATUNE_URL.")
        yield client


def detach_or_follow(client: Client, job: Json, doing: str, detach: bool, as_json: bool) -> Json:
    """Print a new job's id, or follow it to its success. Returns the job as it then stands."""
    if detach:
        print_result(job, job["id"], as_json)
        return job
    note(f"{doing} as {job['id']}", "bold")
    return _run_to_success(client, job["id"], as_json)


def _run_to_success(client: Client, job_id: str, as_json: bool) -> Json:
    job = watching.watch(client, job_id)
    if as_json:
        print_json(job)
    watching.require_success(job)
    return job


def _report_status(job: Json, wanted: str, as_json: bool) -> None:
    state = f"is {wanted}" if job["status"] == wanted else f"will be {wanted} shortly"
    print_result(job, f"{job['id']} {state}.", as_json)
