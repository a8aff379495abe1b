"""What a model's files say about generating with it."""

from typing import Any

from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.json_files import read_json

GENERATION_CONFIG = "generation_config.json"


def generation_settings(files: ModelFiles) -> dict[str, Any]:
    """The adapter's if it has any, else the model's, else the special tokens that its config names."""
    for folder in filter(None, (files.source.adapter, files.folder)):
        if (folder / GENERATION_CONFIG).is_file():
            return read_json(folder / GENERATION_CONFIG)
    text_config = files.config.get_text_config()
    return {key: getattr(text_config, key, None) for key in ("bos_token_id", "eos_token_id")}


def stated_stop_ids(files: ModelFiles) -> list[int]:
    """The tokens on which transformers' `generate` stops."""
    stated = generation_settings(files).get("eos_token_id")
    return [stated] if isinstance(stated, int) else list(stated or ())
