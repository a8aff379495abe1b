"""Through the service, on the real engine. Each costs a fresh import of torch, so they are few."""

import json
import shutil
from contextlib import closing

import pytest

from megatune_cli import watching
from megatune_cli.client import Client
from testkit import writable_hub
from testkit.client import CHECKPOINTS, EVALUATIONS, EXPORTS, JOBS, chat_rows, error_of
from testkit.judge_server import KEY, run_judge_server
from testkit.processes import wait_until
from testkit.service import PATIENT_CHECKS, run_service
from tests.engine.graders.judges.configs import SCORE
from tests.terminal import Terminal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def hub():
    with writable_hub.run_writable_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def judge():
    with run_judge_server() as server:
        yield server


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model_folder, hub, judge):
    folder = tmp_path_factory.mktemp("shipping")
    for name in ("tiny", "fragile"):
        shutil.copytree(tiny_model_folder, folder / "models" / name)
    environment = hub.environment | {"HF_HOME": str(folder / "hf")}
    environment |= {"MEGATUNE_JUDGES": json.dumps({"judge": judge.setting()}), "JUDGE_KEY": KEY}
    settings = {"models_dir": folder / "models", "allow_hub_push": True, "lease_seconds": 20}
    with run_service(folder, environment=environment, api_setup=PATIENT_CHECKS, **settings) as service:
        yield service


@pytest.fixture(scope="module")
def job(service):
    body = service.job_body(
        "tiny", rows=chat_rows(8), max_steps=4, learning_rate=1e-2, eval_samples=0, lora={"rank": 2}
    )
    return service.wait_for(service.post(JOBS, body | {"validation_split": 0.25})["id"], "succeeded")


@pytest.fixture
def megatune(service, tmp_path, monkeypatch, capsys):
    terminal = Terminal(tmp_path, monkeypatch, capsys)
    terminal.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
    return terminal


def exports_of(service, job):
    return f"{CHECKPOINTS}/{service.checkpoints(job['id'])[0]['id']}/exports"


def test_accuracy_is_in_the_checkpoint_and_the_results_and_targets_are_short(service, job):
    (checkpoint,) = service.openai().fine_tuning.jobs.checkpoints.list(job["id"])
    metrics = checkpoint.metrics
    assert 0 <= metrics.train_mean_token_accuracy <= 1
    assert metrics.valid_mean_token_accuracy == metrics.full_valid_mean_token_accuracy is not None
    header = service.http.get(f"/v1/files/{job['result_files'][0]}/content").text.splitlines()[0].split(",")
    assert {"train_mean_token_accuracy", "valid_mean_token_accuracy"} <= set(header)
    targets = job["method"]["supervised"]["hyperparameters"]["lora"]["target_modules"]
    assert targets == ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def test_a_failed_evaluation_goes_on_from_the_models_that_it_has_done(service, job, megatune, tmp_path):
    weights = service.settings.models_dir / "fragile/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    rows = [{"prompt": f"Say {n}.", "completion": "x"} for n in range(3)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    grader = {"type": "text_similarity", "name": "g", "evaluation_metric": "fuzzy_match"}
    grader |= {"input": "{{sample.output_text}}", "reference": "{{item.prompt}}"}
    grader = {
        "type": "multi",
        "graders": {"near": grader, "half": SCORE},
        "calculate_output": "near + 4 * half",
    }
    (tmp_path / "grader.json").write_text(json.dumps(grader))

    models = f"-m {job['id']} -m {job['id']}:best -m fragile"  # its last step is its best
    command = f"eval rows.jsonl {models} --grader grader.json --max-new-tokens 4 --json"
    failed = megatune(command, exits=1).json
    assert (failed["error"]["code"], failed["results"]) == ("invalid_model", None)
    assert "has no results" in megatune(f"evals show {failed['id']} -o out.jsonl", exits=2).err
    weights.write_bytes(whole)
    megatune(f"evals resume {failed['id']}")
    for needed in (f"/v1/files/{failed['file']}", f"{JOBS}/{job['id']}"):
        assert f"evaluation {failed['id']}" in error_of(service.http.delete(needed), 409)["message"]
    assert "95% INTERVAL" in megatune(f"evals watch {failed['id']}").out

    messages = service.messages(failed["id"])
    assert "Resuming, with 3 replies done." in messages
    assert messages.count(f"Evaluating {job['fine_tuned_model']}") == 1
    evaluation = megatune(f"evals show {failed['id']} -o out.jsonl --json").json
    assert [(each["model"], each["rows"]) for each in evaluation["results"]] == [
        (job["fine_tuned_model"], 3),
        ("fragile", 3),
    ]
    saved = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert evaluation["results"][1]["score"] == pytest.approx(
        sum(row["replies"][1]["score"] for row in saved) / 3
    )
    assert all(2 <= reply["score"] <= 3 for row in saved for reply in row["replies"])
    assert failed["id"] in megatune("evals list").out

    stored = service.settings.data_dir / "storage/jobs" / failed["id"]
    wait_until(lambda: not stored.exists(), "the replies so far to be deleted")
    assert "belongs to `megatune evals`" in megatune(f"jobs watch {failed['id']}", exits=2).err
    service.delete(f"/v1/files/{evaluation['result_file']}")
    assert "95% INTERVAL" in megatune(f"evals show {failed['id']}").out
    assert megatune(f"evals delete {failed['id']} --json").json["deleted"]


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"models": []}, "models", "at least 1"),
        ({"models": ["tiny", "tiny"]}, "models", "tiny is listed twice"),
        ({"models": ["tiny", "ft:none"]}, "models", "ft:none"),
        ({"file": "file-0"}, "file", "No file"),
        ({"columns": {"prompt": "nowhere"}}, "file", "nowhere"),
        (
            {"grader": {"type": "python", "name": "g", "source": "def grade(s, i): return 1"}},
            "grader",
            "PYTHON_GRADERS",
        ),
        ({"limit": 0}, "limit", "1"),
    ],
)
def test_an_evaluation_that_cannot_run_is_refused(service, change, param, words):
    body = {"models": ["tiny"], "file": service.upload(chat_rows())["id"]} | change
    error = error_of(service.http.post(EVALUATIONS, json=body), 400)
    assert error["param"].startswith(param)
    assert words in error["message"]


