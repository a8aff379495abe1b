"""Which files of a folder are data, and which split each belongs to, going by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from megatune_cli.errors import InputError

UNNAMED = ""  # the split of files that name none

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_PURPOSES = {word: purpose for purpose, words in _WORDS.items() for word in words}
_FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "tab", "parquet", "arrow", "xlsx", "txt", "text", "md")
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|notice|changelog|citation|requirements)(\.md|\.txt)|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}\b.*")


def format_of(name: str) -> str:
    """The extension that the service reads a file by."""
    return name.strip().lower().removesuffix(".gz").rpartition(".")[2]


def is_hidden(name: str) -> bool:
    """Such as `.git`, macOS's `._data.csv`, Spark's `_SUCCESS` and Excel's `~$data.xlsx`."""
    return name.startswith((".", "_", "~$"))


def title(split: str) -> str:
    return split or "the files that name no split"


def split_for(purpose: str, splits: Iterable[str]) -> str | None:
    """The split that is called so, or else the only one with that word in its name, such as `train_sft`."""
    found = [split for split in splits if _purpose_in(split) == purpose]
    exact = [split for split in found if split.lower() in _PURPOSES]
    return exact[0] if exact else found[0] if len(found) == 1 else None


def by_split(names: Iterable[str], folder: str) -> dict[str, list[str]]:
    """`names` are relative to `folder`."""
    splits = defaultdict(list)
    for name in sorted(names):
        path = PurePosixPath(name)
        if format_of(name) in _FORMATS and not (
            _NOT_DATA.fullmatch(path.name) or any(map(is_hidden, path.parts))
        ):
            splits[_split_of(path)].append(name)
    if not splits:
        raise InputError(f"{folder} holds no data: no file in it ends in .{', .'.join(_FORMATS)}.")
    for split, files in splits.items():
        if split != UNNAMED or "train" not in splits:  # beside a train split, stray files are only left out
            _require_one_dataset(files, folder)
    return dict(splits)


def _require_one_dataset(names: list[str], folder: str) -> None:
    """Files in several formats are often copies of one another, and those in several folders other datasets."""
    first, *others = map(PurePosixPath, names)
    for other in others:
        if (other.parent, format_of(other.name)) != (first.parent, format_of(first.name)):
            raise InputError(
                f"{folder} holds {first} and {other}, which may not be shards of one dataset. Give the folder "
                f"or the files that you mean, or a pattern such as '{folder.rstrip('/')}/**/*{first.suffix}'."
            )


def _split_of(path: PurePosixPath) -> str:
    """The hub's `train_sft-00000-of-00002.parquet` spells its split out. Elsewhere, a word in the path tells it."""
    if purpose := _purpose_in(str(path.parent)):
        return purpose
    if (stem := _SHARD_NUMBER.sub("", path.name)) != path.name and stem not in ("data", "part", "shard"):
        return stem
    return _purpose_in(path.name) or UNNAMED


def _purpose_in(name: str) -> str | None:
    return next(filter(None, map(_PURPOSES.get, re.findall("[a-z]+", name.lower()))), None)
