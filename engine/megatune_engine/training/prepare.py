"""From a job's spec to a `PreparedJob`."""

import dataclasses
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatune_engine.catalog import METHODS
from megatune_engine.checkpoints.loading import packed_as_stored
from megatune_engine.data.corpus import CorpusFile, read_corpus
from megatune_engine.data.dataset import whole_dataset
from megatune_engine.data.mixture import mix
from megatune_engine.data.rendering import Renderer
from megatune_engine.errors import ConfigError
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.hub import ModelFiles, locate
from megatune_engine.models.skeleton import Skeleton, build_skeleton
from megatune_engine.models.token_rows import can_train_tokens
from megatune_engine.planning.hyperparameters import auto_max_seq_len, resolve
from megatune_engine.planning.job import PreparedJob
from megatune_engine.reports import Message, Reporter
from megatune_engine.spec import JobSpec, Lora, Method
from megatune_engine.training.untrained_tokens import Untrained
from megatune_engine.training.vocabulary import customized, vocabulary_warnings

_DEFAULTS_WITH_AN_ENVIRONMENT: dict[str, Any] = {"max_turns": 4}


def prepare_job(
    spec: JobSpec,
    dtype: torch.dtype,
    scratch: Path,
    report: Reporter,
    now: datetime | None = None,
    *,
    cores: int = 1,
    sampled: bool = False,
) -> PreparedJob:
    """`now` is the date for a chat template that prints one. A large file is tokenized on `cores`.

    A job that is `sampled` holds only some of its examples. It can be checked, but not trained.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    files, renderer = customized(locate(spec.model), spec, now)
    skeleton = skeleton_for(
        files, spec.method, spec.hyperparameters.lora, dtype, _trained_tokens(spec, files, renderer)
    )
    max_seq_len = auto_max_seq_len(spec.hyperparameters, files.config)
    read = partial(
        read_corpus,
        method=spec.method,
        renderer=renderer,
        max_seq_len=max_seq_len,
        folder=scratch,
        report=report,
        cores=cores,
        sampled=sampled,
    )
    repeats = [entry.repeat for entry in spec.training_files] or [1]
    training, validation = mix(read(_training_files(spec)), repeats, spec.validation_split, spec.seed)
    warnings = [*vocabulary_warnings(files, spec, renderer), *training.summary.warnings]
    if spec.validation_file:
        validation = whole_dataset(read([CorpusFile(spec.validation_file, spec.columns, "validation_file")]))
        warnings += validation.summary.warnings
    asked = dataclasses.replace(
        spec.hyperparameters, max_seq_len=max_seq_len, lora=_lora_of(skeleton, renderer)
    )
    if spec.environment and vars(asked)["max_turns"] is None:
        asked = dataclasses.replace(asked, **_DEFAULTS_WITH_AN_ENVIRONMENT)
    examples = len(training) + training.summary.passed_over
    hyperparameters = resolve(asked, spec.method, examples=examples, parameters=skeleton.parameters)
    return PreparedJob(
        spec, hyperparameters, files, skeleton, renderer, training, validation, scratch, tuple(warnings)
    )


def _training_files(spec: JobSpec) -> list[CorpusFile]:
    if spec.training_file:
        return [CorpusFile(spec.training_file, spec.columns, "training_file")]
    return [
        CorpusFile(
            entry.file, spec.columns if entry.columns is None else entry.columns, f"training_files[{index}]"
        )
        for index, entry in enumerate(spec.training_files)
    ]


def _trained_tokens(spec: JobSpec, files: ModelFiles, renderer: Renderer) -> list[int]:
    """The rows that LoRA trains. New tokens are always among them, since only the adapter can hold theirs."""
    if not (lora := spec.hyperparameters.lora):
        return []
    named = [_token_id(renderer, text) for text in lora.train_tokens or ()]
    return named + [token.id for token in files.new_tokens]


def with_untrained_tokens(
    job: PreparedJob, untrained: Untrained, dtype: torch.dtype, report: Reporter
) -> PreparedJob:
    """`job`, changed to train the rows of the `untrained` tokens too. If it cannot or may not, it only warns."""
    lora, skeleton = job.spec.hyperparameters.lora, job.skeleton
    assert lora
    if not (found := sorted(set().union(*untrained.values()).difference(skeleton.token_ids))):
        return job
    names = ", ".join(job.renderer.tokenizer.convert_ids_to_tokens(found))
    finding = f"The data needs {names}, on which this model was never trained."
    if lora.train_tokens is not None or not can_train_tokens(skeleton.model):
        advice = "Train every weight" if lora.train_tokens is None else "Add them to lora.train_tokens"
        text = f"{finding} LoRA alone cannot learn such tokens, so replies may never end. {advice}."
        report(Message(text, "warn"))
        return job
    advice = "" if lora.merge else " vLLM and SGLang cannot use such an adapter: for them, set lora.merge."
    report(Message(f"{finding} Their embedding and head rows train too (lora.train_tokens).{advice}", "warn"))
    skeleton = skeleton_for(job.files, job.spec.method, lora, dtype, [*skeleton.token_ids, *found])
    resolved = dataclasses.replace(job.hyperparameters, lora=_lora_of(skeleton, job.renderer))
    return dataclasses.replace(job, skeleton=skeleton, hyperparameters=resolved)


def with_stored_packing(job: PreparedJob, report: Reporter) -> PreparedJob:
    """`job`, with each tensor packed as the weight files have it, where `skeleton_for` went by the config."""
    return dataclasses.replace(job, skeleton=packed_as_stored(job.files, job.skeleton, report))


def skeleton_for(
    files: ModelFiles, method: Method, lora: Lora | None, dtype: torch.dtype, token_ids: Sequence[int] = ()
) -> Skeleton:
    """Until its weights are at hand, a quantized model is packed as its config suggests."""
    skeleton = build_skeleton(
        files.config,
        dtype,
        lora=lora,
        token_ids=token_ids,
        adapter=files.source.adapter,
        scalar_head=METHODS[method].head == "scalar",
        trust_remote_code=files.source.trust_remote_code,
        max_router_loss_weight=METHODS[method].max_router_loss_weight,
    )
    return with_packing(skeleton)


def _token_id(renderer: Renderer, text: str) -> int:
    """`text` is a token as the vocabulary spells it, or text that is one token."""
    tokenizer = renderer.tokenizer
    known = tokenizer.convert_tokens_to_ids(text)
    if known is not None and tokenizer.convert_ids_to_tokens(known) == text:
        return int(known)
    if len(tokens := renderer.encoder.encode(text)) != 1:
        raise ConfigError(
            f"lora.train_tokens holds {text!r}, which is {len(tokens)} tokens of this model, not one.",
            param="lora.train_tokens",
        )
    return tokens[0]


def _lora_of(skeleton: Skeleton, renderer: Renderer) -> Lora | None:
    tokens = renderer.tokenizer.convert_ids_to_tokens(list(skeleton.token_ids))
    return skeleton.lora and dataclasses.replace(skeleton.lora, train_tokens=tuple(tokens))
