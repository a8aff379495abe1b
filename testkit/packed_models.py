"""Tiny models saved as FP8 and MXFP4 checkpoints are, and stock peft on the weights that they stand for."""

import itertools
import shutil

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megatune_engine.models.adapter import adapter_key, as_saved
from megatune_engine.models.lora import plain_name
from testkit.loaded_models import edit_json, store_tensors, stored_tensors
from testkit.plain_pytorch import plain_scores
from testkit.tiny_models import save_tiny_model


def quantize_to_fp8(weight, rows, columns):
    """Block by block, as DeepSeek does. Returns the FP8 values, their scales, and the dequantized weight."""
    starts = range(0, weight.shape[0], rows), range(0, weight.shape[1], columns)
    values, meant = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty([len(each) for each in starts])
    for top, left in itertools.product(*starts):
        block = slice(top, top + rows), slice(left, left + columns)
        scale = scales[top // rows, left // columns] = weight[block].abs().max() / 448
        values[block] = weight[block] / scale
        meant[block] = values[block].float() * scale
    return values, scales, meant


def save_packed_model(folder, family, block=(8, 16), **overrides):
    """Saves `folder/packed`, in MXFP4 for gpt-oss and otherwise in FP8, and `folder/plain`, with the same values."""
    sizes = {"num_hidden_layers": 2, "router_aux_loss_coef": 0.0} | overrides
    plain, packed = save_tiny_model(folder / "plain", family, **sizes), folder / "packed"
    shutil.copytree(plain, packed)
    meant, stored = stored_tensors(plain), stored_tensors(plain)
    if family == "gpt_oss":
        settings, generator = {"quant_method": "mxfp4"}, torch.Generator().manual_seed(0)
        for key in [key for key in meant if key.endswith("_proj")]:
            experts, inputs, outputs = stored.pop(key).shape
            grid = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(119, 123, grid, dtype=torch.uint8, generator=generator)
            stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            meant[key] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    else:
        settings = {"quant_method": "fp8", "weight_block_size": block}
        for key in [key for key in meant if "proj" in key and key.endswith(".weight")]:
            stored[key], scales, meant[key] = quantize_to_fp8(meant[key], *block or meant[key].shape)
            stored[f"{key}_scale_inv"] = scales
    store_tensors(plain, meant)
    store_tensors(packed, stored)
    edit_json(packed / "config.json", quantization_config=settings)
    return packed, plain


def with_stock_peft(base, adapter, quantized=None):
    """If `quantized` is a loaded model, its packed weights replace those of `base`."""
    model = AutoModelForCausalLM.from_pretrained(
        base,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,  # beside a GPU, transformers would otherwise want kernels from the hub
    )
    for name, spec in quantized.skeleton.tensors.items() if quantized else ():
        if spec.packing:
            model.get_parameter(plain_name(name)).data = quantized.store.read(name).float().contiguous()
    return PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")


def peft_errors(loaded, model, rows, loss):
    """The errors of a step's `loss` and of each gradient in the store, against the peft `model`."""
    model.zero_grad()
    expected = -plain_scores(model, rows).mean()
    expected.backward()
    theirs = {
        name.replace(".default.", "."): each.grad
        for name, each in model.named_parameters()
        if each.requires_grad
    }
    ours = {
        adapter_key(name, loaded.skeleton.model): as_saved(name, loaded.store.read(name, "gradient"))
        for name in loaded.trainable
    }
    assert ours.keys() == theirs.keys()
    errors = {key: ((ours[key] - theirs[key]).norm() / theirs[key].norm()).item() for key in ours}
    return errors | {"loss": abs(loss - expected.item())}
