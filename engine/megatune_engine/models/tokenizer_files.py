"""Which of a model's files make up its tokenizer, how they load, and what a user should know about them."""

import os
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from megatune_engine.models.chat_templates import (
    DEFAULT,
    as_setting,
    by_name,
    find_templates,
    processor_templates,
)

_VOCABULARIES = ("tokenizer.json", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
TOKENIZER_FILES = ("tokenizer*", "*tokens*.json", *_VOCABULARIES)
# The patterns above can also match weights, such as `vocab_head.safetensors`, and code.
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def tokenizer_paths(folder: Path, tokenizer: PreTrainedTokenizerBase) -> set[Path]:
    """Every file of the tokenizer, but for its code and the files of its chat templates."""
    patterns = (*TOKENIZER_FILES, *tokenizer.vocab_files_names.values())
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path for path in paths if path.is_file() and path.suffix not in (".py", *WEIGHT_SUFFIXES)}


def open_tokenizer(
    folder: Path, config: PreTrainedConfig | None, *, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    # tiktoken caches a file by its path, and would go on giving the old vocabulary after the file changed.
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    templates = find_templates(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)
    if templates:
        tokenizer.chat_template = as_setting(templates)
    return tokenizer


def warnings_about(tokenizer: PreTrainedTokenizerBase, folder: Path, name: str) -> list[str]:
    """`tokenizer` was loaded from `folder`, which holds the model `name`."""
    warnings = []
    # transformers sets this where it logs its own warning. It judges by the model's type and the size of the
    # vocabulary, never by the regex, so its fix could spoil a sound tokenizer. Servers do not apply it either.
    if getattr(getattr(tokenizer, "backend_tokenizer", None), "fix_mistral_regex", None) is False:
        warnings.append(
            f"transformers warns that the tokenizer of {name} may have an incorrect regex, which splits some "
            "text differently from Mistral's own tokenizer. Training and the export both use it as it is. To "
            'correct both, start from a copy of the model with "fix_mistral_regex": true in its '
            "tokenizer_config.json."
        )
    of_processor = processor_templates(folder).get(DEFAULT)
    if of_processor and of_processor != by_name(tokenizer.chat_template).get(DEFAULT):
        warnings.append(
            f"The tokenizer and the processor of {name} have different chat templates. Training uses the "
            "tokenizer's, and the export gives that one to both, though it may have no form for images. To use "
            "the processor's, start from a copy of the model that has it as chat_template.jinja."
        )
    return warnings
