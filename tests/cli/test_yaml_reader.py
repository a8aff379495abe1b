import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_cli.errors import InputError
from megatune_cli.yaml_reader import parse_yaml

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-5", 1e-5), ("2.5E3", 2500.0), ("16", 16), ("007", "007"), ("no", "no"), ("false", False),
     ("2026-01-01", "2026-01-01"), ("1:30", "1:30"), (".nan", ".nan"), ("", None), ("[q, v]", ["q", "v"])],
)  # fmt: skip
def test_scalars_are_read_as_json_reads_them(text, value):
    parsed = parse_yaml(f"key: {text}", place="job.yaml")["key"]
    assert (parsed, type(parsed)) == (value, type(value))


@quick
@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=20), inner),
        max_leaves=8,
    )
)
def test_json_is_read_unchanged(value):
    assert parse_yaml(json.dumps(value, indent="\t"), place="grader.json") == value


@quick
@given(st.text("ab1e.-:[]{},&*!?|>'\"#% \n\t\0") | st.binary())
def test_any_text_is_read_as_plain_data_or_refused_with_a_message(text):
    with suppress(InputError):
        json.dumps(parse_yaml(text, place="job.yaml"), allow_nan=False)


def test_a_repeated_key_in_json_keeps_its_last_value_with_a_warning(capsys):
    assert parse_yaml('{"lora": {"rank": 1, "rank": 2}}', place="job.json") == {"lora": {"rank": 2}}
    assert "job.json: rank is given twice" in capsys.readouterr().err
