"""The teacher's distributions on disk: one record for each trained token, found by the row that holds it."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatune_engine.data.examples import Row

# Both are part of the checkpoint format.
RECORDS, INDEX = "teacher_records.bin", "teacher_index.npy"
_INDEX_ENTRY = np.dtype([("row", "V16"), ("first_record", "<i8")])


class Distributions(NamedTuple):
    tokens: Tensor  # (positions, top_k)
    log_probs: Tensor  # (positions, top_k + 1). The last column is for all the other tokens


def record_type(top_k: int) -> np.dtype:
    return np.dtype([("tokens", "<i4", (top_k,)), ("log_probs", "<f4", (top_k + 1,))])


def digest_of(row: Row) -> bytes:
    return hashlib.blake2b(row.tokens.tobytes() + row.trained.tobytes(), digest_size=16).digest()


def write_distributions(
    folder: Path, top_k: int, passes: Iterable[tuple[Sequence[Row], Distributions]]
) -> dict[str, Path]:
    """Returns the files, by name."""
    entries, written = [], 0
    with (folder / RECORDS).open("wb") as file:
        for rows, distributions in passes:
            records = np.empty(len(distributions.tokens), record_type(top_k))
            records["tokens"], records["log_probs"] = distributions
            file.write(records.data)
            for row in rows:
                entries.append((digest_of(row), written))
                written += row.trained_tokens
    np.save(folder / INDEX, np.array(entries, _INDEX_ENTRY))
    return {name: folder / name for name in (RECORDS, INDEX)}


class TeacherFile:
    def __init__(self, files: Mapping[str, Path], top_k: int) -> None:
        self._path, self._record = files[RECORDS], record_type(top_k)
        self._first_records: dict[bytes, int] = dict(np.load(files[INDEX]).tolist())

    def read(self, rows: Sequence[Row]) -> Distributions:
        """In the order of a step's scores."""
        records = np.concatenate([self._records_of(row) for row in rows])
        return Distributions(torch.tensor(records["tokens"]), torch.tensor(records["log_probs"]))

    def _records_of(self, row: Row) -> np.ndarray:
        offset = self._first_records[digest_of(row)] * self._record.itemsize
        return np.fromfile(self._path, self._record, row.trained_tokens, offset=offset)
