"""The service around the real engine, on a tiny model."""

import re
import shutil
from pathlib import Path

import pytest

from testkit.client import JOBS, chat_rows, error_of
from testkit.service import run_service
from tests.engine.generation.scripts import save_model_wearing
from tests.terminal import Terminal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Say 1."}]


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model_folder):
    folder = tmp_path_factory.mktemp("engine")
    shutil.copytree(tiny_model_folder, folder / "models/tiny")
    save_model_wearing(folder / "models/thinker", "qwen3")
    with run_service(folder, models_dir=folder / "models", environment={"HF_HUB_OFFLINE": "1"}) as service:
        yield service
        for process in (service.api, *service.workers):
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()


@pytest.fixture(scope="module")
def tuned(service):
    """An adapter on a fine-tuned model that has learned to answer `1!`."""
    rows = chat_rows(2)[1:] * 2
    base = service.train("tiny", rows=rows, max_steps=40, learning_rate=1e-2)
    return service.train(base["fine_tuned_model"], rows=rows, max_steps=1, lora={"rank": 2})[
        "fine_tuned_model"
    ]


def test_chat_with_an_adapter_on_a_fine_tuned_base(service, tuned):
    completions = service.openai().copy(_extra_kwargs={"_strict_response_validation": True}).chat.completions
    request = {"model": tuned, "messages": HELLO, "temperature": 0}
    reply = completions.create(**request)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("1!", "stop")
    warm = {process.pid for process in service.workers[0].descendants()}

    *chunks, last = completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "1!"
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("stop", reply.usage)
    assert completions.create(**request, max_tokens=1).choices[0].finish_reason == "length"
    bad = request | {"messages": [{"role": "narrator", "content": "Hi"}], "stream": True}
    assert "narrator" in error_of(service.http.post(CHAT, json=bad), 400)["message"]

    assert {process.pid for process in service.workers[0].descendants()} == warm
    assert service.get("/v1/workers")["data"][0]["warm_model"] == tuned


def test_a_file_is_read_in_the_encoding_that_its_upload_names(service):
    """The bytes are the same both times, so no lucky detection can pass."""
    content = "prompt,completion\ncity,město\n".encode("cp1250")
    for encoding, word in [("cp1250", "město"), ("cp1252", "mìsto")]:
        file = service.upload(content, "a.csv", encoding=encoding)
        preview = service.post(f"{JOBS}/preview", {"model": "tiny", "training_file": file["id"]})
        assert word in "".join(part["text"] for part in preview["samples"][0]["segments"])


def test_a_preview_takes_several_files_a_split_a_template_and_new_tokens(service):
    chats, table = (
        service.upload(chat_rows(6)),
        service.upload(b"text,intent\n" + b"Lost it,<lost>\n" * 3, "a.csv"),
    )
    columns = {"prompt": "text", "completion": "intent"}
    body = {
        "model": "tiny",
        "training_files": [chats["id"], {"file": table["id"], "repeat": 2, "columns": columns}],
        "validation_split": 0.2,
        "chat_template": "{% for m in messages %}{{ m.content }}<|stop|>{% endfor %}",
        "new_tokens": ["<lost>", "<|stop|>"],
    }
    preview = service.post(f"{JOBS}/preview", body)
    assert (preview["examples"], preview["validation_examples"], preview["warnings"]) == (4 + 2 * 3, 2, [])
    assert [part["text"] for part in preview["samples"][1]["segments"]] == [
        "Lost it<|stop|>",
        "<lost><|stop|>",
    ]
    assert preview["trained_tokens"] == 4 * 3 + 6 * 2

    faults = {
        "chat_template": {"chat_template": "{% if %}"},
        "training_files[1]": {"training_files": [chats["id"], table["id"]]},
    }
    for param, fault in faults.items():
        assert error_of(service.http.post(f"{JOBS}/preview", json=body | fault), 400)["param"] == param


def test_a_preview_of_thumbs_shows_each_label(service, tmp_path, monkeypatch, capsys):
    (tmp_path / "thumbs.csv").write_text("prompt,completion,helpful\nSky?,Blue,TRUE\nSky?,Green,FALSE\n")
    megatune = Terminal(tmp_path, monkeypatch, capsys)
    megatune.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
    shown = megatune("preview thumbs.csv --model tiny --method kto --column label=helpful").out
    assert (
        shown.index("1, desirable")
        < shown.index("Blue")
        < shown.index("2, undesirable")
        < shown.index("Green")
    )


