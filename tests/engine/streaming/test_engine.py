"""Each of the engine's verbs waits for what it needs, and the engine leaves no memory pinned."""

import time

import pytest
import torch

from megatune_engine.checkpoints.state import open_state
from megatune_engine.errors import ModelError
from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.optimizer import overlapped
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system import host_memory
from megatune_engine.system.streams import Streams, open_streams
from testkit.loaded_models import assert_same_bits, load
from testkit.plain_pytorch import CPU, engine_for, random_rows, weights_of
from testkit.tiny_models import tiny_model

ROWS = random_rows([9, 5])


def step(engine):
    engine.step(ROWS, CrossEntropy(ROWS), learning_rate=1e-2)


def test_restoring_undoes_later_steps_on_the_host_and_in_the_cache(tiny_model_folder, tmp_path, monkeypatch):
    update = overlapped.update_on_host
    monkeypatch.setattr(
        overlapped, "update_on_host", lambda *args, **kwargs: time.sleep(0.02) or update(*args, **kwargs)
    )
    loaded = load(tiny_model_folder)
    export = loaded.export()
    with Engine(loaded.skeleton, loaded.store, Streams(CPU), StepPlan(cached_units=3)) as engine:
        step(engine)
        engine.save(tmp_path / "saved", export, {"step": 1}, {})
        step(engine)
        after_two_steps = weights_of(engine)
        step(engine)
        assert engine.restore(open_state(tmp_path / "saved")) == {"step": 1}
        step(engine)
        assert_same_bits(weights_of(engine), after_two_steps)


def test_a_refused_model_leaves_nothing_pinned():
    class Counting(Streams):
        pinned = most = 0

        def pin(self, tensor):
            self.most = self.pinned = self.pinned + 1

        def close(self):
            self.pinned = 0

    model, streams = tiny_model(), Counting(CPU)
    model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(ModelError, match="not finite"):
        engine_for(model, streams=streams)
    assert streams.most > streams.pinned == 0


@pytest.mark.cuda
@pytest.mark.quick
def test_streams_that_are_dropped_unpin_their_memory():
    streams, memory = open_streams("cuda"), host_memory.allocate(2**20, torch.uint8)
    streams.pin(memory)
    assert memory.is_pinned()
    del streams
    assert not memory.is_pinned()
