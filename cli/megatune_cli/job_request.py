"""From a job as the user wrote it to the API's request: its data is found and sent, and its folders are named."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from megatune_cli.client import Client, Json, without_nulls
from megatune_cli.data.sources import find_source
from megatune_cli.errors import InputError
from megatune_cli.job_file import JobFile, TrainingData
from megatune_cli.local_models import model_name, with_model_names
from megatune_cli.uploads import uploading
from megatune_engine.spec import MAX_FILES


@dataclass(frozen=True)
class JobData:
    training: list[tuple[Path, TrainingData]]  # each shard, with the entry that it came from
    validation: list[Path]  # shards


def find_data(job: JobFile) -> JobData:
    """The job's data as local files. It needs no service, so a wrong name is reported before one is started."""
    training: list[tuple[Path, TrainingData]] = []
    validation: list[Path] = []
    for entry in job.training_files:
        source = find_source(entry.file)
        splits = {"training": source.choose("train")}
        held_out = source.split_for("validation")
        if held_out and held_out != splits["training"] and _takes_validation_of(job, entry):
            splits["validating"] = held_out
        if len(training) + len(source.splits[splits["training"]]) > MAX_FILES:
            raise InputError(f"With {entry.file}, the job has over {MAX_FILES:,} files. Join some of them.")
        files = source.fetch(**splits)
        training += [(path, entry) for path in files["training"]]
        validation = files.get("validating", [])
    if job.validation_file:
        source = find_source(job.validation_file)
        validation = source.fetch(validating=source.choose("validation", "test"))["validating"]
    return JobData(training, validation)


@contextmanager
def job_request(client: Client, job: JobFile, data: JobData, *, keep: bool) -> Iterator[Json]:
    """Uploads `data` and yields the request. `uploading` explains `keep`, and what a failure deletes."""
    assert job.model is not None
    grader = job.grader and with_model_names(client, job.grader)
    teacher = job.teacher and model_name(client, job.teacher)
    request = replace(job, model=model_name(client, job.model), grader=grader, teacher=teacher).request()
    with uploading(client, job.encoding, keep=keep) as uploader:
        entries = [_entry(uploader.send([path]), entry) for path, entry in data.training]
        if len(entries) == 1 and isinstance(entries[0], str):
            request["training_file"] = entries[0]
        else:
            request["training_files"] = entries
        if data.validation:
            request["validation_file"] = uploader.send(data.validation)
        uploader.wait_until_checked()
        yield request


def _takes_validation_of(job: JobFile, entry: TrainingData) -> bool:
    """Whether the job validates on the `validation` split of this training source.

    Not if it has several sources, since one's split would not represent them all. Nor if the source has its own
    columns, since a validation file is read with the job's.
    """
    has_own = job.validation_file or job.validation_split is not None
    return not has_own and len(job.training_files) == 1 and entry.columns is None


def _entry(file_id: str, entry: TrainingData) -> str | Json:
    given = without_nulls({"repeat": entry.repeat, "columns": entry.columns})
    return {"file": file_id, **given} if given else file_id
