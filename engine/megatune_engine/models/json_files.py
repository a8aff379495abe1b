"""The small JSON files that lie beside a model's weights."""

import json
from pathlib import Path
from typing import Any

from megatune_engine.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path.name} cannot be read: {error.strerror}.", param="model") from error
    except ValueError as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}.", param="model") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path.name} does not hold a JSON object.", param="model")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
