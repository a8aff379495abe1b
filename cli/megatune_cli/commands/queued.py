"""The commands that jobs, evaluations and exports share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from megatune_cli import watching
from megatune_cli.client import KINDS, Client, Json, job_path, kind_of
from megatune_cli.connection import connect
from megatune_cli.display import jobs as display
from megatune_cli.display.console import literal, note, out, print_json, print_result, print_verbatim
from megatune_cli.errors import InputError
from megatune_cli.options import AsJson, Yes, confirm

ShowResult = Callable[[Client, Json], None]

_EVENTS_SHOWN = 10
_CTRL_C_HELP = "Ctrl-C leaves it running. If this command had to start the service, Ctrl-C pauses it."
_RESUME_HELP = "If no service is running, this command starts one and stays until the work stops."


def _of_this_group(context: typer.Context, job_id: str) -> str:
    """An id's prefix picks its route, so without this check `evals delete` could delete a training job."""
    assert context.parent
    group, kind = context.parent.info_name, kind_of(job_id)
    if kind.command == group:
        return job_id
    if job_id.partition("-")[0] in KINDS:
        raise InputError(f"{job_id} belongs to `megatune {kind.command}`.")
    raise InputError(
        f"{job_id!r} is not an id that `megatune {group}` takes. `megatune {group} list` shows those."
    )


Id = Annotated[str, Argument(metavar="ID", help="Its id, as `list` shows it.", callback=_of_this_group)]


def add_shared_commands(app: typer.Typer, noun: str, show_result: ShowResult) -> None:
    """`show_result` prints what a job, an evaluation or an export has made, once it has succeeded."""

    def follow(client: Client, job_id: str, as_json: bool) -> None:
        job = _run_to_success(client, job_id, as_json)
        if not as_json:
            show_result(client, job)

    def watch(job_id: Id, as_json: AsJson = False) -> None:
        with connect(worker=True, reuse=True) as client:
            follow(client, job_id, as_json)

    def resume(job_id: Id, as_json: AsJson = False) -> None:
        with connect(worker=True) as client:
            job = client.post(job_path(job_id, "resume"))
            if client.embedded:  # the service stops with this command, so the command has to stay
                follow(client, job_id, as_json)
            else:
                _report_status(job, job["status"], as_json)

    help_texts: dict[Callable[..., None], str] = {
        watch: f"Show the {noun}'s progress until it stops.\n\n{_CTRL_C_HELP}",
        pause: f"Pause the {noun}, saving its progress and freeing its worker.",
        resume: f"Put a paused or failed {noun} back in the queue.\n\n{_RESUME_HELP}",
        cancel: f"Stop the {noun} for good. Any checkpoints are kept.",
        log: f"Print the end of what the {noun}'s process wrote.",
        delete: f"Delete the {noun} and all that it made. If it is running, cancel it first.",
    }
    for command, text in help_texts.items():
        app.command(help=text)(command)


def pause(job_id: Id, as_json: AsJson = False) -> None:
    with connect() as client:
        _report_status(client.post(job_path(job_id, "pause")), "paused", as_json)


def cancel(job_id: Id, as_json: AsJson = False) -> None:
    with connect() as client:
        _report_status(client.post(job_path(job_id, "cancel")), "cancelled", as_json)


def log(job_id: Id, as_json: AsJson = False) -> None:
    with connect() as client, client.stream("GET", job_path(job_id, "log")) as response:
        text = response.read().decode()
    if as_json:
        print_json({"id": job_id, "log": text})
    elif text:
        print_verbatim(literal(text), end="")
    else:
        note(f"{job_id} has no log yet.")


def delete(job_id: Id, yes: Yes = False, as_json: AsJson = False) -> None:
    confirm(f"Delete {job_id} and all that it made?", yes)
    with connect() as client:
        deleted = client.delete(job_path(job_id))
    print_result(deleted, f"{job_id} is deleted.", as_json)


def print_latest_events(client: Client, job_id: str) -> None:
    events = list(islice(client.items(job_path(job_id, "events"), type="message"), _EVENTS_SHOWN))
    out.print("", *map(display.event_line, reversed(events)), sep="\n")


def prepare_output(folder: Path | None, detach: bool) -> None:
    """Make the folder that `--output` writes to, so that a bad path fails before the work and not after it."""
    if folder is None:
        return
    if detach:
        raise InputError("--output waits for the result, so it cannot go with --detach.")
    folder.mkdir(parents=True, exist_ok=True)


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
