import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.data.entries import Conversation, Excluded, Preference
from megatune_engine.errors import DataError
from tests.engine.data.files import (
    assistant,
    call,
    prepared,
    read_entries,
    read_file,
    saved_as,
    trained_texts,
    user,
)
from tests.engine.data.toy_tokenizers import byte_tokenizer, trl_template

Q, AGAIN, GOOD, BAD = user("Sky?"), user("Look up."), assistant("Blue"), assistant("Green")
MASKED = {**BAD, "weight": 0}
# Each name, with the value that masks a reply and the value that trains it.
MARKS = [
    ("weight", 0, 1),
    ("training", False, True),
    ("train", False, True),
    ("trainable", False, True),
    ("masked", True, False),
    ("is_masked", True, False),
    ("loss", False, True),
    ("loss_weight", 0.0, 1.0),
    ("lossWeight", "0", "1"),
    ("loss_scale", 0, 1),
    ("loss_mask", 0, 1),
    ("step_loss_mask", 0, 1),
    ("label", False, True),
    ("ignore", "TRUE", "no"),
]


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def corrected(first_reply):
    return {"messages": [Q, first_reply, AGAIN, GOOD]}


def test_a_marked_turn_is_context_and_carries_no_loss(tmp_path):
    tokenizer = byte_tokenizer(trl_template("qwen2_5"), eos_token="<|im_end|>")
    marks = [{"training": False}, {"masked": True}, {"loss_weight": 0.0}, {}]
    dataset = prepared(tmp_path, [corrected({**BAD, **mark}) for mark in marks], tokenizer)
    *marked, plain = dataset
    assert trained_texts(plain, tokenizer) == ["Green<|im_end|>", "Blue<|im_end|>"]
    for example in marked:
        assert trained_texts(example, tokenizer) == ["Blue<|im_end|>"]
        assert example.rows[0].tokens.tolist() == plain.rows[0].tokens.tolist()


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("name", "masks", "trains"), MARKS)
def test_each_trainers_mark_is_honoured_in_each_format(tmp_path, extension, name, masks, trains):
    rows = [corrected({**BAD, name: value}) for value in (masks, trains, None)]
    expected = [Conversation([Q, reply, AGAIN, GOOD]) for reply in (MASKED, BAD, BAD)]
    assert read_file(saved_as(tmp_path, extension, rows)) == (expected, ())


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, assistant([text("Gr", train=False), text("een", weight=0)])]},
        {"messages": [Q, assistant([text("Green", train=False), text("")], training=False)]},
        {"conversation": [{"input": "Sky?", "output": "Green", "output_with_loss": False}]},
        {"conversation": [{"human": "Sky?", "assistant": "Green", "masked": True}]},
        {"contents": [Q, {"role": "model", "parts": [{"text": "Green"}], "weight": 0}]},
        {"prompt": "Sky?", "completion": [{**BAD, "training": False}]},
        {"prompt": "Sky?", "completion": [text("Green", train=False)]},
        {"prompt": "Sky?", "completion": '[{"masked": true, "role": "assistant", "content": "Green"}]'},
    ],
)
def test_a_mark_is_found_wherever_a_reply_is_written(tmp_path, row):
    assert read_entries(tmp_path, [row]) == [Conversation([Q, MASKED])]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({**BAD, "loss_weight": 0.5}, "loss_weight must be 0 or 1, not 0.5"),
        ({**BAD, "loss_scale": 2}, "loss_scale must be 0 or 1"),
        ({**BAD, "training": "later"}, "training must be true or false"),
        ({**BAD, "weight": 1, "masked": True}, "'weight': 1 and 'masked': true contradict"),
        ({**BAD, "weight": 0, "Weight": 1}, "in two ways"),
        ({**BAD, "train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}, "which characters"),
        ({**BAD, "training_detail": '[{"begin_offset": 0}]'}, "which characters"),
        ({**BAD, "loss_mask": [0, 1]}, "which characters"),
        ({**BAD, "mask": 1}, "'mask': 1 may mean"),
        ({**BAD, "mask": False}, "'mask': false may mean"),
        ({**BAD, "use_loss": False}, "'use_loss': false may mean"),
        ({**BAD, "no_train": True}, "'no_train': true may mean"),
        ({**BAD, "no_grad": True}, "'no_grad': true may mean"),
        ({**BAD, "label": 0}, "'label': 0 may mean"),
        (assistant([text("Gr", train=False), text("een")]), "only some of its parts"),
        (assistant("Green", reasoning_content=[text("Hm", train=False)]), "only some of its parts"),
        (assistant("Green", tool_calls=[{**call({}), "weight": 0}]), "only some of its parts"),
        (assistant([text("Green", train=False)], weight=1), "contradict"),
        (assistant([text("Green", weight=0.2)]), "weight must be 0 or 1"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(tmp_path, reply, cause):
    with pytest.raises(DataError, match=f"line 1: message 2 of messages: .*{cause}"):
        read_entries(tmp_path, [corrected(reply)])


SPELLINGS = st.sampled_from([str, str.upper, str.title, lambda name: name.replace("_", "-")])
# For each reply: the marks that it has, and for each one whether it trains and how its name is spelled.
MARKED_REPLIES = st.lists(
    st.lists(
        st.tuples(st.sampled_from([mark for mark in MARKS if mark[0].islower()]), st.booleans(), SPELLINGS),
        max_size=2,
        unique_by=lambda drawn: drawn[0],
    ),
    min_size=1,
    max_size=3,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(replies=MARKED_REPLIES)
def test_a_reply_is_masked_if_its_marks_say_so_and_refused_if_they_disagree(tmp_path_factory, replies):
    messages, verdicts = [], []
    for marks in replies:
        fields = {spell(name): on if trains else off for (name, off, on), trains, spell in marks}
        messages += [Q, {**BAD, **fields}]
        verdicts.append({trains for _, trains, _ in marks})
    file = saved_as(tmp_path_factory.getbasetemp(), "jsonl", [{"messages": messages}])
    if {True, False} in verdicts:
        with pytest.raises(DataError, match="contradict each other"):
            read_file(file)
    else:
        (read,), warnings = read_file(file)
        assert (read.messages[1::2], warnings) == (
            [MASKED if False in said else BAD for said in verdicts],
            (),
        )


def test_only_a_user_message_that_asks_for_loss_gets_a_warning(tmp_path):
    rows = [{"messages": [{**Q, **mark}, GOOD]} for mark in ({"masked": True}, {"weight": 1}, {"weight": 0})]
    read, (warning,) = read_file(saved_as(tmp_path, "jsonl", rows))
    assert read == [Conversation([Q, GOOD])] * 3
    assert warning.endswith("only the assistant's messages do: 1 row, at line 2.")


@pytest.mark.parametrize("method", ["dpo", "reward_model"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q], "chosen": [{**GOOD, "training": False}], "rejected": [BAD]},
        {"chosen": [Q, GOOD], "rejected": [Q, MASKED]},
        {"chosen": [assistant("It is blue", masked=True)], "rejected": [assistant("It is black")]},
    ],
)
def test_a_pair_with_a_masked_reply_is_left_out(tmp_path, method, row):
    assert read_entries(tmp_path, [row], method) == [
        Excluded("a reply of the pair is marked not to be learned")
    ]


def test_a_reward_model_never_scores_a_masked_last_reply(tmp_path):
    row = {"prompt": [Q], "chosen": [GOOD, AGAIN, MASKED], "rejected": [BAD]}
    assert read_entries(tmp_path, [row], "dpo") == [Preference(Conversation([Q]), row["chosen"], [BAD])]
    assert isinstance(read_entries(tmp_path, [row], "reward_model")[0], Excluded)


def test_an_unread_field_of_a_message_or_a_part_is_counted_from_its_first_line(tmp_path):
    replies = [
        {**GOOD, "annotations": []},
        {**GOOD, "rating": 1},
        assistant([text("Blue", source="wiki")], rating=2, thinking=True),
    ]
    read, warnings = read_file(saved_as(tmp_path, "jsonl", [{"messages": [Q, reply]} for reply in replies]))
    assert read == [Conversation([Q, GOOD])] * 3
    assert warnings == (
        "train.jsonl: training does not use the field 'rating' of a message: 2 rows, at line 2, line 3.",
        "train.jsonl: training does not use the field 'source' of a message: 1 row, at line 3.",
        "train.jsonl: training does not use the field 'thinking' of a message: 1 row, at line 3.",
    )


def test_many_unread_fields_give_few_warnings(tmp_path):
    rows = [{"messages": [Q, {**GOOD, f"note{number}": "x"}]} for number in range(50)]
    _, warnings = read_file(saved_as(tmp_path, "jsonl", rows))
    assert len(warnings) == 11
    assert "further fields of a message: 40 rows, at line 11" in warnings[-1]
