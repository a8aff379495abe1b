import dataclasses

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from megatune_engine.data.order import examples_at
from megatune_engine.errors import CapacityError, CheckpointError, ConfigError, DataError, TrainingError
from megatune_engine.models.hub import locate
from megatune_engine.reports import Metrics, Planned, Progress, Saved
from megatune_engine.spec import Lora, ModelSource
from megatune_engine.system.machine import Machine
from megatune_engine.training import train
from megatune_engine.training.loop import CheckpointTimer
from megatune_engine.training.prepare import prepare_job, skeleton_for
from megatune_engine.training.preview import preview
from testkit.plain_pytorch import plain_adamw, plain_scores
from testkit.tiny_models import save_tiny_model, tiny_tokenizer
from tests.engine.jobs import run_job, sums, supervised_spec, write_jsonl


def test_a_job_equals_a_plain_pytorch_loop(tiny_model_folder, tmp_path):
    spec = supervised_spec(
        tiny_model_folder,
        tmp_path,
        n_epochs=2,
        learning_rate=1e-3,
        warmup_ratio=0.3,
        weight_decay=0.1,
        eval_interval=4,
    )
    run = run_job(spec, tmp_path)

    job = prepare_job(spec, torch.float32, tmp_path, lambda report: None)
    model = AutoModelForCausalLM.from_pretrained(tiny_model_folder)
    optimizer = plain_adamw(model.parameters(), 1e-3, 0.1)
    validation_rows = [example.rows[0] for example in job.validation]
    train_loss, valid_loss = {}, {0: -plain_scores(model, validation_rows).mean().item()}
    for step, share in enumerate([0.5, 1, 1, 0.85355, 0.5, 0.14645], start=1):
        rows = [job.training[index].rows[0] for index in examples_at(step, examples=10, batch_size=4, seed=0)]
        optimizer.zero_grad()
        loss = -plain_scores(model, rows).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * share
        optimizer.step()
        train_loss[step] = loss.item()
        if step in (4, 6):
            valid_loss[step] = -plain_scores(model, validation_rows).mean().item()

    assert run.finished
    assert run.curve("train_loss") == pytest.approx(train_loss, rel=1e-5)
    assert run.curve("valid_loss") == pytest.approx(valid_loss, rel=1e-5)
    exported = AutoModelForCausalLM.from_pretrained(run.last_checkpoint / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [{}, {"optimizer_state": "lean"}, {"optimizer_state": "compact"}, {"lora": Lora(rank=2, dropout=0.2)}],
    ids=["full", "lean", "compact", "lora"],
)
def test_a_job_resumed_in_its_second_epoch_with_dropout_is_bit_for_bit_the_same(tmp_path, settings):
    model = save_tiny_model(tmp_path / "model", "gpt2", dropout=0.1)
    spec = supervised_spec(model, tmp_path, n_epochs=3, learning_rate=1e-2, eval_interval=2, **settings)
    unbroken = run_job(spec, tmp_path / "unbroken")
    first = run_job(spec, tmp_path / "first", stop_after=5)
    resolved = dataclasses.replace(spec, hyperparameters=first.of(Planned)[0].hyperparameters)
    second = run_job(resolved, tmp_path / "second", resume_from=first.last_checkpoint)

    assert (first.finished, second.finished) == (False, True)
    assert [row.step for row in first.of(Metrics) + second.of(Metrics)] == list(range(10))
    for name in ("train_loss", "valid_loss", "grad_norm", "learning_rate"):
        assert first.curve(name) | second.curve(name) == unbroken.curve(name)
    assert second.of(Metrics)[-1].trained_tokens == unbroken.of(Metrics)[-1].trained_tokens
    torch.testing.assert_close(second.weights(), unbroken.weights(), rtol=0, atol=0)


def test_a_checkpoint_is_not_resumed_on_other_data(tiny_model_folder, tmp_path):
    spec = supervised_spec(tiny_model_folder, tmp_path)
    checkpoint = run_job(spec, tmp_path / "first", stop_after=1).last_checkpoint
    write_jsonl(spec.training_file.path, sums(10, start=1))
    with pytest.raises(CheckpointError, match="another file"):
        run_job(spec, tmp_path / "second", resume_from=checkpoint)


