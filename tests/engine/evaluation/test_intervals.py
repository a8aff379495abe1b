import numpy as np
import pytest

from megatune_engine.evaluation.intervals import interval


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1] * 81 + [0] * 182, (0.2553, 0.3662)),
        ([0] * 20, (0, 0.1611)),
        ([1] + [0] * 28, (0.0061, 0.1718)),
        # A mean of 2 and a standard error of 1, with 1 degree of freedom; and of 3 and 0.7071, with 4.
        ([1, 3], (2 - 12.7062, 2 + 12.7062)),
        ([1, 2, 3, 4, 5], (3 - 2.7764 * 0.70711, 3 + 2.7764 * 0.70711)),
        ([0.5, 0.5], (0.5, 0.5)),
    ],
)
def test_known_intervals(scores, expected):
    assert interval(scores) == pytest.approx(expected, abs=1e-4)


def test_a_perfect_score_lies_in_its_interval_and_one_graded_row_has_none():
    assert all(interval([1.0] * count)[1] == 1 for count in range(1, 50))
    assert interval([0.5]) is interval([]) is None


def test_about_95_in_100_intervals_hold_the_true_mean():
    draws = np.random.default_rng(0).random((1000, 60)) < 0.3
    bounds = [interval(row.astype(float).tolist()) for row in draws]
    assert 930 <= sum(low <= 0.3 <= high for low, high in bounds) <= 970
