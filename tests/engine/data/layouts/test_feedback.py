import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.data.entries import Conversation, Document, Excluded, Labelled, content_hash
from megatune_engine.data.label_balance import balance_warnings
from megatune_engine.errors import ConfigError, DataError
from tests.engine.data.files import (
    assistant,
    call,
    prepared,
    read_entries,
    read_file,
    result,
    saved_as,
    trained_texts,
    user,
)
from tests.engine.data.toy_tokenizers import byte_tokenizer

ROW = {"prompt": "Sky?", "completion": "Blue"}
CHAT = Conversation([user("Sky?"), assistant("Blue")])
GOOD, BAD = Labelled(CHAT, True), Labelled(CHAT, False)
SHAREGPT = [{"from": "human", "value": "Sky?"}, {"from": "gpt", "value": "Blue"}]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (ROW, "label"),
        ({"prompt": [user("Sky?")], "completion": [assistant("Blue")]}, "label"),
        ({"messages": CHAT.messages}, " Label"),
        ({"conversations": SHAREGPT}, "kto_tag"),
        ({"instruction": "Sky?", "input": "", "output": "Blue"}, "kto_tag"),
        ({"human": "Sky?", "assistant": "Blue"}, "isDesirable"),
    ],
)
@pytest.mark.parametrize("extension", ["jsonl", "csv"])
def test_each_supervised_layout_takes_a_label(tmp_path, extension, row, name):
    file = saved_as(tmp_path, extension, [{**row, name: True}, {**row, name: False}])
    assert read_file(file, "kto") == ([GOOD, BAD], ())


def test_raw_text_takes_a_label(tmp_path):
    assert read_entries(tmp_path, [{"text": "Prose", "label": 0}], "kto") == [
        Labelled(Document("Prose"), False)
    ]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("label", 1, 0),
        ("label", "1,0", " 0.0 "),
        ("label", "WAHR", "FALSCH"),
        ("label", "Yes", "n"),
        ("label", "Thumbs up", "thumbs-down"),
        ("label", "👍🏽", "👎"),
        ("undesirable", False, True),
        ("undesirable", "good", "bad"),
    ],
)
def test_the_spellings_of_a_label(tmp_path, name, good, bad):
    assert read_entries(tmp_path, [{**ROW, name: good}, {**ROW, name: bad}], "kto") == [GOOD, BAD]


@pytest.mark.parametrize("name", ["flagged", "undesirable", "label"])
def test_true_is_bad_in_a_field_that_is_mapped_as_undesirable(tmp_path, name):
    rows = [{**ROW, name: False}, {**ROW, name: True}]
    assert read_entries(tmp_path, rows, "kto", {"undesirable": name}) == [GOOD, BAD]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "the row has no label, only the fields 'prompt', 'completion'"),
        ({"label": " "}, "the row has no label"),
        ({"label": None, "thumb": 1}, "the row has no label.*'thumb'.*name it with columns"),
        ({"label": -1}, "'label' must be true for a good reply or false for a bad one, not -1"),
        ({"label": 0.5}, "not 0.5"),
        ({"label": "maybe"}, "not 'maybe'"),
        ({"label": [True]}, r"not \[True\]"),
        ({"label": True, "kto_tag": "no"}, "'label': true and 'kto_tag': no contradict"),
        ({"label": 0, "label_name": "good"}, "'label_name': good and 'label': 0 contradict"),
    ],
)
def test_a_label_that_is_missing_or_unclear_is_refused_with_its_place(tmp_path, fields, cause):
    with pytest.raises(DataError, match=f"train.jsonl, line 2: .*{cause}"):
        read_entries(tmp_path, [{**ROW, "label": True}, {**ROW, **fields}], "kto")


VALUES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.lists(st.booleans())
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(labels=st.dictionaries(st.sampled_from(["label", "kto_tag", "desirable"]), VALUES))
def test_any_label_is_read_as_written_or_refused(tmp_path_factory, labels):
    try:
        (entry,) = read_entries(tmp_path_factory.getbasetemp(), [{**ROW, **labels}], "kto")
    except DataError:
        assert not labels or any(value is not True for value in labels.values())
    else:
        assert all(entry.desirable == value for value in labels.values() if isinstance(value, int))


def test_columns_chooses_the_label_and_no_other_field_then_drops_the_row(tmp_path):
    file = saved_as(tmp_path, "csv", [{**ROW, "keep": False, "label": "maths", "kto_tag": False}])
    read, (warning,) = read_file(file, "kto", {"label": "keep"})
    assert read == [BAD]
    assert "does not use the fields 'kto_tag', 'label'" in warning
    with pytest.raises(ConfigError, match="only the method kto reads"):
        read_file(file, "supervised", {"label": "keep"})


def test_a_row_that_is_marked_to_be_left_out_needs_no_label(tmp_path):
    skipped, kept = read_entries(tmp_path, [{**ROW, "skip": True}, {**ROW, "label": False}], "kto")
    assert (type(skipped), kept) == (Excluded, BAD)


def test_the_label_is_about_the_last_turn_with_its_tool_calls(tmp_path):
    turn = [
        user("Rain?"),
        assistant("", tool_calls=[call({"city": "Oslo"})]),
        result("wet"),
        assistant("Yes"),
    ]
    tokenizer, row = (
        byte_tokenizer(None),
        {"messages": [*CHAT.messages, *turn, user("Thanks")], "label": False},
    )
    dataset = prepared(tmp_path, [row], tokenizer, "kto")
    called, answered = trained_texts(dataset[0], tokenizer)
    assert ("Oslo" in called, answered, dataset[0].desirable) == (True, "Yes</s>", False)
    assert any("earlier replies carry no loss: 1 row" in warning for warning in dataset.summary.warnings)


def test_a_reply_is_held_out_whatever_its_label():
    assert content_hash(GOOD) == content_hash(BAD) == content_hash(CHAT)


@pytest.mark.parametrize(
    ("method", "row", "advice"),
    [
        ("supervised", {**ROW, "label": False}, "use the method kto"),
        ("supervised", {**ROW, "label": 0}, "use the method kto"),
        ("supervised", {**ROW, "kto_tag": False}, "the method kto learns from bad replies"),
        ("dpo", {**ROW, "label": True}, "not a pair. Use the method kto"),
        (
            "kto",
            {"prompt": "a", "chosen": "b", "rejected": "c"},
            "Use the method dpo or reward_model, or give",
        ),
    ],
)
def test_a_file_for_another_method_is_pointed_to_it(tmp_path, method, row, advice):
    with pytest.raises(DataError, match=advice):
        prepared(tmp_path, [row], byte_tokenizer(None), method)


@pytest.mark.parametrize(
    ("good", "bad", "weights", "advice"),
    [
        (19, 20, (1, 1), None),
        (1, 10, (12, 1), None),
        (1, 10, (1, 1), "set desirable_weight between 10 and 13.33."),
        (12, 3, (2, 1), "set undesirable_weight between 6 and 8."),
        (2, 0, (1, 1), "nothing to avoid. Check the labels."),
    ],
)
def test_an_unbalanced_file_gets_the_papers_weights(tmp_path, good, bad, weights, advice):
    rows = [{**ROW, "label": at < good} for at in range(good + bad)]
    summary = prepared(tmp_path, rows, byte_tokenizer(None), "kto").summary
    warnings = balance_warnings(summary, {"desirable_weight": weights[0], "undesirable_weight": weights[1]})
    assert [warning.endswith(advice) for warning in warnings] == ([True] if advice else [])
