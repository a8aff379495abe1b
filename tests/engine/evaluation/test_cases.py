import pytest

from megatune_engine.errors import DataError
from megatune_engine.evaluation import cases
from megatune_engine.evaluation.cases import read_cases
from megatune_engine.evaluation.scoring import matches
from megatune_engine.evaluation.spec import Questions
from megatune_engine.generation.parsing import ParsedReply, openai_calls
from megatune_engine.spec import DataFile
from tests.engine.jobs import sums, write_jsonl


def grader(reference):
    return {
        "type": "string_check",
        "name": "g",
        "operation": "eq",
        "input": "{{sample.output_text}}",
        "reference": reference,
    }


def read(tmp_path, rows, **settings):
    return read_cases(Questions(file=write_jsonl(tmp_path / "rows.jsonl", rows), **settings))


@pytest.mark.parametrize("config", [None, grader("{{item.completion}}")])
def test_the_last_reply_is_the_reference_and_all_before_it_the_prompt(tmp_path, config):
    first, second = (row["messages"] for row in sums(2, start=1))
    (case,), _ = read(tmp_path, [{"messages": first + second}], grader=config)
    assert case.prompt.messages == [*first, second[0]]
    assert case.reference == second[1]
    assert case.demonstration.messages == first + second
    assert case.item.get("completion") == (config and "4!!")


def test_a_reply_that_is_only_context_is_never_the_reference(tmp_path):
    first, (question, reply) = (row["messages"] for row in sums(2, start=1))
    masked = [question, reply | {"weight": 0}]
    (case,), warnings = read(tmp_path, [{"messages": first + masked}, {"messages": masked}])
    assert (case.prompt.messages, case.reference) == (first[:1], first[1])
    assert any("left out" in warning and "line 2" in warning for warning in warnings)
    (case,), _ = read(tmp_path, [{"messages": first + masked}], grader=grader("x"))
    assert case.reference is None


def test_a_grader_gets_the_rows_answer_without_its_reasoning(tmp_path):
    row = {"prompt": "3?", "completion": "<think>Not even.</think>\nodd", "gold": "1"}
    (case,), _ = read(tmp_path, [row], grader=grader("{{item.completion}}"))
    assert case.item["completion"] == "odd"
    (case,), _ = read(tmp_path, [row], grader=grader("x"), columns={"completion": "gold"})
    assert case.item["completion"] == row["completion"]


def test_a_table_is_read_by_its_columns_and_the_grader_sees_them_all(tmp_path):
    (tmp_path / "t.csv").write_bytes(b'text,category\r\n"Where is\nit?",lost\r\nPay,bill\r\nMore,x\r\n')
    columns = {"prompt": "text", "completion": "category"}
    file = DataFile(tmp_path / "t.csv", "t.csv")
    found, _ = read_cases(Questions(file=file, columns=columns, limit=2, grader=grader("{{item.category}}")))
    assert [(case.number, case.item["category"], case.reference["content"]) for case in found] == [
        (1, "lost", "lost"),
        (2, "bill", "bill"),
    ]
    assert found[0].prompt.messages == [{"role": "user", "content": "Where is\nit?"}]


def test_prompts_alone_need_a_grader_and_have_no_loss(tmp_path):
    rows = [{"prompt": "1+1?", "solution_value": "2"}]
    (case,), warnings = read(tmp_path, rows, grader=grader("{{item.solution_value}}"))
    assert case.demonstration is case.reference is None
    assert any("no loss is measured" in warning for warning in warnings)
    with pytest.raises(DataError, match=r"rows\.jsonl, line 1") as refusal:
        read(tmp_path, rows)
    assert refusal.value.param == "file"


def test_a_row_that_lacks_what_the_grader_reads_is_named(tmp_path):
    rows = [{"prompt": "a", "gold": {"n": 1}}, {"prompt": "b", "gold": {}}]
    with pytest.raises(DataError, match="line 2: the row lacks a field that the grader reads"):
        read(tmp_path, rows, grader=grader("{{item.gold.n}}"))


def test_too_many_rows_are_refused_unless_a_limit_leaves_them_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "MOST_ROWS", 3)
    with pytest.raises(DataError, match="over 3 rows") as refusal:
        read(tmp_path, sums(4))
    assert refusal.value.param == "limit"
    assert len(read(tmp_path, [*sums(3), {"unknown": 1}], limit=3)[0]) == 3


CALL = {"function": {"name": "add", "arguments": {"a": 1, "b": 2}}}


@pytest.mark.parametrize(
    ("reply", "reference", "expected"),
    [
        (ParsedReply(text=" yes\n"), {"content": "yes "}, True),
        (ParsedReply(text="Yes"), {"content": "yes"}, False),
        (ParsedReply(text="yes."), {"content": "yes"}, False),
        (ParsedReply(text="4", reasoning="2 and 2"), {"content": "<think>Add.</think>\n4"}, True),
        (
            ParsedReply(text="", tool_calls=openai_calls([("add", '{"b": 2, "a": 1}')])),
            {"content": "", "tool_calls": [CALL]},
            True,
        ),
        (
            ParsedReply(text="", tool_calls=openai_calls([("add", {"a": 1})])),
            {"content": "", "tool_calls": [CALL]},
            False,
        ),
        (ParsedReply(text=""), {"content": "", "tool_calls": [CALL]}, False),
        (
            ParsedReply(text="ok", raw="ok add()", tool_calls=openai_calls([("add", {})])),
            {"content": "ok"},
            False,
        ),
    ],
)
def test_with_no_grader_a_reply_must_equal_the_rows_own(reply, reference, expected):
    assert matches(reply, reference) is expected
