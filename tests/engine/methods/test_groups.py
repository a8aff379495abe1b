"""`mask_truncated`, `drop_flat_groups` and `normalize_advantages`: what a step trains on."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from megatune_engine.streaming.engine import Engine
from testkit.tiny_models import tiny_tokenizer
from tests.engine.generation.scripts import rig_draws
from tests.engine.methods.jobs import run_method, said

TOKENIZER = tiny_tokenizer()
# Three replies a group. The last is cut off, and they earn 1, 2 and 6.
REPLIES = ["a<|im_end|>", "aa<|im_end|>", "aaaaaa"]
LENGTH = {
    "type": "python",
    "source": "def grade(sample, item): return item['pays'] * len(sample['output_text'])",
}


@pytest.fixture
def trained(tiny_model_folder, tmp_path, monkeypatch):
    """Runs a step. Returns the job, and each trained row's prompt, reply and advantage."""

    def trained(pays, replies=REPLIES, **settings):
        scripts, texts, found, step = {}, itertools.cycle(replies), [], Engine.step

        def script(request):
            if request.seed not in scripts:
                scripts[request.seed] = TOKENIZER.encode(next(texts))
            return scripts[request.seed]

        def spied_step(engine, rows, objective, **options):
            advantages = objective.advantages.split([int(row.trained.sum()) for row in rows])
            assert len(objective.sampled) == len(objective.reference) == len(objective.advantages)
            for row, own in zip(rows, advantages, strict=True):
                prompt, reply = (TOKENIZER.decode(row.tokens[part]) for part in (~row.trained, row.trained))
                found.append((int(prompt.split("#")[1]), reply, own.unique().item()))
            return step(engine, rows, objective, **options)

        rig_draws(monkeypatch, script)
        monkeypatch.setattr(Engine, "step", spied_step)
        rows = [{"messages": said("user", f"#{at}#"), "pays": each} for at, each in enumerate(pays)]
        settings = {"max_steps": 1, "batch_size": 1, "group_size": 3, "validate": False} | settings
        return run_method(
            "reinforcement", tiny_model_folder, tmp_path, rows=rows, grader=LENGTH, **settings
        ), found

    return trained


@pytest.mark.parametrize(("normalize", "spread"), [(None, 7**0.5 + 1e-4), (False, 1)])
def test_advantages_are_divided_by_the_spread_unless_told_otherwise(normalize, spread, trained):
    _, rows = trained([1], normalize_advantages=normalize)
    assert [reply for _, reply, _ in rows] == REPLIES
    assert [advantage * spread for *_, advantage in rows] == pytest.approx([-2, -1, 3])


def test_a_masked_reply_carries_no_loss_but_counts_in_its_groups_mean(trained):
    run, rows = trained([1], mask_truncated=True, normalize_advantages=False)
    assert rows == [(0, REPLIES[0], -2), (0, REPLIES[1], -1)]
    assert run.curve("train_reward_mean") == {1: 3}


def test_a_step_whose_replies_are_all_masked_changes_no_weight(trained, tiny_model_folder):
    run, rows = trained([1], ["aaaaaa"], mask_truncated=True, weight_decay=0.5)
    assert rows == []
    assert run.warnings[0].startswith("Step 1 changed no weight: every reply was cut off")
    assert run.curve("train_cut_off_share") == {1: 1}
    torch.testing.assert_close(
        run.weights(), load_file(tiny_model_folder / "model.safetensors"), rtol=0, atol=0
    )


def test_flat_groups_are_replaced_by_those_of_other_prompts(trained):
    pays = [0, 0, 0, 1, 1, 0, 1, 0]
    run, rows = trained(pays, batch_size=3, drop_flat_groups=True)
    prompts = [prompt for prompt, *_ in rows[::3]]
    assert sorted(prompts) == [3, 4, 6]
    assert all(advantage for *_, advantage in rows)
    # The curves are of the step's own prompts, or they would hide how the model does.
    flat = run.curve("train_no_spread_share")[1]
    assert flat > 0
    assert run.curve("train_reward_mean")[1] == pytest.approx(3 * (1 - flat))
    assert run.curve("train_extra_groups")[1] >= 3 * flat


def test_the_search_for_groups_with_a_spread_ends(trained):
    run, rows = trained([0, 0, 0], batch_size=2, drop_flat_groups=True)
    assert run.curve("train_extra_groups") == {1: 6}
    assert len(rows) == 6
    assert "Nothing can be learned" in run.warnings[0]
