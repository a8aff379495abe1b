import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from megatune_engine.spec import Lora
from tests.engine.loaded_models import load, logits_of
from tests.tiny_models import FAMILIES, save_tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_and_its_merged_model_give_the_logits_that_were_trained(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family)
    loaded = load(source, lora=Lora(rank=4, alpha=6))
    base = AutoModelForCausalLM.from_pretrained(source)
    torch.testing.assert_close(loaded.logits(), logits_of(base))

    trained = loaded.disturb().logits()
    assert not torch.allclose(trained, logits_of(base), atol=1e-3)
    adapter = loaded.save(tmp_path / "adapter")
    torch.testing.assert_close(logits_of(PeftModel.from_pretrained(base, adapter)), trained)
    merged = AutoModelForCausalLM.from_pretrained(loaded.save(tmp_path / "merged", merge=True))
    torch.testing.assert_close(logits_of(merged), trained, atol=1e-4, rtol=1e-4)
