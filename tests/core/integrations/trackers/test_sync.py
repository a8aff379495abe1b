"""With the real clients, each in its child process."""

import json
import math
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from megatune_core.db.integration_tables import TrackerRun
from megatune_core.integrations.trackers import runs, sync
from testkit.processes import is_alive, wait_until
from testkit.receivers import hang
from testkit.trackers import MLFLOW_TOKEN, mlflow_runs, wandb_sessions
from tests.core.integrations.job_rows import MLFLOW, WANDB, JobRow, rows, skip_the_wait


def sync_due(service, stop=None):
    skip_the_wait(service, TrackerRun)
    for run_id in runs.due(service):
        sync.sync(service, stop or threading.Event(), run_id)


def test_a_run_catches_up_and_stays_one_when_its_job_fails_resumes_and_is_cancelled(
    service, trackers, monkeypatch
):
    job = JobRow(service, WANDB, MLFLOW, labels={"why?": "a test"}).move("running")
    job.set(resolved_hyperparameters={"batch_size": 4, "lora": {"rank": 8}})
    job.report(1, train_loss=math.nan, **{"reward/50% right": 0.5})
    job.move("failed")
    with monkeypatch.context() as unset:
        unset.setenv("MLFLOW_TRACKING_URI", "")
        sync_due(service)
    sync_due(service)
    (failed,) = mlflow_runs("intents")
    assert (failed.info.status, failed.data.tags["megatune.error"]) == ("FAILED", "It broke.")

    job.move("queued", "running")
    job.set(resolved_hyperparameters={"batch_size": 2})  # it has started again, on other hardware
    job.report(2, train_loss=1.5)
    job.move("cancelled")
    sync_due(service)
    assert runs.due(service) == []
    (warning,) = job.events("warn")
    assert warning.startswith("Cannot report to MLflow. The operator has not set MLFLOW_TRACKING_URI.")

    (run,) = mlflow_runs("intents")
    assert (run.info.run_id, run.info.status, run.data.tags["megatune.error"]) == (
        failed.info.run_id,
        "KILLED",
        "",
    )
    assert run.data.params["lora.rank"] == "8"
    assert "a test" in run.data.params.values()
    assert str(run.curves.pop("train_loss")) == "[(1, nan), (2, 1.5)]"
    assert list(run.curves.values()) == [[(1, 0.5)]]

    first, second = wandb_sessions(trackers)
    assert first.run.run_id == second.run.run_id
    assert (first.exit_code, first.summary["error"], first.history[0]["reward/50% right"]) == (
        1,
        "It broke.",
        0.5,
    )
    assert math.isnan(first.history[0]["train_loss"])
    assert (second.exit_code, second.summary["status"], second.summary["error"]) == (255, "cancelled", None)
    assert [(row["_step"], row["train_loss"]) for row in second.history] == [(2, 1.5)]


def test_a_tracker_that_refuses_is_named_without_its_key_and_is_still_owed_the_curve(
    service, trackers, receiver, monkeypatch
):
    refusal = json.dumps({"error_code": "UNAUTHENTICATED", "message": f"Bad token {MLFLOW_TOKEN}"}).encode()
    receiver.answer = lambda handler: handler.reply(401, refusal)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", receiver.url)
    job = JobRow(service, MLFLOW).move("running")
    job.report(1, 2, train_loss=1.0)
    sync_due(service)
    assert receiver.calls[0].headers["Authorization"] == f"Bearer {MLFLOW_TOKEN}"
    assert "Bad token ***" in "".join(job.events("warn"))
    assert [(run.is_pending, run.sent_step) for run in rows(service, TrackerRun)] == [(True, -1)]


def test_a_tracker_that_hangs_is_ended_with_its_helpers(service, trackers, receiver, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://{receiver.host}")
    monkeypatch.setattr(sync, "STOPPING_SECONDS", 0)
    receiver.answer, stop = hang, threading.Event()
    job = JobRow(service, WANDB).move("running")
    others = set(psutil.Process().children(recursive=True))
    with ThreadPoolExecutor() as pool:
        syncing = pool.submit(sync_due, service, stop)
        try:
            receiver.wait_for(1)
            family = set(psutil.Process().children(recursive=True)) - others
            assert "wandb-core" in {process.name() for process in family}
            job.report(1, train_loss=1.0)
            job.move("succeeded")
        finally:
            stop.set()
    syncing.result()
    wait_until(lambda: not any(map(is_alive, family)), "the client's processes to end")

    monkeypatch.setattr(sync, "ANSWER_SECONDS", 0.1)
    other = JobRow(service, WANDB).move("running")
    sync.sync(service, threading.Event(), *runs.due(service))
    assert "The service stopped before it had answered." in "".join(job.events("warn"))
    assert "It did not answer in 0.1 s." in "".join(other.events("warn"))


def test_a_tracker_that_is_not_installed_names_its_extra(service, trackers, monkeypatch):
    (trackers / "wandb.py").write_text("raise ModuleNotFoundError('No module named wandb', name='wandb')")
    monkeypatch.setenv("PYTHONPATH", str(trackers), prepend=os.pathsep)
    job = JobRow(service, WANDB).move("running")
    sync_due(service)
    assert "not installed beside the API, which needs megatune[wandb]" in "".join(job.events("warn"))


def test_mlflow_takes_any_name_once_it_is_made_a_key(trackers):
    from mlflow.utils.validation import _validate_metric, _validate_param

    from megatune_core.integrations.trackers.mlflow_run import valid_key

    rng, pieces = random.Random(0), [*"a1_./ :-%\n\\é名😀", "..", "x" * 130]
    names = {"".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(3000)}
    keys = set(map(valid_key, names))
    assert len(keys) == len(names)
    for key in keys:
        _validate_metric(key, 1.0, 1, 1)
        assert _validate_param(key, "value").key == key
    assert valid_key("train_reward.exact match") == "train_reward.exact match"
    assert not any("/" in key for key in keys)