def test_a_preview_tells_the_rows_of_an_example_apart(service, tmp_path, monkeypatch, capsys):
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\nSky?,Blue,Green\n")
    (tmp_path / "long.txt").write_text("A long story. " * 9)
    megatune = Terminal(tmp_path, monkeypatch, capsys)
    megatune.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
    command = "preview pairs.csv --model tiny --method dpo"
    (sample,) = megatune(f"{command} --json").json["samples"]
    replies = [(part["row"], part["text"]) for part in sample["segments"] if part["trained"]]
    assert replies == [(0, "Blue<|im_end|>"), (1, "Green<|im_end|>")]
    headed = r"\nChosen\n.*Sky\?.*Blue.*\nRejected\n.*Sky\?.*Green"
    assert re.search(headed, megatune(command).out, re.DOTALL)
    assert "\nSequence 2 of " in megatune("preview long.txt --model tiny --max-seq-len 16").out


def test_a_job_takes_the_worker_from_chat_but_not_from_previews_and_no_damage_is_resumed(service, tuned):
    body = service.job_body("tiny", max_steps=10**6)
    job_id = service.post(JOBS, body)["id"]
    job = service.wait_for(job_id, "running", step=1)
    assert job["memory"]["device"] == "cpu"
    assert service.get("/v1/workers")["data"][0]["warm_model"] is None
    assert (
        error_of(service.http.post(CHAT, json={"model": tuned, "messages": HELLO}), 503)["code"]
        == "workers_busy"
    )

    preview = service.post(f"{JOBS}/preview", body)
    assert (preview["examples"], preview["steps"]) == (4, 10**6)
    assert [part["text"][:2] for part in preview["samples"][3]["segments"] if part["trained"]] == ["3!"]

    service.post(f"{JOBS}/{job_id}/pause")
    service.wait_for(job_id, "paused")
    step = service.checkpoints(job_id)[0]["step_number"]
    state = service.settings.data_dir / f"storage/jobs/{job_id}/1-{step}/state"
    largest = max(state.glob("*.*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-4] + b"oops")
    service.post(f"{JOBS}/{job_id}/resume")
    assert service.wait_for(job_id, "failed")["error"]["code"] == "invalid_checkpoint"


def test_reasoning_and_calls_come_apart_in_samples_chat_and_trials(service, tmp_path, monkeypatch, capsys):
    function = {"name": "sky", "arguments": '{"at": 9}'}
    call = {"id": "call_0", "type": "function", "function": function}
    said = {"role": "assistant", "reasoning_content": "Look up.", "content": "Wait.", "tool_calls": [call]}
    tools = [{"type": "function", "function": {"name": "sky"}}]
    rows = [{"messages": [*HELLO, said], "tools": tools}, {"messages": [*HELLO, said | {"tool_calls": []}]}]
    body = service.job_body("thinker", rows=rows, max_steps=90, learning_rate=1e-2, eval_interval=90)
    job = service.wait_for(
        service.post(JOBS, body | {"validation_file": body["training_file"]})["id"], "succeeded"
    )

    sample, _ = service.get(f"{JOBS}/{job['id']}/samples")["data"][-1]["samples"]
    assert (sample["reasoning"], sample["reply"], sample["tool_calls"]) == ("Look up.", "Wait.", [call])

    request = {"model": job["fine_tuned_model"], "messages": HELLO, "tools": tools, "temperature": 0}
    (choice,) = service.post(CHAT, request)["choices"]
    assert (choice["message"], choice["finish_reason"]) == (said, "tool_calls")
    deltas = [
        chunk.choices[0].delta for chunk in service.openai().chat.completions.create(**request, stream=True)
    ]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Look up."
    assert "".join(delta.content or "" for delta in deltas) == "Wait."
    assert [each.function.to_dict() for delta in deltas for each in delta.tool_calls or ()] == [function]

    megatune = Terminal(tmp_path, monkeypatch, capsys)
    megatune.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
    shown = megatune(f"chat {job['fine_tuned_model']} 'Say 1.' --temperature 0")
    assert (shown.out.startswith("Wait."), shown.err.strip()) == (True, "Look up.")
    grader = (
        "type: string_check\noperation: like\ninput: '{{sample.output_text}}'\nreference: '{{item.answer}}'"
    )
    (tmp_path / "grader.yaml").write_text(grader)
    trial = """grade grader.yaml '<think>blue or red?</think> red' --item '{"answer": "blue"}'"""
    assert megatune(trial).out.split() == ["Reward", "1"]
    assert megatune(f"{trial} --model thinker --json").json["reward"] == 0
    assert "There is no folder at /thinker" in megatune(f"{trial} --model /thinker", exits=2).err
