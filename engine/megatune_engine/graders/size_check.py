"""Refuses a grader that is too large, before any time is spent on parsing it."""

from collections.abc import Iterator
from typing import Any

from megatune_engine.errors import ConfigError
from megatune_engine.graders.limits import MAX_GRADER_CHARS, MAX_INPUT_ENTRIES, MAX_PARTS, MAX_VARIABLES
from megatune_engine.graders.templates import TextTemplate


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
    """The text of each part of each message in a judge's `input`. A malformed part counts as an empty one."""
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
