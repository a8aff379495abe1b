"""The CUDA path against a model that lives on the GPU, at the width of a 7B model's layers.

"Within bf16 error" is measured, not assumed: the same training runs resident in fp32 and in bf16, and the engine
may be only a little further from the first than the second is.
"""

import copy
import time
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.optimizer import overlapped
from megatune_engine.reports import Message
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import CudaStreams
from testkit.plain_pytorch import as_defined, engine_for, plain_adamw, plain_scores, random_rows
from testkit.shapes import shape
from testkit.tiny_models import FAMILIES, tiny_model

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda:0")
SETTINGS = {"learning_rate": 2e-5, "weight_decay": 0.1, "max_grad_norm": 1.0}
# Packed rows go to the variable-length kernel, and the three of 340 tokens to the one for rectangles.
LENGTHS = [700, 340, 340, 340, 301, 190, 77, 23]
STEPS = [random_rows(LENGTHS, seed, vocabulary=4096) for seed in range(3)]
STREAMED = StepPlan(micro_batch_tokens=1024, head_chunk_tokens=256)
SPILLED = StepPlan(micro_batch_tokens=1024, head_chunk_tokens=256, activation_bytes=0)


@dataclass
class Trajectory:
    gradients: list  # of each step, by name
    moved: dict  # each weight's whole change


def distance(found, truth):
    return ((found.to(GPU).float() - truth.float()).norm() / truth.float().norm()).item()


def train_resident(start, dtype):
    """Mixed precision as it is usually done: fp32 masters, and a copy in `dtype` to compute with."""
    masters, gradients = copy.deepcopy(start), []
    adamw = plain_adamw(masters.parameters(), SETTINGS["learning_rate"], SETTINGS["weight_decay"])
    for rows in STEPS:
        model = in_dtype(masters, dtype)
        (-plain_scores(model, rows).mean()).backward()
        for master, weight in zip(masters.parameters(), model.parameters(), strict=True):
            master.grad = weight.grad.float()
        gradients.append({name: master.grad.bfloat16() for name, master in masters.named_parameters()})
        assert torch.nn.utils.clip_grad_norm_(masters.parameters(), SETTINGS["max_grad_norm"]) > 1
        adamw.step()
        adamw.zero_grad()
    moved = {
        name: (master - start.get_parameter(name)).detach().bfloat16()
        for name, master in masters.named_parameters()
    }
    return Trajectory(gradients, moved)


def in_dtype(model, dtype):
    """Rotary frequencies stay in fp32, as they do when a model is loaded."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


@pytest.fixture(scope="module")
def yardstick():
    config = shape("7b", layers=3)
    config.vocab_size = 4096
    torch.manual_seed(0)
    with GPU:
        start = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    truth, rounded = train_resident(start, torch.float32), train_resident(start, torch.bfloat16)
    allowed = [
        {name: 1.5 * distance(found[name], true[name]) + 2e-3 for name in true}
        for found, true in zip(
            [*rounded.gradients, rounded.moved], [*truth.gradients, truth.moved], strict=True
        )
    ]
    del rounded
    torch.cuda.empty_cache()
    return start, truth, allowed


def worst_excess(yardstick, plan, streams):
    """The largest ratio, over all tensors and steps, of the engine's error to the error allowed."""
    start, truth, allowed = yardstick
    ratios, reports = [], []
    with engine_for(start, plan, dtype=torch.bfloat16, streams=streams, report=reports.append) as engine:
        store = engine.store
        for rows, expected, limits in zip(STEPS, truth.gradients, allowed, strict=False):
            engine.step(rows, CrossEntropy(rows), **SETTINGS)
            for name in expected:
                block = store.block_of(name)
                if not any(block in unit.blocks for unit in store.units.in_order[: plan.cached_units]):
                    found = block.view(store.arrays[block].gradient, name)
                    ratios.append(distance(found, expected[name]) / limits[name])
        engine.settle()
        for name, expected in truth.moved.items():
            moved = store.read(name).to(GPU) - start.get_parameter(name)
            ratios.append(distance(moved, expected) / allowed[-1][name])
    assert [report.text for report in reports if isinstance(report, Message)] == []
    return torch.tensor(ratios).nan_to_num(torch.inf).max().item()


