import dataclasses
import itertools

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama.modeling_llama import LlamaModel
from transformers.models.mixtral import modeling_mixtral

from megatune_engine.errors import ModelError
from megatune_engine.streaming.checks import self_check
from testkit.gradient_parity import assert_matches_autograd
from testkit.loaded_models import load
from testkit.plain_pytorch import engine_for, warnings_in
from testkit.tiny_models import save_tiny_model, tiny_model


def warnings_of(model):
    reports = []
    engine_for(model, report=reports.append).close()
    return warnings_in(reports)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("lfm2", "padded, not packed: in this model, one packed row would affect the next"),
        ("bloom", "keeps its own, slower attention, and its rows are padded"),
        ("doge", "its rows are padded: it computes with a dense mask"),
    ],
)
def test_a_model_that_cannot_pack_says_so_and_trains_exactly_on_padded_rows(tmp_path, family, cause):
    (warning,) = assert_matches_autograd(load(save_tiny_model(tmp_path, family)))
    assert cause in warning


def test_counting_positions_is_noticed_where_short_rows_would_not_show_it():
    (warning,) = warnings_of(tiny_model("llama4_text", floor_scale=8192))
    assert "count positions themselves" in warning
    assert not warnings_of(tiny_model("llama4_text", attn_temperature_tuning=False))


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(ModelError, match=r"BertLMHeadModel cannot be trained.*is it causal"):
        engine_for(tiny_model("bert", is_decoder=False))


def test_a_model_whose_layers_share_weights_is_refused():
    with pytest.raises(ModelError, match="its layers share weights"):
        engine_for(tiny_model("zamba2"))


def test_weights_that_are_not_finite_are_refused():
    model = tiny_model()
    model.model.layers[2].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ModelError, match="its weights may be damaged"):
        engine_for(model)


@pytest.mark.parametrize(
    ("visits", "between", "cause"),
    [
        ([0, 1, 1, 2, 3], lambda hidden: hidden, "calls a layer twice"),
        ([0, 1, 2], lambda hidden: hidden, "does not call each layer"),
        ([0, 1, 2, 3], lambda hidden: 2 * hidden, "changes the hidden state between layers"),
    ],
)
def test_a_model_that_is_not_a_chain_of_its_layers_is_refused(monkeypatch, visits, between, cause):
    def forward(self, input_ids, **_):
        hidden = self.embed_tokens(input_ids)
        rotation = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
        for index in visits:
            hidden = between(self.layers[index](hidden, position_embeddings=rotation))
        return BaseModelOutputWithPast(self.norm(hidden))

    monkeypatch.setattr(LlamaModel, "forward", forward)
    with pytest.raises(ModelError, match=cause):
        engine_for(tiny_model())


def test_a_router_loss_of_another_form_is_left_out_with_a_warning(monkeypatch):
    usual = modeling_mixtral.load_balancing_loss_func
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *args: usual(*args) ** 2)
    (warning,) = warnings_of(tiny_model("mixtral"))
    assert "auxiliary loss is left out" in warning


def test_one_disagreement_by_chance_is_not_held_against_a_model(monkeypatch):
    run_reference, calls = self_check.run_reference, itertools.count()

    def tipped(*args):
        observed = run_reference(*args)
        return dataclasses.replace(observed, scores=observed.scores + 0.1 * (next(calls) == 0))

    monkeypatch.setattr(self_check, "run_reference", tipped)
    assert not warnings_of(tiny_model())
