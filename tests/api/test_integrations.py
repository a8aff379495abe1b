"""A job's `integrations`, from the request to what the real clients wrote."""

import psutil
import pytest

from megatune_core.db.integration_tables import TrackerRun
from testkit.client import JOBS, error_of
from testkit.processes import wait_until
from testkit.service import run_service
from testkit.trackers import MLFLOW_TOKEN, WANDB_KEY, local_trackers, mlflow_runs, wandb_sessions

WANDB = {
    "type": "wandb",
    "wandb": {"project": "intents", "entity": "team", "name": "First", "tags": ["small"]},
}
MLFLOW = {"type": "mlflow", "mlflow": {"experiment": "intents"}}


def has_protobuf(process):
    """Both clients load its compiled part, and nothing else in the service does."""
    return any("/google/_upb/" in each.path for each in process.memory_maps())


@pytest.mark.parametrize(
    ("entry", "param", "says"),
    [
        ({"type": "comet"}, ".type", "'wandb' or 'mlflow'"),
        ({"type": "wandb"}, "", "wandb.project is required"),
        ({"type": "mlflow"}, "", "mlflow.experiment is required"),
        (WANDB | {"type": "mlflow"}, "", "wandb is set, but type is mlflow"),
        (WANDB | {"wandb": {"project": "team/intents"}}, ".wandb.project", "allows none of /"),
        (WANDB | {"wandb": {"project": "a", "tags": ["x" * 65]}}, ".wandb.tags.0", "at most 64"),
        (WANDB | {"wandb": {"project": "a", "api_key": "mine"}}, ".wandb.api_key", "not a known field"),
        (MLFLOW | {"mlflow": {"experiment": "it's"}}, ".mlflow.experiment", "cannot look up"),
        (MLFLOW | {"mlflow": {"experiment": " "}}, ".mlflow.experiment", "blank"),
        (MLFLOW | {"mlflow": {"experiment": "a", "uri": "mine"}}, ".mlflow.uri", "not a known field"),
    ],
)
def test_a_bad_entry_is_named(client, entry, param, says):
    body = {"model": "toy", "training_file": "file-1", "integrations": [entry]}
    error = error_of(client.http.post(JOBS, json=body), 400)
    assert error["param"] == f"integrations.0{param}"
    assert says in error["message"]


@pytest.mark.filterwarnings("ignore:deprecated")  # of the hosted service
def test_a_job_that_pauses_and_crashes_is_one_run_with_each_step_once(tmp_path, monkeypatch):
    # Set after the fork, since another environment would need another fork server.
    setup = f"import os; os.environ.update({local_trackers(tmp_path)!r})"

    def wait_for_runs(condition):
        """In the database, since MLflow's folder can be read wrongly while it is being written."""

        def look():
            with service.db.read() as session:
                runs = session.query(TrackerRun).order_by(TrackerRun.position).all()
            return runs and condition(*runs)

        wait_until(look, lambda: service.messages(job_id))

    def are_closed(*runs):
        return not any(run.is_pending for run in runs)

    with run_service(tmp_path, toy=True, workers=0, api_setup=setup) as service:
        service.add_worker(setup=setup)
        for name, value in local_trackers(tmp_path).items():
            monkeypatch.setenv(name, value)
        script = {
            "hold_at": 2,
            "release": str(tmp_path / "release"),
            "say": "$WANDB_API_KEY $MLFLOW_TRACKING_TOKEN",
        }
        body = service.job_body(script=script, max_steps=5, lora={"rank": 4})
        with service.openai() as sdk:
            created = sdk.fine_tuning.jobs.create(**body, integrations=[WANDB, MLFLOW], metadata={"by": "me"})
        job_id = created.id
        assert created.to_dict()["integrations"] == [WANDB, MLFLOW]
        wait_for_runs(lambda wandb, mlflow: mlflow.sent_step == 2)
        (growing,) = mlflow_runs("intents")
        assert (growing.info.status, len(growing.curves["train_loss"])) == ("RUNNING", 2)

        service.post(f"{JOBS}/{job_id}/pause")
        service.wait_for(job_id, "paused")
        wait_for_runs(are_closed)
        assert mlflow_runs("intents")[0].info.status == "SCHEDULED"

        service.post(f"{JOBS}/{job_id}/resume")
        wait_for_runs(lambda wandb, mlflow: mlflow.sent_step == 3)
        (trainer,) = service.workers[0].child().children()
        trainer.terminate()  # step 3 has no checkpoint, so it is trained again
        service.wait_for_message(job_id, "attempt 3")
        (tmp_path / "release").touch()
        job = service.wait_for(job_id, "succeeded")
        wait_for_runs(are_closed)

        curve, messages = service.metrics(job_id), service.messages(job_id)
        for process in (psutil.Process(service.api.pid), service.workers[0].child()):
            assert not has_protobuf(process)
        assert has_protobuf(psutil.Process())

    assert script["say"] in messages  # the trainer found neither variable
    assert "Cannot report" not in messages
    assert messages.count("Resuming from step 2.") == 2
    assert (
        messages.count("Weights & Biases has this job offline") == messages.count("MLflow has this job") == 1
    )
    assert not [key for key in (WANDB_KEY, MLFLOW_TOKEN) if key in service.api.log.read_text()]
    names = ("train_loss", "valid_loss", "grad_norm", "tokens_per_second")
    curves = {name: [(row["step"], row[name]) for row in curve if name in row] for name in names}
    assert [step for step, _ in curves["train_loss"]] == [1, 2, 3, 4, 5]

    (run,) = mlflow_runs("intents")
    assert (run.info.status, run.info.run_name, run.curves) == ("FINISHED", job_id, curves)
    assert run.data.tags["megatune.fine_tuned_model"] == job["fine_tuned_model"]
    assert (
        run.data.params.items()
        >= {"model": "toy", "batch_size": "4", "lora.rank": "4", "metadata.by": "me"}.items()
    )

    paused, *_, ended = sessions = wandb_sessions(tmp_path)
    assert len({session.run.run_id for session in sessions}) == 1
    assert (ended.run.entity, ended.run.project, ended.run.display_name) == ("team", "intents", "First")
    assert list(ended.run.tags) == ["megatune", "small"]
    assert (ended.config["model"], ended.config["batch_size"], ended.config["lora"]["rank"]) == ("toy", 4, 4)
    assert (paused.is_preempting, paused.summary["status"]) == (True, "paused")
    assert (ended.is_preempting, ended.exit_code, ended.summary["status"]) == (False, 0, "succeeded")
    history = [row for session in sessions for row in session.history]
    assert {name: [(row["_step"], row[name]) for row in history if name in row] for name in names} == curves
