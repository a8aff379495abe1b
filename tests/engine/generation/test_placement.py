import pytest
import torch

from megatune_engine.generation.placement import place_on_gpu, weight_bytes
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.store.units import group_into_units
from testkit.shapes import large_shape

GB = 10**9


@pytest.mark.parametrize(
    ("budget", "streamed", "packed"),
    [(32, 0, 0), (29, 0, 4), (11, 0, 4), (4, 4, 0)],
    ids=["decoded", "no room to decode the last", "packed", "streamed"],
)
def test_packed_layers_are_decoded_once_if_they_fit_and_else_stay_packed_or_stream(budget, streamed, packed):
    units = group_into_units(
        with_packing(build_skeleton(large_shape("gpt-oss-120b", 4), torch.bfloat16, frozen=True))
    )
    placement = place_on_gpu(units, range(4), least=10**8, wanted=10**8, budget=budget * GB)
    assert (len(placement.streamed_layers), len(placement.packed_layers)) == (streamed, packed)
    assert weight_bytes(units, placement) + placement.working_bytes == budget * GB