class DelayedStreams(CudaStreams):
    """One stream dawdles before all that it does. `careless` names one that waits for no other."""

    def __init__(self, slow, careless=None):
        super().__init__(GPU)
        self.slow, self.careless, self.training = slow, careless, False

    def upload(self, copies, *after):
        return super().upload(self._delayed("up", copies), *self._events("up", after))

    def download(self, copies, *after):
        return super().download(self._delayed("down", copies), *self._events("down", after))

    def wait(self, event):
        for kept in self._events("compute", [event]):
            super().wait(kept)
        self._dawdle("compute")

    def drain(self):
        super().drain()
        self.training = True  # the start-up check has ended; carelessness there would only be a refusal

    def _delayed(self, stream, copies):
        self._dawdle(stream)  # a generator, so this runs on the transfer's own stream
        yield from copies

    def _dawdle(self, stream):
        if stream == self.slow and self.training:
            torch.cuda._sleep(20_000_000 if stream == "compute" else 100_000_000)

    def _events(self, stream, events):
        return [] if stream == self.careless and self.training else events


@pytest.mark.parametrize(
    "plan",
    [
        STREAMED,
        StepPlan(micro_batch_tokens=256, tile_tokens=256),
        StepPlan(micro_batch_tokens=1024, compiled=True),
        StepPlan(micro_batch_tokens=4096, cached_units=3, layers_keeping_projections=2, compiled=True),
    ],
    ids=["eager", "tiled", "compiled", "compiled and cached"],
)
def test_training_is_within_bf16_error(yardstick, plan):
    assert worst_excess(yardstick, plan, CudaStreams(GPU)) < 1


@pytest.mark.parametrize("plan", [STREAMED, SPILLED], ids=["kept", "spilled"])
@pytest.mark.parametrize("slow", ["up", "compute", "down"])
def test_a_slow_stream_changes_nothing(yardstick, plan, slow):
    assert worst_excess(yardstick, plan, DelayedStreams(slow)) < 1


def test_a_slow_optimizer_changes_nothing(yardstick, monkeypatch):
    update = overlapped.update_on_host
    monkeypatch.setattr(
        overlapped, "update_on_host", lambda *args, **kwargs: time.sleep(0.1) or update(*args, **kwargs)
    )
    assert worst_excess(yardstick, STREAMED, CudaStreams(GPU)) < 1


@pytest.mark.parametrize(("slow", "careless"), [("compute", "up"), ("compute", "down")])
def test_the_delays_would_expose_a_missing_wait(yardstick, slow, careless):
    assert worst_excess(yardstick, STREAMED, DelayedStreams(slow, careless)) > 3


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_within_bf16_error(family):
    """Windows, chunks and grouped experts have kernels of their own on a GPU."""
    start, rows = tiny_model(family).to(GPU), random_rows([37, 21, 9, 9])
    start.config.router_aux_loss_coef = 0.0
    start.load_state_dict({name: tensor.bfloat16() for name, tensor in start.state_dict().items()})

    def resident(dtype):
        model = in_dtype(as_defined(start), dtype)
        (-plain_scores(model, rows).mean()).backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    truth, rounded = resident(torch.float32), resident(torch.bfloat16)
    with engine_for(
        start, StepPlan(micro_batch_tokens=64), dtype=torch.bfloat16, streams=CudaStreams(GPU)
    ) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=0)
        streamed = {name: engine.store.read(name, "gradient") for name in truth}
    truth, rounded, streamed = (
        torch.cat([each[name].flatten() for name in truth]) for each in (truth, rounded, streamed)
    )
    # Rounding now and then sends a token to another expert, in one run and not in the other.
    assert distance(streamed, truth) < 2 * distance(rounded, truth) + 0.05
