"""What can be known about a job with no GPU and no weights, so that it is refused before it queues."""

from contextlib import suppress
from pathlib import Path

from megatune_engine.methods import algorithm_for
from megatune_engine.models.hub_errors import NotCachedError
from megatune_engine.spec import JobSpec
from megatune_engine.system.streams import compute_dtype
from megatune_engine.training.prepare import prepare_job


def precheck(spec: JobSpec, folder: Path) -> None:
    """Raises what `train` would raise while it prepares. Of a long file, only a sample is rendered."""
    with suppress(NotCachedError):
        job = prepare_job(spec, compute_dtype(on_gpu=True), folder, report=lambda report: None, sampled=True)
        algorithm_for(spec.method).check(job)
