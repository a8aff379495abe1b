"""Which examples each step trains on. It follows from the seed and the step, so a resumed job needs no cursor."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from megatune_engine.system.seeds import derive_seed


def examples_at(step: int, examples: int, batch_size: int, seed: int) -> list[int]:
    """Steps count from 1. Each epoch is shuffled anew, and its last step takes what is left."""
    epoch, position = divmod(step - 1, math.ceil(examples / batch_size))
    order = _shuffled(examples, derive_seed(seed, "shuffle", epoch))
    return order[position * batch_size : (position + 1) * batch_size].tolist()


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    # The legacy generator, because numpy promises that its stream will never change.
    return np.random.RandomState(seed % 2**32).permutation(count)


_shuffled = functools.lru_cache(maxsize=1)(permutation)
