"""Adapters as peft itself saves them."""

import warnings

import peft
import torch
from transformers import AutoModelForCausalLM

from testkit.loaded_models import edit_json


def save_peft_adapter(base, folder, *, auto_class=AutoModelForCausalLM, named=None, trains=None, **settings):
    """Every tensor is moved as training would, or those with `trains` in their names. `named` is its base."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        model = auto_class.from_pretrained(base, **settings.pop("loading", {}))
        saving = settings.pop("saving", {})
        config = settings.pop("config", None) or peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)
        model = peft.get_peft_model(model, config)
        for name, tensor in model.named_parameters():
            if tensor.requires_grad and (trains or "") in name:
                tensor.data.add_(torch.randn_like(tensor), alpha=0.1)
        model.save_pretrained(folder, **saving)
    if named:
        edit_json(folder / "adapter_config.json", base_model_name_or_path=named)
    return folder


def peft_model(base, adapter, auto_class=AutoModelForCausalLM, **loading):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(auto_class.from_pretrained(base, **loading), adapter).eval()
