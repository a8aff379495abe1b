"""Chat messages and tool definitions, from each dialect into the one form that chat templates take.

A message has `role` and `content` (text, perhaps empty). It may have `name`, `reasoning_content`,
`tool_calls` (whose arguments are objects), `tool_call_id`, and `weight`, which is then 0.
"""

from megatune_engine.data.messages.form import ChatMessage, Tool, as_context, is_reply
from megatune_engine.data.messages.reading import read_messages
from megatune_engine.data.messages.tool_calls import link_tool_results
from megatune_engine.data.messages.tools import read_tools

__all__ = [
    "ChatMessage",
    "Tool",
    "as_context",
    "is_reply",
    "link_tool_results",
    "read_messages",
    "read_tools",
]
