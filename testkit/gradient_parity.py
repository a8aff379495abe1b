"""Compares the gradients of one streamed step with autograd's, on the same model loaded by `from_pretrained`."""

import contextlib
import dataclasses
import sys
from unittest import mock

import peft
import torch
from torch.nn.utils.rnn import pad_sequence

from megatune_engine.methods.supervised import CrossEntropy
from megatune_engine.models.token_rows import ROWS as ROWS_NAME
from megatune_engine.models.token_rows import is_token_rows
from megatune_engine.reports import Message
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.streams import open_streams
from testkit.plain_pytorch import assert_same_gradients, plain_scores, random_rows

# Attention windows that are longer than the engine's start-up check, as a real model's are, but shorter than ROWS.
LONG_WINDOWS = {"window": 20}
ROWS = random_rows([31, 6, 25, 9, 17])
PLAN = StepPlan(micro_batch_tokens=62, head_chunk_tokens=16)


def streamed_step(loaded):
    """Returns the engine, with the step's gradients in its store, the step's result, and any warnings."""
    reports = []
    with Engine(loaded.skeleton, loaded.store, open_streams("cpu"), PLAN, report=reports.append) as engine:
        result = engine.step(ROWS, CrossEntropy(ROWS), learning_rate=0, dropout_seed=0)
    return engine, result, [report.text for report in reports if isinstance(report, Message)]


def own_router_loss(model):
    """transformers' auxiliary router loss, over all the rows at once as the engine takes it."""
    tokens = pad_sequence([torch.from_numpy(row.tokens).long() for row in ROWS], batch_first=True)
    output = model(
        input_ids=tokens, attention_mask=(tokens > 0).long(), use_cache=False, output_router_logits=True
    )
    return getattr(output, "aux_loss", None)


def with_trained_rows(model, loaded):
    """Puts the rows of trained tokens into the plain model's whole tables, which it returns by the rows' names."""
    tables = {}
    for name in filter(is_token_rows, loaded.trainable):
        table = tables[name] = model.get_parameter(name.replace(ROWS_NAME, "weight")).requires_grad_()
        table.data[list(loaded.skeleton.token_ids)] = loaded.store.read(name)
    return tables


def recurrent_delta_rule(model):
    """transformers' token-by-token form in place of its chunked one, whose decay rates round by 2e-4 in fp32."""
    home = sys.modules[type(model).__module__]
    if not hasattr(home, "torch_chunk_gated_delta_rule"):
        return contextlib.nullcontext()
    return mock.patch.object(home, "torch_chunk_gated_delta_rule", home.torch_recurrent_gated_delta_rule)


def assert_matches_autograd(loaded, tolerance=2e-4):
    """Returns the engine's warnings."""
    weight = 0.3 * bool(loaded.skeleton.router_loss_weight)  # large enough to show
    loaded.skeleton = dataclasses.replace(loaded.skeleton, router_loss_weight=weight)
    model_class = type(loaded.skeleton.model)
    model = model_class.from_pretrained(
        loaded.files.folder, attn_implementation="eager", dtype=torch.float32
    ).train()
    if lora := loaded.skeleton.lora:
        settings = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.target_modules)
        )
        peft.inject_adapter_in_model(settings, model)
        loaded.disturb()
        model.load_state_dict({name: loaded.store.read(name) for name in loaded.trainable}, strict=False)
    tables = with_trained_rows(model, loaded)
    engine, result, warnings = streamed_step(loaded)

    with recurrent_delta_rule(model):
        loss = -plain_scores(model, ROWS).mean()
    assert abs(result.loss - loss.item()) < tolerance, f"the loss is {result.loss}, not {loss.item()}"
    left_out = any("auxiliary loss is left out" in warning for warning in warnings)
    if weight and not left_out and (router_loss := own_router_loss(model)) is not None:
        loss = loss + weight * router_loss
    loss.backward()
    for name, table in tables.items():
        expected, table.grad = table.grad[list(loaded.skeleton.token_ids)], None
        error = (engine.store.read(name, "gradient") - expected).abs().max() / expected.abs().max()
        assert error < tolerance, f"{name} is off by {error:.2g}"
    with torch.device("meta"):  # loading forgets that a table of sines is fixed
        fixed = {
            name for name, each in model_class(model.config).named_parameters() if not each.requires_grad
        }
    for name, parameter in model.named_parameters():
        if name not in loaded.trainable:
            unused = parameter.grad is None or not parameter.grad.any()
            assert unused or name in fixed, f"{name} is left untrained"
            parameter.requires_grad_(False)
    assert_same_gradients(engine, model, tolerance)
    return warnings
