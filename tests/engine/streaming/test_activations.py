import torch

from megatune_engine.streaming.activations import Activations
from megatune_engine.system.streams import Streams
from testkit.plain_pytorch import (
    CPU,
)


def test_activations_past_the_budget_leave_oldest_first_and_come_back_whole():
    kept, tensors = Activations(Streams(CPU), budget=25 * 10**6), [torch.rand(2500, 1000) for _ in range(5)]
    for number, tensor in enumerate(tensors):
        kept.put(number, tensor)
    returned = [kept.get(number) for number in range(5)]
    assert all(torch.equal(*pair) for pair in zip(returned, tensors, strict=True))
    stayed = [mine.data_ptr() == theirs.data_ptr() for mine, theirs in zip(returned, tensors, strict=True)]
    assert stayed == [False, False, False, True, True]
