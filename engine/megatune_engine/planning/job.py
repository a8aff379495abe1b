"""A job made ready to train: its model found, its data tokenized, every `auto` settled. No weights yet."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

from megatune_engine.data.dataset import Dataset, prepare
from megatune_engine.data.rendering import Renderer
from megatune_engine.errors import DataError
from megatune_engine.layers.routers import temper_balancing
from megatune_engine.models.hub import ModelFiles, locate
from megatune_engine.models.skeleton import Skeleton, build_skeleton
from megatune_engine.planning.hyperparameters import ResolvedHyperparameters, auto_max_seq_len, settle
from megatune_engine.reports import Reporter
from megatune_engine.spec import DataFile, JobSpec, Lora, Method

_HEAVIEST_BALANCING = 0.02  # Mixtral's. GPT-OSS states 0.9


@dataclass(frozen=True)
class PreparedJob:
    spec: JobSpec
    hyperparameters: ResolvedHyperparameters
    files: ModelFiles
    skeleton: Skeleton
    renderer: Renderer
    training: Dataset
    validation: Dataset | None
    scratch: Path

    @property
    def warnings(self) -> list[str]:
        return [text for data in (self.training, self.validation) if data for text in data.summary.warnings]


def prepare_job(spec: JobSpec, dtype: torch.dtype, scratch: Path, report: Reporter) -> PreparedJob:
    scratch.mkdir(parents=True, exist_ok=True)
    files = locate(spec.model)
    skeleton = skeleton_for(files, spec.method, spec.hyperparameters.lora, dtype)
    renderer = Renderer(files.load_tokenizer())
    max_seq_len = auto_max_seq_len(spec.hyperparameters, files.config)

    def tokenize(file: DataFile, param: str) -> Dataset:
        try:
            return prepare(
                file,
                method=spec.method,
                columns=spec.columns,
                renderer=renderer,
                max_seq_len=max_seq_len,
                folder=scratch,
                report=report,
            )
        except DataError as error:
            error.param = error.param or param
            raise

    training = tokenize(spec.training_file, "training_file")
    validation = tokenize(spec.validation_file, "validation_file") if spec.validation_file else None
    asked = dataclasses.replace(spec.hyperparameters, max_seq_len=max_seq_len, lora=skeleton.lora)
    hyperparameters = settle(asked, spec.method, examples=len(training), parameters=skeleton.parameters)
    return PreparedJob(spec, hyperparameters, files, skeleton, renderer, training, validation, scratch)


def skeleton_for(files: ModelFiles, method: Method, lora: Lora | None, dtype: torch.dtype) -> Skeleton:
    skeleton = build_skeleton(
        files.config,
        dtype,
        lora=lora,
        adapter=files.source.adapter,
        scalar_head=method == "reward_model",
        trust_remote_code=files.source.trust_remote_code,
    )
    # The gradient of a preference or a reward can be faint, and the routers' would drown it.
    temper_balancing(skeleton.model, _HEAVIEST_BALANCING if method == "supervised" else 0.0)
    return skeleton
