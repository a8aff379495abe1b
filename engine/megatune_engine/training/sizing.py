"""Describes a job, or a model alone, to the planner."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import constants

from megatune_engine.catalog import METHODS
from megatune_engine.methods import algorithm_for
from megatune_engine.methods.replies import SAMPLE_TOKENS
from megatune_engine.models.hub import ModelFiles, locate
from megatune_engine.planning.job import PreparedJob
from megatune_engine.planning.planner import Planner
from megatune_engine.planning.workload import Generation, PlanningInputs, Workload
from megatune_engine.spec import Method
from megatune_engine.system.disk_space import nearest_existing
from megatune_engine.system.machine import Machine

_SAMPLE = 1000  # examples that are read to estimate the prompts' lengths


@dataclass(frozen=True, kw_only=True)
class DataSizes:
    """The lengths of a job's data, in tokens."""

    mean_example: float
    longest_example: int
    longest_row: int
    rows_an_example: int = 1
    trained_share: float = 1.0
    validation: int = 0
    long_prompt: int = 0  # the 90th percentile of the prompts' lengths
    has_documents: bool = False  # which are split into more rows, and never cut

    def cut_to(self, max_seq_len: int) -> Self:
        most = self.longest_example if self.has_documents else self.rows_an_example * max_seq_len
        return dataclasses.replace(
            self,
            mean_example=min(self.mean_example, most),
            longest_example=min(self.longest_example, most),
            longest_row=min(self.longest_row, max_seq_len),
        )


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """All that the planner needs to know of a job. `advice` plans changed copies of it."""

    method: Method
    files: ModelFiles
    inputs: PlanningInputs
    data: DataSizes
    download_bytes: int = 0
    tokens_per_step: int | None = None  # in place of what the batch size and the data come to

    @classmethod
    def of_job(cls, job: PreparedJob, *, downloads_teacher: bool = True) -> Self:
        summary = job.training.summary
        stride = math.ceil(summary.examples / _SAMPLE)
        sample = [job.training[index] for index in range(0, summary.examples, stride)]
        firsts = (example.rows[0] for example in sample)
        prompts = [int(row.trained.argmax()) if row.trained.any() else len(row) for row in firsts]
        data = DataSizes(
            mean_example=summary.tokens / summary.examples,
            longest_example=summary.longest_example,
            longest_row=job.longest_row,
            rows_an_example=max(len(example.rows) for example in sample),
            long_prompt=sorted(prompts)[len(prompts) * 9 // 10],
            has_documents=min(prompts) <= 1,
            trained_share=summary.trained_tokens / summary.tokens,
            validation=job.validation.summary.tokens if job.validation else 0,
        )
        batch_size = min(job.hyperparameters.batch_size, summary.examples)
        settings = dataclasses.replace(job.hyperparameters, batch_size=batch_size)
        inputs = PlanningInputs(job.skeleton, settings, job.spec.grader_models.values())
        graders = set(job.spec.grader_models.values()) - {job.spec.model}
        download = sum(
            download_bytes_beside(files, job.scratch) for files in (job.files, *map(locate, graders))
        )
        if downloads_teacher:
            download += teacher_download_bytes(job)
        return cls(method=job.spec.method, files=job.files, inputs=inputs, data=data, download_bytes=download)

    @property
    def workload(self) -> Workload:
        settings, data = self.inputs.hyperparameters, self.data
        # Memory is planned for a heavy step. In a still heavier one, the extra activations spill to the host.
        heavy = math.ceil(1.1 * data.mean_example * (settings.batch_size - 1)) + data.longest_example
        mean_row = math.ceil(data.mean_example / data.rows_an_example)
        samples = settings.eval_samples if data.validation and METHODS[self.method].head == "logits" else 0
        replies = Generation(
            prompts=samples, prompt_length=mean_row, replies=samples, reply_length=SAMPLE_TOKENS
        )
        workload = Workload(
            tokens_per_step=self.tokens_per_step or min(heavy, settings.batch_size * data.longest_example),
            longest_row=data.longest_row,
            steps=settings.max_steps,
            layout=settings.optimizer_state,
            resumable=settings.resumable,
            merge=bool(settings.lora and settings.lora.merge),
            download_bytes=self.download_bytes,
            mean_tokens=self.tokens_per_step or math.ceil(settings.batch_size * data.mean_example),
            mean_row=mean_row,
            trained_share=data.trained_share,
            scored_tokens=data.validation * (1 + math.ceil(settings.max_steps / settings.eval_interval)),
            sample_replies=replies if samples else None,
        )
        return algorithm_for(self.method).adjust_workload(workload, self.inputs)

    def planner(self, machine: Machine) -> Planner:
        return Planner(self.inputs.skeleton, self.workload, machine)


def teacher_download_bytes(job: PreparedJob) -> int:
    if job.spec.teacher is None or job.spec.teacher == job.spec.model:
        return 0
    return download_bytes_beside(locate(job.spec.teacher), job.scratch)


def download_bytes_beside(files: ModelFiles, folder: Path) -> int:
    """What is left to download, if that will land on the disk of `folder`."""
    disks = {nearest_existing(path).stat().st_dev for path in (Path(constants.HF_HUB_CACHE), folder)}
    return files.download_bytes() if len(disks) == 1 else 0
