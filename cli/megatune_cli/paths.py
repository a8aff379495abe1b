"""Paths as users type them."""

import os.path
from pathlib import Path


def expanded(text: str) -> Path:
    """`Path.expanduser` would raise on a name such as Excel's `~$data.xlsx`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
