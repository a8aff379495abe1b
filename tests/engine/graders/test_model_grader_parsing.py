import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.errors import ConfigError
from megatune_engine.graders import GradingContext, check_grader_size
from tests.engine.graders.judges.configs import ASKED, LABEL, SCORE, graded, grader_of

IMAGE = {"type": "input_image", "image_url": "{{item.url}}"}


def saying(content, **more):
    return SCORE | {"input": [*ASKED, {"role": "user", "content": content, **more}]}


@pytest.mark.parametrize(
    ("config", "param", "words"),
    [
        (SCORE | {"input": "{{sample.output_text}}"}, "input", "must be a list"),
        (SCORE | {"input": ["Rate it."]}, "input[0]", "must be an object"),
        (SCORE | {"base_url": "elsewhere"}, "base_url", "not a field"),
        (saying("a", role="tool"), "input[1].role", "user, assistant, system, developer"),
        (saying(None), "input[1].content", "is required"),
        (saying(IMAGE), "input[1].content", "is an image, and a judge here reads only text"),
        (saying(["a", {"type": "input_audio"}]), "input[1].content[1]", "is audio"),
        (saying([{"type": "output_text", "text": "{{reply}}"}]), "input[1].content[0].text", "item.answer"),
        (SCORE | {"range": [1, 1]}, "range", "the lower one first"),
        (SCORE | {"range": [0, 10**400]}, "range", "two numbers"),
        (
            SCORE | {"sampling_params": {"max_tokens": 1}},
            "sampling_params.max_tokens",
            "max_completions_tokens",
        ),
        (SCORE | {"sampling_params": {"seed": 0.5}}, "sampling_params.seed", "whole number"),
        (SCORE | {"sampling_params": {"top_p": 0}}, "sampling_params.top_p", "above 0"),
        (LABEL | {"labels": ["good"]}, "labels", "two or more"),
        (LABEL | {"labels": ["good", " good"]}, "labels[1]", "repeats"),
        (LABEL | {"labels": ["good", True]}, "labels[1]", "in quotes"),
        (LABEL | {"labels": ["good", " "]}, "labels[1]", "one line"),
        (LABEL | {"labels": ["good", "\ud800"]}, "labels[1]", "one line"),
        (LABEL | {"labels": list(map(str, range(257)))}, "labels", "the limit is 256"),
        (LABEL | {"passing_labels": ["Good"]}, "passing_labels", "not among the labels"),
        (saying(["a"] * 1000), "input", "1,001 messages or content parts"),
        (saying([{"type": "input_text", "text": "{{item.a}}" * 1000}]), "input", "1,001 variables"),
        (saying("a" * 10**6), "input", "characters, and the limit is 1,000,000"),
    ],
)
def test_a_bad_model_grader_is_refused_by_field(config, param, words):
    with pytest.raises(ConfigError, match=words) as caught:
        check_grader_size(config) or grader_of(config)
    assert caught.value.param == f"grader.{param}"


def test_it_says_what_it_reads_and_whom_it_asks():
    grader = grader_of(saying(["{{item.question}}", {"type": "input_text", "text": "{{sample.messages}}"}]))
    assert (grader.item_fields, grader.sample_fields) == ({"question"}, {"output_text", "messages"})
    assert (grader.judge_names, grader.classifier_names) == ({"judge"}, set())


def test_the_limit_on_a_filled_in_template_is_for_all_the_messages_together():
    (grade,) = graded(SCORE | {"input": ASKED * 3}, ["a" * 700_000], GradingContext({}, "cpu"))
    assert "passes the limit of 2,000,000 characters" in grade.error


KEYS = st.sampled_from([*LABEL, "range", "sampling_params", "role", "content", "text", "seed", "top_p"])
JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["user", "input_text", "good", "{{", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(st.sampled_from([SCORE, LABEL]), KEYS, JSON)
def test_any_damaged_one_parses_or_names_a_field(config, key, value):
    for damaged in (config | {key: value}, saying(value), saying([value])):
        try:
            check_grader_size(damaged)
            assert grader_of(damaged).question.spellings
        except ConfigError as error:
            assert error.param.startswith("grader.")  # noqa: PT017
