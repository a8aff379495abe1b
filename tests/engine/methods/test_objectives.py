"""Each objective on the streamed step, against its textbook form under plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from megatune_engine.data.examples import Example
from megatune_engine.methods.dpo import dpo_objective, log_odds
from megatune_engine.methods.grpo import ClippedPolicy, group_advantages
from megatune_engine.methods.kto import KTOLoss, KTOObjective
from megatune_engine.methods.reward_model import BradleyTerry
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


def gap(values):
    return values[0::2] - values[1::2]


@splits
@pytest.mark.parametrize(
    ("loss", "sft_weight"), [("sigmoid", 0), ("ipo", 0), ("simpo", 0.4), ("orpo", 0.4)], ids=str
)
def test_dpo(plan, loss, sft_weight):
    model, beta, margin = tiny_model(), 0.3, 0.7
    scores = [plain_scores(model, [row]) for row in ROWS]
    sums, lengths = torch.stack([each.sum() for each in scores]), torch.tensor([len(each) for each in scores])
    reference = sums.detach() + noise(3, len(ROWS), seed=0)
    supervised, likelihoods = -torch.cat(scores[0::2]).mean(), (sums / lengths).exp()
    expected = {
        "sigmoid": -F.logsigmoid(beta * gap(sums - reference)),
        "ipo": (gap((sums - reference) / lengths) - 1 / (2 * beta)) ** 2,
        "simpo": -F.logsigmoid(beta * gap(sums / lengths) - margin),
        "orpo": supervised - beta * F.logsigmoid(gap(torch.log(likelihoods / (1 - likelihoods)))),
    }[loss].mean()
    kept = reference.view(-1, 2) if loss in ("sigmoid", "ipo") else None
    objective = dpo_objective(ROWS, kept, beta, loss=loss, margin=margin, sft_weight=sft_weight)
    assert_step_matches(engine_for(model, plan), objective, model, expected + sft_weight * supervised)


def test_log_odds_are_exact_for_unlikely_and_likely_replies_and_finite_for_certain_ones():
    log_probs = torch.tensor([-800, -2, -1e-5, -1e-30, 0, 1e-7], dtype=torch.float64, requires_grad=True)
    odds = log_odds(log_probs)
    (gradient,) = torch.autograd.grad(odds.sum(), log_probs)
    assert odds[:3].tolist() == pytest.approx([-800, *torch.logit(log_probs[1:3].exp()).tolist()], rel=1e-9)
    assert odds[3:].tolist() == pytest.approx([13.8155] * 3, abs=1e-4)
    assert gradient[3:].tolist() == pytest.approx([1e6] * 3, rel=1e-5)  # a certain rejected reply still falls
    assert not torch.logit(log_probs[3:].exp()).isfinite().any()


@splits
def test_kto(plan):
    model, beta, kl = tiny_model(), 0.3, 0.8
    groups, labels = [ROWS[:1], ROWS[1:3], ROWS[3:4], ROWS[4:5], ROWS[5:]], [True, False, False, True, False]
    sums = torch.stack([plain_scores(model, rows).sum() for rows in groups])
    reference = sums.detach() + noise(3, len(groups), seed=0)
    losses = [
        1.5 * (1 - torch.sigmoid(beta * (ratio - kl)))
        if good
        else 0.6 * (1 - torch.sigmoid(beta * (kl - ratio)))
        for ratio, good in zip(sums - reference, labels, strict=True)
    ]
    loss = KTOLoss(
        desirable=torch.tensor(labels), kl=kl, beta=beta, desirable_weight=1.5, undesirable_weight=0.6
    )
    objective = KTOObjective([Example(tuple(rows)) for rows in groups], reference, loss)
    assert_step_matches(engine_for(model, plan), objective, model, torch.stack(losses).mean())


@splits
def test_reward_modelling(plan):
    model = seeded_model(tiny_config(num_labels=1), AutoModelForSequenceClassification)
    skeleton = build_skeleton(model.config, torch.float32, scalar_head=True)
    store = HostStore(skeleton)
    for name, weight in model.state_dict().items():
        store.write(name, weight)
    rewards = torch.cat([model(torch.from_numpy(row.tokens).long()[None]).logits[0] for row in ROWS])
    loss = -F.logsigmoid(rewards[0::2] - rewards[1::2]).mean()
    assert_step_matches(Engine(skeleton, store, open_streams("cpu"), plan), BradleyTerry(), model, loss)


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
