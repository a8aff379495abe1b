"""Finds a model, on the hub or in a folder, and opens its config, tokenizer and weights."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from megatune_engine.errors import ModelError
from megatune_engine.models.adapter import Adapter
from megatune_engine.models.chat_templates import DEFAULT_FILE, NAMED_FOLDER, PROCESSOR_FILE, TOKENIZER_CONFIG
from megatune_engine.models.downloads import Snapshot, take_snapshot
from megatune_engine.models.hub_adapters import with_local_adapter
from megatune_engine.models.hub_errors import with_retries
from megatune_engine.models.json_files import read_json
from megatune_engine.models.new_rows import with_vocab_size
from megatune_engine.models.new_tokens import NewToken, add_tokens
from megatune_engine.models.quantization import (
    SourceTensor,
    find_quantized,
    quantization_of,
    with_scales_attached,
)
from megatune_engine.models.tensor_files import list_tensors
from megatune_engine.models.tokenizer_files import (
    TOKENIZER_FILES,
    has_vocabulary,
    open_tokenizer,
    warnings_about,
)
from megatune_engine.reports import Reporter
from megatune_engine.spec import ModelSource

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
LICENSE_FILES = ("LICENSE*", "NOTICE*")
COPIED_FILES = ("*processor_config.json", PROCESSOR_FILE, *LICENSE_FILES)  # into the export of a whole model

_SETTINGS_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    DEFAULT_FILE,
    f"{NAMED_FOLDER}/*.jinja",
    INDEX_NAME,
)
_NEEDS_TRUST = "It brings its own code, which runs only with MEGATUNE_TRUST_REMOTE_CODE set."
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")


@dataclass(frozen=True)
class ModelFiles:
    """Everything here is read from one revision. Until `fetch_weights`, no weights are downloaded."""

    source: ModelSource
    config: PreTrainedConfig  # with room in its vocabulary for the tokens that an adapter or the job adds
    folder: Path
    snapshot: Snapshot | None  # None for a model in a local folder
    stored_vocab_size: int | None = None  # the files' own, once tokens have been added
    # A job's own, which `load_tokenizer` applies.
    chat_template: str | None = None
    new_tokens: tuple[NewToken, ...] = ()

    @property
    def revision(self) -> str | None:
        return self.snapshot.revision if self.snapshot else self.source.revision

    @property
    def name(self) -> str:
        """The name for messages and exports. It is never a path, which would reveal the server's folders."""
        return _public_name(self.source)

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter's own tokenizer comes first, as it holds the template that it was trained with."""
        adapter = self.source.adapter
        return adapter if adapter and (adapter / TOKENIZER_CONFIG).is_file() else self.folder

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self._tokenizer_in(self.tokenizer_folder)
        if self.chat_template is not None:
            tokenizer.chat_template = self.chat_template
        if self.new_tokens:
            add_tokens(tokenizer, self.new_tokens)
        return tokenizer

    def with_vocab_size(self, size: int) -> Self:
        """With at least `size` rows in the embedding and the head."""
        stored = self.stored_vocab_size or self.config.get_text_config().vocab_size
        return replace(self, config=with_vocab_size(self.config, size), stored_vocab_size=stored)

    def tokenizer_warnings(self, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        """`tokenizer` is from `load_tokenizer`. The warnings are about the base model's, from which it was made."""
        if (self.tokenizer_folder != self.folder or self.chat_template) and has_vocabulary(self.folder):
            tokenizer = self._tokenizer_in(self.folder)
        return warnings_about(tokenizer, self.folder, self.name)

    def has_weights(self) -> bool:
        """Whether the weights are on this machine, so that opening them downloads nothing."""
        present = _file_names(self.folder, self.snapshot)
        return bool(present & {WEIGHTS_NAME, INDEX_NAME}) and all(
            (self.folder / name).is_file() for name in self._listed_shards(present)
        )

    def download_bytes(self, *, cached_too: bool = False) -> int:
        """The size of the weights that are not yet in the cache, or with `cached_too` of all of them."""
        if not self.snapshot:
            return 0
        names = self._listed_shards(set(self.snapshot.sizes))
        wanted = names if cached_too else self.snapshot.absent(names)
        return sum(self.snapshot.sizes.get(name, 0) for name in wanted)

    def fetch_weights(self, report: Reporter) -> Path:
        names = self._shard_names()
        if self.snapshot:
            self.snapshot.fetch(names, report)
        return self.folder

    def open_weights(self, report: Reporter) -> dict[str, SourceTensor]:
        """Every tensor by its key in the files, none of them read yet."""
        if self.snapshot and quantization_of(self.config):
            with_retries(partial(self._check_quantization, self.snapshot), report)
        folder = self.fetch_weights(report)
        shards = [list_tensors(folder / name) for name in self._shard_names()]
        stored = {key: tensor for shard in shards for key, tensor in shard.items()}
        return with_scales_attached(stored, self.config)

    def weight_files(self, report: Reporter) -> list[Path]:
        self.open_weights(report)
        return [self.folder / name for name in self._shard_names()]

    def copy_files(self, patterns: Iterable[str], target: Path) -> None:
        for pattern in patterns:
            for path in filter(Path.is_file, self.folder.glob(pattern)):
                shutil.copyfile(path, target / path.name)

    def _check_quantization(self, snapshot: Snapshot) -> None:
        """From the headers alone, so that a refusal does not come after hundreds of gigabytes."""
        names = self._shard_names()
        if snapshot.absent(names):
            find_quantized(snapshot.read_headers(names), self.config)

    def _tokenizer_in(self, folder: Path) -> PreTrainedTokenizerBase:
        # With no files to read, transformers makes up a tokenizer that knows only special tokens.
        if not has_vocabulary(folder):
            raise ModelError(f"{self.name} has no tokenizer files.", param="model")
        try:
            tokenizer = open_tokenizer(folder, self.config, trust_remote_code=self.source.trust_remote_code)
        except Exception as error:  # the Rust tokenizer raises nothing narrower
            raise _unreadable("tokenizer", self.source, folder, error) from error
        if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
            raise ModelError(
                f"The {type(tokenizer).__name__} of {self.name} finds no vocabulary in the model's files. It "
                "may need the model's own code, which runs only with MEGATUNE_TRUST_REMOTE_CODE set.",
                param="model",
            )
        return tokenizer

    def _shard_names(self) -> list[str]:
        present = _file_names(self.folder, self.snapshot)
        if not present & {WEIGHTS_NAME, INDEX_NAME}:
            raise ModelError(f"{self.name} has no weights: {WEIGHTS_NAME} is missing.", param="model")
        names = self._listed_shards(present)
        if missing := set(names) - present:
            raise ModelError(f"{self.name} lacks {min(missing)}, which its index lists.", param="model")
        return names

    def _listed_shards(self, present: set[str]) -> list[str]:
        if WEIGHTS_NAME in present or INDEX_NAME not in present:
            return [WEIGHTS_NAME]
        return sorted(set(read_json(self.folder / INDEX_NAME).get("weight_map", {}).values()))


def locate(source: ModelSource) -> ModelFiles:
    """Fetches the model's config and tokenizer, and refuses it if they show that it cannot be loaded.

    Only an absolute path is taken as a folder, so that no model id can reach into the working directory.
    """
    source = with_local_adapter(source)
    snapshot = None
    if not (folder := Path(source.location)).is_absolute():
        code = ["*.py"] if source.trust_remote_code else []
        snapshot = take_snapshot(source, [*_SETTINGS_FILES, *TOKENIZER_FILES, *COPIED_FILES, *code])
        folder = snapshot.folder
    elif not folder.is_dir():
        raise ModelError(f"The folder of {_public_name(source)} does not exist.", param="model")
    _check_format(_public_name(source), _file_names(folder, snapshot))
    config = _load_config(source, folder)
    quantization_of(config)  # refuses a method that cannot be unpacked
    return _with_room_for_adapter(ModelFiles(source, config, folder, snapshot))


def _with_room_for_adapter(files: ModelFiles) -> ModelFiles:
    """An adapter that was trained with new tokens holds their rows, which may lie past the model's own."""
    adapter = files.source.adapter
    size = max(Adapter.open(adapter).token_ids, default=-1) + 1 if adapter else 0
    if not size or size <= files.config.get_text_config().vocab_size:
        return files
    if size - 1 not in files.load_tokenizer().get_vocab().values():
        raise ModelError(
            f"The adapter has a row for the token {size - 1}, which neither the model nor the tokenizer has.",
            param="model",
        )
    return files.with_vocab_size(size)


def _check_format(name: str, present: set[str]) -> None:
    if "adapter_config.json" in present and "config.json" not in present:
        raise ModelError(
            f"{name} is an adapter, and its base was not looked up. Submit it again when the API can reach "
            "Hugging Face; in a ModelSource, give the base as the location.",
            param="model",
        )
    others = sorted(file for file in present if file.endswith(_OTHER_FORMATS))
    if others and not present & {WEIGHTS_NAME, INDEX_NAME}:
        raise ModelError(
            f"{name} keeps its weights in {others[0]}. Only safetensors are read: convert it, or choose a "
            "copy that has them.",
            param="model",
        )
    if "config.json" not in present:
        raise ModelError(f"{name} has no config.json, so it is not a transformers model.", param="model")


def _load_config(source: ModelSource, folder: Path) -> PreTrainedConfig:
    stated = read_json(folder / "config.json")
    model_type = str(stated.get("model_type"))
    if model_type not in CONFIG_MAPPING and not ("auto_map" in stated and source.trust_remote_code):
        raise ModelError(
            f"{_public_name(source)} is of type {model_type}, which transformers does not have. "
            + (_NEEDS_TRUST if "auto_map" in stated else "Choose another model."),
            param="model",
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # each family validates its config with errors of its own
        raise _unreadable("config", source, folder, error) from error
    config._attn_implementation = None  # the engine's to choose, whatever the file asks for
    return config


def _file_names(folder: Path, snapshot: Snapshot | None) -> set[str]:
    return set(snapshot.sizes) if snapshot else {path.name for path in folder.iterdir()}


def _public_name(source: ModelSource) -> str:
    location = Path(source.location)
    return location.name if location.is_absolute() and not source.name else str(source)


def _unreadable(part: str, source: ModelSource, folder: Path, error: Exception) -> ModelError:
    name = _public_name(source)
    cause = " ".join(str(error).replace(str(folder), name).split())
    if "trust_remote_code=True" in cause:  # transformers' advice, which a user of the service cannot follow
        cause = _NEEDS_TRUST
    return ModelError(f"The {part} of {name} cannot be loaded: {cause}", param="model")
