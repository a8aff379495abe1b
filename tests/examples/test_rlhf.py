"""The RLHF examples, and distillation from the command line, through the service and the real engine."""

import re
import subprocess
import sys
from functools import partial

import pytest

from examples.tool_use import ENVIRONMENT
from testkit.client import JOBS, chat_rows, error_of, jsonl
from testkit.processes import ROOT
from testkit.service import run_service
from tests.terminal import Terminal


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model_folder):
    folder = tmp_path_factory.mktemp("rlhf")
    with run_service(folder, models_dir=tiny_model_folder.parent, allow_python_graders=True) as service:
        yield service


def run_example(service, *arguments):
    command = [sys.executable, *arguments, "--model", "tiny", "--max-steps", "1"]
    return subprocess.check_output(command, env=service.environment, cwd=ROOT, text=True)


def test_the_chain_runs_its_three_jobs_through_the_service(service):
    output = run_example(service, "examples/rlhf_chain.py")
    policy, judge, tuned = service.get(JOBS, limit=3)["data"]
    grader, messages = policy["method"]["reinforcement"]["grader"], [{"role": "user", "content": "Help."}]
    trial = partial(
        service.openai().fine_tuning.alpha.graders.run, grader=grader, item={"messages": messages}
    )
    assert trial(model_sample="Sorry!").reward != trial(model_sample="No.").reward
    chat = service.http.post("/v1/chat/completions", json={"model": grader["model"], "messages": messages})
    assert error_of(chat, 400)["param"] == "model"
    samples = service.get(f"{JOBS}/{policy['id']}/samples")["data"]

    assert policy["model"] == judge["model"] == tuned["fine_tuned_model"]
    assert grader["model"] == judge["fine_tuned_model"]
    assert len(re.findall(r"^ +-?\d+\.\d\d  ", output, re.MULTILINE)) == 16  # rewards, before and after
    assert policy["fine_tuned_model"] in output
    assert policy["latest_metrics"]["train_reward_mean"] is not None
    assert samples[0]["samples"][0]["reward"] != 0


def test_the_tool_task_trains_with_its_environment(service):
    output = run_example(service, "-m", "examples.tool_use")
    policy, tuned = service.get(JOBS, limit=2)["data"]
    assert policy["model"] == tuned["fine_tuned_model"]
    assert policy["method"]["reinforcement"]["environment"] == {"source": ENVIRONMENT.read_text()}
    assert policy["latest_metrics"]["train_turns"] >= 1
    assert re.findall(r"^Step (\d): \d+% right", output, re.MULTILINE) == ["0", "1"]


def test_a_student_is_distilled_from_an_earlier_job(service, tmp_path, monkeypatch, capsys):
    teacher = service.train("tiny", max_steps=4, learning_rate=1e-2)
    (tmp_path / "chats.jsonl").write_bytes(jsonl(chat_rows()))
    megatune = Terminal(tmp_path, monkeypatch, capsys)
    megatune.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)

    flags = f"--method distillation --teacher {teacher['id']} --max-steps 4 --learning-rate 3e-3 --json"
    job = megatune(f"train chats.jsonl --model tiny {flags}").json

    assert job["method"]["distillation"]["teacher"] == teacher["fine_tuned_model"]
    first, *_, last = (row["train_teacher_kl"] for row in service.metrics(job["id"]))
    assert first > last > 0
