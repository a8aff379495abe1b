import random

import numpy as np
import pytest

from megatune_engine.data.entries import Conversation, content_hash
from megatune_engine.data.selection import held_out, repeated
from megatune_engine.errors import DataError
from tests.engine.data.files import assistant, user


def test_any_split_has_two_sides_that_share_no_row():
    generator = random.Random(0)
    for seed in range(300):
        kinds, share = generator.choice([2, 5, 10**9]), generator.choice([1e-9, 0.1, 0.5, 1 - 1e-9])
        rows = np.array(
            [0, 1, *(generator.randrange(kinds) for _ in range(generator.randrange(40)))], np.uint64
        )
        held = held_out(rows, share, seed)
        assert 0 < len(set(held)) == len(held) < len(rows)
        assert not set(rows[held]) & set(np.delete(rows, held))
        assert set(rows[::-1][held_out(rows[::-1], share, seed)]) == set(rows[held])
        if kinds > 5:
            assert len(held) == min(max(1, round(share * len(rows))), len(rows) - 1)


def test_a_split_is_shuffled_and_never_changes_as_paused_jobs_depend_on_it():
    rows = np.array(
        [content_hash(Conversation([user(f"{n}?"), assistant("é")])) for n in range(40)], np.uint64
    )
    assert held_out(rows, 0.15, seed=1).tolist() == [25, 3, 4, 8, 32, 29]
    assert held_out(rows, 0.15, seed=2).tolist() == [6, 4, 7, 3, 38, 35]
    assert repeated(np.arange(10, 15), 1.4, seed=1).tolist() == [10, 11, 12, 13, 14, 11, 12]


@pytest.mark.parametrize(("rows", "cause"), [([7], "only one"), ([7, 7, 7], "3 that are all the same")])
def test_one_row_cannot_be_split(rows, cause):
    with pytest.raises(DataError, match=cause) as refusal:
        held_out(np.array(rows, np.uint64), 0.5, seed=0)
    assert refusal.value.param == "validation_split"
