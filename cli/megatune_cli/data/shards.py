"""Which files of a folder are data, and which split each belongs to, going by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from megatune_cli.errors import InputError

UNNAMED = ""  # the split of files that name none

_WORDS = {
    "train": ("train", "training", "trainset"),
    "validation": ("validation", "valid", "val", "dev", "valset", "devset"),
    "test": ("test", "testing", "eval", "evaluation", "testset"),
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
    """The split named for `purpose`, or else the only one with such a word in its name, like `train_sft`."""
    found = [split for split in splits if purpose_in(split) == purpose]
    exact = [split for split in found if split.lower() in _PURPOSES]
    if exact:
        return exact[0]
    return found[0] if len(found) == 1 else None


def by_split(names: Iterable[str], folder: str) -> dict[str, list[str]]:
    """The data files among `names`, which are relative to `folder`, grouped by their split."""
    splits = defaultdict(list)
    for name in sorted(names):
        path = PurePosixPath(name)
        if _is_data(path):
            splits[split_of(path)].append(name)
    if not splits:
        raise InputError(f"{folder} holds no data: no file in it ends in .{', .'.join(_FORMATS)}.")
    for split, files in splits.items():
        if split != UNNAMED or "train" not in splits:  # beside a train split, stray files are only left out
            _require_one_dataset(files, folder)
    return dict(splits)


def _is_data(path: PurePosixPath) -> bool:
    is_skipped = _NOT_DATA.fullmatch(path.name) or any(map(is_hidden, path.parts))
    return format_of(path.name) in _FORMATS and not is_skipped


def _require_one_dataset(names: list[str], folder: str) -> None:
    """Files in several formats are often copies of one another, and those in several folders other datasets."""
    first, *others = map(PurePosixPath, names)
    for other in others:
        if (other.parent, format_of(other.name)) != (first.parent, format_of(first.name)):
            pattern = f"{folder.rstrip('/')}/{first.with_name(f'*{first.suffix}')}"
            example = pattern if other.parent == first.parent else pattern.rpartition("/")[0]
            raise InputError(
                f"{folder} holds {first} and {other}, which may not be shards of one dataset. Give the files or "
                f"the folder that you mean, such as '{example}'."
            )


def split_of(path: PurePosixPath) -> str:
    """The hub's `train_sft-00000-of-00002.parquet` spells its split out. Elsewhere, a word in the path tells it.

    The word that ends a file's name counts most, as in `training_data_test.jsonl`, and then its folder's.
    """
    stem = path.name.lower().removesuffix(".gz").rpartition(".")[0]
    last_word = "".join(re.findall("[a-z]+", stem)[-1:])
    if not _SHARD_NUMBER.search(path.name) and last_word in _PURPOSES:
        return _PURPOSES[last_word]
    if purpose := purpose_in(str(path.parent)):
        return purpose
    if (stem := _SHARD_NUMBER.sub("", path.name)) != path.name and stem not in ("data", "part", "shard"):
        return stem
    return purpose_in(path.name) or UNNAMED


def purpose_in(name: str) -> str | None:
    """Which of train, validation and test the name speaks of, if any. Its last such word decides."""
    words = re.findall("[a-z]+", name.lower())
    return next((_PURPOSES[word] for word in reversed(words) if word in _PURPOSES), None)
