"""The OpenAPI document, in a form that client generators read rightly."""

from typing import Any

from fastapi import FastAPI


class MegaTuneApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        _spell_choices_as_enums(document)
        return document


def _spell_choices_as_enums(node: object) -> None:
    """Given a `const` among choices, such as a number or "auto", openapi-python-client refuses all the others."""
    if isinstance(node, dict):
        for choice in node.get("anyOf", []):
            if "const" in choice:
                choice["enum"] = [choice.pop("const")]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _spell_choices_as_enums(child)
