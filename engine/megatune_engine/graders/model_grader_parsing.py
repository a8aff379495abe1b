"""The fields of `score_model` and `label_model`, as OpenAI has them."""

from typing import Any

from megatune_engine.graders.fields import Fields
from megatune_engine.graders.judges.base import SamplingParams
from megatune_engine.graders.judges.questions import Labels, Scale
from megatune_engine.graders.limits import MAX_LABEL_CHARS, MAX_LABELS, MAX_SCORE
from megatune_engine.graders.model_grader import ModelGrader
from megatune_engine.graders.templates import TextTemplate, Variable

# Most chat templates know no `developer`, and OpenAI's own models take `system` for it.
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_MEDIA = {"input_image": "an image", "input_audio": "audio"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def parse_model_grader(name: str, fields: Fields) -> ModelGrader:
    model = fields.text("model")
    messages = tuple(
        _message(Fields(message, f"{fields.path}.input[{index}]"))
        for index, message in enumerate(fields.entries("input"))
    )
    question = _scale(fields) if fields.text("type") == "score_model" else _labels(fields)
    params = _params(fields.nested("sampling_params")) if "sampling_params" in fields else SamplingParams()
    return ModelGrader(name, model, messages, question, params)


def _message(fields: Fields) -> tuple[str, TextTemplate]:
    """The parts of its content go on lines of their own."""
    fields.refuse_others("role", "content", "type")
    if "type" in fields:
        fields.choice("type", ["message"])
    role = _ROLES[fields.choice("role", _ROLES)]
    if not isinstance(fields.values.get("content"), list):
        return role, _content(fields, "content")
    pieces: list[str | Variable] = []
    for index, part in enumerate(fields.entries("content")):
        key = f"content[{index}]"  # so that an error names the part
        template = _content(Fields({key: part}, fields.path), key)
        pieces += ["\n", *template.parts]
    return role, TextTemplate(tuple(pieces[1:]))


def _content(fields: Fields, key: str) -> TextTemplate:
    if not isinstance(fields.values.get(key), dict):
        return fields.parsed(key, TextTemplate.parse)
    part = fields.nested(key)
    if medium := _MEDIA.get(part.text("type")):
        raise fields.error(key, f"is {medium}, and a judge here reads only text")
    part.choice("type", ["input_text", "output_text"])
    part.refuse_others("type", "text", "prompt_cache_breakpoint")
    return part.parsed("text", TextTemplate.parse)


def _scale(fields: Fields) -> Scale:
    match fields.values.get("range", [0, 1]):
        case [low, high] if _is_score(low) and _is_score(high) and low < high:
            return Scale(float(low), float(high))
    raise fields.error("range", f"must be two numbers within ±{MAX_SCORE:,}, the lower one first")


def _is_score(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= MAX_SCORE


def _labels(fields: Fields) -> Labels:
    labels, passing = _label_list(fields, "labels"), _label_list(fields, "passing_labels")
    if len(labels) < 2:
        raise fields.error("labels", "must have two or more labels")
    for label in passing:
        if label not in labels:
            raise fields.error("passing_labels", f"has {label!r}, which is not among the labels")
    return Labels(tuple(labels), frozenset(passing))


def _label_list(fields: Fields, key: str) -> list[str]:
    if len(entries := fields.entries(key)) > MAX_LABELS:
        raise fields.error(key, f"has {len(entries):,} entries, and the limit is {MAX_LABELS}")
    labels: list[str] = []
    for index, entry in enumerate(entries):
        place = f"{key}[{index}]"
        if not isinstance(entry, str):
            raise fields.error(place, "must be a string. In YAML, put numbers and true or false in quotes")
        if not (0 < len(label := entry.strip()) <= MAX_LABEL_CHARS and label.isprintable()):
            raise fields.error(place, f"must be one line of 1 to {MAX_LABEL_CHARS} printable characters")
        if label in labels:
            raise fields.error(place, f"repeats {label!r}")
        labels.append(label)
    return labels


def _params(fields: Fields) -> SamplingParams:
    fields.refuse_others("max_completions_tokens", "reasoning_effort", "seed", "temperature", "top_p")
    if (top_p := fields.number("top_p", 0, 1)) == 0:
        raise fields.error("top_p", "must be above 0")
    return SamplingParams(
        max_completion_tokens=fields.number("max_completions_tokens", 1, 1_000_000, whole=True),
        reasoning_effort=fields.choice("reasoning_effort", _EFFORTS)
        if "reasoning_effort" in fields
        else None,
        seed=fields.number("seed", -(2**63), 2**63 - 1, whole=True),
        temperature=fields.number("temperature", 0, 2),
        top_p=top_p,
    )
