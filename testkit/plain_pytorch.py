"""The engine's reference in tests: a resident model, one row at a time, autograd and `torch.optim.AdamW`."""

import copy

import numpy as np
import torch

from megatune_engine.data.examples import Row
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.reports import Message
from megatune_engine.store.host_store import HostStore
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import open_streams

CPU = torch.device("cpu")


def random_rows(lengths, seed=0, vocabulary=256):
    """Each has an untrained prompt, and an untrained stretch in its reply."""
    draw = np.random.default_rng(seed)
    rows = []
    for length in lengths:
        trained = np.arange(length) >= max(1, length // 3)
        trained[2 * length // 3] = length < 6
        rows.append(Row(draw.integers(4, vocabulary, length, np.int32), trained))
    return rows


def store_for(model, dtype=torch.float32, *, layout="full", frozen=(), state_folder=None, lora=None):
    """A skeleton of `model`, and a store with a copy of its weights."""
    skeleton = build_skeleton(model.config, dtype, lora=lora)
    for name, spec in skeleton.tensors.items():
        if any(part in name for part in frozen):
            skeleton.tensors[name] = type(spec)(spec.shape, spec.dtype, trainable=False)
    store, weights = HostStore(skeleton, layout, state_folder), model.state_dict()
    for name in skeleton.tensors:
        store.write(name, weights[name])
    return skeleton, store


def engine_for(model, plan=None, *, streams=None, report=lambda report: None, shrink=None, **options):
    """An engine that starts from a copy of `model`'s weights."""
    skeleton, store = store_for(model, **options)
    return Engine(
        skeleton, store, streams or open_streams("cpu"), plan or StepPlan(), report=report, shrink=shrink
    )


def warnings_in(reports):
    return [report.text for report in reports if isinstance(report, Message) and report.level == "warn"]


def as_defined(model):
    """A copy with eager attention, which is where a model spells out its windows, caps and sinks."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    return model


def in_dtype(model, dtype):
    """Rotary frequencies stay in fp32, as they do when a model is loaded."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def plain_scores(model, rows, temperature=1.0):
    scores = []
    for row in rows:
        tokens = torch.from_numpy(row.tokens).long().to(model.device)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].float() / temperature
        scores.append(logits.log_softmax(-1).gather(-1, tokens[1:, None])[:, 0][row.trained[1:]])
    return torch.cat(scores)


def plain_adamw(parameters, learning_rate, weight_decay):
    parameters = list(parameters)
    groups = [
        {"params": [each for each in parameters if each.ndim >= 2], "weight_decay": weight_decay},
        {"params": [each for each in parameters if each.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=learning_rate)


def assert_same_gradients(engine, model, tolerance=2e-4):
    """Against `.grad`, tensor by tensor, relative to each tensor's own size."""
    expected = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    floor = 1e-3 * max(gradient.abs().max() for gradient in expected.values() if gradient is not None)
    for name, gradient in expected.items():
        found = engine.store.read(name, "gradient")
        gradient = torch.zeros_like(found) if gradient is None else gradient
        error = (found - gradient).abs().max() / max(gradient.abs().max(), floor)
        assert error < tolerance, f"{name} is off by {error:.2g}"


def weights_of(engine):
    """The engine's exact weights, once its last update is done."""
    with engine.lend_weights() as feed:
        return {name: feed.store.read(name).clone() for block in feed.store.arrays for name in block.places}


def assert_same_weights(engine, model, atol=2e-5):
    found = weights_of(engine)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(found[name], weight.detach(), rtol=0, atol=atol, msg=name)
