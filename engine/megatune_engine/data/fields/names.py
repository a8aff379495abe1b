"""The parts of a training row, and the field names under which they are found."""

import re
import unicodedata
from functools import lru_cache

from megatune_engine.data.limits import MAX_COLUMNS

PARTS: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt", "system_instruction"),
    "history": ("history",),
    "prompt": ("prompt", "question", "instruction", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "answer", "output", "response", "solution"),
    "reasoning": ("reasoning_content",),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "tools": ("tools", "functions"),
    "text": ("text",),
    "label": (),  # see LABEL_NAMES
}
# These are the part `label` only for a method that takes labels. To the others they are marks, or a class.
LABEL_NAMES = ("label", "kto_tag", "desirable", "is_desirable", "undesirable")
PART_OF = {name: part for part, names in PARTS.items() for name in names}
SPEAKERS = {"human": "prompt", "user": "prompt", "assistant": "completion"}  # in a row that is one turn

# Bedrock and Gemini name fields in camel case, and a header such as TOOLCONFIG does not show where to split.
_JOINED = {name.replace("_", ""): name for name in ("system_instruction", "tool_config", "schema_version")}
_SEPARATORS = re.compile(r"[\s_\-\u200b\ufeff]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")


@lru_cache(maxsize=2 * MAX_COLUMNS)  # if a row has more names than fit, every lookup misses
def normalize_name(name: str) -> str:
    """A field or role name in snake case: " System Prompt" and "systemPrompt" are system_prompt."""
    name = unicodedata.normalize("NFKC", name)
    name = _SEPARATORS.sub("_", _CAMEL_HUMP.sub("_", name)).strip("_").casefold()
    return _JOINED.get(name, name)
