"""Whether a checkpoint belongs to the job that is to resume from it.

A checkpoint holds only what training changed. All else comes from the model's files and the data once more, and may
have changed meanwhile. So a checkpoint also keeps a fingerprint of it.
"""

import dataclasses
import hashlib
import json
from typing import Any

from megatune_engine.data.dataset import Dataset
from megatune_engine.errors import CheckpointError
from megatune_engine.models.adapter import WEIGHTS_NAME
from megatune_engine.models.checksums import weight_sums
from megatune_engine.models.json_files import read_json
from megatune_engine.planning.job import PreparedJob
from megatune_engine.reports import Message, Reporter
from megatune_engine.spec import JobSpec

Fingerprint = dict[str, Any]  # JSON, and part of the checkpoint format

# A change to one of these is refused: they decide which examples a step gets, or what the saved tensors mean.
_FIXED = (
    "method", "loss", "seed", "columns", "batch_size", "max_seq_len",
    "lora.rank", "lora.alpha", "lora.target_modules", "lora.train_tokens", "lora.base_precision", "lora.experts",
)  # fmt: skip
# These are not in the fingerprint. They do not change a step, and `optimizer_state` is taken from the checkpoint.
_FREE = (
    "eval_interval", "eval_samples", "keep_best", "early_stopping_patience",
    "checkpoint_interval", "resumable", "optimizer_state", "lora.merge",
)  # fmt: skip


def take_fingerprint(job: PreparedJob, report: Reporter) -> Fingerprint:
    files, tokenizer = job.files, job.renderer.tokenizer
    adapters = [files.source.adapter / WEIGHTS_NAME] if files.source.adapter else []
    return {
        "settings": _settings_of(job),
        "options": _options_of(job.spec),
        "weights": _digest(weight_sums([*files.weight_files(report), *adapters], report)),
        "config": _digest(read_json(files.folder / "config.json") | {"transformers_version": None}),
        "tokenizer": _digest([tokenizer.get_vocab(), tokenizer.chat_template]),
        "training_tokens": _tokens_digest(job.training),
        "validation_tokens": _tokens_digest(job.validation) if job.validation else None,
    }


def pinned_to_checkpoint(spec: JobSpec, progress: dict[str, Any]) -> JobSpec:
    """`spec` with the checkpoint's state layout, and with its values for each `auto` that must not change."""
    saved, asked = progress.get("fingerprint", {}).get("settings", {}), spec.hyperparameters
    lora = asked.lora
    if lora and lora.train_tokens is None:
        lora = dataclasses.replace(lora, train_tokens=tuple(saved.get("lora.train_tokens", ())))
    pinned = dataclasses.replace(
        asked,
        optimizer_state=progress["layout"],
        batch_size=asked.batch_size or saved.get("batch_size"),
        max_seq_len=asked.max_seq_len or saved.get("max_seq_len"),
        lora=lora,
    )
    return dataclasses.replace(spec, hyperparameters=pinned)


