"""The environment of tool_use.py: one tool, which looks a product up in its row's stock."""

from typing import Any


def call(name: str, arguments: dict[str, Any], item: dict[str, Any], state: dict[str, Any]) -> str:
    if name != "stock":
        return f"There is no tool named {name}."
    return str(item["stock"].get(arguments.get("product"), "We do not sell that."))
