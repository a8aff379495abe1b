"""A tiny conversation whose every part is recognisable, for learning what a template does with each."""

from megatune_engine.data.messages import ChatMessage, Tool

QUESTION = "qz7question"
FOLLOW_UP = "qz7followup"
ANSWER = "qz7answer"
REASONING = "qz7reasoning"
ARGUMENT = "qz7argument"
RESULT = "qz7result"
FUNCTION = "qz7function"
_CALL_ID = "qz7callid"

USER: ChatMessage = {"role": "user", "content": QUESTION}
NEXT_USER: ChatMessage = {"role": "user", "content": FOLLOW_UP}
REPLY: ChatMessage = {"role": "assistant", "content": ANSWER}
REASONED_REPLY: ChatMessage = {**REPLY, "reasoning_content": REASONING}
CALL: ChatMessage = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": {"key": ARGUMENT}}}
    ],
}
TOOL_RESULT: ChatMessage = {"role": "tool", "content": RESULT, "name": FUNCTION, "tool_call_id": _CALL_ID}
TOOLS: list[Tool] = [
    {
        "type": "function",
        "function": {
            "name": FUNCTION,
            "description": "A function.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key."}},
                "required": ["key"],
            },
        },
    }
]


def between(text: str, start: str, end: str | None = None) -> str:
    """What follows the last `start`, up to `end`."""
    after = text.rpartition(start)[2]
    return after.partition(end)[0] if end else after
