"""Adjusts the OpenAPI document so that generated clients work."""

from typing import Any

from fastapi import FastAPI


class MegaTuneApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        _spell_choices_as_enums(document)
        return document


def _spell_choices_as_enums(node: object) -> None:
    """Rewrite each `const` in an `anyOf` as an `enum` of one value.

    For a field that is a number or the constant "auto", openapi-python-client would otherwise accept only "auto".
    """
    if isinstance(node, dict):
        for choice in node.get("anyOf", []):
            if "const" in choice:
                choice["enum"] = [choice.pop("const")]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _spell_choices_as_enums(child)
