import itertools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megatune_engine.errors import ModelError
from testkit.loaded_models import (
    assert_same_bits,
    edit_json,
    load,
    logits_of,
    store_tensors,
    stored_tensors,
)
from testkit.tiny_models import save_tiny_model


def quantize_to_fp8(weight, rows, columns):
    """Block by block, as DeepSeek does. Also returns what the result stands for."""
    starts = range(0, weight.shape[0], rows), range(0, weight.shape[1], columns)
    values, meant = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty([len(each) for each in starts])
    for top, left in itertools.product(*starts):
        block = slice(top, top + rows), slice(left, left + columns)
        scale = scales[top // rows, left // columns] = weight[block].abs().max() / 448
        values[block] = weight[block] / scale
        meant[block] = values[block].float() * scale
    return values, scales, meant


def assert_loads_as(source, meant, tmp_path):
    """The model is the one that `meant` describes, and its export is that one, plain."""
    loaded = load(source)
    exported = loaded.save(tmp_path / "step")
    assert loaded.skeleton.stored_bytes == 2 * loaded.skeleton.model.num_parameters()
    assert_same_bits(stored_tensors(exported), meant)
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(exported)
    torch.testing.assert_close(logits_of(model), load(exported).logits())


# A block of 12 divides few of the model's sides, as 128 does not divide DeepSeek-V3's 576.
@pytest.mark.parametrize("block", [[8, 16], [12, 12], None], ids=["blocks", "partial blocks", "one scale"])
def test_fp8_is_dequantized_as_it_loads(tmp_path, block):
    source = save_tiny_model(tmp_path / "source", "deepseek_v3", num_hidden_layers=2)
    meant, quantized = stored_tensors(source), stored_tensors(source)
    for key in [key for key in meant if "proj" in key]:
        quantized[key], scales, exact = quantize_to_fp8(meant[key], *block or meant[key].shape)
        quantized[f"{key}_scale_inv"] = scales if block else scales.squeeze()
        quantized[key.replace("weight", "activation_scale")] = torch.tensor(3.0)
        meant[key] = exact.bfloat16()
    store_tensors(source, quantized)
    edit_json(source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_loads_as(source, meant, tmp_path)


def test_mxfp4_is_dequantized_as_transformers_does_it(tmp_path):
    source = save_tiny_model(tmp_path / "source", "gpt_oss", num_hidden_layers=2)
    meant, quantized = stored_tensors(source), stored_tensors(source)
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in meant if key.endswith("_proj")]:
        experts, inputs, outputs = quantized.pop(key).shape
        grid = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(118, 124, grid, dtype=torch.uint8, generator=generator)
        quantized |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        meant[key] = convert_moe_packed_tensors(blocks, scales)
    assert len(quantized) == len(meant) + 4
    store_tensors(source, quantized)
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_loads_as(source, meant, tmp_path)


@pytest.mark.parametrize(
    ("scales", "cause"), [(None, "no scale is stored"), (torch.ones(5, 3), "do not tile")]
)
def test_fp8_without_fitting_scales_is_refused(tmp_path, scales, cause):
    source = save_tiny_model(tmp_path / "source")
    tensors = stored_tensors(source) | {"lm_head.weight": torch.ones(260, 32).to(torch.float8_e4m3fn)}
    store_tensors(source, tensors if scales is None else tensors | {"lm_head.weight_scale_inv": scales})
    with pytest.raises(ModelError, match=cause):
        load(source)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors"])
def test_any_other_quantization_is_refused_by_name(tmp_path, method):
    source = save_tiny_model(tmp_path / "source")
    edit_json(source / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(ModelError, match=f"quantized with {method}"):
        load(source)