def check_resume(job: PreparedJob, now: Fingerprint, progress: dict[str, Any], report: Reporter) -> bool:
    """Refuses a job that is not the checkpoint's own, and tells of any change that it can go on with.

    Returns True if nothing changed. Only then are the checkpoint's attachments, such as DPO's reference, still valid.
    """
    if progress["data_sha256"] != job.training.summary.sha256:
        raise CheckpointError(
            "This checkpoint was trained on other files, or on these in another order, so it cannot be resumed."
            if job.spec.training_files
            else "This checkpoint was trained on another file, so it cannot be resumed on this one."
        )
    saved = progress.get("fingerprint") or {}
    _check_options(saved.get("options", {}), now["options"])
    if not saved:
        report(
            Message("This checkpoint is from an earlier release, so only its training file can be checked.")
        )
        return False

    # A setting that the checkpoint does not know came with a later release, and has its default.
    before, after = saved["settings"], now["settings"]
    if before["lora.rank"]:
        before = {"lora.base_precision": "auto", "lora.experts": False} | before
    if before["method"] == "dpo":
        before = {"loss": "sigmoid", "sft_weight": 0.0} | before
    changed = {name: value for name, value in before.items() if after.get(name) != value}
    if fixed := next((name for name in _FIXED if name in changed), None):
        raise _cannot_change(fixed, before[fixed], after.get(fixed))
    _check_model(job.files.name, saved, now)

    changes = [
        f"{name} was {_shown(value)} and is {_shown(after.get(name))}" for name, value in changed.items()
    ]
    if saved["training_tokens"] != now["training_tokens"]:
        changes.append("the training file gives other tokens than it did, as it may after an upgrade")
    if saved["validation_tokens"] != now["validation_tokens"]:
        changes.append("the validation data is not the same")
    if changes:
        text = (
            f"The job has changed since its checkpoint, and goes on with these changes: {'; '.join(changes)}."
        )
        report(Message(text, "warn"))
    return not changes


def _check_options(before: dict[str, Any], after: dict[str, Any]) -> None:
    for name in before | after:
        if before.get(name) != after.get(name):
            default = 1 if name.endswith(".repeat") else None
            raise _cannot_change(name, before.get(name, default), after.get(name, default))


def _cannot_change(name: str, before: Any, after: Any) -> CheckpointError:
    other = "another one" if _shown(after) == _shown(before) else _shown(after)
    return CheckpointError(
        f"This checkpoint was trained with {name} {_shown(before)}, and cannot be resumed with {other}.",
        param=name,
    )


def _check_model(name: str, saved: Fingerprint, now: Fingerprint) -> None:
    differs = {key for key, value in saved.items() if now.get(key) != value}
    if "training_tokens" not in differs:
        differs.discard("tokenizer")  # the data's tokens are the same, so the change does not matter
    parts = {"weights": "weights", "config": "config.json", "tokenizer": "tokenizer or chat template"}
    if changed := [part for key, part in parts.items() if key in differs]:
        raise CheckpointError(
            f"{name} has changed since this checkpoint was saved, in its {' and its '.join(changed)}. Put the "
            "earlier files back, or start a new job.",
            param="model",
        )


def _settings_of(job: PreparedJob) -> dict[str, Any]:
    spec, settings = job.spec, dataclasses.asdict(job.hyperparameters)
    own, lora = settings.pop("own"), settings.pop("lora") or {"rank": None}
    settings |= own | {f"lora.{name}": value for name, value in lora.items()}
    settings |= {"method": spec.method, "seed": spec.seed, "columns": spec.columns, "grader": spec.grader}
    settings["environment"] = spec.environment and spec.environment.source
    settings["teacher"] = spec.teacher and (spec.teacher.adapter_name or str(spec.teacher))
    del settings["n_epochs"]  # it follows from max_steps
    kept = {name: value for name, value in settings.items() if name not in _FREE}
    return dict(json.loads(json.dumps(kept)))  # as a checkpoint gives them back: tuples become lists


def _options_of(spec: JobSpec) -> dict[str, Any]:
    """Data options, none of which may change. Unused ones are left out, as in a checkpoint that predates them."""
    options: dict[str, Any] = {
        "validation_split": spec.validation_split,
        "chat_template": spec.chat_template,
        "new_tokens": list(spec.new_tokens) or None,
    }
    for index, entry in enumerate(spec.training_files):
        options[f"training_files[{index}].repeat"] = None if entry.repeat == 1 else entry.repeat
        options[f"training_files[{index}].columns"] = None if entry.columns == spec.columns else entry.columns
    return {name: value for name, value in options.items() if value is not None}


def _tokens_digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for example in dataset.distinct():
        for row in example.rows:
            digest.update(row.tokens.tobytes() + row.trained.tobytes())
    return digest.hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:79] + "…"
