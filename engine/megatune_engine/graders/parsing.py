"""From a grader's wire form to a Grader, with errors that name the field."""

import keyword
from collections.abc import Collection, Iterator
from typing import Any

from megatune_engine.errors import ConfigError
from megatune_engine.graders.base import Grader
from megatune_engine.graders.comparison import OPERATIONS, MathAnswer, StringCheck, TextSimilarity
from megatune_engine.graders.fields import Fields
from megatune_engine.graders.formula import Formula
from megatune_engine.graders.limits import MAX_GRADER_CHARS, MAX_INPUT_ENTRIES, MAX_PARTS, MAX_VARIABLES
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


def check_grader_size(config: dict[str, Any]) -> None:
    """Raises ConfigError for a grader that is too large. Call it on a new request, ahead of `parse_grader`.

    It only counts, so it is quick on any JSON. Other faults are left to `parse_grader`.
    """
    graders = {"grader": config}
    if isinstance(parts := config.get("graders"), dict):
        if len(parts) > MAX_PARTS:
            raise ConfigError(
                f"grader.graders has {len(parts):,} parts, and the limit is {MAX_PARTS}.",
                param="grader.graders",
            )
        graders |= {f"grader.graders.{name}": part for name, part in parts.items() if isinstance(part, dict)}
    characters = variables = entries = 0
    for path, fields in graders.items():
        texts = [(key, value) for key, value in fields.items() if isinstance(value, str)]
        for text in _input_texts(fields.get("input")):
            entries += 1
            _check_total(entries, MAX_INPUT_ENTRIES, "messages or content parts", f"{path}.input")
            texts.append(("input", text))
        for key, text in texts:
            characters += len(text)
            _check_total(characters, MAX_GRADER_CHARS, "characters", f"{path}.{key}")
            if key in ("input", "reference"):
                variables += TextTemplate.count_variables(text)
                _check_total(variables, MAX_VARIABLES, "variables", f"{path}.{key}")


def _input_texts(messages: Any) -> Iterator[str]:
    """One for each part of each message that a judge is given, however malformed."""
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) and content else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            yield text if isinstance(text, str) else ""


def _check_total(total: int, limit: int, unit: str, path: str) -> None:
    if total > limit:
        raise ConfigError(
            f"{path} brings the grader to {total:,} {unit}, and the limit is {limit:,}.", param=path
        )


def _parse(fields: Fields, allow_python: bool, kinds: Collection[str]) -> Grader:
    kind = fields.choice("type", kinds)
    fields.refuse_others("type", "name", *_FIELDS[kind])
    name = fields.text("name", default=kind)
    if kind == "multi":
        graders = _parse_parts(fields.nested("graders"), allow_python)
        return Multi(name, graders, fields.parsed("calculate_output", lambda f: Formula.parse(f, graders)))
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
        return RewardModel(
            name, fields.text("model"), text, fields.text("label") if "label" in fields else None
        )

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
