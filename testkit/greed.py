"""A noisy neighbour, for tests of fairness: one project that keeps sending the costliest requests, all at once."""

import io
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pyarrow as pa
import pyarrow.parquet as pq

from testkit.client import JOBS, chat_rows, jsonl

GRADERS = "/v1/fine_tuning/alpha/graders/run"
STREAMS = 50

_EXACT = {"type": "string_check", "input": "a", "reference": "a", "operation": "eq"}


def fuzzy(repeats, size):
    grader = {
        "type": "text_similarity",
        "input": "{{sample.output_text}}" * repeats,
        "reference": "{{item.answer}}" * repeats,
        "evaluation_metric": "fuzzy_match",
    }
    return {"grader": grader, "model_sample": "ab " * (size // 3), "item": {"answer": "ba " * (size // 3)}}


def multi(parts, formula):
    graders = {f"a{number or ''}": _EXACT for number in range(parts)}
    return {"grader": {"type": "multi", "graders": graders, "calculate_output": formula}, "model_sample": "a"}


def dictionary_bomb():
    """Under a kilobyte, with a row of 800 MB."""
    strings = pa.DictionaryArray.from_arrays(pa.array([0] * 800, pa.int32()), pa.array(["x" * 10**6]))
    file = io.BytesIO()
    table = pa.table({"text": pa.ListArray.from_arrays([0, 800], strings)})
    pq.write_table(table, file, compression="zstd", store_schema=False, write_statistics=False)
    return file.getvalue()


def wide_csv(columns, rows):
    header = ",".join(["prompt", "completion", *(f"c{number}" for number in range(columns))])
    return "\n".join([header, *["a,b" + ",1" * columns] * rows]).encode()


def long_conversations(messages, rows):
    turns = [message for row in chat_rows(messages // 2) for message in row["messages"]]
    return [{"messages": turns}] * rows


@contextmanager
def idle_job(client, model):
    job_id = client.submit(model, max_steps=10**6)
    client.post(f"{JOBS}/{job_id}/pause")
    yield job_id
    client.post(f"{JOBS}/{job_id}/cancel")
    client.delete(f"{JOBS}/{job_id}")


@contextmanager
def greed(client, model):
    """Yields the statuses of the answers so far, by kind of request. None may be a 500."""
    answers, over = Counter(), threading.Event()
    long_job = client.job_body(model, rows=long_conversations(2000, rows=40))
    large_file = jsonl(chat_rows(1000)) * 100
    chat = {"model": model, "messages": [{"role": "user", "content": "Go on."}]}

    def upload_and_delete(content, name):
        answer = client.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": (name, content)})
        if answer.is_success:
            over.wait(1.5)  # for a large file's check to begin
            client.delete(f"/v1/files/{answer.json()['id']}")
        return answer

    def post(path, body, timeout):
        return lambda: client.http.post(path, json=body, timeout=timeout)

    bomb, csv = dictionary_bomb(), wide_csv(2000, 500)
    requests = {
        "repeated variables": post(GRADERS, fuzzy(200, 3000), 3),
        "long texts": post(GRADERS, fuzzy(1, 140_000), 3),
        "2,000 parts": post(GRADERS, multi(2000, "a"), 3),
        "long formula": post(GRADERS, multi(1, "a" + "|a" * 990), 3),
        "abandoned preview": post(f"{JOBS}/preview", long_job, 2),
        "another abandoned preview": post(f"{JOBS}/preview", long_job, 4),
        "chat": post("/v1/chat/completions", chat, 3),
        "deleted file": lambda: upload_and_delete(large_file, "large.jsonl"),
        "dictionary bomb": lambda: upload_and_delete(bomb, "bomb.parquet"),
        "wide CSV": lambda: upload_and_delete(csv, "wide.csv"),
    }

    def repeat(name):
        while not over.wait(0.1):
            with suppress(httpx.TimeoutException):
                answers[name, "sent"] += 1
                answer = requests[name]()
                answers[name, answer.status_code] += 1
                assert answer.status_code != 500, f"{name}: {answer.text}"

    with idle_job(client, model) as job_id, ExitStack() as stack, ThreadPoolExecutor(len(requests)) as pool:
        for _ in range(STREAMS):
            stack.enter_context(client.http.stream("GET", f"{JOBS}/{job_id}/stream"))
        floods = [pool.submit(repeat, name) for name in requests]
        try:
            yield answers
        finally:
            over.set()
    client.delete(f"/v1/files/{long_job['training_file']}")
    for flood in floods:
        flood.result()
