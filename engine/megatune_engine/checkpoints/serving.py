"""The part of an adapter's card that says how each inference server takes it, or why it cannot."""

import json
import shlex
from collections.abc import Sequence

from megatune_engine.checkpoints import adapter_support
from megatune_engine.checkpoints.adapter_support import SGLANG, VLLM
from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.model_export import stop_tokens
from megatune_engine.models.chat_templates import DEFAULT, DEFAULT_FILE, by_name
from megatune_engine.models.lora import is_factor, last_name

_MERGE = "Merge it with `megatune export --format merged`, and serve that whole model."


def serving_section(export: Export) -> str:
    """Empty for a whole model, which needs no flags, and for a reward model, which writes no text."""
    if not export.is_adapter or export.skeleton.scalar_head:
        return ""
    trained = (name for name, spec in export.skeleton.tensors.items() if spec.trainable)
    if other := next((name for name in trained if not is_factor(name)), None):
        return f"## Serve\n\n{VLLM} and {SGLANG} load only LoRA's factors, not `{other}`. {_MERGE}"
    if export.skeleton.lora and export.skeleton.lora.experts:
        return (
            f"## Serve\n\nThis adapter of experts is in peft's layout, which servers may not read. {_MERGE}"
        )
    return "\n\n".join(["## Serve", "Run a command in this folder.", _vllm(export), _sglang(export)])


def _vllm(export: Export) -> str:
    assert export.skeleton.lora
    model_type = export.files.config.model_type
    if model_type in adapter_support.VLLM_TYPES_WITHOUT_LORA:
        return f"{VLLM} loads no adapter on a {model_type} model. {_MERGE}"
    if (rank := adapter_support.vllm_rank(export.skeleton.lora.rank)) is None:
        return f"{VLLM} loads no adapter of a rank above {adapter_support.VLLM_RANKS[-1]}. {_MERGE}"
    command = ["vllm", "serve", export.base_name, *_shared_flags(export), "--generation-config", "."]
    command += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", "mine=."]
    return _instructions(VLLM, "mine", command)


def _sglang(export: Export) -> str:
    assert export.skeleton.lora
    loadable = adapter_support.sglang_modules(export.skeleton, export.files.config.model_type)
    targets = set(map(last_name, export.skeleton.lora.target_modules or ()))
    if refused := sorted(targets - loadable):
        names = ", ".join(f"`{name}`" for name in refused)
        other_way = f" Or train with `lora.target_modules` set to `{json.dumps(sorted(loadable))}`."
        return f"{SGLANG} cannot load this adapter's {names}. {_MERGE}{other_way if loadable else ''}"
    command = ["sglang", "serve", "--model-path", export.base_name, *_shared_flags(export)]
    command += ["--json-model-override-args", json.dumps({"eos_token_id": stop_tokens(export)})]
    command += ["--served-model-name", "base", "--enable-lora", "--lora-paths", "mine=."]
    return _instructions(SGLANG, "base:mine", command)


def _shared_flags(export: Export) -> list[str]:
    """A server reads the base model's chat template, not the adapter's, unless it is told."""
    flags = ["--revision", export.files.revision] if export.files.revision else []
    if export.needs_remote_code:
        flags.append("--trust-remote-code")
    # The flag takes one template. Where there are several, they are the base model's own.
    if by_name(export.tokenizer.chat_template).keys() == {DEFAULT}:
        flags += ["--chat-template", DEFAULT_FILE]
    return flags


def _instructions(server: str, model: str, command: Sequence[str]) -> str:
    return (
        f"With {server}, start this and ask for the model `{model}`:\n\n```bash\n{shlex.join(command)}\n```"
    )
