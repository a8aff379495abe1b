"""Which of a plan's choices change a job's result by more than rounding. docs/hardware.md lists them."""

import pytest
import torch

from megatune_engine.planning import planner
from megatune_engine.streaming.plan import StepPlan
from testkit.tiny_models import save_tiny_model
from tests.engine.jobs import run_job, supervised_spec


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_the_micro_batch_size_matters_only_with_dropout(dropout, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", "gpt2", dropout=dropout)
    spec = supervised_spec(model, tmp_path, max_steps=1)

    def first_step(name, micro_batch_tokens):
        monkeypatch.setattr(planner, "StepPlan", lambda: StepPlan(micro_batch_tokens=micro_batch_tokens))
        run = run_job(spec, tmp_path / name)
        return run.curve("train_loss")[1], run.curve("grad_norm")[1]

    whole = first_step("whole", 2048)
    assert first_step("again", 2048) == whole
    assert (first_step("a row each", 1) == pytest.approx(whole, rel=1e-5)) == (dropout == 0)


def test_a_smaller_state_layout_gives_other_weights(tiny_model_folder, tmp_path):
    def weights(layout):
        spec = supervised_spec(tiny_model_folder, tmp_path, max_steps=3, optimizer_state=layout)
        return run_job(spec, tmp_path / layout).weights()

    full, lean = weights("full"), weights("lean")
    assert not all(torch.equal(full[name], lean[name]) for name in full)
    torch.testing.assert_close(lean, full, rtol=0, atol=1e-4)
