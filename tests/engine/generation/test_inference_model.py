import pytest
import torch

from megatune_engine.generation.inference_model import InferenceModel, forward_only
from megatune_engine.generation.placement import Placement
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import Streams
from testkit.loaded_models import TOKENS, logits_of
from testkit.plain_pytorch import CPU, as_defined, store_for
from testkit.tiny_models import FAMILIES, tiny_model


def model_and_feed(plain):
    skeleton, store = store_for(plain)
    return InferenceModel(skeleton, CPU), WeightFeed(store, Streams(CPU))


@pytest.mark.parametrize("family", FAMILIES)
def test_with_every_layer_streamed_each_pass_gives_the_models_logits(family):
    plain = tiny_model(family)
    model, feed = model_and_feed(plain)
    with model.loaded(feed, Placement(tuple(range(len(feed.store.units.layers))))), forward_only():
        passes = [logits_of(model.module) for _ in range(2)]
    torch.testing.assert_close(passes, [logits_of(as_defined(plain))] * 2, rtol=1e-4, atol=1e-4)
    assert all(weight.is_meta for weight in model.module.parameters())


def test_a_pass_after_one_that_failed_halfway_gets_the_right_weights():
    plain = tiny_model(num_hidden_layers=5)
    model, feed = model_and_feed(plain)
    with model.loaded(feed, Placement((0, 2, 4))), forward_only():
        with (
            model.module.model.layers[3].register_forward_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            model.module(TOKENS)
        torch.testing.assert_close(logits_of(model.module), logits_of(plain))
