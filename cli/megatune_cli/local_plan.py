"""Running the engine's planner in this process. It imports torch, so commands import it late."""

from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatune_cli.errors import InputError
from megatune_core.models.lookup import local_models
from megatune_core.settings import Settings, load_settings
from megatune_engine.spec import Hyperparameters, Method, ModelSource
from megatune_engine.system.machine import Machine
from megatune_engine.training.preview import plan_model

AMPLE_DISK = 10**15


def machine_with(*, gpu: int | None, host: int | None, disk: int | None) -> Machine:
    """This machine, with the given sizes in place of its own. Another machine's disk is ample unless given."""
    machine = Machine.detect(folder=load_settings().data_dir)
    if gpu is not None:
        machine = replace(machine, gpu_name="GPU" if gpu else None, gpu_bytes=gpu, disk_bytes=AMPLE_DISK)
    if host is not None:
        machine = replace(machine, host_bytes=host, disk_bytes=AMPLE_DISK)
    return machine if disk is None else replace(machine, disk_bytes=disk)


def plan(
    model: str, method: Method, given: dict[str, Any], tokens_per_step: int | None, machine: Machine
) -> dict[str, Any]:
    asked, source = _hyperparameters(given), _source(model, load_settings())
    return plan_model(
        source, method=method, hyperparameters=asked, tokens_per_step=tokens_per_step, machine=machine
    )


def _hyperparameters(given: dict[str, Any]) -> Hyperparameters:
    chosen = {key: value for key, value in given.items() if value != "auto"}
    try:
        return TypeAdapter(Hyperparameters).validate_python(chosen, extra="forbid")
    except ValidationError as error:
        problem = error.errors()[0]
        cause = "no such hyperparameter" if problem["type"].startswith("unexpected") else problem["msg"]
        raise InputError(f"{'.'.join(map(str, problem['loc']))}: {cause}.") from None


def _source(model: str, settings: Settings) -> ModelSource:
    if model.startswith("ft:"):
        raise InputError("Plan with the base model's name, or use `megatune preview`, which takes ft: names.")
    location = local_models(settings).get(model, model)
    return ModelSource(location=str(location), name=model, trust_remote_code=settings.trust_remote_code)
