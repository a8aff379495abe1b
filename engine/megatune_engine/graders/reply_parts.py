"""Whether a model's replies can be split into the parts that a grader reads."""

import json
from collections.abc import Sequence
from typing import Any

from megatune_engine.data.messages import read_tools
from megatune_engine.data.rendering import probes
from megatune_engine.errors import ConfigError, DataError
from megatune_engine.generation.parsing import ParsedReply
from megatune_engine.generation.renderers import renderer_for
from megatune_engine.generation.responses import ReplyParser
from megatune_engine.models.hub import locate
from megatune_engine.spec import ModelSource

_THINK_TAG = "think>"
_PART_OF_FIELD = {
    "output_text": "answer",
    "output_json": "answer",
    "output_reasoning": "reasoning",
    "output_tools": "calls",
}


def check_parts_readable(fields: set[str], parser: ReplyParser, model: str) -> None:
    """Raise ConfigError if a grader reads `fields` of `sample` that cannot be found in this model's replies."""
    for field in sorted(fields):
        if field == "output_reasoning" and not parser.has_reasoning:
            cause = f"the chat template of {model} has no form for reasoning"
        elif (part := _PART_OF_FIELD.get(field)) in parser.unreadable:
            cause = (
                f"the {part} in a reply of {model} cannot be read back as its chat template writes a reply"
            )
        else:
            continue
        raise ConfigError(
            f"The grader reads sample.{field}, but {cause}. Read sample.output_raw, which is the whole reply.",
            param="grader",
        )


def parse_sample(model: ModelSource, text: str, item: dict[str, Any], fields: set[str]) -> ParsedReply:
    """`text` as a job on `model` would read it, had the model written it in reply to `item`."""
    files = locate(model)
    renderer = renderer_for(files)
    parser = ReplyParser(renderer)
    check_parts_readable(fields, parser, files.name)
    try:
        tools = read_tools(item.get("tools"))
        prompt = renderer.prompt(item.get("messages") or [probes.USER], tools)
    except DataError as error:
        raise DataError(f"item: {error}", param="item") from None
    tokens = renderer.encoder.encode(text)
    stop = next((at for at, token in enumerate(tokens) if token in renderer.generation_stop_ids), None)
    return parser.parse(prompt, tokens[:stop], "stop", tools=tools)


def think_tag_warning(
    config: dict[str, Any], fields: set[str], parser: ReplyParser, replies: Sequence[ParsedReply]
) -> str | None:
    """A warning if the grader looks for think tags in an answer that has none, or reads an answer that has them."""
    if "output_text" not in fields or "output_raw" in fields or config["type"] == "math_answer":
        return None
    expects_tags = _THINK_TAG in json.dumps(config)
    if parser.has_reasoning and expects_tags:
        return "The grader looks for think tags, but sample.output_text is the answer alone. Read sample.output_raw."
    if not (parser.has_reasoning or expects_tags) and any(_THINK_TAG in reply.text for reply in replies):
        return "The chat template has no form for reasoning, so the grader reads think blocks as part of the answer."
    return None
