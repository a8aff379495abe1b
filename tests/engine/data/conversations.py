"""Long conversations, drawn at random from a seed."""

import random

from megatune_engine.data.entries import Conversation
from tests.engine.data.files import WEATHER, assistant, result, system, user

TOOLS = [
    {"type": "function", "function": {**WEATHER, "name": name}} for name in ("weather", "tide", "pollen")
]


def long_conversation(length, seed=0, *, reasoning=0.0, calls=0.0, masked=0.0):
    """The three shares are those of the replies that have reasoning, call a tool, and carry no loss."""
    draw = random.Random(seed)
    messages = [system("Be brief."), user("Hi")]
    while True:
        number = len(messages)
        fields = {"reasoning_content": f"Thought {number}."} if draw.random() < reasoning else {}
        if draw.random() < masked:
            fields["weight"] = 0
        if number < length and draw.random() < calls:
            call_id = f"call{number:05}"
            function = {
                "name": draw.choice(TOOLS)["function"]["name"],
                "arguments": {"city": f"No. {number}"},
            }
            call = {"id": call_id, "type": "function", "function": function}
            messages.append(assistant("", tool_calls=[call], **fields))
            messages.append({**result(f'"Snow" {number}', call_id), "name": function["name"]})
            continue
        messages.append(assistant(f"Answer {number}.", **fields))
        if len(messages) >= length:
            return Conversation(messages, TOOLS if calls else None)
        messages.append(user(f"Question {number}?"))
