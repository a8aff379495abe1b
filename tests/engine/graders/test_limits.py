"""An oversized grader is refused, and a reply that passes a limit fails alone."""

import tracemalloc

import pytest

from megatune_engine.errors import ConfigError
from megatune_engine.graders import Completion, GradingContext, check_grader_size, parse_grader, similarity
from megatune_engine.graders.limits import (
    MAX_GRADER_CHARS,
    MAX_PARTS,
    MAX_READ_CHARS,
    MAX_TEXT_CHARS,
    MAX_VALUE_NESTING,
    MAX_VARIABLES,
)

REPLY = "{{sample.output_text}}"


def contains(text=REPLY, reference="a"):
    return {"type": "string_check", "operation": "like", "input": text, "reference": reference}


def multi(parts, part=None):
    graders = {f"p{number}": part or contains() for number in range(parts)}
    return {"type": "multi", "graders": graders, "calculate_output": "p0"}


def grades(config, *replies, item=None):
    completions = [Completion.of_text(item or {}, reply) for reply in replies]
    return parse_grader(config, allow_python=True).grade(completions, GradingContext({}, "cpu"))


@pytest.mark.parametrize(
    ("of_size", "limit", "param"),
    [
        (multi, MAX_PARTS, "grader.graders"),
        (lambda count: contains(REPLY * count), MAX_VARIABLES, "grader.input"),
        (lambda count: multi(2, contains(REPLY * -(-count // 2))), MAX_VARIABLES, "grader.graders.p1.input"),
        (
            lambda count: contains("a" * (count - len("string_checklikea"))),
            MAX_GRADER_CHARS,
            "grader.reference",
        ),
    ],
)
def test_a_new_grader_past_a_limit_is_refused_and_a_stored_one_still_runs(of_size, limit, param):
    check_grader_size(of_size(limit))
    with pytest.raises(ConfigError, match=f"^{param} .* the limit is {limit:,}") as caught:
        check_grader_size(of_size(limit + 1))
    assert caught.value.param == param
    assert grades(of_size(limit + 1), "a")[0].reward == 1


@pytest.mark.parametrize("config", [{}, {"graders": 3}, {"graders": {"a": None}}, {"input": ["{{"]}])
def test_a_malformed_grader_is_left_to_the_parser(config):
    check_grader_size(config)
    with pytest.raises(ConfigError, match="type is required"):
        parse_grader(config, allow_python=False)


def test_a_template_is_filled_in_up_to_the_limit():
    fits, too_long = grades(contains(REPLY * 2), "a" * (MAX_TEXT_CHARS // 2), "a" * (MAX_TEXT_CHARS // 2 + 1))
    assert (fits.reward, fits.error) == (1, None)
    assert too_long.is_ungraded
    assert f"limit of {MAX_TEXT_CHARS:,} characters at {REPLY}" in too_long.error


@pytest.mark.parametrize("variable", [REPLY, "{{sample.output_json}}"])
def test_a_text_past_the_limit_is_never_built(variable):
    reply = f'["{"a" * 200_000}"]'
    tracemalloc.start()
    (grade,) = grades(contains(variable * MAX_VARIABLES), reply)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "passes the limit" in grade.error
    assert peak < 2 * MAX_TEXT_CHARS


def test_the_parts_of_a_multi_share_one_limit():
    share = MAX_READ_CHARS // MAX_PARTS
    too_long, fits = grades(multi(MAX_PARTS), "a" * (share + 1), "a" * share)
    assert (fits.reward, fits.error) == (1, None)
    assert too_long.is_ungraded
    assert f"limit of {MAX_READ_CHARS:,} characters at {REPLY}" in too_long.error


@pytest.mark.parametrize(("metric", "unit"), [("fuzzy_match", "a"), ("rouge_l", "a ")])
def test_a_metric_that_aligns_limits_the_product_of_the_lengths(metric, unit, monkeypatch):
    monkeypatch.setattr(similarity, "MAX_ALIGNED_PAIRS", 100)
    config = {"type": "text_similarity", "evaluation_metric": metric, "input": REPLY, "reference": unit * 10}
    too_long, fits = grades(config, unit * 11, unit * 10)
    assert (fits.reward, fits.error) == (1, None)
    assert too_long.is_ungraded
    assert too_long.error.startswith(f"{metric} would align an input of 11 ")


@pytest.mark.parametrize(
    "config",
    [
        contains("{{sample.output_json}}", "[]"),
        {"type": "python", "source": "def grade(sample, item): return 1"},
    ],
)
def test_no_depth_of_json_in_a_reply_ends_the_grading(config):
    depths = [MAX_VALUE_NESTING, MAX_VALUE_NESTING + 1, *range(850, 1001)]
    fits, too_deep, *_ = grades(config, *("[" * depth + "]" * depth for depth in depths))
    assert (fits.reward, fits.error) == (1, None)
    assert (
        too_deep.error == f"sample.output_json is nested deeper than the limit of {MAX_VALUE_NESTING} levels."
    )


def test_no_depth_of_arguments_in_a_call_ends_the_grading():
    calls = [f'{{"name": "a", "arguments": {"[" * depth}{"]" * depth}}}' for depth in range(850, 1001)]
    assert [grade.reward for grade in grades(contains(), *calls)] == [1] * len(calls)
