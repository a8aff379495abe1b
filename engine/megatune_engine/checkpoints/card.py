"""The README.md of an export: where the model came from, and how to load it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from huggingface_hub import ModelCardData

from megatune_engine.spec import Method


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    """What only the training loop knows. The base model and its revision come from the model's files."""

    method: Method
    settings: Mapping[str, Any]  # those that are `None` are left out
    data_sha256: str
    step: int
    metrics: Mapping[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Lineage:
    base_name: str
    revision: str | None
    earlier_adapter: str | None  # that the job started from
    is_on_hub: bool
    is_adapter: bool
    is_reward_model: bool
    pad_token_id: int | None


def render_card(card: TrainingSummary, lineage: Lineage) -> str:
    kind = "LoRA adapter" if lineage.is_adapter else "fine-tune"
    origin = {
        "Base model": lineage.base_name,
        "Revision": lineage.revision,
        "Earlier adapter": lineage.earlier_adapter,
        "Method": card.method,
        "Step": card.step,
        "Training data, SHA-256": card.data_sha256,
    }
    sections = [
        _front_matter(card, lineage),
        f"# A {kind} of {lineage.base_name}",
        "Trained with MegaTune. The base model's licence applies.",
        _table("Origin", origin),
        f"## Use\n\n```python\n{_usage(lineage)}\n```",
        _table("Metrics", card.metrics),
        _table("Settings", card.settings),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _front_matter(card: TrainingSummary, lineage: Lineage) -> str:
    data = ModelCardData(
        base_model=lineage.base_name if lineage.is_on_hub else None,  # the hub refuses any other
        library_name="peft" if lineage.is_adapter else "transformers",
        pipeline_tag="text-classification" if lineage.is_reward_model else "text-generation",
        tags=["megatune", card.method],
    )
    return f"---\n{data.to_yaml()}\n---"


def _usage(lineage: Lineage) -> str:
    auto_class = "AutoModelForSequenceClassification" if lineage.is_reward_model else "AutoModelForCausalLM"
    imports = [f"from transformers import {auto_class}, AutoTokenizer"]
    steps = ['tokenizer = AutoTokenizer.from_pretrained(".")']
    if not lineage.is_adapter:
        return "\n".join([*imports, "", *steps, f'model = {auto_class}.from_pretrained(".")'])
    arguments = [json.dumps(lineage.base_name)]
    if lineage.revision:
        arguments.append(f"revision={json.dumps(lineage.revision)}")
    if lineage.is_reward_model:
        arguments.append("num_labels=1")
    steps.append(f"base = {auto_class}.from_pretrained({', '.join(arguments)})")
    if lineage.is_reward_model:
        steps.append(f"base.config.get_text_config().pad_token_id = {lineage.pad_token_id}")
    steps.append('model = PeftModel.from_pretrained(base, ".")')
    return "\n".join(["from peft import PeftModel", *imports, "", *steps])


def _table(title: str, values: Mapping[str, Any]) -> str:
    rows = [f"| {name} | `{_cell(value)}` |" for name, value in values.items() if value is not None]
    return "\n".join([f"## {title}", "", "| | |", "|---|---|", *rows]) if rows else ""


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if isinstance(value, str) else json.dumps(value)
    return " ".join(text.split()).replace("|", r"\|").replace("`", "'")
