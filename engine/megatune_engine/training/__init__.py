"""A job from start to end: prepare, plan, load, and hand over to the loop."""

import dataclasses
import shutil
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from megatune_engine.catalog import METHODS
from megatune_engine.checkpoints.loading import load_weights
from megatune_engine.checkpoints.state import open_state
from megatune_engine.methods import algorithm_for
from megatune_engine.models.hub_errors import with_retries
from megatune_engine.planning.job import PreparedJob
from megatune_engine.reports import Message, Reporter
from megatune_engine.spec import JobSpec
from megatune_engine.store.host_store import HostStore
from megatune_engine.streaming.engine import Engine
from megatune_engine.system.compiler import warming_up_compiler
from megatune_engine.system.devices import resolve_device
from megatune_engine.system.streams import compute_dtype, open_streams
from megatune_engine.training.advice import plan_or_advise
from megatune_engine.training.current_plan import CurrentPlan
from megatune_engine.training.loop import Loop, TrainerState, require_unused
from megatune_engine.training.machine_setup import set_up_machine
from megatune_engine.training.prepare import prepare_job, with_stored_packing, with_untrained_tokens
from megatune_engine.training.resuming import check_resume, pinned_to_checkpoint, take_fingerprint
from megatune_engine.training.sizing import Sizing, teacher_download_bytes
from megatune_engine.training.untrained_tokens import Untrained, find_untrained_tokens, set_rows_apart


def train(
    spec: JobSpec,
    *,
    folder: Path,
    report: Reporter = lambda report: None,
    device: str = "auto",
    resume_from: Path | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    host_bytes: int | None = None,
    cores: int | None = None,
) -> bool:
    """Train, saving checkpoints as `folder/step-NNNNNN`. Returns False if `should_stop` ended it early.

    `resume_from` is such a checkpoint of the same job. The job plans for no more than `host_bytes` of RAM and
    `cores`, which is how several share a host.

    If the disk is full, a periodic checkpoint is skipped, and the last one waits for room.
    """
    machine = set_up_machine(device, folder, report, activity="Training", host_bytes=host_bytes, cores=cores)
    device, dtype = resolve_device(device), compute_dtype(on_gpu=machine.has_gpu)
    checkpoint = open_state(resume_from) if resume_from else None
    saved = checkpoint.progress if checkpoint else {}
    require_unused(folder, saved.get("step", 0))
    spec = pinned_to_checkpoint(spec, saved) if checkpoint else spec
    started_at = saved.get("started_at") or datetime.now().astimezone().isoformat()

    # Whatever can be refused is refused before any weights are downloaded.
    scratch, now = folder / "scratch", datetime.fromisoformat(started_at)
    job = with_retries(lambda: prepare_job(spec, dtype, scratch, report, now, cores=machine.cores), report)
    algorithm = algorithm_for(spec.method)
    with_retries(lambda: algorithm.check(job), report)
    _report_preparation(job, report)
    algorithm.preflight(job, report)
    if not checkpoint:
        algorithm.plan_precomputing(job, machine)
    # A checkpoint holds the teacher's distributions, so a resumed job does not download the teacher.
    sizing = Sizing.of_job(job, downloads_teacher=not checkpoint)
    untrained: Untrained = {}
    if job.skeleton.lora:
        plan_or_advise(sizing, machine)  # the next steps read weights, and may change the plan a little
        # A resumed job looks for them too, since its reference model must start from the same rows.
        if job.skeleton.token_ids or not checkpoint:
            untrained = find_untrained_tokens(job, report)
            job = with_untrained_tokens(job, untrained, dtype, report)
        job = with_stored_packing(job, report)
        # `machine` was measured before the download, so that still counts against its disk.
        sizing = dataclasses.replace(Sizing.of_job(job), download_bytes=sizing.download_bytes)
    current = CurrentPlan(job, sizing, machine, report)
    plan = current.plan

    fingerprint = take_fingerprint(job, report) if checkpoint or job.hyperparameters.resumable else {}
    state = TrainerState(plan.layout, job.training.summary.sha256, started_at, fingerprint)
    attachments: dict[str, Path] = {}
    if checkpoint and check_resume(job, fingerprint, saved, report):
        # Copies, since the checkpoint may be deleted while the job goes on.
        for name, path in checkpoint.attachments.items():
            attachments[name] = Path(shutil.copy(path, job.scratch))
    elif checkpoint and spec.teacher:  # the job has changed, so the teacher is needed after all
        download = sizing.download_bytes + teacher_download_bytes(job)
        plan_or_advise(dataclasses.replace(sizing, download_bytes=download), machine)
    algorithm.precompute(job, machine, device, report, attachments)

    store = HostStore(job.skeleton, plan.layout, job.scratch if plan.state_on_disk else None)
    with warming_up_compiler(plan.step.compiled):
        load_weights(job.files, job.skeleton, store, seed=spec.seed, report=report)
    set_rows_apart(untrained, job.skeleton, store, spec.seed)
    with Engine(
        job.skeleton,
        store,
        open_streams(device, report),
        plan.step,
        seed=spec.seed,
        report=report,
        shrink=current.shrink,
        without_compiler=current.without_compiler,
        dropout=METHODS[spec.method].dropout,
        cores=machine.cores,
    ) as engine:
        loop = Loop(algorithm(job, engine, report, attachments), state, folder)
        if checkpoint:
            loop.resume(checkpoint)
        return loop.run(should_stop)


def _report_preparation(job: PreparedJob, report: Reporter) -> None:
    for warning in job.warnings:
        report(Message(warning, "warn"))
    if (split := job.spec.validation_split) and job.validation:
        counts = f"{len(job.validation):,} rows are held out, and an epoch has {len(job.training):,} examples"
        report(Message(f"With validation_split {split:g}, {counts}."))
