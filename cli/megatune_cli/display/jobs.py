"""Jobs, their progress and their curves."""

import json
import time
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from megatune_cli.client import Json
from megatune_cli.display import units
from megatune_cli.display.console import details_table, list_table, literal, out
from megatune_cli.display.curve import Curve, Line
from megatune_cli.names import method_named

_STATUS_STYLES = {"running": "cyan", "succeeded": "green", "failed": "red", "paused": "yellow"}
_WIDTH_FOR_SIZES = 100
_LEVEL_STYLES = {"warn": "yellow", "error": "red"}
_LOSS = {"train_loss": "training loss", "valid_loss": "validation loss"}
_REWARD = {"train_reward_mean": "training reward", "valid_reward_mean": "validation reward"}


def is_training(job: Json) -> bool:
    """False for an evaluation or an export, which have no steps and no curves."""
    return job["object"] == "fine_tuning.job"


def age(job: Json) -> str:
    return units.duration(time.time() - job["created_at"]).split()[0]


def status(job: Json) -> Text:
    return Text(job["status"], _STATUS_STYLES.get(job["status"], "dim"))


def activity(job: Json) -> str:
    """Where the job has got to, in a few words."""
    if job["queue_position"]:
        return f"number {job['queue_position']} in the queue"
    words = [f"step {job['step']:,}/{job['total_steps']:,}"] if job.get("total_steps") else []
    if job["status"] == "running":
        if (work := job["progress"]) and work["phase"] != "training":
            words = [_phase(work)]
        if job.get("estimated_finish"):
            words.append(f"{units.duration(job['estimated_finish'] - time.time())} left")
    return ", ".join(words)


def _phase(work: Json) -> str:
    if not work["total"]:
        return work["phase"].replace("_", " ")
    if work["unit"] == "bytes":
        return f"{work['phase']} {units.size(work['done'])} of {units.size(work['total'])}"
    return "{phase} {done:,} of {total:,} {unit}".format_map(work)


def job_table(jobs: Iterable[Json]) -> Table:
    has_size = out.width >= _WIDTH_FOR_SIZES
    last_headers = ["SIZE", "AGE"] if has_size else ["AGE"]
    table = list_table("ID", "STATUS", "NAME", "PROGRESS", "LOSS (VALID)", *last_headers)
    for column in (table.columns[1], *table.columns[5:]):
        column.no_wrap = True
    for job in jobs:
        name = literal(job["suffix"] or job["model"].rpartition("/")[2])
        last_cells = [size(job), age(job)] if has_size else [age(job)]
        table.add_row(job["id"], status(job), name, activity(job), _latest(job), *last_cells)
    return table


def size(job: Json) -> str:
    return units.size(job["bytes"]) if job.get("bytes") else ""


def _latest(job: Json) -> str:
    """The newest training figure, and after it the newest validation."""
    curves = _main_curves(job)
    training, validation = (job["latest_metrics"].get(key) for key in curves)
    if training is None:
        return ""
    text = f"{training:.3f}" if validation is None else f"{training:.3f} ({validation:.3f})"
    return f"reward {text}" if curves is _REWARD else text


def status_rows(job: Json) -> dict[str, str | Text | None]:
    """The first rows of the details of a job, an evaluation or an export."""
    return {
        "ID": job["id"],
        "Status": status(job),
        "Error": job["error"] and literal(job["error"]["message"], "red"),
        "Progress": activity(job),
        "Ran for": _running_time(job),
    }


def _running_time(job: Json) -> str | None:
    if not (seconds := job.get("running_seconds")):
        return None
    return units.duration(seconds) + (" before this attempt" if job["status"] == "running" else "")


def job_details(job: Json) -> Table:
    method = job["method"]["type"]
    settings = job["method"][method]["hyperparameters"].items()
    return details_table(
        {
            **status_rows(job),
            "Base model": job["model"],
            "Result": job["fine_tuned_model"],
            "Method": method,
            "Settings": " ".join(
                f"{key}={_setting(value)}" for key, value in settings if value not in (None, "auto")
            ),
            "Trained tokens": job["trained_tokens"] and f"{job['trained_tokens']:,}",
            "Priority": job.get("priority") and str(job["priority"]),
            "Storage": size(job),
            "Created": units.moment(job["created_at"]),
            "Finished": job["finished_at"] and units.moment(job["finished_at"]),
        }
    )


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def checkpoint_table(checkpoints: Iterable[Json]) -> Table:
    table = list_table("CHECKPOINT", "STEP", "SIZE", "NAME")
    for checkpoint in checkpoints:
        step = f"{checkpoint['step_number']:,}{' (best)' if checkpoint.get('best') else ''}"
        name = literal(checkpoint["fine_tuned_model_checkpoint"])
        table.add_row(checkpoint["id"], step, units.size(checkpoint["bytes"]), name)
    return table


def event_line(event: Json) -> Text:
    return literal(event["message"], _LEVEL_STYLES.get(event["level"], "dim"))


def metrics_line(job: Json, row: Json) -> str:
    values = [f"{name} {row[key]:.4f}" for key, name in _main_curves(job).items() if row.get(key) is not None]
    if (accuracy := row.get("valid_mean_token_accuracy")) is not None:
        values.append(f"validation accuracy {accuracy:.1%}")
    if row.get("tokens_per_second"):
        values.append(f"{row['tokens_per_second']:,.0f} tokens/s")
    return ", ".join([f"step {row['step']}/{job['total_steps']}", *values])


def job_curve(job: Json, rows: Sequence[Json]) -> Curve | None:
    lines = []
    for (key, name), style in zip(_main_curves(job).items(), ("cyan", "magenta"), strict=True):
        if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
            lines.append(Line(name, style, points))
    return Curve(lines) if lines else None


def live_view(job: Json, rows: Sequence[Json]) -> RenderableType:
    """The curve, over a bar for whatever the job is doing now. A bar with no total pulses."""
    work = job["progress"] if job["status"] == "running" else None
    if work and work["phase"] != "training":
        bar = ProgressBar(work["total"], work["done"], width=30)
    else:
        bar = ProgressBar(job.get("total_steps"), job.get("step", 0), width=30)
    speed = next((row["tokens_per_second"] for row in reversed(rows) if row.get("tokens_per_second")), None)
    line = Table.grid(padding=(0, 1))
    line.add_row(status(job), bar, activity(job), Text(f"{speed:,.0f} tokens/s" if speed else "", "dim"))
    curve = rows and job_curve(job, rows)
    return Group("", curve, "", line) if curve else line


def _main_curves(job: Json) -> dict[str, str]:
    """With a grader the loss stays near zero and says little, so the reward is shown."""
    return _REWARD if method_named(job["method"]["type"]).takes_grader else _LOSS
