"""What a model would need on a machine, with neither data nor weights: the answer of `megatune plan`."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from megatune_engine.catalog import DEFAULT_METHOD
from megatune_engine.checkpoints.loading import packed_as_stored
from megatune_engine.models.hub import ModelFiles, locate
from megatune_engine.planning.hyperparameters import auto_max_seq_len, resolve
from megatune_engine.planning.lora_warnings import lora_warnings
from megatune_engine.planning.workload import PlanningInputs
from megatune_engine.spec import Hyperparameters, Method, ModelSource
from megatune_engine.system.machine import Machine
from megatune_engine.system.streams import compute_dtype
from megatune_engine.training.advice import plan_or_advise
from megatune_engine.training.prepare import skeleton_for
from megatune_engine.training.sizing import DataSizes, Sizing, download_bytes_beside

# What `plan_model` assumes where it is not told.
_TYPICAL_ROW, _TYPICAL_BATCH, _TYPICAL_EXAMPLES = 2048, 32, 10_000


def plan_model(
    model: ModelSource,
    *,
    machine: Machine,
    method: Method = DEFAULT_METHOD,
    hyperparameters: Hyperparameters = Hyperparameters(),  # noqa: B008 - frozen
    tokens_per_step: int | None = None,
    folder: Path | None = None,
) -> dict[str, Any]:
    """The plan for rows that all have `max_seq_len` tokens, with its warnings.

    `folder` is where the job would run. Without it the machine is another one, which has yet to download the model.
    """
    files = locate(model)
    sizing = size_model(files, machine, method, hyperparameters, tokens_per_step)
    download = download_bytes_beside(files, folder) if folder else files.download_bytes(cached_too=True)
    planner, plan = plan_or_advise(dataclasses.replace(sizing, download_bytes=download), machine)
    return planner.describe(plan) | {
        "warnings": lora_warnings(sizing.inputs.skeleton) + planner.warnings(plan)
    }


def size_model(
    files: ModelFiles,
    machine: Machine,
    method: Method,
    hyperparameters: Hyperparameters,
    tokens_per_step: int | None,
) -> Sizing:
    hyperparameters.check_for(method)
    skeleton = skeleton_for(files, method, hyperparameters.lora, compute_dtype(on_gpu=machine.has_gpu))
    if files.has_weights():
        skeleton = packed_as_stored(files, skeleton, lambda report: None)
    row = hyperparameters.max_seq_len or min(_TYPICAL_ROW, tokens_per_step or _TYPICAL_ROW)
    row = min(row, auto_max_seq_len(hyperparameters, files.config))
    batch_size = hyperparameters.batch_size or _TYPICAL_BATCH
    asked = dataclasses.replace(hyperparameters, max_seq_len=row, batch_size=batch_size, lora=skeleton.lora)
    resolved = resolve(asked, method, examples=_TYPICAL_EXAMPLES, parameters=skeleton.parameters)
    # Where the method samples replies, the data is only the prompt: the rest of the row, and at least an eighth.
    in_data = max(row - resolved.own.get("max_new_tokens", 0), math.ceil(row / 8))
    return Sizing(
        method=method,
        files=files,
        inputs=PlanningInputs(skeleton, resolved),
        data=DataSizes(mean_example=in_data, longest_example=in_data, longest_row=in_data),
        tokens_per_step=tokens_per_step and max(row, tokens_per_step) * in_data // row,
    )
