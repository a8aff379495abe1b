"""A job from start to end: prepare, plan, load, and hand over to the loop."""

import dataclasses
import shutil
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import torch

from megatune_engine.catalog import METHODS
from megatune_engine.checkpoints.loading import load_weights
from megatune_engine.checkpoints.state import open_state
from megatune_engine.methods import algorithm_for
from megatune_engine.models.hub_errors import with_retries
from megatune_engine.planning.job import PreparedJob
from megatune_engine.reports import Message, Planned, Reporter
from megatune_engine.spec import JobSpec
from megatune_engine.store.host_store import HostStore
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.compiler import warming_up_compiler
from megatune_engine.system.machine import Machine, resolve_device
from megatune_engine.system.streams import compute_dtype, open_streams, use_expandable_segments
from megatune_engine.system.wording import duration, gigabytes
from megatune_engine.training.advice import plan_or_advise
from megatune_engine.training.loop import Loop, TrainerState, require_unused
from megatune_engine.training.prepare import prepare_job, with_stored_packing, with_untrained_tokens
from megatune_engine.training.resuming import check_resume, continued, take_fingerprint
from megatune_engine.training.sizing import Sizing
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
    use_expandable_segments()
    machine = Machine.detect(device, folder).within(host_bytes, cores)
    device = resolve_device(device)
    if machine.gpu_problem:
        report(Message(f"Training on the CPU. {machine.gpu_problem}", "warn"))
    torch.set_num_threads(min(torch.get_num_threads(), machine.cores))
    checkpoint = open_state(resume_from) if resume_from else None
    saved = checkpoint.progress if checkpoint else {}
    require_unused(folder, saved.get("step", 0))
    spec = continued(spec, saved) if checkpoint else spec
    started_at = saved.get("started_at") or datetime.now().astimezone().isoformat()

    dtype = compute_dtype(on_gpu=machine.has_gpu)
    scratch, now = folder / "scratch", datetime.fromisoformat(started_at)
    job = with_retries(lambda: prepare_job(spec, dtype, scratch, report, now, cores=machine.cores), report)
    algorithm = algorithm_for(spec.method)
    with_retries(lambda: algorithm.check(job), report)
    for warning in job.warnings:
        report(Message(warning, "warn"))
    if spec.validation_split and job.validation:
        counts = f"{len(job.validation):,} rows are held out, and an epoch has {len(job.training):,} examples"
        report(Message(f"With validation_split {spec.validation_split:g}, {counts}."))
    algorithm.preflight(job, report)
    if not checkpoint:  # what cannot fit is refused before anything is downloaded
        algorithm.plan_precomputing(job, machine)
    sizing = Sizing.of_job(job)
    untrained: Untrained = {}
    if job.skeleton.lora:
        plan_or_advise(sizing, machine)  # likewise
        # A resumed job finds them too, since its reference model must start from the same rows.
        if job.skeleton.token_ids or not checkpoint:
            untrained = find_untrained_tokens(job, report)
            job = with_untrained_tokens(job, untrained, dtype, report)
        job = with_stored_packing(job, report)
        # The machine's free disk is from before the download.
        sizing = dataclasses.replace(Sizing.of_job(job), download_bytes=sizing.download_bytes)
    planning = _Planning(job, sizing, machine, report)
    plan = planning.plan

    fingerprint = take_fingerprint(job, report) if checkpoint or job.hyperparameters.resumable else {}
    state = TrainerState(plan.layout, job.training.summary.sha256, started_at, fingerprint)
    kept = checkpoint.attachments if checkpoint and check_resume(job, fingerprint, saved, report) else {}
    # Copies, since the checkpoint may be deleted while the job goes on.
    attachments = {name: Path(shutil.copy(path, job.scratch)) for name, path in kept.items()}
    algorithm.precompute(job, machine, device, report, attachments)

    store = HostStore(job.skeleton, plan.layout, job.scratch if plan.state_on_disk else None)
    with warming_up_compiler(plan.step.compiled):
        load_weights(job.files, job.skeleton, store, seed=spec.seed, report=report)
    set_rows_apart(untrained, job.skeleton, store, spec.seed)
    streams = open_streams(device, report)
    with Engine(
        job.skeleton,
        store,
        streams,
        plan.step,
        seed=spec.seed,
        report=report,
        shrink=planning.shrink,
        without_compiler=planning.without_compiler,
        dropout=METHODS[spec.method].dropout,
        cores=machine.cores,
    ) as engine:
        loop = Loop(algorithm(job, engine, report, attachments), state, folder)
        if checkpoint:
            loop.resume(checkpoint)
        return loop.run(should_stop)


class _Planning:
    """Holds the plan in force, and tells the user whenever it changes."""

    def __init__(self, job: PreparedJob, sizing: Sizing, machine: Machine, report: Reporter) -> None:
        self._job, self._report = job, report
        self._planner, self.plan = plan_or_advise(sizing, machine)
        self._announce()
        for warning in self._planner.warnings(self.plan):
            report(Message(warning, "warn"))

    def shrink(self, _: StepPlan) -> StepPlan:
        self.plan = self._planner.shrink(self.plan)
        self._report(Message("The GPU ran out of memory. The step is repeated under a smaller plan.", "warn"))
        self._announce()
        return self.plan.step

    def without_compiler(self, _: StepPlan) -> StepPlan:
        self.plan = self._planner.without_compiler(self.plan)
        self._announce()
        return self.plan.step

    def _announce(self) -> None:
        job, plan, memory = self._job, self.plan, self._planner.describe(self.plan)
        resolved = dataclasses.replace(job.hyperparameters, optimizer_state=plan.layout)
        self._report(Planned(resolved.as_hyperparameters(), resolved.max_steps, job.files.revision, memory))
        choices = [
            f"{plan.layout} optimizer state {'on disk' if plan.state_on_disk else 'in RAM'}",
            f"micro-batches of {plan.step.micro_batch_tokens:,} tokens",
            f"{gigabytes(memory['host_bytes'])} of host memory",
        ]
        if memory["packed_as"]:
            choices.append(f"frozen weights packed as {memory['packed_as']}")
        if plan.step.expert_group:
            choices.append(f"experts in groups of {plan.step.expert_group}")
        if plan.gpu:
            spilled = gigabytes(plan.host["activations"]) + " of" if "activations" in plan.host else "no"
            choices += [
                f"{gigabytes(memory['gpu_bytes'])} of GPU memory",
                f"{plan.step.cached_units} units cached there",
                f"{spilled} activations spilled",
            ]
        text = f"Training {resolved.max_steps:,} steps on {memory['device']}: {', '.join(choices)}."
        estimate = duration(self._planner.time(plan).total_seconds)
        self._report(Message(f"{text} All of them should take about {estimate}.", data=memory))