def test_a_retried_evaluation_is_made_once_and_is_paused_when_its_command_is_interrupted(service):
    body = {"models": ["tiny"], "file": service.upload(chat_rows())["id"]}
    first, again = (
        service.post(EVALUATIONS, body, headers={"idempotency-key": "once"})["id"] for _ in range(2)
    )
    assert first == again
    with closing(Client(service.url, service.api_key, embedded=True)) as client:
        watching._handle_interrupt(client, first)
    service.wait_for(first, "paused")
    assert service.post(f"{EVALUATIONS}/{first}/cancel")["status"] == "cancelled"


def test_a_merged_model_is_kept_when_its_push_fails_and_is_not_merged_again(
    service, job, hub, megatune, tmp_path
):
    hub.repos["me/tuned"] = writable_hub.Repo(private=False)
    failed = megatune(f"export {job['id']} --format merged --push-to-hub me/tuned --json", exits=1).json
    assert (failed["error"]["param"], hub.repos["me/tuned"].files) == ("push_to_hub.repo", {})
    megatune(f"download {failed['id']} --output merged")
    hub.repos["me/tuned"].private = True
    megatune(f"exports resume {failed['id']}")
    printed = megatune(f"exports watch {failed['id']}").out

    export = service.job(failed["id"])
    assert export["checkpoint_id"] == failed["checkpoint_id"]
    assert export["hub_url"] in printed
    assert service.messages(export["id"]).count("Saved step 4") == 1
    assert hub.repos["me/tuned"].files == {
        path.name: path.read_bytes() for path in (tmp_path / "merged").iterdir()
    }
    assert "model.safetensors" in hub.repos["me/tuned"].files

    merged = service.get(f"{CHECKPOINTS}/{export['checkpoint_id']}")
    assert (merged["kind"], merged["fine_tuning_job_id"], merged["bytes"]) == (
        "model",
        job["id"],
        export["bytes"],
    )
    assert merged["fine_tuned_model_checkpoint"] in [
        model["id"] for model in service.get("/v1/models")["data"]
    ]
    assert (
        service.post(f"{JOBS}/preview", service.job_body(merged["fine_tuned_model_checkpoint"]))["examples"]
        == 4
    )
    assert [each["kind"] for each in service.checkpoints(job["id"])] == ["adapter"]
    assert export["id"] in megatune("exports list").out
    assert "Pushed to" in megatune(f"exports show {export['id']}").out


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"format": "onnx"}, "format", "gguf"),
        ({"format": "gguf"}, "format", "MEGATUNE_LLAMA_CPP_DIR"),
        ({"format": "gguf", "quantization": "q9"}, "quantization", "q8_0"),
        ({"format": "merged", "quantization": "q8_0"}, "quantization", "only to the format gguf"),
        ({"format": "as_is", "push_to_hub": {"repo": "a/b/c"}}, "push_to_hub.repo", "my-org/my-model"),
    ],
)
def test_an_export_that_cannot_run_is_refused(service, job, body, param, words):
    error = error_of(service.http.post(exports_of(service, job), json=body), 400)
    assert (error["param"], words in error["message"]) == (param, True)


def test_only_the_owner_exports_and_only_the_operator_allows_a_push(service, job, client):
    assert (
        service.new_project().http.post(exports_of(service, job), json={"format": "merged"}).status_code
        == 404
    )
    body = {"format": "as_is", "push_to_hub": {"repo": "me/model"}}
    error = error_of(client.http.post(exports_of(client, client.train(max_steps=1)), json=body), 400)
    assert "MEGATUNE_ALLOW_HUB_PUSH" in error["message"]
    assert client.get(EXPORTS)["data"] == []