@pytest.mark.parametrize("resumable", [True, False])
def test_checkpoints_come_at_their_interval_and_at_the_end(tiny_model_folder, tmp_path, resumable):
    spec = supervised_spec(
        tiny_model_folder, tmp_path, max_steps=5, checkpoint_interval=2, resumable=resumable
    )
    saved = run_job(spec, tmp_path).of(Saved)
    assert [(each.step, each.resumable, each.final) for each in saved] == [
        (2, resumable, False),
        (4, resumable, False),
        (5, False, True),
    ]
    assert [(each.folder / "state").exists() for each in saved] == [resumable, resumable, False]


def test_timed_checkpoints_take_under_a_twentieth_of_the_run():
    clock = CheckpointTimer(checkpoint_bytes=100 * 10**9, now=0.0)
    assert clock.due == 5000  # a guess of 200 s a save
    clock.saved(5000, 5100)
    assert 100 / (clock.due - 5000) < 0.05


def test_steps_that_are_not_finite_are_reported_and_then_end_the_job(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][tiny_tokenizer().encode("?")] = torch.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    reports = []
    with pytest.raises(TrainingError, match="5 steps up to step 5"):
        train(supervised_spec(model, tmp_path), folder=tmp_path, report=reports.append, device="cpu")
    assert [row.values["grad_norm"] for row in reports if isinstance(row, Metrics) and row.step] == [None] * 4
    assert sum("changed no weight" in getattr(report, "text", "") for report in reports) == 5
    assert not any(isinstance(report, Saved) for report in reports)


def test_a_job_that_cannot_fit_fails_before_any_weight_is_read(tiny_model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "detect", lambda *_: Machine(None, 0, 10**6, 10**12, 2))
    reports = []
    with pytest.raises(CapacityError, match=r"host memory, and 1\.0 MB is free"):
        train(
            supervised_spec(tiny_model_folder, tmp_path), folder=tmp_path, report=reports.append, device="cpu"
        )
    assert {report.phase for report in reports if isinstance(report, Progress)} <= {"tokenizing"}


def test_errors_name_the_field_to_change(tiny_model_folder, tmp_path):
    with pytest.raises(ConfigError, match="only 2048 positions") as too_long:
        run_job(supervised_spec(tiny_model_folder, tmp_path, max_seq_len=4096), tmp_path)
    spec = supervised_spec(tiny_model_folder, tmp_path)
    spec.validation_file.path.write_text('{"messages": []}\n')
    with pytest.raises(DataError, match=r"[Ll]ine 1") as bad_row:
        run_job(spec, tmp_path)
    assert (too_long.value.param, bad_row.value.param) == ("max_seq_len", "validation_file")


@pytest.mark.parametrize(
    ("stated", "requested", "method", "applied"),
    [
        (0.001, False, "supervised", 0.001),
        (0.9, False, "supervised", 0.02),
        (0.9, False, "dpo", 0),
        (0.9, True, "dpo", 0.9),
    ],
)
def test_a_router_weight_that_the_config_does_not_request_is_tempered(
    tmp_path, stated, requested, method, applied
):
    save_tiny_model(tmp_path, "gpt_oss", router_aux_loss_coef=stated, output_router_logits=requested)
    skeleton = skeleton_for(locate(ModelSource(location=str(tmp_path))), method, None, torch.float32)
    assert skeleton.router_loss_weight == applied


def test_a_batch_larger_than_the_data_is_planned_as_the_data(tiny_model_folder, tmp_path):
    whole, larger = (
        preview(supervised_spec(tiny_model_folder, tmp_path, batch_size=size), folder=tmp_path)
        for size in (10, 1000)
    )
    assert larger["memory"] == whole["memory"]


def test_a_job_plans_within_its_share_of_the_host(tiny_model_folder, tmp_path):
    with pytest.raises(CapacityError, match=r"of host memory, and 1\.0 MB is free"):
        run_job(supervised_spec(tiny_model_folder, tmp_path), tmp_path / "job", host_bytes=10**6)
