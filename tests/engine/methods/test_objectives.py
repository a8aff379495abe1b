"""Each objective on the streamed step, against its textbook form under plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from megatune_engine.methods.dpo import dpo_objective
from megatune_engine.methods.grpo import ClippedPolicy, group_advantages
from megatune_engine.methods.preference import BradleyTerry
from megatune_engine.methods.reward_model import in_pairs
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.store.host_store import HostStore
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import open_streams
from testkit.plain_pytorch import assert_same_gradients, engine_for, plain_scores, random_rows
from testkit.tiny_models import seeded_model, tiny_config, tiny_model

ROWS = random_rows([17, 5, 9, 22, 12, 12])
SPLITS = {
    "together": StepPlan(),
    "a row each": StepPlan(micro_batch_tokens=1, head_chunk_tokens=3),
    "pairs apart": StepPlan(micro_batch_tokens=31, head_chunk_tokens=7),
}
splits = pytest.mark.parametrize("plan", SPLITS.values(), ids=SPLITS)


def assert_step_matches(engine, objective, model, loss):
    with engine:
        result = engine.step(ROWS, objective, learning_rate=0)
        loss.backward()
        assert result.loss == pytest.approx(loss.item(), rel=1e-5, abs=1e-6)
        assert_same_gradients(engine, model)
    return objective.metrics(result.scores)


def noise(scale, count, seed):
    return scale * torch.randn(count, generator=torch.Generator().manual_seed(seed))


@splits
def test_dpo(plan):
    model, beta = tiny_model(), 0.3
    sums = torch.stack([plain_scores(model, [row]).sum() for row in ROWS])
    reference = sums.detach() + noise(3, len(ROWS), seed=0)
    rewards = beta * (sums - reference)
    loss = -F.logsigmoid(rewards[0::2] - rewards[1::2]).mean()
    assert_step_matches(
        engine_for(model, plan), dpo_objective(ROWS, reference.view(-1, 2), beta), model, loss
    )


@splits
def test_reward_modelling(plan):
    model = seeded_model(tiny_config(num_labels=1), AutoModelForSequenceClassification)
    skeleton = build_skeleton(model.config, torch.float32, scalar_head=True)
    store = HostStore(skeleton)
    for name, weight in model.state_dict().items():
        store.write(name, weight)
    rewards = torch.cat([model(torch.from_numpy(row.tokens).long()[None]).logits[0] for row in ROWS])
    loss = -F.logsigmoid(rewards[0::2] - rewards[1::2]).mean()
    assert_step_matches(
        Engine(skeleton, store, open_streams("cpu"), plan), BradleyTerry(in_pairs), model, loss
    )


@splits
@pytest.mark.parametrize("beta", [0, 0.5])
def test_grpo(plan, beta):
    model, temperature = tiny_model(), 0.8
    scores = plain_scores(model, ROWS, temperature)
    sampled, reference = (scores.detach() + noise(0.3, len(scores), seed) for seed in (1, 2))
    lengths = torch.tensor([row.trained.sum() for row in ROWS])
    advantages = torch.tensor([1.5, -0.5, -1, 0, 0.7, -0.7]).repeat_interleave(lengths)

    ratio = torch.exp(scores - sampled)
    clipped = torch.where(advantages > 0, ratio > 1.2, (advantages < 0) & (ratio < 0.8))
    gain = torch.where(clipped, ratio.detach().clamp(0.8, 1.2), ratio) * advantages
    kl = torch.exp(reference - scores) - (reference - scores) - 1
    objective = ClippedPolicy(
        advantages=advantages,
        sampled=sampled,
        reference=reference if beta else None,
        beta=beta,
        temperature=temperature,
    )
    curves = assert_step_matches(engine_for(model, plan), objective, model, (beta * kl - gain).mean())
    assert 0 < curves["train_clipped_share"] == pytest.approx(clipped.float().mean().item())
    assert curves.get("train_kl") == (pytest.approx(kl.mean().item(), rel=1e-4) if beta else None)


def test_advantages_are_relative_to_their_own_group():
    advantages = group_advantages(
        torch.tensor([[1, 2, 3], [130, 110, 120], [0.1, 0.1, 0.1]], dtype=torch.float64)
    )
    assert advantages[:2].flatten().tolist() == pytest.approx([-1, 0, 1, 1, -1, 0], abs=2e-4)
    assert advantages[2].tolist() == [0, 0, 0]
