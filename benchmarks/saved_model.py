"""A model of random weights in a real shape, as a folder that a job can start from."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from benchmarks.rig import DEVICE
from testkit.tiny_models import tiny_tokenizer


def save_random_model(config: PreTrainedConfig, folder: Path) -> Path:
    """Its tokenizer makes one token of each byte."""
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    tiny_tokenizer().save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    return folder
