"""Turns the text that a chat template writes around a part into a pattern that finds that part in any reply."""

import os
import re

from megatune_engine.data.rendering import probes

TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
SPACE = r"\s{0,16}"  # bounded, or a reply of nothing but spaces would take quadratic time

_ATOM = re.compile(rf"{TAG.pattern}|\w+|\s|.")
_NAME = r"[\w./:-]++"


def pattern_for(text: str, *, capture_name: bool = False) -> str:
    """Matches `text` with any white space in and around it, and with any function name, call id or number."""
    parts: list[str] = []
    for atom in _ATOM.findall(text.strip()):
        if atom.isspace():
            if parts[-1] != SPACE:
                parts.append(SPACE)
        else:
            parts.append(r"\d+" if atom.isdigit() else re.escape(atom))
    pattern = "".join(parts).replace(probes.CALL_ID, _NAME)
    if capture_name:
        pattern = pattern.replace(probes.FUNCTION, f"(?P<name>{_NAME})", 1)
    return SPACE + pattern.replace(probes.FUNCTION, _NAME) + SPACE


def common_prefix(first: str, second: str) -> str:
    """In whole tags and words. One number counts as the same as another."""
    atoms = _ATOM.findall(first)
    return "".join(atoms[: _shared(atoms, _ATOM.findall(second))])


def common_suffix(first: str, second: str) -> str:
    atoms = _ATOM.findall(first)
    return "".join(atoms[len(atoms) - _shared(atoms[::-1], _ATOM.findall(second)[::-1]) :])


def _shared(*sides: list[str]) -> int:
    alike = [["0" if atom.isdigit() else atom for atom in atoms] for atoms in sides]
    return len(os.path.commonprefix(alike))  # noqa: RUF071
