import pytest
import torch

from megatune_engine.generation.placement import place_on_gpu, weight_bytes
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.store.units import group_into_units
from testkit.shapes import large_shape

GB = 10**9


@pytest.fixture(scope="module")
def units():
    return group_into_units(
        with_packing(build_skeleton(large_shape("gpt-oss-120b", 4), torch.bfloat16, frozen=True))
    )


@pytest.mark.parametrize(
    ("budget", "streamed", "packed"),
    [(32, 0, 0), (29, 0, 4), (11, 0, 4), (4, 4, 0)],
    ids=["decoded", "no room to decode the last", "packed", "streamed"],
)
def test_packed_layers_are_decoded_once_if_they_fit_and_else_stay_packed_or_stream(
    units, budget, streamed, packed
):
    placement = place_on_gpu(units, range(4), least=10**8, wanted=10**8, budget=budget * GB)
    assert (len(placement.streamed_layers), len(placement.packed_layers)) == (streamed, packed)
    assert weight_bytes(units, placement) + placement.working_bytes == budget * GB


@pytest.mark.parametrize(
    ("budget", "replies", "decodes_all"),
    [(17, 128, True), (17, 1, False), (11, 128, False)],
    ids=["a batch", "one reply", "no room"],
)
def test_a_batch_decodes_all_of_a_packed_layers_experts_if_there_is_room(units, budget, replies, decodes_all):
    placement = place_on_gpu(units, range(4), least=10**8, wanted=10**8, budget=budget * GB, replies=replies)
    assert placement.packed_layers == (0, 1, 2, 3)
    assert placement.on_demand(units) == ([] if decodes_all else [0, 1, 2, 3])
    assert (weight_bytes(units, placement) > 15 * GB) == decodes_all
