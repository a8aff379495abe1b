import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.graders.judges.questions import Labels, Scale

ENDS = st.floats(-1e9, 1e9) | st.integers(-200, 200).map(float)


@pytest.mark.parametrize(
    ("low", "high", "count", "some"),
    [
        (0.0, 1.0, 11, {"0", "0.0", "0.3", "1", "1.0"}),
        (1.0, 5.0, 5, {"1", "5"}),
        (0.0, 100.0, 101, {"0", "85", "100"}),
        (-1.0, 1.0, 3, {"-1", "0", "1"}),
        (-0.0, 1000.0, 11, {"0", "100", "1000"}),
        (0.25, 2.0, 19, {"0.25", "0.3", "2", "2.0"}),
    ],
)
def test_a_scale_offers_round_numbers(low, high, count, some):
    spellings = Scale(low, high).spellings
    assert len(set(spellings.values())) == count
    assert some <= spellings.keys()


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(ENDS, min_size=2, max_size=2, unique=True).map(sorted))
def test_any_scale_has_both_its_ends_and_few_numbers_between(ends):
    spellings = Scale(*ends).spellings
    values = {float(text) for text in spellings}
    assert ([min(values), max(values)], len(values) <= 102) == (ends, True)
    assert all(float(text) == float(answer) and "E" not in text for text, answer in spellings.items())


def test_a_label_is_never_taken_for_the_capital_of_another():
    assert Labels(("a", "A", "b"), frozenset("a")).spellings == {"a": "a", "A": "A", "b": "b", "B": "b"}
