import os
import re
import subprocess
import sys
from pathlib import Path

from testkit.client import CHECKPOINTS, EVALUATIONS, EXPORTS, JOBS, error_of
from testkit.llama_cpp import chat, llama_cpp_dir, llama_server, save_convertible_model
from testkit.processes import ROOT, program
from testkit.service import run_service


def test_the_script_trains_evaluates_and_exports_the_best_checkpoint(tmp_path):
    program("jq")
    save_convertible_model(tmp_path / "models/tiny", hidden_size=64, intermediate_size=128, head_dim=16)
    train, test = (ROOT / f"examples/intents_{part}.csv" for part in ("train", "test"))
    command = [ROOT / "examples/intent_classifier.sh", train, test, "tiny"]
    command += ["--learning-rate", "1e-2", "--epochs", "30", "--seed", "1", "--set", "eval_samples=0"]
    with run_service(tmp_path, models_dir=tmp_path / "models", llama_cpp_dir=llama_cpp_dir()) as service:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = service.environment | {"PATH": path, "COLUMNS": "160"}
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, errors="replace")
        (job,), (evaluation,), (export,) = (
            service.get(each)["data"] for each in (JOBS, EVALUATIONS, EXPORTS)
        )
        (best,) = [checkpoint for checkpoint in service.checkpoints(job["id"]) if checkpoint["best"]]
        losses = {row["step"]: row["valid_loss"] for row in service.metrics(job["id"]) if "valid_loss" in row}
        gguf = service.get(f"{CHECKPOINTS}/{export['checkpoint_id']}")
        as_a_model = service.job_body(gguf["fine_tuned_model_checkpoint"])
        assert "GGUF" in error_of(service.http.post(JOBS, json=as_a_model), 400)["message"]

    assert job["status"] == "succeeded"
    assert best["step_number"] == min(losses, key=losses.get) == job["step"] - 30
    assert job["step"] < job["total_steps"]

    base, tuned = evaluation["results"]
    assert (base["model"], tuned["model"]) == ("tiny", best["fine_tuned_model_checkpoint"])
    assert tuned["loss"] < base["loss"] / 10
    assert tuned["score"] > base["score"] == 0
    assert re.search(
        rf"{tuned['score']:.3f} +[\d.]+ to [\d.]+ +{round(12 * tuned['score'])} better, 0 worse", printed
    )

    assert (gguf["kind"], gguf["step_number"], gguf["fine_tuning_job_id"]) == (
        "gguf",
        best["step_number"],
        job["id"],
    )
    assert (tmp_path / "intent-model/Modelfile").exists()
    (model,) = (tmp_path / "intent-model").glob("*.gguf")
    with llama_server(model, tmp_path / "llama.log") as server:
        reply, finish_reason = chat(server, "I forgot my password.")
    assert reply.strip() in ("track_order", "return_item", "reset_password", "billing_problem")
    assert finish_reason == "stop"
