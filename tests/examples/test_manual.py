"""The README's commands and the scripts in examples/, run as written but for the model and the port."""

import io
import json
import math
import re
import signal
import subprocess
import sys

import pytest
import torch

from megatune_cli.display.console import literal
from megatune_engine.graders import run_grader
from megatune_engine.graders.templates import TextTemplate
from testkit.client import Client
from testkit.forks import engine_server
from testkit.plain_pytorch import random_rows
from testkit.processes import ROOT, Process, program
from tests.checkout import Checkout
from tests.new_method import environment_with_new_method
from tests.terminal import Terminal

README = (ROOT / "README.md").read_text()
MAKE, SERVE, CURL, COMMANDS = re.findall(r"```bash\n(.*?)```", README, re.DOTALL)
CONTRIBUTING = (ROOT / "docs/contributing.md").read_text()
NEW_METHOD, NEW_GRADER = re.findall(r"```python\n(.*?)```", CONTRIBUTING, re.DOTALL)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, tiny_model_folder):
    return Checkout(tmp_path_factory.mktemp("home"), tiny_model_folder)


@pytest.fixture(scope="module")
def service(checkout):
    command = [*SERVE.splitlines()[-1].split(), "--port", checkout.port]
    log = checkout.folder / "serve.log"
    engine = engine_server(checkout.environment)
    options = checkout.options | {"env": checkout.environment | engine.variables}
    with Process(command, log, lambda: "is ready" in log.read_text(), **options) as server:
        key_file = checkout.folder / ".local/share/megatune/api_key"
        client = Client(f"http://127.0.0.1:{checkout.port}", key_file.read_text().strip())
        client.log = log
        yield client
        server.stop(signal.SIGINT)


def test_the_demo_downloads_a_model_that_replies_differently(tmp_path, tiny_model_folder):
    checkout = Checkout(tmp_path, tiny_model_folder)  # with no service running
    demo = checkout.run("python examples/demo.py --model tiny --learning-rate 1e-2 --set eval_samples=0")
    before, after = re.search(r"Before: (.*)\nAfter: (.*)\n", demo, re.DOTALL).groups()
    assert before.strip() != after.strip()
    assert (checkout.folder / "demo-model/model.safetensors").exists()


def test_serve_says_where_its_dashboard_and_key_are(service):
    assert service.url in service.log.read_text()
    assert ".local/share/megatune/api_key" in service.log.read_text()


def test_the_curl_calls_and_the_commands_each_end_with_a_model(checkout, service):
    program("curl"), program("jq")
    weights = checkout.folder / "my-model/model.safetensors"
    checkout.run(CURL)
    from_curl = weights.read_bytes()

    printed = checkout.run(COMMANDS)
    assert "assistant\n[[Arr, matey! That be Paris, a fine port on the river Seine.<|im_end|>]]" in printed
    assert "tiny fits a machine with a GPU of 24.0 GB" in printed
    assert len(weights.read_bytes()) == len(from_curl)
    assert weights.read_bytes() != from_curl


def test_a_script_for_openai_runs_to_its_first_reply(checkout, service, tmp_path, monkeypatch, capsys):
    printed = checkout.run(
        f"OPENAI_BASE_URL={service.url}/v1 OPENAI_API_KEY={service.api_key} python examples/openai_sdk.py tiny"
    )
    job = service.get("/v1/fine_tuning/jobs")["data"][0]
    reply = printed.partition(f"{job['fine_tuned_model']} says: ")[2]
    assert reply.strip()

    # While the model is loaded, `megatune chat` must get the same reply, whole or streamed.
    megatune = Terminal(tmp_path, monkeypatch, capsys)
    megatune.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
    chat, question = f"chat {job['id']} --temperature 0 --max-tokens 40", "What is the capital of Germany?"
    assert megatune(f"{chat} '{question}' --json").json["choices"][0]["message"]["content"] + "\n" == reply
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{question}\n\nAnd of Spain?\n"))
    conversation = megatune(chat).out
    shown = literal(reply).plain  # a tiny model says any byte, control characters too
    assert conversation.startswith(shown)
    assert len(conversation) > len(shown)


def test_the_make_targets_exist():
    targets = re.findall(r"^make (\w+)", MAKE, re.MULTILINE)
    assert targets == ["demo", "test"]
    planned = subprocess.check_output([program("make"), "--dry-run", *targets], cwd=ROOT, text=True)
    assert "examples/demo.py" in planned
    assert "pytest" in planned


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                link
            )


def test_the_engine_runs_alone_as_the_architecture_page_shows(checkout, monkeypatch):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    monkeypatch.chdir(checkout.folder)
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(checkout.folder / "tiny")), {})
    assert (checkout.folder / "run/step-000002/model/model.safetensors").exists()


def test_the_one_file_of_a_new_method_is_all_that_the_service_needs(tmp_path, tiny_model_folder):
    checkout = Checkout(tmp_path, tiny_model_folder)
    checkout.environment |= environment_with_new_method(tmp_path, "focal", NEW_METHOD)
    (command,) = re.findall(r"^megatune train .*", CONTRIBUTING, re.MULTILINE)
    job = json.loads(checkout.run(f"{command} --max-steps 2 --json"))
    assert (job["status"], job["step"]) == ("succeeded", 2)
    assert job["method"]["focal"]["hyperparameters"]["gamma"] == 1.5


def test_the_new_method_has_the_focal_loss():
    exec(NEW_METHOD, names := {})
    rows = random_rows([9])
    losses = names["FocalLoss"](rows, gamma=2).token_losses(torch.tensor([0.75]).log(), torch.tensor([0]))
    assert losses.item() == pytest.approx(-(0.25**2) * math.log(0.75) / rows[0].trained.sum())


def test_the_new_grader_grades():
    exec(NEW_GRADER, names := {})
    texts = map(TextTemplate.parse, ["{{sample.output_text}}", "{{item.answer}}"])
    grader = names["SameLines"]("lines", *texts)
    rewards = [run_grader(grader, {"answer": "a\nb"}, reply, models={}).reward for reply in ("b\na", "a")]
    assert rewards == [1, 0]
