"""`megatune jobs ...`."""

from typing import Annotated

import typer
from typer import Option

from megatune_cli import watching
from megatune_cli.client import JOBS, job_path
from megatune_cli.commands import queued
from megatune_cli.commands.lists import print_list
from megatune_cli.commands.queued import Id
from megatune_cli.connection import connect
from megatune_cli.display import jobs as display
from megatune_cli.display.console import out, print_json
from megatune_cli.options import AsJson, Limit

app = typer.Typer(help="List, follow and control training jobs.", no_args_is_help=True)

_NO_JOBS = "No jobs yet. Start one with: megatune train FILE --model MODEL"


@app.command("list")
def list_jobs(
    limit: Limit = 20,
    search: Annotated[str | None, Option(metavar="TEXT", help="Find jobs by name, model or id.")] = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    if_empty = "No job matches." if search else _NO_JOBS
    print_list(JOBS, display.job_table, if_empty, as_json, limit, search=search)


@app.command()
def show(
    job_id: Id,
    request: Annotated[
        bool, Option("--request", help="Print only the JSON body that would create the same job again.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a job's settings, curve, checkpoints and latest events."""
    with connect() as client:
        if request:
            print_json(client.get(job_path(job_id, "request")))
            return
        job = client.get(job_path(job_id))
        if as_json:
            print_json(job)
            return
        rows = client.get(job_path(job_id, "metrics"), max_points=watching.CURVE_POINTS)["data"]
        out.print(display.job_details(job))
        if curve := display.job_curve(job, rows):
            out.print("", curve)
        if checkpoints := list(client.items(job_path(job_id, "checkpoints"))):
            out.print("", display.checkpoint_table(checkpoints))
        queued.print_latest_events(client, job_id)


queued.add_shared_commands(app, "job", lambda client, job: print(job["fine_tuned_model"]))
