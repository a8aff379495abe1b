"""Training files for tests, and what the data package makes of them."""

import csv
import io
import json

import pyarrow.parquet

from megatune_engine.data.dataset import segments
from megatune_engine.data.formats import open_source, records
from megatune_engine.data.layouts import entries
from megatune_engine.data.rendering import Renderer
from megatune_engine.spec import DataFile
from testkit.tokenized_files import prepare

WEATHER = {
    "name": "weather",
    "description": "Today's weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
}
TOOLS = [{"type": "function", "function": WEATHER}]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, call_id="call00001"):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(content, call_id="call00001"):
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": "weather"}


def write(folder, name, content, encoding=None):
    path = folder / "upload"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return DataFile(path, name, encoding)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read_records(file, own_names=()):
    with open_source(file) as source:
        return list(records(source, own_names))


def read_fields(file, own_names=()):
    return [record.fields for record in read_records(file, own_names)]


def read_entries(folder, rows, method="supervised", columns=None):
    with open_source(write(folder, "train.jsonl", jsonl(rows))) as source:
        return [entry for _, entry in entries(source, method, columns or {})]


def prepared(folder, rows, tokenizer, method="supervised", max_seq_len=8192, report=lambda _: None):
    return prepare(
        rows if isinstance(rows, DataFile) else write(folder, "train.jsonl", jsonl(rows)),
        method=method,
        columns={},
        renderer=Renderer(tokenizer),
        max_seq_len=max_seq_len,
        folder=folder,
        report=report,
    )


def trained_texts(example, tokenizer):
    return [segment["text"] for segment in segments(example, tokenizer) if segment["trained"]]


def read_file(file, method="supervised", columns=None):
    """The file's entries and its warnings."""
    with open_source(file) as source:
        return [entry for _, entry in entries(source, method, columns or {})], source.findings.warnings()


def saved_as(folder, extension, rows):
    """The rows as JSONL, CSV or Parquet. In the last two, every row has every column."""
    if extension == "jsonl":
        return write(folder, "train.jsonl", jsonl(rows))
    names = list(dict.fromkeys(name for row in rows for name in row))
    if extension == "parquet":
        packed = io.BytesIO()
        table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
        pyarrow.parquet.write_table(table, packed)
        return write(folder, "train.parquet", packed.getvalue())
    text = io.StringIO()
    writer = csv.DictWriter(text, names)
    writer.writeheader()
    for row in rows:
        as_json = {name: json.dumps(cell) for name, cell in row.items() if isinstance(cell, list | dict)}
        writer.writerow({**row, **as_json})
    return write(folder, "train.csv", text.getvalue())
