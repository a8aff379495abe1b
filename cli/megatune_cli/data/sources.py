"""A data source: a file, a glob, a folder of shards or a saved dataset, on this machine or on the hub."""

import json
import posixpath
from dataclasses import dataclass
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from megatune_cli.data import hub, shards
from megatune_cli.display.console import note
from megatune_cli.errors import InputError
from megatune_cli.paths import expanded

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_SAVED_SPLITS, _SAVED_SHARDS, _SAVED_INFO = "dataset_dict.json", "state.json", "dataset_info.json"


@dataclass(frozen=True)
class Source:
    text: str  # as the user gave it
    # Paths or hub addresses. Data that has no splits has the one `shards.UNNAMED`.
    splits: dict[str, list[str]]

    def split_for(self, *purposes: str) -> str | None:
        """The first split that is for one of `purposes`, which are train, validation and test."""
        return next(filter(None, (shards.split_for(purpose, self.splits) for purpose in purposes)), None)

    def choose(self, *purposes: str) -> str:
        """The split for one of `purposes`. Failing that, the files that name no split, or else the only split."""
        if (split := self.split_for(*purposes)) is not None:
            return split
        if shards.UNNAMED in self.splits:
            return shards.UNNAMED
        if len(self.splits) > 1:
            raise InputError(
                f"{self.text} has the splits {', '.join(map(shards.title, self.splits))}, and no {purposes[0]} "
                "split. Give the folder or the files of the one that you mean."
            )
        (only,) = self.splits
        if shards.purpose_in(only):
            note(f"{self.text} has no {purposes[0]} split, so its {only} split is used.", "yellow")
        return only

    def fetch(self, **split_by_use: str) -> dict[str, list[Path]]:
        """The local files of the split given for each use, as in `fetch(training="train")`.

        If the source has several splits, it tells the user which are used and which are left out.
        """
        if len(self.splits) > 1:
            said = [f"{use} on {shards.title(split)}" for use, split in split_by_use.items()]
            if unused := [shards.title(name) for name in self.splits if name not in split_by_use.values()]:
                said.append(f"leaving out {', '.join(unused)}")
            note(f"Splits of {self.text}: {'; '.join(said)}.")
        return {use: [_local(path) for path in self.splits[split]] for use, split in split_by_use.items()}


def find_source(text: str) -> Source:
    from fsspec.implementations.local import LocalFileSystem  # slow to import, and --help needs none

    if text.startswith(hub.PREFIX):
        with hub.explained(text):
            splits = _splits_at(*hub.open_address(text), text)
        return Source(text, {name: [f"hf://{path}" for path in paths] for name, paths in splits.items()})
    if "://" in text:
        raise InputError(
            f"{text} is neither a path nor an address that starts with {hub.PREFIX}. Download it."
        )
    if not text:
        raise InputError("The name of a data file is empty.")
    return Source(text, _splits_at(LocalFileSystem(), str(expanded(text).absolute()), text))


def _splits_at(fs: "AbstractFileSystem", path: str, text: str) -> dict[str, list[str]]:
    if fs.isfile(path):
        return {shards.UNNAMED: [path]}
    if not fs.isdir(path):
        return {shards.UNNAMED: _matches(fs, path, text)}
    if fs.isfile(f"{path}/{_SAVED_SPLITS}"):
        names = _listed(fs, f"{path}/{_SAVED_SPLITS}", "splits")
        return _with_rows({name: _saved_shards(fs, f"{path}/{name}") for name in names}, text)
    if fs.isfile(f"{path}/{_SAVED_SHARDS}") and fs.isfile(f"{path}/{_SAVED_INFO}"):
        return _with_rows({shards.UNNAMED: _saved_shards(fs, path)}, text)
    names = [found.removeprefix(f"{path}/") for found in fs.find(path)]
    splits = shards.by_split(names, text)
    return {split: [f"{path}/{name}" for name in each] for split, each in splits.items()}


def _matches(fs: "AbstractFileSystem", pattern: str, text: str) -> list[str]:
    try:
        found = sorted(filter(fs.isfile, fs.glob(pattern))) if has_magic(pattern) else []
    except ValueError:
        raise InputError(f"In {text}, ** must stand alone between slashes, as in data/**/*.jsonl.") from None
    if not (found := [path for path in found if not shards.is_hidden(path.rpartition("/")[2])]):
        raise InputError(f"There is no file at {text}.")
    shared = len(posixpath.commonpath(found))
    splits = {shards.split_of(PurePosixPath(path[shared:])) for path in found} - {shards.UNNAMED}
    if len(splits) > 1:
        note(f"{text} takes the files of several splits together: {', '.join(sorted(splits))}.", "yellow")
    return found


def _with_rows(splits: dict[str, list[str]], text: str) -> dict[str, list[str]]:
    """An empty split is saved with no shards."""
    if not any(splits.values()):
        raise InputError(f"{text} is a saved dataset with no rows.")
    return {name: paths for name, paths in splits.items() if paths}


def _saved_shards(fs: "AbstractFileSystem", folder: str) -> list[str]:
    """Only the shards that a saved dataset lists, since `map` and `filter` leave cache files beside them."""
    return [f"{folder}/{name}" for name in _listed(fs, f"{folder}/{_SAVED_SHARDS}", "_data_files")]


def _listed(fs: "AbstractFileSystem", path: str, key: str) -> list[str]:
    """The file names under `key` in the JSON at `path`. One that leads out of its folder is refused."""
    try:
        entries = json.loads(fs.cat_file(path))[key]
        names = [entry["filename"] if isinstance(entry, dict) else entry for entry in entries]
        if all(name.strip(".") and "/" not in name for name in names):
            return names
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        pass
    raise InputError(f"{path} is missing, or not as `save_to_disk` writes it. Save the dataset again.")


def _local(path: str) -> Path:
    return hub.download(path) if path.startswith(hub.PREFIX) else Path(path)
