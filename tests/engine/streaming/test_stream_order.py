"""The schedule's waits, checked without a GPU: computation waits for transfers, and transfers for computation."""

import dataclasses
import functools
import threading
import time
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from megatune_engine.generation.decoder import PaddedDecoder
from megatune_engine.generation.inference_model import InferenceModel
from megatune_engine.generation.placement import Placement
from megatune_engine.generation.requests import Request
from megatune_engine.generation.sampling import Sampling
from megatune_engine.generation.scheduler import Scheduler
from megatune_engine.layers.trees import leaves
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.optimizer import overlapped
from megatune_engine.optimizer.adamw import Writes
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import Streams
from testkit.loaded_models import assert_same_bits
from testkit.plain_pytorch import CPU, engine_for, random_rows, store_for, weights_of
from testkit.tiny_models import tiny_model

PLAN = StepPlan(micro_batch_tokens=20, activation_bytes=3000)
SHARED = dataclasses.replace(PLAN, cached_units=4, spread_cache=True, update_window=1024)
GROUPED = dataclasses.replace(PLAN, expert_group=1, deferred_units=99)
DEFERRED = dataclasses.replace(PLAN, deferred_units=99)


class Borrowed:
    """A tensor that a queued transfer does not keep alive. Once it is freed, its memory holds something else."""

    def __init__(self, tensor):
        self.storage, self.offset = weakref.ref(tensor.untyped_storage()), tensor.storage_offset()
        self.other = torch.ones_like(tensor)

    def read(self):
        storage = self.storage()
        return self.other if storage is None else self.other.set_(storage, self.offset, self.other.shape)


class LazyStreams(Streams):
    """An event is a stream and a count of its transfers, none of which runs until something waits for it."""

    def __init__(self):
        super().__init__(CPU)
        self.queued, self.done = {"up": [], "down": []}, {"up": 0, "down": 0}

    def upload(self, copies, *after):
        return self._queue("up", copies, after)

    def download(self, copies, *after):
        return self._queue("down", [(target, Borrowed(source)) for target, source in copies], after)

    def wait(self, event):
        stream, count = event or ("up", 0)
        while self.done[stream] < count:
            copies, after = self.queued[stream][self.done[stream]]
            self.done[stream] += 1
            for earlier in after:
                LazyStreams.wait(self, earlier)
            for target, source in copies:
                target.data.copy_(source.read() if stream == "down" else source)

    block_until = wait

    def another(self):
        return LazyStreams()

    def synchronize(self):
        for stream, queue in self.queued.items():
            LazyStreams.wait(self, (stream, len(queue)))

    def _queue(self, stream, copies, after):
        self.queued[stream].append((list(copies), after))
        return stream, len(self.queued[stream])


class RaceDetector(Streams):
    """Notes each transfer that a GPU could have started before the last kernel to use its memory had ended.

    An event is the count of kernels launched so far. Allocating counts as a use, since the allocator hands out
    memory that earlier kernels may not be done with.
    """

    def __init__(self):
        super().__init__(CPU)
        self.kernels = Kernels()
        self.waited_for = {"up": 0, "down": 0}
        self.checked, self.races = 0, []

    def record_event(self):
        return self.kernels.launched

    def upload(self, copies, *after):
        self._transfer("up", list(copies), after)

    def download(self, copies, *after):
        self._transfer("down", list(copies), after)

    def synchronize(self):
        self.waited_for = dict.fromkeys(self.waited_for, self.kernels.launched)

    def _transfer(self, stream, copies, after):
        self.waited_for[stream] = max([self.waited_for[stream], *filter(None, after)])
        for target, source in copies:
            self.checked += 1
            if self.kernels.last_use[address(target if stream == "up" else source)] > self.waited_for[stream]:
                self.races.append(stream)
            with _disable_current_modes():
                target.data.copy_(source)


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launched, self.last_use = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.launched += 1
            for leaf in leaves([args, kwargs, result]):
                if isinstance(leaf, torch.Tensor):
                    self.last_use[address(leaf)] = self.launched
        return result


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def trained_weights(streams=None, plan=PLAN):
    model = tiny_model("qwen3_moe", num_hidden_layers=2) if plan.expert_group else tiny_model()
    with engine_for(model, plan, streams=streams) as engine:
        for step in range(3):
            rows = random_rows([17, 5, 9, 12], seed=step)
            engine.step(rows, CrossEntropy(rows), learning_rate=1e-2)
        return torch.cat([weight.flatten() for weight in weights_of(engine).values()])


def generated_replies(streams, family="llama"):
    """From a model of which five layers stream."""
    skeleton, store = store_for(tiny_model(family, num_hidden_layers=7))
    model = InferenceModel(skeleton, CPU)
    scheduler = Scheduler(PaddedDecoder(model.module, CPU), Sampling(stop_token_ids=()), size=1)
    reply = scheduler.submit(Request((7, 8, 9), 4))
    with model.loaded(WeightFeed(store, streams), Placement((0, 1, 3, 4, 6))):
        while scheduler.unfinished:
            scheduler.step()
    return reply


@pytest.fixture(scope="module")
def expected():
    return trained_weights()


@pytest.fixture
def slow_host(monkeypatch):
    """So that the GPU gets most of a shared update."""
    update = overlapped.update_on_host
    monkeypatch.setattr(
        overlapped, "update_on_host", lambda *args, **kwargs: time.sleep(0.02) or update(*args, **kwargs)
    )


