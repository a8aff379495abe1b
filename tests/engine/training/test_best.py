"""Token accuracy, keeping the best model, and stopping early."""

import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatune_engine.data.order import examples_at
from megatune_engine.errors import ConfigError
from megatune_engine.methods.supervised import Supervised
from megatune_engine.ranking import merit
from megatune_engine.reports import Message, Saved
from megatune_engine.training.loop import CheckpointTimer
from megatune_engine.training.prepare import prepare_job
from tests.engine.jobs import run_job, supervised_spec

NAN = float("nan")


def plain_accuracy(folder, rows):
    model, right = AutoModelForCausalLM.from_pretrained(folder), []
    for row in rows:
        tokens = torch.tensor(row.tokens, dtype=torch.int64)
        right.append((model(tokens[None]).logits[0, :-1].argmax(-1) == tokens[1:])[row.trained[1:]])
    return torch.cat(right).double().mean().item()


def test_token_accuracy_is_that_of_plain_pytorch(tiny_model_folder, tmp_path):
    spec = supervised_spec(
        tiny_model_folder,
        tmp_path,
        max_steps=12,
        learning_rate=1e-2,
        eval_interval=11,
        checkpoint_interval=11,
    )
    run, job = run_job(spec, tmp_path), prepare_job(spec, torch.float32, tmp_path, lambda report: None)
    saved = run.of(Saved)[0]
    validated = plain_accuracy(saved.folder / "model", [example.rows[0] for example in job.validation])
    next_rows = [job.training[index].rows[0] for index in examples_at(12, examples=10, batch_size=4, seed=0)]
    trained = plain_accuracy(saved.folder / "model", next_rows)

    assert 0 < validated < 1
    assert 0 < trained < 1
    assert run.curve("valid_mean_token_accuracy")[11] == pytest.approx(validated)
    assert saved.metrics["valid_mean_token_accuracy"] == pytest.approx(validated)
    assert run.curve("train_mean_token_accuracy")[12] == pytest.approx(trained)


@pytest.fixture
def spec_with_losses(tiny_model_folder, tmp_path, monkeypatch):
    """A job whose validations, from step 0, give these losses."""

    def make(losses, **settings):
        monkeypatch.setattr(Supervised, "validate", lambda self, step: {"valid_loss": losses[step]})
        return supervised_spec(
            tiny_model_folder, tmp_path, max_steps=len(losses) - 1, eval_interval=1, **settings
        )

    return make


def kinds_saved(run):
    return {
        each.step: "final" if each.final else "state" if each.resumable else "model" for each in run.of(Saved)
    }


def test_each_new_best_is_saved_without_its_state(spec_with_losses, tmp_path):
    run = run_job(
        spec_with_losses([1, 5, 4, 4, NAN, 3, 2, 6, 7], keep_best=True, checkpoint_interval=5), tmp_path
    )
    assert kinds_saved(run) == {1: "model", 2: "model", 5: "state", 6: "model", 8: "final"}
    assert not (tmp_path / "step-000006/state").exists()


def test_saving_the_best_does_not_put_off_a_resumable_checkpoint(spec_with_losses, tmp_path, monkeypatch):
    restarts = []
    monkeypatch.setattr(CheckpointTimer, "due", float("inf"), raising=False)
    monkeypatch.setattr(CheckpointTimer, "due_if_validated", float("inf"), raising=False)
    monkeypatch.setattr(CheckpointTimer, "saved", lambda self, *times: restarts.append(times))
    assert kinds_saved(run_job(spec_with_losses([4, 3, 2, 1], keep_best=True), tmp_path))[2] == "model"
    assert len(restarts) == 1  # as the job starts


def test_a_timed_checkpoint_comes_early_only_at_a_validated_step(tiny_model_folder, tmp_path, monkeypatch):
    timer = CheckpointTimer(checkpoint_bytes=0, now=0.0)
    assert (timer.due_if_validated, timer.due) == (300, 600)
    monkeypatch.setattr(
        CheckpointTimer, "saved", lambda self, *_: vars(self).update(due=1e99, due_if_validated=0)
    )
    run = run_job(supervised_spec(tiny_model_folder, tmp_path, max_steps=5, eval_interval=2), tmp_path)
    assert kinds_saved(run) == {2: "state", 4: "state", 5: "final"}


@pytest.mark.parametrize("stop_after", [None, 3, 4])
def test_a_job_stops_early_at_the_same_step_whether_or_not_it_is_resumed(
    spec_with_losses, tmp_path, stop_after
):
    spec = spec_with_losses([9, 5, 6, 4, 4, NAN, 1, 1], early_stopping_patience=2)
    run = run_job(spec, tmp_path, stop_after=stop_after)
    if stop_after:
        assert kinds_saved(run).keys() >= {1, 3}
        run = run_job(spec, tmp_path, resume_from=run.last_checkpoint)
    assert run.finished
    assert max(run.curve("train_loss")) == 5
    assert kinds_saved(run) == ({5: "final"} if stop_after else {1: "model", 3: "model", 5: "final"})
    assert "Stopping early, at step 5: validation has not improved since step 3." in [
        m.text for m in run.of(Message)
    ]


def test_the_reward_outranks_the_loss():
    assert merit({"valid_reward_mean": 0.2, "valid_loss": 0.1}) < merit(
        {"valid_reward_mean": 0.3, "valid_loss": 9}
    )
    assert merit({"valid_loss": 0.1}) > merit({"valid_loss": 0.2})
    assert merit({"train_loss": 0.1}) is merit({"valid_loss": None}) is None


@pytest.mark.parametrize("setting", [{"keep_best": True}, {"early_stopping_patience": 2}])
def test_there_is_no_best_without_validation(tiny_model_folder, tmp_path, setting):
    with pytest.raises(ConfigError, match="needs a validation_file or a validation_split") as refusal:
        dataclasses.replace(supervised_spec(tiny_model_folder, tmp_path, **setting), validation_file=None)
    assert refusal.value.param in setting
