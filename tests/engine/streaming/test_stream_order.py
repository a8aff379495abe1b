"""The schedule's waits, checked without a GPU: transfers happen as late as their events allow."""

import time

import pytest
import torch

from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.optimizer import overlapped
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import Streams
from testkit.plain_pytorch import CPU, engine_for, random_rows
from testkit.tiny_models import tiny_model

PLAN = StepPlan(micro_batch_tokens=20, activation_bytes=3000)


class LazyStreams(Streams):
    """An event is a stream and a count of its transfers, none of which runs until something waits for it."""

    def __init__(self):
        super().__init__(CPU)
        self.queued, self.done = {"up": [], "down": []}, {"up": 0, "down": 0}

    def upload(self, copies, *after):
        return self._queue("up", copies, after)

    def download(self, copies, *after):
        return self._queue("down", copies, after)

    def wait(self, event):
        stream, count = event or ("up", 0)
        while self.done[stream] < count:
            copies, after = self.queued[stream][self.done[stream]]
            self.done[stream] += 1
            for earlier in after:
                LazyStreams.wait(self, earlier)
            for target, source in copies:
                target.data.copy_(source)

    def drain(self):
        for stream, queue in self.queued.items():
            LazyStreams.wait(self, (stream, len(queue)))

    def _queue(self, stream, copies, after):
        self.queued[stream].append((list(copies), after))
        return stream, len(self.queued[stream])


def trained_weights(streams=None):
    model = tiny_model(vocab_size=20_000)  # so that the head's gradients leave in several pieces
    with engine_for(model, PLAN, streams=streams) as engine:
        for step in range(3):
            rows = random_rows([17, 5, 9, 12], seed=step)
            engine.step(rows, CrossEntropy(rows), learning_rate=1e-2)
        engine.settle()
        return torch.cat([engine.store.read(name).flatten() for name in model.state_dict()])


@pytest.fixture(scope="module")
def expected():
    return trained_weights()


def test_late_transfers_change_nothing(expected):
    assert torch.equal(trained_weights(LazyStreams()), expected)


def test_a_missing_wait_for_a_download_would_show(expected):
    class Careless(LazyStreams):
        def wait(self, event):
            if event and event[0] == "up":
                super().wait(event)

    assert not torch.allclose(trained_weights(Careless()), expected, atol=1e-3)


def test_the_next_step_waits_for_a_slow_optimizer(expected, monkeypatch):
    update = overlapped.update_on_host
    monkeypatch.setattr(
        overlapped, "update_on_host", lambda *args, **kwargs: time.sleep(0.02) or update(*args, **kwargs)
    )
    assert torch.equal(trained_weights(), expected)