@pytest.mark.parametrize("plan", [PLAN, SHARED], ids=["streamed", "spread cache and shared update"])
def test_late_transfers_and_a_slow_optimizer_change_nothing(expected, plan, slow_host):
    assert torch.equal(trained_weights(LazyStreams(), plan), expected)


@pytest.fixture
def slow_moments(monkeypatch):
    """So that the backward pass catches up with the deferred moments."""

    def slowly(*args, writes, **kwargs):
        time.sleep(0.05 if writes is Writes.MOMENTS else 0)
        update(*args, writes=writes, **kwargs)

    update = overlapped.update_on_host
    monkeypatch.setattr(overlapped, "update_on_host", slowly)


def test_slow_deferred_moments_change_nothing(expected, slow_moments):
    assert torch.equal(trained_weights(LazyStreams(), DEFERRED), expected)


def test_gradients_that_came_down_before_the_deferred_moments_would_show(expected, slow_moments, monkeypatch):
    monkeypatch.setattr(overlapped.Optimizer, "wait_for_moments", lambda self, unit: None)
    assert not torch.allclose(trained_weights(plan=DEFERRED), expected, atol=1e-3)


def lent_after_a_step(plan, take, streams=None):
    """The weights that an overlapped loan gives, and those after the whole update."""
    with engine_for(tiny_model(), plan, streams=streams) as engine:
        rows = random_rows([17, 5, 9, 12])
        engine.step(rows, CrossEntropy(rows), learning_rate=1e-2)
        lent = {}
        with engine.lend_weights(overlapped=True) as feed:
            for unit in feed.store.units.in_order:
                lent |= {name: weight.detach().clone() for name, weight in take(feed, unit).items()}
        return lent, weights_of(engine)


def held(feed, unit):
    return feed.hold(unit)


def resident(feed, unit):
    return feed.with_resident([unit]).hold(unit)


@pytest.mark.parametrize("take", [held, resident])
@pytest.mark.parametrize("plan", [PLAN, DEFERRED, SHARED], ids=["streamed", "deferred", "cached and shared"])
def test_an_overlapped_loan_gives_no_stale_weight(plan, take, slow_host):
    assert_same_bits(*lent_after_a_step(plan, take, LazyStreams()))


def test_a_loan_that_did_not_wait_for_each_unit_would_show(slow_host, monkeypatch):
    monkeypatch.setattr(WeightFeed, "_wait_for_update", lambda self, unit: None)
    lent, updated = lent_after_a_step(PLAN, held)
    assert not all(torch.equal(lent[name], updated[name]) for name in updated)


def test_an_overlapped_loan_sends_the_first_unit_while_the_last_waits_for_its_update(monkeypatch):
    first_has_left, update = threading.Event(), overlapped.Optimizer._update_window

    def update_the_head_late(self, window, constants):
        if window.unit is self._store.units.head:
            assert first_has_left.wait(60)
        update(self, window, constants)

    def take(feed, unit):
        weights = feed.hold(unit)
        first_has_left.set()
        return weights

    monkeypatch.setattr(overlapped.Optimizer, "_update_window", update_the_head_late)
    assert_same_bits(*lent_after_a_step(PLAN, take))


def test_an_update_that_reused_a_buffer_before_its_download_would_show(expected, slow_host):
    class Careless(LazyStreams):
        def another(self):
            return Careless()

        def block_until(self, event):
            pass

    assert not torch.allclose(trained_weights(Careless(), SHARED), expected, atol=1e-3)


def test_a_shared_update_queues_one_upload_at_a_time(slow_host):
    queued_before = []

    class Counting(LazyStreams):
        def __init__(self):
            super().__init__()
            self.awaited = 0

        def upload(self, copies, *after):
            queued_before.append(len(self.queued["up"]) - self.awaited)
            return super().upload(copies, *after)

        def block_until(self, event):
            self.awaited = event[1] if event[0] == "up" else self.awaited
            self.wait(event)

    streams = LazyStreams()
    streams.another = Counting
    trained_weights(streams, SHARED)
    assert set(queued_before) == {0}


def test_a_missing_wait_for_a_download_would_show(expected):
    class Careless(LazyStreams):
        def wait(self, event):
            if event and event[0] == "up":
                super().wait(event)

    assert not torch.allclose(trained_weights(Careless()), expected, atol=1e-3)


def test_late_transfers_of_groups_of_experts_change_nothing(slow_host):
    assert torch.equal(trained_weights(LazyStreams(), GROUPED), trained_weights(plan=GROUPED))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_late_uploads_change_no_reply(family):
    assert generated_replies(LazyStreams(), family) == generated_replies(Streams(CPU), family)


@pytest.mark.parametrize(
    "work",
    [
        trained_weights,
        functools.partial(trained_weights, plan=SHARED),
        functools.partial(trained_weights, plan=GROUPED),
        generated_replies,
        functools.partial(generated_replies, family="qwen3_moe"),
    ],
)
def test_no_buffer_is_reused_before_its_last_reader_is_done(work):
    streams = RaceDetector()
    with streams.kernels:
        work(streams)
    assert streams.checked > 20
    assert streams.races == []


def test_an_upload_that_waited_for_nothing_would_show():
    class Careless(RaceDetector):
        def upload(self, copies, *after):
            super().upload(copies)

    streams = Careless()
    with streams.kernels:
        generated_replies(streams)
    assert "up" in streams.races
