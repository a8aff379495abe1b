"""An export's tokenizer: the source's own files, edited only where training used something else.

`save_pretrained` would drop `tokenizer.model`, which llama.cpp needs, and would write a config that
transformers 4 cannot read.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.model_code import carry_code
from megatune_engine.errors import CheckpointError
from megatune_engine.models.chat_templates import (
    DEFAULT,
    DEFAULT_FILE,
    NAMED_FOLDER,
    PROCESSOR_CONFIG,
    PROCESSOR_FILE,
    TOKENIZER_CONFIG,
    by_name,
)
from megatune_engine.models.json_files import read_json, write_json
from megatune_engine.models.tokenizer_files import has_vocabulary, open_tokenizer, tokenizer_paths
from megatune_engine.reports import Message, Reporter

_GENERIC_CLASS = "PreTrainedTokenizerFast"  # reads tokenizer.json as it is, in transformers 4 and 5
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def write_tokenizer(folder: Path, export: Export, report: Reporter) -> None:
    """Copies the tokenizer's files, loads the copy, and edits it where it differs from the one that trained.

    Call it after the model's configs are written, since `config.json` decides how a tokenizer loads.
    """
    files, trained = export.files, export.tokenizer
    # The base model has the original files even where an adapter, which a job goes on from, does not.
    source = files.folder if has_vocabulary(files.folder) else files.tokenizer_folder
    for path in tokenizer_paths(source, trained):
        shutil.copyfile(path, folder / path.name)
    _write_config(folder / TOKENIZER_CONFIG, export)
    _write_templates(folder, by_name(trained.chat_template))
    if export.is_adapter:
        _drop_list_of_added_tokens(folder, export)

    copied = None
    with suppress(CheckpointError):  # a new tokenizer.json may mend it. If not, it is raised below
        copied = _reloaded(folder, export)
    if isinstance(trained, TokenizersBackend) and _as_tokenizer_json(copied) != _as_tokenizer_json(trained):
        if not (files.new_tokens or files.stored_vocab_size):
            text = f"A copy of the tokenizer files of {files.name} would not tokenize as training did."
            report(Message(f"{text} The export has a tokenizer.json of its own."))
        _write_tokenizer_json(folder, export)
        copied = None
    if copied is None:
        copied = _reloaded(folder, export)
    changed = [name for name in _SPECIAL_TOKENS if getattr(copied, name) != getattr(trained, name)]
    _write_special_tokens(folder, {name: getattr(trained, name) for name in changed})


def _reloaded(folder: Path, export: Export) -> PreTrainedTokenizerBase:
    """The tokenizer as a user would load it from the export."""
    try:
        return open_tokenizer(folder, None, trust_remote_code=export.files.source.trust_remote_code)
    except Exception as error:  # the Rust tokenizer raises nothing narrower
        cause = str(error).replace(str(folder), "the export")
        raise CheckpointError(
            f"The tokenizer of {export.files.name} does not load from a copy of its files: {cause}"
        ) from error


def _drop_list_of_added_tokens(folder: Path, export: Export) -> None:
    """SGLang refuses an adapter whose added_tokens.json goes past the embedding, as Gemma 3 1B's does with
    its image token. tokenizer.json has the same tokens."""
    path = folder / "added_tokens.json"
    if path.is_file() and (folder / "tokenizer.json").is_file():
        rows = export.files.config.get_text_config().vocab_size
        if any(index >= rows for index in read_json(path).values()):
            path.unlink()


def _write_config(path: Path, export: Export) -> None:
    if not path.is_file():
        write_json(path, {})
    stated = read_json(path)
    carry_code(path, export.files)
    config = read_json(path)
    config.pop("name_or_path", None)  # a folder on the machine that saved it
    lost_its_class = config.get("auto_map") != stated.get("auto_map")
    # Beside an adapter there is no config.json from which transformers could tell the class.
    if lost_its_class or (export.is_adapter and not config.get("tokenizer_class")):
        loaded_as = type(export.tokenizer)
        config["tokenizer_class"] = _GENERIC_CLASS if loaded_as is TokenizersBackend else loaded_as.__name__
    if config != stated:
        write_json(path, config)


def _write_templates(folder: Path, templates: dict[str, str]) -> None:
    """Tokenizers and processors both read the Jinja files. No other file may be left to contradict them."""
    for name, template in templates.items():
        path = folder / DEFAULT_FILE if name == DEFAULT else folder / NAMED_FOLDER / f"{name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_text(template, encoding="utf-8")
    if templates.keys() != {DEFAULT}:
        (folder / PROCESSOR_FILE).unlink(missing_ok=True)  # a processor refuses it beside named templates
    for path in (folder / TOKENIZER_CONFIG, folder / PROCESSOR_FILE, folder / PROCESSOR_CONFIG):
        settings = read_json(path) if path.is_file() else {}
        if "chat_template" not in settings or by_name(settings["chat_template"]) == templates:
            continue
        if templates.keys() == {DEFAULT}:
            settings["chat_template"] = templates[DEFAULT]
        else:
            del settings["chat_template"]
        write_json(path, settings)


def _as_tokenizer_json(tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Any]:
    """All that decides how text becomes tokens and back. Padding and truncation change with every call."""
    if not isinstance(tokenizer, TokenizersBackend):
        return {}
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}


def _write_tokenizer_json(folder: Path, export: Export) -> None:
    """For when the copied files would not tokenize as training did.

    Either the job or an earlier adapter added tokens, or transformers corrected the tokenizer by the model's
    config.json, which an adapter does not have.
    """
    write_json(folder / "tokenizer.json", _as_tokenizer_json(export.tokenizer))
    config = read_json(folder / TOKENIZER_CONFIG)
    added = export.tokenizer.added_tokens_decoder
    config["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added.items()}
    if export.is_adapter and "auto_map" not in config:
        config["tokenizer_class"] = _GENERIC_CLASS
    write_json(folder / TOKENIZER_CONFIG, config)


def _write_special_tokens(folder: Path, tokens: dict[str, str | None]) -> None:
    for path in (folder / TOKENIZER_CONFIG, folder / "special_tokens_map.json"):
        if tokens and path.is_file():
            write_json(path, read_json(path) | tokens)
