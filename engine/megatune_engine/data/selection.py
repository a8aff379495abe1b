"""Which rows are held out, and which an epoch repeats. Both follow from the seed, so a resumed job stores neither."""

import numpy as np
from numpy.typing import NDArray

from megatune_engine.data.order import permutation
from megatune_engine.errors import DataError
from megatune_engine.system.seeds import derive_seed

Positions = NDArray[np.int64]


def held_out(content_hashes: NDArray[np.uint64], share: float, seed: int) -> Positions:
    """The positions of `share` of the rows, shuffled. Identical rows stay together, and each side gets some.

    A row's rank depends on the seed and its content alone, so jobs on other models, or on the same rows in
    another order, hold out the same ones.
    """
    rows = len(content_hashes)
    distinct, group_of_row, sizes = np.unique(content_hashes, return_inverse=True, return_counts=True)
    if len(distinct) < 2:
        has = "only one that can be used" if rows == 1 else f"{rows:,} that are all the same"
        raise DataError(
            f"validation_split needs at least two different rows, and the training data has {has}.",
            param="validation_split",
        )
    ranks = np.fromiter((derive_seed(seed, "split", int(each)) for each in distinct), np.int64)
    groups = np.argsort(ranks, kind="stable")
    room = min(max(1, round(share * rows)), rows - 1)
    is_held = np.zeros(len(distinct), np.bool_)
    for group in groups:
        if sizes[group] <= room:
            is_held[group] = True
            room -= sizes[group]
        if not room:
            break
    if not is_held.any():  # every row has more copies than there is room for
        is_held[groups[sizes[groups].argmin()]] = True
    positions = np.flatnonzero(is_held[group_of_row])
    return positions[permutation(len(positions), derive_seed(seed, "validation order"))]


def repeated_count(rows: int, repeat: float) -> int:
    """However small the fraction, a file that has rows gives one."""
    return max(1, round(repeat * rows)) if rows else 0


def repeated(positions: Positions, repeat: float, seed: int) -> Positions:
    """Whole passes over `positions`, and then a random part of them, in their order."""
    if not len(positions):
        return positions
    passes, rest = divmod(repeated_count(len(positions), repeat), len(positions))
    part = np.sort(permutation(len(positions), seed)[:rest])
    return np.concatenate([np.tile(positions, passes), positions[part]])
