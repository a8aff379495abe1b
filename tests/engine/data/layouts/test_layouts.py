import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.data.entries import Conversation, Document, Preference
from megatune_engine.data.fields.names import PART_OF
from megatune_engine.data.formats import open_source
from megatune_engine.data.layouts import check_layout, entries
from megatune_engine.errors import ConfigError, DataError
from tests.engine.data.files import TOOLS, assistant, jsonl, read_entries, system, user, write

Q, GOOD, BAD = user("Sky?"), assistant("Blue"), assistant("Green")
HUMAN, GPT = {"from": "human", "value": "Sky?"}, {"from": "gpt", "value": "Blue"}


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [Q, GOOD]}, [Q, GOOD]),
        ({"messages": json.dumps([Q, GOOD])}, [Q, GOOD]),
        ({"conversations": [HUMAN, GPT], "system": "Be brief."}, [system("Be brief."), Q, GOOD]),
        ({"prompt": "Sky?", "completion": "Blue"}, [Q, GOOD]),
        ({"prompt": [Q], "completion": [GOOD]}, [Q, GOOD]),
        ({"prompt": "Sky?", "completion": [Q, GOOD]}, [Q, GOOD]),
        ({"prompt": [Q, BAD, Q], "completion": [GOOD]}, [Q, {**BAD, "weight": 0}, Q, GOOD]),
        ({" Question": "Sky?", "ANSWER ": "Blue", "System Prompt": ""}, [Q, GOOD]),
        ({"input": "Sky?", "output": "Blue"}, [Q, GOOD]),
        ({"instruction": "Sky?", "input": "", "output": "Blue", "text": "all of it"}, [Q, GOOD]),
        ({"instruction": "Sky?", "input": "At noon", "output": "Blue"}, [user("Sky?\n\nAt noon"), GOOD]),
        ({"instruction": "Sky?", "output": "Blue", "history": [["Sky?", "Green"]]}, [Q, BAD, Q, GOOD]),
        (
            {"prompt": [Q, BAD, Q], "completion": "Blue", "history": []},
            [Q, {**BAD, "weight": 0}, Q, GOOD],
        ),
        (
            {"prompt": [Q, BAD, Q], "completion": "Blue", "history": [["Sky?", "Blue"]]},
            [Q, GOOD, Q, {**BAD, "weight": 0}, Q, GOOD],
        ),
        ({"messages": [Q, BAD, Q], "completion": "Blue", "history": ""}, [Q, {**BAD, "weight": 0}, Q, GOOD]),
        ({"prompt": "Sky?", "completion": {"role": "pilot"}}, [Q, assistant('{"role": "pilot"}')]),
    ],
)
def test_each_supervised_layout_is_detected(tmp_path, row, messages):
    assert read_entries(tmp_path, [row]) == [Conversation(messages)]


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"},
        {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {"prompt": "Sky?", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]},
        {"conversations": [HUMAN], "chosen": GPT, "rejected": {"from": "gpt", "value": "Green"}},
        {"instruction": "Sky?", "input": "", "chosen": "Blue", "rejected": "Green"},
        {"chosen": "\n\nHuman: Sky?\n\nAssistant: Blue", "rejected": "\n\nHuman: Sky?\n\nAssistant: Green"},
    ],
)
def test_each_preference_layout_is_detected(tmp_path, row):
    assert read_entries(tmp_path, [row], "dpo") == [Preference(Conversation([Q]), [GOOD], [BAD])]


def test_two_texts_share_their_opening_words_as_the_prompt(tmp_path):
    (pair,) = read_entries(tmp_path, [{"chosen": "It is blue", "rejected": "It is black"}], "dpo")
    assert pair == Preference(Conversation([user("It is")]), [assistant(" blue")], [assistant(" black")])


@pytest.mark.parametrize(
    ("chosen", "rejected"),
    [
        ([Q, GOOD], [Q, BAD]),
        ("\n\nHuman: Sky?\n\nAssistant: Blue", "\n\nHuman: Sky?\n\nAssistant: Green"),
        ("Sky? Blue", "Sky? Green"),
    ],
)
def test_an_implicit_prompt_gets_the_rows_system_message(tmp_path, chosen, rejected):
    (pair,) = read_entries(tmp_path, [{"system": "Be brief.", "chosen": chosen, "rejected": rejected}], "dpo")
    assert pair.prompt == Conversation([system("Be brief."), Q])


def test_a_preference_row_keeps_its_tools(tmp_path):
    row = {
        "input": {"messages": [Q], "tools": TOOLS},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    }
    assert read_entries(tmp_path, [row], "dpo")[0].prompt.tools == TOOLS


