"""Running the engine's planner in this process. It imports torch, so commands import it late."""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from megatune_cli.errors import InputError
from megatune_cli.local_models import folder_at, is_path
from megatune_cli.names import ID_PREFIXES
from megatune_core.models import adapters, lookup
from megatune_core.models.folders import adapter_config_in
from megatune_core.settings import Settings, load_settings
from megatune_engine.spec import Hyperparameters, Method, ModelSource
from megatune_engine.system.cards import card_named
from megatune_engine.system.machine import Machine
from megatune_engine.training.model_plan import plan_model

AMPLE_DISK = 10**15
_USUAL_CORES = 16


def machine_with(*, card: str | None, gpu: int | None, host: int | None, disk: int | None) -> Machine:
    """This machine, with the given parts in place of its own. Another machine's disk is ample unless given."""
    known = card_named(card) if card else None
    machine = Machine.detect(folder=load_settings().data_dir)
    if known or gpu is not None:
        # This may be a laptop, so assume the cores and the disk that a GPU server usually has.
        machine = replace(machine, disk_bytes=AMPLE_DISK, cores=max(machine.cores, _USUAL_CORES))
    if known:
        size, unified = gpu or known.gigabytes * 10**9, known.unified_memory
        machine = replace(
            machine, gpu_name=known.name, gpu_bytes=size, rates=known.rates, unified_memory=unified
        )
        if unified:
            host = host or size
            machine = replace(machine, gpu_bytes=host)
    elif gpu is not None:
        machine = replace(
            machine, gpu_name="GPU" if gpu else None, gpu_bytes=gpu, rates=None, unified_memory=False
        )
    if host is not None:
        machine = replace(machine, host_bytes=host, disk_bytes=AMPLE_DISK)
    return machine if disk is None else replace(machine, disk_bytes=disk)


def plan(
    model: str,
    method: Method,
    given: dict[str, Any],
    tokens_per_step: int | None,
    machine: Machine,
    *,
    is_another: bool,
) -> dict[str, Any]:
    settings = load_settings()
    return plan_model(
        _source(model, settings),
        method=method,
        hyperparameters=_hyperparameters(given),
        tokens_per_step=tokens_per_step,
        machine=machine,
        folder=None if is_another else settings.data_dir,
    )


def _hyperparameters(given: dict[str, Any]) -> Hyperparameters:
    try:
        return TypeAdapter(Hyperparameters).validate_python(_without_auto(given), extra="forbid")
    except ValidationError as error:
        problem = error.errors()[0]
        cause = "no such hyperparameter" if problem["type"].startswith("unexpected") else problem["msg"]
        raise InputError(f"{'.'.join(map(str, problem['loc']))}: {cause}.") from None


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """The API takes "auto" or null for a setting's default, in `lora` too. The engine wants it left out."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value not in ("auto", None)
    }


def _source(model: str, settings: Settings) -> ModelSource:
    resolve = partial(_resolve, settings)
    if not is_path(model):
        return lookup.source_of(adapters.find(model, resolve, settings), settings, _refuse_trained)
    folder = folder_at(model)
    if (config := adapter_config_in(folder)) is None:
        return ModelSource(location=str(folder), name=model, trust_remote_code=settings.trust_remote_code)
    base = lookup.source_of(adapters.base_of(model, config, resolve, settings), settings, _refuse_trained)
    return replace(base, adapter=folder, adapter_name=model)


def _resolve(settings: Settings, name: str) -> lookup.ModelRef:
    if name.startswith(("ft:", *ID_PREFIXES)):
        _refuse_trained(name)
    return lookup.resolve_untrained(settings, name)


def _refuse_trained(name: str) -> NoReturn:
    raise InputError(
        f"Only the service knows {name}. Plan with its base model's name, or use `megatune preview`."
    )
