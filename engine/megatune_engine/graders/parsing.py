"""From a grader's JSON to a Grader, with errors that name the field."""

import keyword
from collections.abc import Collection
from typing import Any

from megatune_engine.errors import ConfigError
from megatune_engine.graders.base import Grader
from megatune_engine.graders.comparison import OPERATIONS, MathAnswer, StringCheck, TextSimilarity
from megatune_engine.graders.fields import Fields
from megatune_engine.graders.formula import Formula
from megatune_engine.graders.model_grader_parsing import parse_model_grader
from megatune_engine.graders.multi import Multi
from megatune_engine.graders.python import Python, Script
from megatune_engine.graders.reward_model import RewardModel
from megatune_engine.graders.similarity import METRICS
from megatune_engine.graders.templates import TextTemplate

# Beside `type` and `name`. OpenAI's `pass_threshold` and `image_tag` are accepted, and change no reward.
_FIELDS = {
    "string_check": ("input", "reference", "operation"),
    "text_similarity": ("input", "reference", "evaluation_metric", "pass_threshold"),
    "math_answer": ("input", "reference"),
    "reward_model": ("model", "input", "label"),
    "score_model": ("model", "input", "range", "sampling_params", "pass_threshold"),
    "label_model": ("model", "input", "labels", "passing_labels", "sampling_params"),
    "python": ("source", "image_tag"),
    "multi": ("graders", "calculate_output"),
}


def parse_grader(config: dict[str, Any], *, allow_python: bool) -> Grader:
    """Raises ConfigError, whose `param` is the path of the field, such as `grader.graders.style.input`."""
    return _parse(Fields(config, "grader"), allow_python, kinds=tuple(_FIELDS))


def _parse(fields: Fields, allow_python: bool, kinds: Collection[str]) -> Grader:
    kind = fields.choice("type", kinds)
    fields.refuse_others("type", "name", *_FIELDS[kind])
    name = fields.text("name", default=kind)
    if kind == "multi":
        graders = _parse_parts(fields.nested("graders"), allow_python)
        formula = fields.parsed("calculate_output", lambda text: Formula.parse(text, graders))
        return Multi(name, graders, formula)
    if kind == "python":
        if not allow_python:
            raise fields.error(
                "type",
                "is python, which runs code on the server and is turned off. "
                "The operator can allow it with MEGATUNE_ALLOW_PYTHON_GRADERS=true",
            )
        return Python(name, fields.parsed("source", Script.parse))
    if kind in ("score_model", "label_model"):
        return parse_model_grader(name, fields)
    if kind == "reward_model":
        text = fields.parsed("input", TextTemplate.parse) if "input" in fields else None
        model = fields.text("model")
        label = fields.text("label") if "label" in fields else None
        return RewardModel(name, model, text, label)

    default_input = "{{sample.output_text}}" if kind == "math_answer" else None
    texts = (
        fields.parsed("input", TextTemplate.parse, default_input),
        fields.parsed("reference", TextTemplate.parse),
    )
    if kind == "string_check":
        return StringCheck(name, *texts, fields.choice("operation", OPERATIONS))
    if kind == "text_similarity":
        return TextSimilarity(name, *texts, fields.choice("evaluation_metric", METRICS))
    return MathAnswer(name, *texts)


def _parse_parts(parts: Fields, allow_python: bool) -> dict[str, Grader]:
    if not parts.values or isinstance(parts.values.get("type"), str):
        raise ConfigError(f"{parts.path} must map one or more names to graders.", param=parts.path)
    for name in parts.values:
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            raise parts.error(name, "cannot be named in a formula: use letters, digits and underscores")
    kinds = [kind for kind in _FIELDS if kind != "multi"]
    return {name: _parse(parts.nested(name), allow_python, kinds) for name in parts.values}