def test_fields_may_differ_in_type_and_layout_from_row_to_row(tmp_path):
    answers = ['"007"', "7", "1.50", "true", '{"a": "é"}']
    text = "".join(f'{{"prompt": "Sky?", "answer": {answer}}}\n' for answer in answers) + '{"text": "Prose"}'
    with open_source(write(tmp_path, "a.jsonl", text)) as source:
        *chats, document = [entry for _, entry in entries(source, "supervised", {})]
    assert [chat.messages[-1]["content"] for chat in chats] == ["007", "7", "1.50", "true", '{"a": "é"}']
    assert document == Document("Prose")


def test_columns_map_other_names_and_outrank_detection(tmp_path):
    row = {"Text": "Sky?", "category": "Blue", "answer": "Green", "context": "no", "messages": [Q, BAD]}
    columns = {"prompt": "text", "completion": "category"}
    assert read_entries(tmp_path, [row], columns=columns) == [Conversation([Q, GOOD])]
    assert read_entries(tmp_path, [row], columns={"text": "text"}) == [Document("Sky?")]


def test_an_unknown_key_in_columns_is_a_configuration_error(tmp_path):
    with pytest.raises(ConfigError, match="unknown key 'category'") as caught:
        read_entries(tmp_path, [{"text": "a"}], columns={"category": "completion"})
    assert caught.value.param == "columns"


@pytest.mark.parametrize("row", [{"question": "Sky?"}, {"messages": [Q]}, {"messages": [Q, GOOD]}])
def test_a_reinforcement_row_is_a_prompt_and_every_source_field(tmp_path, row):
    (task,) = read_entries(tmp_path, [{**row, "Answer": "Blue", "tries": 3}], "reinforcement")
    assert task.prompt == Conversation([Q])
    assert task.item == {**row, "Answer": "Blue", "answer": "Blue", "tries": 3, "messages": [Q]}


def test_check_layout_returns_the_fields_of_every_row(tmp_path):
    file = write(tmp_path, "a.jsonl", jsonl([{"prompt": "a", "x": 1, "y": 2}, {"prompt": "b", "x": 3}]))
    assert check_layout(file, "reinforcement", {}) == {"prompt", "x", "messages"}


@pytest.mark.parametrize(
    ("method", "row", "columns", "cause"),
    [
        ("supervised", {"text": "a", "category": "b"}, {}, "'text', 'category'.*map them with columns"),
        ("supervised", {"prompt": "a", "completion": None}, {}, "has the field 'prompt', but"),
        ("supervised", {"messages": [Q]}, {}, "no assistant message"),
        ("supervised", {"prompt": "a", "answer": "b", "solution": "c"}, {}, "both 'answer' and 'solution'"),
        ("supervised", {"prompt": "a", "chosen": "b", "rejected": "c"}, {}, "a preference pair"),
        ("supervised", {"a": "b"}, {"prompt": "q"}, "takes prompt from 'q'; the row has the field 'a'"),
        ("supervised", {"data": [{"text": "a"}]}, {}, "inside the field 'data'"),
        ("supervised", {"prompt": str([Q]), "completion": "b"}, {}, "prompt is not valid JSON"),
        ("dpo", {"messages": [Q, GOOD]}, {}, "needs a prompt with a chosen and a rejected reply"),
        ("dpo", {"prompt": "a", "chosen": [{"role": "assistant"}], "rejected": "c"}, {}, "no content"),
        ("dpo", {"chosen": [Q, GOOD], "rejected": [user("Sea?"), BAD]}, {}, "one and the same prompt"),
        ("dpo", {"chosen": "Blue", "rejected": "Green"}, {}, "has no prompt"),
        ("reinforcement", {"text": "a"}, {}, "needs messages or a prompt"),
    ],
)
def test_a_row_that_the_method_cannot_use_is_refused(tmp_path, method, row, columns, cause):
    with pytest.raises(DataError, match=f"train.jsonl, line 1: .*{cause}"):
        read_entries(tmp_path, [row], method, columns)


KEYS = st.sampled_from(["role", "content", "from", "value", "type", "text", "tool_calls", "function", "name"])
SHAPES = st.recursive(
    st.sampled_from([None, 0, True, "", "a b", "user", "tool", "function_call", "[]", "{}", Q, GOOD, GPT]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
BASES = [{}, {"messages": [Q, GOOD]}, {"prompt": "a", "completion": "b", "chosen": "c", "rejected": "d"}]


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(base=st.sampled_from(BASES), row=st.dictionaries(st.sampled_from(list(PART_OF)), SHAPES, max_size=3))
def test_a_row_of_any_shape_gives_an_entry_or_a_data_error(tmp_path_factory, base, row):
    for method in ("supervised", "dpo", "reinforcement"):
        with suppress(DataError):
            assert len(read_entries(tmp_path_factory.getbasetemp(), [{**base, **row}], method)) == 1


def test_checking_a_file_imports_no_model_library():
    script = "import sys, megatune_engine.data.layouts; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
