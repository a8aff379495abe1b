"""The CUDA path against a model that lives on the GPU: at the width of a 7B model, and narrower for speed.

"Within bf16 error" is measured, not assumed: the same training runs resident in fp32 and in bf16, and the engine
may be only a little further from the first than the second is.
"""

import copy
import dataclasses
import math
import time
from dataclasses import dataclass

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, Qwen2Config

from megatune_engine.layers import masks
from megatune_engine.layers.kernels import fused_attention
from megatune_engine.methods.dpo import dpo_objective
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.optimizer import overlapped
from megatune_engine.spec import Lora
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system import host_memory
from megatune_engine.system.streams import CudaStreams
from testkit.plain_pytorch import (
    as_defined,
    engine_for,
    in_dtype,
    plain_adamw,
    plain_scores,
    random_rows,
    warnings_in,
    weights_of,
)
from testkit.shapes import shape
from testkit.tiny_models import FAMILIES, tiny_model

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda:0")
SETTINGS = {"learning_rate": 2e-5, "weight_decay": 0.1, "max_grad_norm": 0.1}
BETA = 0.1
ADAPTER = Lora(rank=16, alpha=16)
VOCABULARY = 4096
# Packed rows go to the variable-length kernel, and the three of 340 tokens to the one for rectangles.
LENGTHS = [700, 340, 340, 340, 301, 190, 77, 23]
STEPS = [random_rows(LENGTHS, seed, vocabulary=VOCABULARY) for seed in range(3)]
STREAMED = StepPlan(micro_batch_tokens=1024, head_chunk_tokens=256)
CACHED = StepPlan(micro_batch_tokens=1024, cached_units=3)
SHARED = StepPlan(
    micro_batch_tokens=4096, cached_units=4, spread_cache=True, update_window=2**16, deferred_units=1
)
SPILLED = StepPlan(micro_batch_tokens=1024, head_chunk_tokens=256, activation_bytes=0)


@dataclass
class Trajectory:
    gradients: list  # of each step, by name
    moved: dict  # each weight's whole change


def distance(found, truth):
    return ((found.to(GPU).float() - truth.float()).norm() / truth.float().norm()).item()


class Supervised:
    def loss(self, model, rows):
        return -plain_scores(model, rows).mean()

    def objective(self, rows):
        return CrossEntropy(rows)


class DPO:
    """Against a reference to which every token of the vocabulary is as likely as any other."""

    def reference(self, rows):
        return torch.tensor([-math.log(VOCABULARY) * row.trained.sum() for row in rows]).view(-1, 2)

    def loss(self, model, rows):
        sums = torch.stack([plain_scores(model, [row]).sum() for row in rows]).view(-1, 2)
        rewards = BETA * (sums - self.reference(rows).to(GPU))
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()

    def objective(self, rows):
        return dpo_objective(rows, self.reference(rows), BETA)


def train_resident(start, method, dtype):
    """Mixed precision as it is usually done: fp32 masters, and a copy in `dtype` to compute with."""
    masters, gradients = copy.deepcopy(start), []
    trained = {name: master for name, master in masters.named_parameters() if master.requires_grad}
    adamw = plain_adamw(trained.values(), SETTINGS["learning_rate"], SETTINGS["weight_decay"])
    for rows in STEPS:
        model = in_dtype(masters, dtype)
        method.loss(model, rows).backward()
        for name, master in trained.items():
            master.grad = model.get_parameter(name).grad.float()
        gradients.append({name: master.grad.bfloat16() for name, master in trained.items()})
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), SETTINGS["max_grad_norm"])
        assert norm > SETTINGS["max_grad_norm"], "clipping must be active"
        adamw.step()
        adamw.zero_grad()
    moved = {
        name: (master - start.get_parameter(name)).detach().bfloat16() for name, master in trained.items()
    }
    return Trajectory(gradients, moved)


