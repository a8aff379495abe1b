import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.graders import GradingError
from megatune_engine.graders.formula import Formula

VALUES = {"a": 0.5, "b": 2.0}


def evaluate(text):
    return Formula.parse(text, VALUES).evaluate(VALUES)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0.8 * a +\n 0.2 * b", 0.8),
        ("1 + b ^ 3 * a", 5),
        ("-b ^ 2", -4),
        ("max(a, b, 1) - min(a, b) + abs(-1) + floor(a) + ceil(a)", 3.5),
        ("log(exp(sqrt(b * b)))", 2),
    ],
)
def test_arithmetic_follows_the_usual_precedence(text, value):
    assert evaluate(text) == pytest.approx(value)


@pytest.mark.parametrize(
    "text",
    ["", "c", "a.real", "open('x')", "[a]", "a if b else 1", "'a'", "True", "max(a)", "1j", "-" * 500 + "a"],
)
def test_anything_but_arithmetic_is_refused(text):
    with pytest.raises(ValueError, match=r"not arithmetic|not allowed|not one of|nests"):
        Formula.parse(text, VALUES)


@pytest.mark.parametrize("text", ["1 / (b - 2)", "log(0)", "(-b) ^ a", "9 ^ 9 ^ 9 ^ 9", "1e999", "9" * 400])
def test_a_result_that_is_not_finite_fails_that_reply(text):
    with pytest.raises(GradingError, match="no finite value"):
        evaluate(text)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"ab+-*/^(),.09 \0", "max(", "log("]), max_size=12).map("".join))
def test_any_formula_is_refused_or_finite(text):
    try:
        formula = Formula.parse(text, VALUES)
    except ValueError:
        return
    try:
        assert math.isfinite(formula.evaluate(VALUES))
    except GradingError:
        return


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["|a", "+a", "^a", ".a", "()", "[a]", "<a", " or a", ",a", " if a else a"]),
    st.sampled_from(["a{}", "[a{}]", "-(a{})", "max(a{}, b)"]),
    st.integers(150, 1000),
)
def test_a_long_chain_of_any_operator_is_refused_briefly(link, frame, count):
    with pytest.raises(ValueError, match=r"not arithmetic|not allowed|nests|longer") as caught:
        Formula.parse(frame.format(link * count) + "|a", VALUES)
    assert len(str(caught.value)) < 250


def test_a_formula_of_the_wrong_operator_is_quoted():
    with pytest.raises(ValueError, match=r"^'a\|a\|.*\.\.\. is not allowed"):
        Formula.parse("a" + "|a" * 990, VALUES)
