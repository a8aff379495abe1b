"""Training files for tests, and what the data package makes of them."""

import json

from megatune_engine.data.dataset import prepare, segments
from megatune_engine.data.formats import open_source, records
from megatune_engine.data.layouts import entries
from megatune_engine.data.rendering import Renderer
from megatune_engine.spec import DataFile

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
