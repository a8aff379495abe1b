import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.errors import ConfigError
from megatune_engine.graders import GradingError, parse_grader, run_grader

EXACT = {
    "type": "string_check",
    "name": "exact",
    "input": "{{sample.output_json.city}}",
    "reference": "{{item.place.city}}",
    "operation": "eq",
}
POLITE = EXACT | {"input": "{{sample.output_text}}", "reference": "{{item.word}}", "operation": "ilike"}
MULTI = {
    "type": "multi",
    "graders": {"exact": EXACT, "polite": POLITE},
    "calculate_output": "exact + polite/4",
}
ITEM = {"place": {"city": "Bonn"}, "word": "please"}


@pytest.mark.parametrize(
    ("config", "param", "words"),
    [
        ({"type": "endpoint"}, "grader.type", "'endpoint' is not supported"),
        ({"type": "python", "source": ""}, "grader.type", "MEGATUNE_ALLOW_PYTHON_GRADERS"),
        (EXACT | {"operation": "gt"}, "grader.operation", "eq, ne, like, ilike"),
        (EXACT | {"reference": None}, "grader.reference", "is required"),
        (EXACT | {"referense": "x"}, "grader.referense", "not a field"),
        (EXACT | {"input": "{{sample.text}}"}, "grader.input", "output_text"),
        (EXACT | {"input": "{{answer}}"}, "grader.input", "item.answer"),
        (EXACT | {"input": "{{item.answer}"}, "grader.input", "never closed"),
        (MULTI | {"calculate_output": "exact + rude"}, "grader.calculate_output", "rude is not one of"),
        (MULTI | {"graders": EXACT}, "grader.graders", "names to graders"),
        (MULTI | {"graders": {"a b": EXACT}}, "grader.graders.a b", "underscores"),
        (MULTI | {"graders": {"inner": MULTI}}, "grader.graders.inner.type", "'multi' is not supported here"),
        (MULTI | {"graders": {"code": {"type": "python"}}}, "grader.graders.code.type", "turned off"),
    ],
)
def test_a_bad_grader_is_refused_by_field(config, param, words):
    with pytest.raises(ConfigError, match=words) as caught:
        parse_grader(config, allow_python=False)
    assert caught.value.param == param


def test_multi_joins_its_parts_and_keeps_those_that_worked():
    grader = parse_grader(MULTI, allow_python=False)
    right = run_grader(grader, ITEM, '{"city": "Bonn"}', models={})
    assert (right.reward, right.sub_rewards, right.error) == (1, {"exact": 1, "polite": 0}, None)
    prose = run_grader(grader, ITEM, "Bonn, please", models={})
    assert (prose.reward, prose.failure) == (0.25, "sample_parse")
    assert prose.error.startswith("exact: The reply is not JSON")


def test_a_multi_whose_parts_all_fail_earns_nothing():
    config = MULTI | {"graders": {"exact": EXACT}, "calculate_output": "1 - exact"}
    grade = run_grader(parse_grader(config, allow_python=False), ITEM, "Not JSON", models={})
    assert (grade.reward, grade.is_ungraded) == (0, True)


def test_a_grader_says_what_it_needs():
    judge = {"type": "reward_model", "model": "ft:judge"}
    grader = parse_grader(MULTI | {"graders": MULTI["graders"] | {"judge": judge}}, allow_python=False)
    assert (grader.item_fields, grader.classifier_names) == ({"place", "word"}, {"ft:judge"})
    grader.check_item(ITEM)
    with pytest.raises(GradingError, match=r"no item\.place\.city"):
        grader.check_item(ITEM | {"place": {"town": "Bonn"}})


def test_parsing_imports_no_heavy_library():
    script = (
        "import sys; from megatune_engine.graders import parse_grader;"
        "parse_grader({'type': 'reward_model', 'model': 'm'}, allow_python=False);"
        "print(sorted({'torch', 'transformers', 'nltk', 'sympy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=8) | st.sampled_from(["multi", "python", "reward_model"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*EXACT, *MULTI]), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.sampled_from([EXACT, MULTI]), st.sampled_from([*EXACT, *MULTI]), JSON)
def test_any_damaged_grader_parses_or_names_a_field(config, key, value):
    try:
        outcome = parse_grader(config | {key: value}, allow_python=True).name
    except ConfigError as error:
        outcome = error.param
    assert outcome.startswith("grader") or outcome in ("exact", "multi", "string_check", value)