class Yardstick:
    def __init__(self, config, method=None, lora=None):
        self.method, self.lora = method or Supervised(), lora
        config.vocab_size = VOCABULARY
        torch.manual_seed(0)
        with GPU:
            self.start = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if lora:  # with both factors random, so that both have gradients from the first step
            adapter = peft.LoraConfig(
                r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear", init_lora_weights=False
            )
            peft.inject_adapter_in_model(adapter, self.start)
        truth, rounded = (
            train_resident(self.start, self.method, dtype) for dtype in (torch.float32, torch.bfloat16)
        )
        self.truth = truth
        self.allowed = [
            {name: 1.5 * distance(found[name], true[name]) + 2e-3 for name in true}
            for found, true in zip(
                [*rounded.gradients, self.compared(rounded.moved)],
                [*truth.gradients, self.compared(truth.moved)],
                strict=True,
            )
        ]

    def compared(self, moved):
        return moved

    def worst_excess(self, plan, streams=None, **options):
        """The largest ratio, over all tensors and steps, of the engine's error to the error allowed."""
        ratios, reports = [], []
        options |= {"dtype": torch.bfloat16, "lora": self.lora, "report": reports.append}
        streams = streams or CudaStreams(GPU)
        with engine_for(self.start, plan, streams=streams, **options) as engine:
            streams.training = True  # carelessness in the start-up check would only be a refusal
            store = engine.store
            for rows, expected, limits in zip(STEPS, self.truth.gradients, self.allowed, strict=False):
                engine.step(rows, self.method.objective(rows), **SETTINGS)
                for name in expected:
                    block = store.block_of(name)
                    if not any(block in unit.blocks for unit in plan.cached(store.units)):
                        found = block.view(store.arrays[block].gradient, name)
                        ratios.append(distance(found, expected[name]) / limits[name])
            weights = weights_of(engine)
        moved = {name: weights[name].to(GPU) - self.start.get_parameter(name) for name in self.truth.moved}
        moved, expected = self.compared(moved), self.compared(self.truth.moved)
        ratios += [distance(moved[name], expected[name]) / self.allowed[-1][name] for name in expected]
        assert warnings_in(reports) == []
        return torch.tensor(ratios).nan_to_num(torch.inf).max().item()


class NarrowYardstick(Yardstick):
    """Its heads are as wide as a real model's, so the same attention kernels run."""

    def __init__(self, method=None, lora=None):
        config = Qwen2Config(
            num_hidden_layers=3,
            hidden_size=512,
            intermediate_size=2048,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
        super().__init__(config, method, lora)

    def compared(self, moved):
        """All weights as one. Adam moves each by its gradient's sign, and in a small tensor one flip is an outlier."""
        return {"all": torch.cat([change.flatten() for change in moved.values()])}


@pytest.fixture(scope="module")
def wide():
    return Yardstick(shape("7b", layers=3))


@pytest.fixture(scope="module")
def narrow():
    return NarrowYardstick()


@pytest.fixture(params=["wide", pytest.param("narrow", marks=pytest.mark.quick)])
def yardstick(request):
    return request.getfixturevalue(request.param)


class DelayedStreams(CudaStreams):
    """One stream dawdles before all that it does. `careless` names one that waits for no other."""

    def __init__(self, slow, careless=None, compute=None):
        super().__init__(GPU, compute)
        self.slow, self.careless, self.training = slow, careless, False

    def another(self):
        other = DelayedStreams(self.slow, compute=torch.cuda.Stream(GPU))
        other.training = True
        return other

    def upload(self, copies, *after):
        return super().upload(self._delayed("up", copies), *self._events("up", after))

    def download(self, copies, *after):
        return super().download(self._delayed("down", copies), *self._events("down", after))

    def wait(self, event):
        for kept in self._events("compute", [event]):
            super().wait(kept)
        self._dawdle("compute")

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
def test_training_is_within_bf16_error(wide, plan):
    assert wide.worst_excess(plan) < 1


@pytest.mark.parametrize("slow", [None, "up", "down"])
def test_long_rows_that_attend_in_blocks_and_keep_the_results_are_within_bf16_error(wide, monkeypatch, slow):
    monkeypatch.setattr(masks, "_LONG_ROW", 256)
    monkeypatch.setattr(fused_attention, "_LONGEST_CUDNN_BLOCK", 256)
    plan = StepPlan(micro_batch_tokens=256, tile_tokens=256, attention_bytes=2**25, activation_bytes=2**24)
    assert wide.worst_excess(plan, DelayedStreams(slow)) < 1


PLANS = [pytest.param(STREAMED, id="streamed", marks=pytest.mark.quick), pytest.param(CACHED, id="cached")]


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    ("method", "lora"),
    [(Supervised(), ADAPTER), (DPO(), None), (DPO(), ADAPTER)],
    ids=["supervised-lora", "dpo-full", "dpo-lora"],
)
def test_each_objective_is_within_bf16_error_in_full_and_with_lora(method, lora, plan):
    assert NarrowYardstick(method, lora).worst_excess(plan) < 1


@pytest.mark.parametrize("plan", PLANS)
def test_optimizer_state_on_disk_is_within_bf16_error(narrow, plan, tmp_path):
    assert narrow.worst_excess(plan, state_folder=tmp_path) < 1


@pytest.mark.parametrize("slow", ["up", "compute", "down"])
def test_a_slow_stream_changes_nothing(yardstick, slow):
    assert yardstick.worst_excess(STREAMED, DelayedStreams(slow)) < 1


