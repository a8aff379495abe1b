"""What a job would train on and what it would need, found without any weights."""

import os
from itertools import islice
from pathlib import Path
from typing import Any

from megatune_engine.data.dataset import Dataset, segments
from megatune_engine.data.examples import Example
from megatune_engine.data.label_balance import balance_warnings
from megatune_engine.errors import CapacityError
from megatune_engine.methods import algorithm_for
from megatune_engine.spec import JobSpec
from megatune_engine.system.machine import Machine, usable_cores
from megatune_engine.system.streams import compute_dtype
from megatune_engine.training.advice import plan_or_advise
from megatune_engine.training.prepare import prepare_job, with_stored_packing
from megatune_engine.training.sizing import Sizing

_SAMPLES = 5


def preview(spec: JobSpec, *, folder: Path, machine: Machine | None = None) -> dict[str, Any]:
    """A job that does not fit has no `memory`, and a warning that says why."""
    # This runs beside the API, so it starts no helper processes, and the tokenizer's threads get few cores.
    os.environ.setdefault("RAYON_NUM_THREADS", str(max(1, usable_cores() // 4)))
    machine = machine or Machine.detect(folder=folder)
    job = prepare_job(spec, compute_dtype(on_gpu=machine.has_gpu), folder, report=lambda report: None)
    algorithm = algorithm_for(spec.method)
    algorithm.check(job)
    if job.files.has_weights():
        job = with_stored_packing(job, lambda report: None)
    warnings = job.warnings + balance_warnings(job.training.summary, job.hyperparameters.own)
    memory, seconds = None, None
    try:
        planner, plan = plan_or_advise(Sizing.of_job(job), machine)
        seconds = round(algorithm.plan_precomputing(job, machine) + planner.time(plan).total_seconds)
        memory = planner.describe(plan)
        warnings += planner.warnings(plan)
    except CapacityError as error:
        warnings.append(str(error))
    counts = ("examples", "tokens", "trained_tokens", "truncated", "dropped")
    return {
        **{name: getattr(job.training.summary, name) for name in counts},
        "validation_examples": len(job.validation or ()),
        "steps": job.hyperparameters.max_steps,
        "memory": memory,
        "estimated_seconds": seconds,
        "warnings": warnings,
        "samples": [_sample(example, job.renderer.tokenizer) for example in _first(job.training)],
    }


def _sample(example: Example, tokenizer: Any) -> dict[str, Any]:
    label = {} if example.desirable is None else {"label": example.desirable}
    return {"segments": segments(example, tokenizer), **label}


def _first(dataset: Dataset) -> list[Example]:
    """The first examples of each file in turn, since files may differ in layout."""
    heads = [
        [example for _, example in islice(examples, _SAMPLES)]
        for _, examples in islice(dataset.by_file(), _SAMPLES)
    ]
    return [head[rank] for rank in range(_SAMPLES) for head in heads if rank < len(head)][:_SAMPLES]
