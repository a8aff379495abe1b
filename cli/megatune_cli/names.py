"""Finding the checkpoint or the training method that a name means."""

from megatune_cli.client import Client, Json, escaped, job_path
from megatune_cli.errors import InputError
from megatune_engine.catalog import DEFAULT_METHOD, METHODS, MethodDescription


def method_named(name: str) -> MethodDescription:
    """A newer service may have a method that this release lacks. Its jobs are shown as the default's are."""
    return METHODS.get(name, METHODS[DEFAULT_METHOD])


def is_job_id(name: str) -> bool:
    return name.startswith("ftjob-")


def newest_checkpoint(client: Client, job_id: str) -> Json:
    checkpoints = client.get(job_path(job_id, "checkpoints"), limit=1)["data"]
    if not checkpoints:
        raise InputError(f"{job_id} has no checkpoint. It is {client.get(job_path(job_id))['status']}.")
    return checkpoints[0]


def checkpoint_id(client: Client, name: str) -> str:
    """`name` is a job's id, an `ft:` name or a checkpoint's own id."""
    if is_job_id(name):
        return newest_checkpoint(client, name)["id"]
    if name.startswith("ft:"):
        return client.get(f"/models/{escaped(name)}")["checkpoint_id"]
    return name
