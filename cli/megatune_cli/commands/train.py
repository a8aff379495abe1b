"""`megatune train`: from a data file to a model's folder."""

from pathlib import Path
from typing import Annotated

from typer import Option

from megatune_cli.client import JOBS, Json
from megatune_cli.commands import queued
from megatune_cli.display.console import details_table, out
from megatune_cli.downloads import download_checkpoint
from megatune_cli.job_flags import JobFlags, with_flags
from megatune_cli.job_request import find_data, job_request
from megatune_cli.names import best_checkpoint, method_named, newest_checkpoint
from megatune_cli.options import AsJson, Detach


@with_flags
def train(
    flags: JobFlags,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Download the final model into DIR.")
    ] = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Upload data and fine-tune a model on it. With --output, download the result."""
    job_file = flags.job()
    data = find_data(job_file)
    queued.prepare_output(output, detach)

    with queued.connect_to_submit(detach) as client:
        with job_request(client, job_file, data, keep=True) as request:
            job = client.post(JOBS, request)
        job = queued.detach_or_follow(client, job, f"Training {job['model']}", detach, as_json)
        if detach:
            return
        if output:
            download_checkpoint(client, newest_checkpoint(client, job["id"])["id"], output)
        if not as_json:
            _show_result(job, best_checkpoint(client, job["id"]), output)


def _show_result(job: Json, best: Json | None, output: Path | None) -> None:
    can_chat = method_named(job["method"]["type"]).head == "logits"
    rows = {
        "Model": job["fine_tuned_model"],
        "Files": str(output) if output else f"megatune download {job['id']} --output DIR",
        "Try it": f"megatune chat {job['id']}" if can_chat else None,
    }
    if best and best["fine_tuned_model_checkpoint"] != job["fine_tuned_model"]:
        rows["Best"] = f"step {best['step_number']:,}, {best['fine_tuned_model_checkpoint']}"
        rows["Its files"] = f"megatune download {job['id']} --best"
    out.print("", details_table(rows))
