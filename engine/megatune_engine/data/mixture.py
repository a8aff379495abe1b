"""From a job's tokenized files to its training set and its held-out rows."""

from collections.abc import Sequence

import numpy as np

from megatune_engine.data.corpus import Corpus
from megatune_engine.data.dataset import Dataset
from megatune_engine.data.limits import MAX_REPEATED_EXAMPLES
from megatune_engine.data.selection import Positions, held_out, repeated, repeated_count
from megatune_engine.errors import ConfigError
from megatune_engine.system.seeds import derive_seed


def mix(
    corpus: Corpus, repeats: Sequence[float], validation_split: float | None, seed: int
) -> tuple[Dataset, Dataset | None]:
    """`repeats` has a number for each file. Rows are held out first, so no repeat brings one into training."""
    # A sampled corpus lacks most rows. Numbering them after its examples keeps the counts right.
    kept = len(corpus.examples)
    passed_over = np.arange(kept, kept + sum(file.passed_over for file in corpus.files))
    kept_by_file = _split(np.arange(kept), [file.examples for file in corpus.files])
    passed_over_by_file = _split(passed_over, [file.passed_over for file in corpus.files])
    by_file = [np.concatenate(both) for both in zip(kept_by_file, passed_over_by_file, strict=True)]

    def dataset(numbers: Positions) -> Dataset:
        return Dataset(corpus, numbers[numbers < kept], passed_over=int((numbers >= kept).sum()))

    validation, is_held = None, np.zeros(kept + len(passed_over), np.bool_)
    if validation_split:
        hashes = np.concatenate([np.asarray(corpus.examples.content_hashes), passed_over.astype(np.uint64)])
        held = held_out(hashes, validation_split, seed)
        is_held[held] = True
        validation = dataset(held)
    left = [numbers[~is_held[numbers]] for numbers in by_file]
    _check_repeats(corpus, [len(numbers) for numbers in left], repeats)
    parts = [
        repeated(numbers, repeats[index], derive_seed(seed, "repeat", index))
        for index, numbers in enumerate(left)
    ]
    return dataset(np.concatenate(parts)), validation


def _split(numbers: Positions, sizes: list[int]) -> list[Positions]:
    return np.split(numbers, np.cumsum(sizes)[:-1])


def _check_repeats(corpus: Corpus, rows: Sequence[int], repeats: Sequence[float]) -> None:
    added = [repeated_count(count, repeat) - count for count, repeat in zip(rows, repeats, strict=True)]
    if sum(added) > MAX_REPEATED_EXAMPLES:
        file = corpus.files[added.index(max(added))]
        raise ConfigError(
            f"Repeats add {sum(added):,} examples to an epoch, most of all those of {file.file.name}, and the "
            f"limit is {MAX_REPEATED_EXAMPLES:,}. Lower its repeat, and raise n_epochs.",
            param=f"{file.param}.repeat",
        )
