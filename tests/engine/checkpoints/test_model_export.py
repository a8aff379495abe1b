import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.loaded_models import assert_same_bits, load, logits_of, stored_tensors
from tests.tiny_models import FAMILIES, save_tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_load_then_save_gives_back_the_hubs_keys_and_bits(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family, torch.bfloat16)
    exported = load(source, torch.bfloat16).save(tmp_path / "step")
    assert_same_bits(stored_tensors(exported), stored_tensors(source))


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_reads_the_source_and_the_export_as_the_engine_does(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family)
    loaded = load(source)
    torch.testing.assert_close(loaded.logits(), logits_of(AutoModelForCausalLM.from_pretrained(source)))
    exported = loaded.disturb().save(tmp_path / "step")
    torch.testing.assert_close(loaded.logits(), logits_of(AutoModelForCausalLM.from_pretrained(exported)))