@pytest.mark.parametrize("slow", ["up", "compute", "down"])
def test_a_slow_stream_changes_nothing_when_activations_spill(wide, slow):
    assert wide.worst_excess(SPILLED, DelayedStreams(slow)) < 1


def test_activations_may_spill_beside_a_cached_embedding(wide):
    plan = dataclasses.replace(SPILLED, cached_units=2, update_window=2**23, deferred_units=2)
    assert wide.worst_excess(plan) < 1


@pytest.mark.parametrize("slow", [None, "up", "compute", "down"])
def test_a_slow_stream_changes_nothing_when_the_gpu_shares_the_update(narrow, slow):
    assert narrow.worst_excess(SHARED, DelayedStreams(slow)) < 1


@pytest.mark.quick
def test_the_gpu_goes_on_working_after_it_has_refused_to_pin():
    reports = []
    streams, memory = CudaStreams(GPU, report=reports.append), host_memory.allocate(2**20, torch.float32)
    assert streams.pin(memory[2**19 :])
    assert not streams.pin(memory)  # half of it is pinned already
    assert not streams.pin(memory)
    assert torch.ones(3, device=GPU).sum().item() == 3
    streams.close()
    (warning,) = warnings_in(reports)
    assert "travels unpinned" in warning


def test_unpinned_memory_changes_nothing(narrow, monkeypatch):
    monkeypatch.setattr(CudaStreams, "pin", lambda self, tensor: False)
    assert narrow.worst_excess(SPILLED, DelayedStreams("compute")) < 1


def test_a_slow_optimizer_changes_nothing(wide, monkeypatch):
    update = overlapped.update_on_host
    monkeypatch.setattr(
        overlapped, "update_on_host", lambda *args, **kwargs: time.sleep(0.1) or update(*args, **kwargs)
    )
    assert wide.worst_excess(STREAMED) < 1


@pytest.mark.parametrize("careless", ["up", "down"])
def test_the_delays_would_expose_a_missing_wait(yardstick, careless):
    assert yardstick.worst_excess(STREAMED, DelayedStreams("compute", careless)) > 3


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
    reports, plan = [], StepPlan(micro_batch_tokens=64)
    with engine_for(
        start, plan, dtype=torch.bfloat16, streams=CudaStreams(GPU), report=reports.append
    ) as engine:
        engine.step(rows, CrossEntropy(rows), learning_rate=0)
        streamed = {name: engine.store.read(name, "gradient") for name in truth}
    truth, rounded, streamed = (
        torch.cat([each[name].flatten() for name in truth]) for each in (truth, rounded, streamed)
    )
    assert not any("failed" in warning for warning in warnings_in(reports))
    # Rounding now and then sends a token to another expert, in one run and not in the other.
    assert distance(streamed, truth) < 2 * distance(rounded, truth) + 0.05


@pytest.mark.parametrize("slow", ["up", "down", "compute"])
def test_an_overlapped_loan_gives_no_stale_weight_while_the_gpu_shares_the_update(narrow, slow):
    plan = StepPlan(micro_batch_tokens=1024, update_window=2**20, deferred_units=99)
    with engine_for(
        narrow.start, plan, streams=(streams := DelayedStreams(slow)), dtype=torch.bfloat16
    ) as engine:
        streams.training, lent = True, {}
        engine.step(STEPS[0], CrossEntropy(STEPS[0]), learning_rate=1e-2)
        with engine.lend_weights(overlapped=True) as feed:
            for unit in feed.store.units.in_order:
                lent |= feed.hold(unit)
        with engine.lend_weights() as feed:
            for unit in feed.store.units.in_order:
                assert all(torch.equal(lent[name], weight) for name, weight in feed.hold(unit).items())


def test_the_compiled_head_knows_the_models_first_choices():
    model = tiny_model("llama")
    rows, resident = random_rows([300, 90]), copy.deepcopy(model).to(GPU)
    for row in rows:  # every other token is made the first choice
        for position in range(1, len(row), 2):
            prefix = torch.tensor(row.tokens[:position], device=GPU).long()
            row.tokens[position] = resident(prefix[None]).logits[0, -1].argmax()
    expected = torch.cat([torch.arange(len(row))[row.trained] % 2 == 1 for row in rows])
    reports, plan = [], StepPlan(micro_batch_tokens=512, compiled=True)
    with engine_for(
        model, plan, dtype=torch.bfloat16, streams=CudaStreams(GPU), report=reports.append
    ) as engine:
        predicted = engine.predict(rows).is_top
        trained = engine.step(rows, CrossEntropy(rows), **SETTINGS).is_top
        assert engine.plan.compiled, warnings_in(reports)
    for is_top in (predicted, trained):
        assert (is_top == expected).double().mean() > 0.9  # bf16 turns some near ties
