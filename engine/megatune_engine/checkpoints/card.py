"""The README.md of an export: where the model came from, and how to load it."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CardData, ModelCard, ModelCardData

from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.serving import serving_section
from megatune_engine.models.architecture import auto_class_for
from megatune_engine.models.base_precision import packed_as
from megatune_engine.models.quantization import quantization_of

CARD_NAME = "README.md"
Tables = Mapping[str, Mapping[str, Any]]  # what a card records of the training, by title and row


def render_card(export: Export, tables: Tables | None = None) -> str:
    """`tables` replaces those that `export` would give. A later merge passes those of the adapter's card."""
    tables = _tables_of(export) if tables is None else tables
    origin = tables.get("Origin", {})
    use = [
        f"## Use\n\n```python\n{_usage(export)}\n```",
        _where_the_base_is(export),
        _quantized_base(export),
        serving_section(export),
    ]
    return assemble_card(_card_data(export, origin.get("Method")), _title(export, origin), use, tables)


def assemble_card(data: CardData, title: str, use: Sequence[str], tables: Tables) -> str:
    origin, metrics, settings = (
        _table(name, tables.get(name, {})) for name in ("Origin", "Metrics", "Settings")
    )
    licence = "Trained with MegaTune. The base model's licence applies."
    sections = [f"---\n{data.to_yaml()}\n---", f"# {title}", licence, origin, *use, metrics, settings]
    return "\n\n".join(filter(None, sections)) + "\n"


def read_card(folder: Path) -> tuple[CardData, Tables]:
    """The front matter and the tables of a checkpoint's card. Both are empty if it has none."""
    path = folder / CARD_NAME
    card = ModelCard(path.read_text(encoding="utf-8") if path.is_file() else "---\n{}\n---\n")
    tables = {}
    for section in card.text.split("\n## ")[1:]:
        rows = re.findall(r"^\| (.+?) \| `(.*)` \|$", section, re.MULTILINE)
        tables[section.partition("\n")[0]] = {name: cell.replace(r"\|", "|") for name, cell in rows}
    return card.data, tables


def _tables_of(export: Export) -> Tables:
    origin = {
        "Base model": export.base_name,
        "Revision": export.files.revision,
        "Earlier adapter": export.earlier_adapter_name,
        "Frozen weights in training": packed_as(export.skeleton),
        "Method": export.method,
        "Step": export.step,
        "Training data, SHA-256": export.data_sha256,
    }
    return {"Origin": origin, "Metrics": export.metrics, "Settings": export.settings}


def _title(export: Export, origin: Mapping[str, Any]) -> str:
    """An adapter goes on its base model. A whole model descends from whatever the job started with."""
    if export.is_adapter:
        return f"A LoRA adapter of {export.base_name}"
    return f"A fine-tune of {origin.get('Earlier adapter') or export.base_name}"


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


def _card_data(export: Export, method: str | None) -> ModelCardData:
    return ModelCardData(
        base_model=export.base_name if export.files.snapshot else None,  # the hub takes only its own models
        library_name="peft" if export.is_adapter else "transformers",
        pipeline_tag="text-classification" if export.skeleton.scalar_head else "text-generation",
        tags=["megatune", method] if method else ["megatune"],
    )


def _usage(export: Export) -> str:
    is_reward_model = export.skeleton.scalar_head
    auto_class = auto_class_for(export.files.config, scalar_head=is_reward_model).__name__
    imports = [f"from transformers import {auto_class}, AutoTokenizer"]
    trust = ", trust_remote_code=True" if export.needs_remote_code else ""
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
    if export.grown_vocab_size:
        steps.append(f"base.resize_token_embeddings({export.grown_vocab_size})  # room for the new tokens")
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
    """The class that makes transformers dequantize the base, since peft cannot adapt quantized experts."""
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
