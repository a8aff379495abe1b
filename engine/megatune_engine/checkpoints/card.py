"""The README.md of an export: where the model came from, and how to load it."""

import json
from collections.abc import Mapping
from typing import Any

from huggingface_hub import ModelCardData

from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.serving import serving_section
from megatune_engine.models.base_precision import packed_as
from megatune_engine.models.quantization import quantization_of


def render_card(export: Export) -> str:
    origin = {
        "Base model": export.base_name,
        "Revision": export.files.revision,
        "Earlier adapter": export.earlier_adapter_name,
        "Frozen weights in training": packed_as(export.skeleton),
        "Method": export.method,
        "Step": export.step,
        "Training data, SHA-256": export.data_sha256,
    }
    sections = [
        _front_matter(export),
        _title(export),
        "Trained with MegaTune. The base model's licence applies.",
        _table("Origin", origin),
        f"## Use\n\n```python\n{_usage(export)}\n```",
        _where_the_base_is(export),
        _quantized_base(export),
        serving_section(export),
        _table("Metrics", export.metrics),
        _table("Settings", export.settings),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _title(export: Export) -> str:
    """An adapter goes on its base model. A whole model descends from whatever the job started with."""
    if export.is_adapter:
        return f"# A LoRA adapter of {export.base_name}"
    return f"# A fine-tune of {export.earlier_adapter_name or export.base_name}"


def _where_the_base_is(export: Export) -> str:
    if not export.is_adapter or export.files.snapshot:
        return ""
    return (
        f"`{export.base_name}` is not on the Hugging Face hub. In place of that name, give the path of its "
        "folder. `megatune download` fetches a model that MegaTune trained."
    )


def _quantized_base(export: Export) -> str:
    if not (packing := export.skeleton.quantized_to):
        return ""
    result = "The code above puts it on" if export.is_adapter else "It was merged into"
    return (
        f"The adapter was trained on the base model quantized to {packing}. {result} the base model's own "
        "weights, so results differ a little from the metrics below."
    )


def _front_matter(export: Export) -> str:
    data = ModelCardData(
        base_model=export.base_name if export.files.snapshot else None,  # the hub takes only its own models
        library_name="peft" if export.is_adapter else "transformers",
        pipeline_tag="text-classification" if export.skeleton.scalar_head else "text-generation",
        tags=["megatune", export.method],
    )
    return f"---\n{data.to_yaml()}\n---"


def _usage(export: Export) -> str:
    is_reward_model = export.skeleton.scalar_head
    auto_class = "AutoModelForSequenceClassification" if is_reward_model else "AutoModelForCausalLM"
    imports = [f"from transformers import {auto_class}, AutoTokenizer"]
    trust = ", trust_remote_code=True" if export.base_has_code else ""
    steps = [f'tokenizer = AutoTokenizer.from_pretrained("."{trust})']
    if not export.is_adapter:
        return "\n".join([*imports, "", *steps, f'model = {auto_class}.from_pretrained("."{trust})'])
    arguments = [json.dumps(export.base_name)]
    if export.files.revision:
        arguments.append(f"revision={json.dumps(export.files.revision)}")
    if is_reward_model:
        arguments.append("num_labels=1")
    if unpacking := _unpacking_config(export):
        imports[0] += f", {unpacking}"
        arguments.append(f"quantization_config={unpacking}(dequantize=True)")
    steps.append(f"base = {auto_class}.from_pretrained({', '.join(arguments)}{trust})")
    if is_reward_model:
        steps.append(f"base.config.get_text_config().pad_token_id = {export.tokenizer.pad_token_id}")
    else:
        imports[0] += ", GenerationConfig"
        steps.append(
            'base.generation_config = GenerationConfig.from_pretrained(".")  # the tokens that end a reply'
        )
    steps.append('model = PeftModel.from_pretrained(base, ".")')
    return "\n".join(["from peft import PeftModel", *imports, "", *steps])


def _unpacking_config(export: Export) -> str | None:
    """peft adapts only experts that are plain tensors."""
    lora, settings = export.skeleton.lora, quantization_of(export.files.config)
    if not (lora and lora.experts and settings):
        return None
    return "Mxfp4Config" if settings["quant_method"] == "mxfp4" else "FineGrainedFP8Config"


def _table(title: str, values: Mapping[str, Any]) -> str:
    rows = [f"| {name} | `{_cell(value)}` |" for name, value in values.items() if value is not None]
    return "\n".join([f"## {title}", "", "| | |", "|---|---|", *rows]) if rows else ""


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if isinstance(value, str) else json.dumps(value)
    return " ".join(text.split()).replace("|", r"\|").replace("`", "'")
