"""Following a job, an evaluation or an export until it stops."""

import errno
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from rich.live import Live
from tenacity import retry, retry_if_exception_type, stop_after_delay

from megatune_cli.client import Client, Json, job_path, kind_of
from megatune_cli.display import jobs as display
from megatune_cli.display.console import err, literal, note
from megatune_cli.errors import CommandError, ConnectionLostError, InputError, StoppedError

ACTIVE = ("validating_files", "queued", "running")
CURVE_POINTS = 400
_POLL_SECONDS = 0.5
_PAUSE_FACTOR = 4  # times as long as the last poll took, so that a slow service is asked less often
_OUTAGE_SECONDS = 300  # long enough for the service to be restarted or upgraded
_LOG_SECONDS = 5


@dataclass(frozen=True)
class _JobUpdate:
    job: Json
    newest_event: str | None
    new_events: list[Json]
    rows: list[Json]  # the whole curve, thinned


def watch(client: Client, job_id: str) -> Json:
    """Show the job's events and progress, and return it once it is no longer active."""
    show = _draw if err.is_interactive else _log
    try:
        with _noticing_a_closed_terminal():
            job = client.get(job_path(job_id))
            _warn_if_no_worker(client, job)
            return show(_updates(client, job))
    except KeyboardInterrupt:
        _handle_interrupt(client, job_id)
        raise


def require_success(job: Json) -> None:
    if job["status"] == "failed":
        raise CommandError(f"{job['id']} failed: {job['error']['message']}")
    if job["status"] == "paused":
        command = f"megatune {kind_of(job['id']).command} resume {job['id']}"
        raise StoppedError(f"{job['id']} is paused. To go on: {command}")
    if job["status"] == "cancelled":
        raise StoppedError(f"{job['id']} was cancelled.")


@contextmanager
def _noticing_a_closed_terminal() -> Iterator[None]:
    """Writing to a closed terminal can fail before its SIGHUP arrives, so raise that signal here."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EIO:
            signal.raise_signal(signal.SIGHUP)
        raise


def _warn_if_no_worker(client: Client, job: Json) -> None:
    if client.embedded or job["status"] != "queued":
        return
    if all(worker["status"] == "offline" for worker in client.get("/workers")["data"]):
        note("No worker is running yet, so the job waits. `megatune worker` starts one.", "yellow")


def _handle_interrupt(client: Client, job_id: str) -> None:
    """After Ctrl-C the job runs on, unless its service stops with this command. Then it is paused."""
    noun, group, _ = kind_of(job_id)
    if not client.embedded:
        note(f"\nThe {noun} goes on.\nTo follow it again: megatune {group} watch {job_id}")
        return
    if (job := client.get(job_path(job_id)))["status"] not in ACTIVE:
        return
    if display.is_training(job) and job["step"] == job["total_steps"]:
        note(f"\nTraining is done, so its model is saved first.\nTo get it: megatune download {job_id}")
        return
    # Left in the queue, the job would run ahead of the next command's.
    try:
        client.post(job_path(job_id, "pause"))
        note(f"\nPausing, as the service ends with this command.\nTo go on: megatune {group} resume {job_id}")
    except InputError:
        client.post(job_path(job_id, "cancel"))
        note("\nCancelled, as the service ends with this command and this job cannot pause.")


def _updates(client: Client, job: Json) -> Iterator[_JobUpdate]:
    update = _JobUpdate(job, newest_event=None, new_events=[], rows=[])
    while True:
        started = time.monotonic()
        try:
            update = _poll(client, update)
        except ConnectionLostError as error:
            note(f"{error}\nTrying again.", "yellow")
            _wait_for_service(client, job["id"])
            continue
        yield update
        if update.job["status"] not in ACTIVE:
            return
        time.sleep(max(_POLL_SECONDS, _PAUSE_FACTOR * (time.monotonic() - started)))


def _poll(client: Client, last: _JobUpdate) -> _JobUpdate:
    """The job is read first, so the update that shows it finished also holds its last events."""
    path = partial(job_path, last.job["id"])
    job, rows = client.get(path()), last.rows
    if display.is_training(job) and (not rows or job["latest_metrics"] != last.job["latest_metrics"]):
        rows = client.get(path("metrics"), max_points=CURVE_POINTS)["data"]
    newest_first = client.items(path("events"), type="message")
    events = list(takewhile(lambda event: event["id"] != last.newest_event, newest_first))[::-1]
    return _JobUpdate(job, events[-1]["id"] if events else last.newest_event, events, rows)


@retry(
    retry=retry_if_exception_type(ConnectionLostError), stop=stop_after_delay(_OUTAGE_SECONDS), reraise=True
)
def _wait_for_service(client: Client, job_id: str) -> None:
    time.sleep(_POLL_SECONDS)
    client.get(job_path(job_id))


def _draw(updates: Iterator[_JobUpdate]) -> Json:
    with Live(console=err, redirect_stdout=False) as live:
        for update in updates:
            for event in update.new_events:
                err.print(display.event_line(event))
            live.update(display.live_view(update.job, update.rows))
    return update.job


def _log(updates: Iterator[_JobUpdate]) -> Json:
    """For a log file: events as they come, and a line of progress every few seconds."""
    last_line, due = "", 0.0
    for update in updates:
        job = update.job
        lines = [display.event_line(event) for event in update.new_events]
        is_over = job["status"] not in ACTIVE
        line = display.metrics_line(job, update.rows[-1]) if update.rows else display.activity(job)
        if line and line != last_line and (time.monotonic() >= due or is_over):
            lines.insert(-1 if is_over else len(lines), literal(line))  # keep the final event last
            last_line, due = line, time.monotonic() + _LOG_SECONDS
        for each in lines:
            err.print(each, soft_wrap=True)
    return job
