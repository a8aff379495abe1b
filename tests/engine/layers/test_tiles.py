import pytest
import torch

from megatune_engine.layers.tiles import in_tiles
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.streaming.plan import StepPlan
from testkit.plain_pytorch import (
    as_defined,
    assert_same_gradients,
    engine_for,
    plain_scores,
    random_rows,
)
from testkit.tiny_models import tiny_model


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gemma3n_text", "mixtral", "gpt_oss", "qwen3_next"])
def test_tiles_change_no_gradient(family):
    model, rows = as_defined(tiny_model(family)), random_rows([23, 6])
    model.config.router_aux_loss_coef = 0.0
    with engine_for(model, StepPlan(micro_batch_tokens=7, tile_tokens=7)) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=0)
        (-plain_scores(model, rows).mean()).backward()
        assert_same_gradients(engine, model)


def test_only_what_treats_each_token_alone_is_tiled():
    class RunningSum(torch.nn.Module):
        def forward(self, hidden):
            lengths["mixing"].append(hidden.shape[1])
            return hidden.cumsum(1)

    class Square(torch.nn.Module):
        def forward(self, hidden):
            lengths["alone"].append(hidden.shape[1])
            return hidden.square()

    layer, hidden = torch.nn.Sequential(RunningSum(), Square()), torch.rand(1, 25, 3)
    for _ in range(2):  # the first call also tries each module out
        lengths = {"mixing": [], "alone": []}
        with in_tiles(layer, 10):
            assert torch.equal(layer(hidden), hidden.cumsum(1).square())
    assert lengths == {"mixing": [25], "alone": [10, 10, 5]}
