import gzip
import io
import json
from dataclasses import astuple

import openpyxl
import pytest

from megatune_engine.data.formats import head
from megatune_engine.data.layouts.field_list import MAX_FIELDS, MAX_ROWS, list_fields, list_fields_of_head
from megatune_engine.errors import DataError
from tests.engine.data.files import assistant, jsonl, read_file, saved_as, user, write

ROWS = [{"ask": "Où ça, déjà ?", "say": ""}, {"ask": "Là, où ?", "say": "Ici, à côté"}]
FIELDS = [("ask", "Où ça, déjà ?", None), ("say", "Ici, à côté", None)]
HEAD_BYTES = 20_001


def table(delimiter, rows=ROWS):
    return "".join(delimiter.join(cells) + "\n" for cells in [rows[0], *(row.values() for row in rows)])


def workbook():
    book, packed = openpyxl.Workbook(), io.BytesIO()
    for cells in [ROWS[0], *(row.values() for row in ROWS)]:
        book.active.append(list(cells))
    book.save(packed)
    return packed.getvalue()


def shown(found):
    return [astuple(field) for field in found.fields]


def fields_of(folder, rows, method="supervised"):
    return list_fields(write(folder, "a.jsonl", jsonl(rows)), method)


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: saved_as(folder, "jsonl", ROWS),
        lambda folder: saved_as(folder, "csv", ROWS),
        lambda folder: saved_as(folder, "parquet", ROWS),
        lambda folder: write(folder, "a.json", json.dumps(ROWS, indent=1)),
        lambda folder: write(folder, "a.tsv", table("\t").encode("utf-16")),
        lambda folder: write(folder, "a.csv", table(";").encode("cp1252"), "cp1252"),
        lambda folder: write(folder, "a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())),
        lambda folder: write(folder, "a.xlsx", workbook()),
    ],
)
def test_every_format_gives_the_names_that_columns_takes(tmp_path, save):
    found = list_fields(file := save(tmp_path), "supervised")
    assert (shown(found), found.needs_columns) == (FIELDS, True)
    entries, _ = read_file(file, columns={"prompt": found.fields[0].name, "completion": found.fields[1].name})
    assert entries[1].messages == [user("Là, où ?"), assistant("Ici, à côté")]


def test_plain_text_is_one_field(tmp_path):
    found = list_fields(write(tmp_path, "a.txt", "\nOnce upon a time. " + "And then. " * 50), "supervised")
    example = f"Once upon a time. {'And then. ' * 6}A…"
    assert (shown(found), found.needs_columns) == ([("text", example, "text")], False)


@pytest.mark.parametrize(
    ("method", "parts", "needs_columns"),
    [
        ("supervised", {"text": "text", "category": None}, True),
        ("supervised", {"Question": "prompt", "answer": "completion", "text": None}, False),
        ("supervised", {"human": "prompt", "assistant": "completion"}, False),
        ("supervised", {"prompt": "prompt", "question": "prompt", "answer": "completion"}, True),
        ("supervised", {"prompt": "prompt", "chosen": None, "rejected": None}, True),
        ("dpo", {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}, False),
        ("dpo", {"prompt": "prompt", "completion": None}, True),
        ("kto", {"prompt": "prompt", "completion": "completion", "label": "label"}, False),
        ("kto", {"prompt": "prompt", "completion": "completion", "helpful": None}, True),
        ("reinforcement", {"problem": "prompt", "answer": None}, False),
    ],
)
def test_the_parts_are_those_of_the_method(tmp_path, method, parts, needs_columns):
    found = fields_of(tmp_path, [{name: True if name == "label" else name for name in parts}], method)
    assert {field.name: field.part for field in found.fields} == parts
    assert found.needs_columns == needs_columns


def test_a_nested_pair_shows_the_fields_that_it_is_flattened_to(tmp_path):
    row = {
        "input": {"messages": [user("Sky?")]},
        "preferred_output": [assistant("Blue")],
        "non_preferred_output": [assistant("Green")],
    }
    found = fields_of(tmp_path, [row], "dpo")
    assert shown(found)[-1] == ("messages", '[{"role": "user", "content": "Sky?"}]', "messages")
    assert not found.needs_columns


def test_one_bad_row_needs_no_columns_and_later_rows_are_not_read(tmp_path):
    rows = [{"prompt": "a", "completion": "b", "n": None}] * (MAX_ROWS - 1) + [{"n": 0}, {"late": 1}]
    found = list_fields(write(tmp_path, "a.jsonl", jsonl(rows) + "{\n"), "supervised")
    assert shown(found) == [("prompt", "a", "prompt"), ("completion", "b", "completion"), ("n", "0", None)]
    assert not found.needs_columns


def test_a_wide_file_keeps_the_fields_that_play_a_part(tmp_path):
    row = {"x" * 5000: 1} | {f"f{n}": n for n in range(1000)} | {"prompt": "a", "completion": "b"}
    names = [field.name for field in fields_of(tmp_path, [row]).fields]
    assert names == [*(f"f{n}" for n in range(MAX_FIELDS - 2)), "prompt", "completion"]


def test_damage_in_the_first_rows_is_named(tmp_path):
    with pytest.raises(DataError, match=r"a\.jsonl, line 3: not valid JSON"):
        list_fields(write(tmp_path, "a.jsonl", jsonl(ROWS) + "{\n"), "supervised")


@pytest.fixture
def fields_of_head(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "HEAD_BYTES", HEAD_BYTES)

    def read(name, content):
        assert len(content) > HEAD_BYTES
        return list_fields_of_head(write(tmp_path, name, content[:HEAD_BYTES]), "supervised")

    return read


@pytest.mark.parametrize("padding", [1, 400], ids=["short rows", "long rows"])
@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.jsonl", lambda rows: jsonl(rows).encode()),
        ("a.json", lambda rows: json.dumps(rows, ensure_ascii=False).encode()),
        ("a.csv", lambda rows: table(";", rows).encode("utf-16")),
        ("a.tsv", lambda rows: table("\t", rows).encode()),
        ("a.jsonl.gz", lambda rows: gzip.compress(jsonl(rows).encode())),
    ],
)
def test_a_head_is_read_wherever_it_was_cut(fields_of_head, name, encode, padding):
    later = [{"ask": f'"Où" {n * 7919}', "say": "é" * padding} for n in range(10_000)]
    if name == "a.csv":  # only a TSV file may have bare quotes
        later = [row | {"ask": "Où"} for row in later]
    found = fields_of_head(name, encode(ROWS + later))
    assert (shown(found), found.needs_columns) == (FIELDS, True)


def test_a_head_does_not_do_for_parquet_for_a_longer_row_or_for_a_damaged_one(fields_of_head, tmp_path):
    rows = [{"ask": str(n * 7919), "say": "b"} for n in range(10_000)]
    assert fields_of_head("a.parquet", saved_as(tmp_path, "parquet", rows).path.read_bytes()) is None
    assert fields_of_head("a.jsonl", jsonl([{"ask": "a" * HEAD_BYTES}]).encode()) is None
    assert fields_of_head("a.jsonl", (jsonl(ROWS) + "{\n" + jsonl(rows)).encode()) is None
    assert fields_of_head("a.jsonl.gz", b"\x1f\x8b" + jsonl(rows).encode()) is None
