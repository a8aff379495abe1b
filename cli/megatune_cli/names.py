"""Finding the checkpoint or the training method that a name means."""

from megatune_cli.client import Client, Json, checkpoint_path, escaped, job_path
from megatune_cli.errors import InputError
from megatune_engine.catalog import DEFAULT_METHOD, METHODS, MethodDescription

_BEST = ":best"
ID_PREFIXES = ("ftjob-", "ftexport-", "ftckpt_")  # of the ids that stand for a trained model


def method_named(name: str) -> MethodDescription:
    """A newer service may have a method that this release lacks. Its jobs are shown as the default's are."""
    return METHODS.get(name, METHODS[DEFAULT_METHOD])


def newest_checkpoint(client: Client, job_id: str) -> Json:
    checkpoints = client.get(job_path(job_id, "checkpoints"), limit=1)["data"]
    if not checkpoints:
        raise InputError(f"{job_id} has no checkpoint. It is {client.get(job_path(job_id))['status']}.")
    return checkpoints[0]


def best_checkpoint(client: Client, job_id: str) -> Json | None:
    return next((each for each in client.items(job_path(job_id, "checkpoints")) if each.get("best")), None)


def checkpoint_id(client: Client, name: str, *, best: bool = False) -> str:
    """`name` is a job's id, perhaps with `:best`; an export's; a checkpoint's own; or an `ft:` name.

    With `best`, it is the best checkpoint of the job that `name` belongs to.
    """
    if name.startswith("ftjob-"):
        job_id = name.removesuffix(_BEST)
        if not best and job_id == name:
            return newest_checkpoint(client, job_id)["id"]
        if checkpoint := best_checkpoint(client, job_id):
            return checkpoint["id"]
        raise InputError(
            f"{job_id} has no checkpoint of a validated step, so none is the best. Train with --validation-split "
            "and --keep-best."
        )
    if best:
        return checkpoint_id(client, _checkpoint(client, name)["fine_tuning_job_id"], best=True)
    if name.startswith("ftexport-"):
        if (export := client.get(job_path(name)))["checkpoint_id"] is None:
            raise InputError(f"{name} has no checkpoint. It is {export['status']}.")
        return export["checkpoint_id"]
    if name.startswith("ft:"):
        return client.get(f"/models/{escaped(name)}")["checkpoint_id"]
    return name


def trained_model_name(client: Client, name: str) -> str:
    """The `ft:` name that the id of a job, an export or a checkpoint stands for. Any other name passes through."""
    return _checkpoint(client, name)["fine_tuned_model_checkpoint"] if name.startswith(ID_PREFIXES) else name


def _checkpoint(client: Client, name: str) -> Json:
    return client.get(checkpoint_path(checkpoint_id(client, name)))
