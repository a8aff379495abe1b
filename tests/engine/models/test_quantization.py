import json

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from megatune_engine.errors import ModelError
from megatune_engine.models.hub import locate
from megatune_engine.spec import ModelSource
from testkit.loaded_models import (
    assert_same_bits,
    edit_json,
    ignore,
    load,
    load_files,
    logits_of,
    store_tensors,
    stored_tensors,
)
from testkit.packed_models import quantize_to_fp8, save_packed_model
from testkit.tiny_models import save_tiny_model

HUB_MODEL = ModelSource(location="org/model")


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


def store_as_fp8(folder, scale_name, *, shards=False):
    """Returns the tensors that the folder then stands for. With `shards`, the scales lie in the second."""
    meant, weights, scales = stored_tensors(folder), stored_tensors(folder), {}
    for key in [key for key in meant if "proj" in key]:
        weights[key], scales[key.replace("weight", scale_name)], exact = quantize_to_fp8(meant[key], 8, 16)
        meant[key] = exact.bfloat16()
    store_tensors(folder, weights | scales)
    if shards:
        (folder / "model.safetensors").unlink()
        parts = {"model-1.safetensors": weights, "model-2.safetensors": scales}
        for name, tensors in parts.items():
            save_file(tensors, folder / name)
        places = {key: name for name, tensors in parts.items() for key in tensors}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 16]}
    )
    return meant


@pytest.mark.parametrize("scale_name", ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"])
def test_fp8_scales_are_read_under_each_of_their_names(tmp_path, folder, scale_name):
    meant = store_as_fp8(folder, scale_name)
    store_tensors(
        folder, stored_tensors(folder) | {"model.layers.0.mlp.up_proj.qscale_act": torch.tensor(3.0)}
    )
    assert_loads_as(folder, meant, tmp_path)


@pytest.mark.parametrize(("method", "packed"), [("mxfp8", False), ("fp8", True)], ids=["mxfp8", "fp4 in fp8"])
def test_scales_of_one_byte_are_dequantized_as_transformers_does_it(tmp_path, folder, method, packed):
    meant, quantized = stored_tensors(folder), stored_tensors(folder)
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in meant if "mlp" in key]:
        rows, columns = meant[key].shape
        if packed:
            values = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8, generator=generator)
        else:
            values = torch.randn(rows, columns, generator=generator).to(torch.float8_e4m3fn)
        scales = torch.randint(118, 124, (rows, columns // 32), dtype=torch.uint8, generator=generator)
        quantized |= {key: values, key.replace("weight", "scale"): scales}
        meant[key] = Fp8Dequantize(None).convert({"weight": values, "weight_scale_inv": scales})["weight"]
    store_tensors(folder, quantized)
    settings = {"quant_method": method, "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=settings)
    assert_loads_as(folder, meant, tmp_path)


@pytest.mark.parametrize("shards", [False, True], ids=["one file", "shards"])
def test_an_unknown_scale_is_refused_before_any_weights_are_downloaded(hub, folder, shards):
    store_as_fp8(folder, "novel_factor", shards=shards)
    hub.push(folder)
    with pytest.raises(ModelError, match=r"_proj\.weight is quantized .* known name: .*_proj\.qscale_weight"):
        load_files(locate(HUB_MODEL))
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]


def test_fp8_from_the_hub_loads_and_then_needs_no_hub(hub, folder, monkeypatch):
    meant = store_as_fp8(folder, "scale", shards=True)
    hub.push(folder)
    files = locate(HUB_MODEL)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelError, match="cannot be reached, and org/model is not in its cache"):
            files.open_weights(ignore)
    files.open_weights(ignore)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    tensors = locate(HUB_MODEL).open_weights(ignore)
    assert_same_bits({key: tensor.read().to(tensor.dtype) for key, tensor in tensors.items()}, meant)


def test_mxfp4_is_dequantized_as_transformers_does_it(tmp_path):
    source, plain = save_packed_model(tmp_path, "gpt_oss")
    meant = {
        key: each.bfloat16() if key.endswith("_proj") else each for key, each in stored_tensors(plain).items()
    }
    assert len(stored_tensors(source)) == len(meant) + 4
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
