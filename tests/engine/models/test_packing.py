import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatune_engine.models.packing import FP8, MXFP4, NF4, Packing, byte_values, quantize
from megatune_engine.models.skeleton import TensorSpec
from megatune_engine.store.decoding import WeightDecoder
from testkit.loaded_models import assert_same_bits
from testkit.packed_models import quantize_to_fp8
from testkit.plain_pytorch import CPU, warnings_in

BITSANDBYTES = Path(sys.prefix) / "bitsandbytes"
WITH_BITSANDBYTES = """
import sys
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file

found = {}
for name, weight in load_file(sys.argv[1]).items():
    codes, state = quantize_4bit(weight, blocksize=64, quant_type="nf4")
    decoded = dequantize_4bit(codes, state).reshape(weight.shape).contiguous()
    found |= {f"{name} codes": codes, f"{name} scales": state.absmax, name: decoded}
save_file(found, sys.argv[1])
"""


def packed(weight, packing):
    parts = packing.parts(torch.zeros(packing.stored_shape(weight.shape), dtype=torch.uint8), weight.shape)
    quantize(weight, packing, parts)
    return parts


def test_nf4_packs_and_decodes_as_bitsandbytes_does(tmp_path):
    torch.manual_seed(0)
    weights = {
        "fp32": torch.randn(96, 256),
        "bf16": torch.randn(96, 256).bfloat16(),
        "blocks that span rows": torch.randn(50, 36).bfloat16(),
        "in several pieces": torch.randn(700, 1000).bfloat16(),
        "experts": torch.randn(3, 16, 64).bfloat16(),
    }
    weights["fp32"][3] = 0
    save_file(weights, path := tmp_path / "weights.safetensors")
    environment = os.environ | {"PYTHONPATH": str(BITSANDBYTES), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", WITH_BITSANDBYTES, path], env=environment, check=True)
    theirs = load_file(path)
    for name, weight in weights.items():
        parts = packed(weight, NF4)
        assert_same_bits(parts.codes.flatten(), theirs[f"{name} codes"].flatten())
        assert_same_bits(
            parts.scales.flatten()[parts.scales.flatten() > 0],
            theirs[f"{name} scales"][theirs[f"{name} scales"] > 1e-30],
        )
        assert_same_bits(NF4.unpack(parts, weight.shape, weight.dtype), theirs[name])


def test_fp8_is_quantized_block_by_block_as_deepseek_does():
    weight = torch.randn(200, 300, generator=torch.Generator().manual_seed(0))
    codes, scales, meant = quantize_to_fp8(weight, 128, 128)
    parts = packed(weight, FP8)
    assert_same_bits((parts.codes, parts.scales), (codes.view(torch.uint8), scales))
    assert_same_bits(FP8.unpack(parts, weight.shape), meant)


@pytest.mark.parametrize(("packing", "error"), [(FP8, 0.04), (NF4, 0.15)], ids=str)
def test_any_shape_comes_back_close_and_zeros_stay_zeros(packing, error):
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        shape = torch.randint(5, 150, (2,), generator=generator).tolist()
        weight = torch.randn(2, *shape, generator=generator)
        weight[0] = 0
        found = packing.unpack(packed(weight, packing), weight.shape)
        assert not found[0].any()
        assert (found - weight).norm() < error * weight.norm()


def random_packed(packing, shape):
    torch.manual_seed(0)
    stored = torch.zeros(packing.stored_shape(shape), dtype=torch.uint8)
    codes, scales = parts = packing.parts(stored, shape)
    codes.random_(256).masked_fill_(~byte_values(packing.codes, CPU).isfinite().all(1)[codes.long()], 0)
    scales.random_(110, 130) if packing.byte_scales else scales.uniform_()
    return stored, parts


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("packing", "shape"),
    [
        (FP8, (576, 7168)),
        (Packing("e5m2", (12, 20)), (3, 37, 53)),
        (Packing("e4m3", (1, 32), byte_scales=True), (300, 96)),
        (MXFP4, (2, 130, 64)),
        (Packing("fp4", (1, 32), byte_scales=True, transposed=True), (3, 2880, 5760)),
        (NF4, (2, 1500, 1024)),
        (NF4, (37, 53)),
    ],
    ids=str,
)
def test_the_gpu_decodes_every_format_to_the_same_bits(packing, shape, dtype):
    spec, reports = TensorSpec(torch.Size(shape), dtype, False, packing), []
    stored, parts = random_packed(packing, spec.shape)
    room = torch.empty(spec.shape.numel(), dtype=dtype, device="cuda")
    found = WeightDecoder(reports.append).decode(spec, stored.cuda(), room)
    assert not reports
    assert_same_bits(found.cpu(), packing.unpack(parts, spec.shape, dtype))


@pytest.mark.cuda
def test_a_wrong_kernel_is_given_up_with_one_warning(monkeypatch):
    monkeypatch.setattr("megatune_engine.store.triton_decoding.decode_fused", lambda _, __, out: out.zero_())
    spec, reports = TensorSpec(torch.Size((64, 64)), torch.bfloat16, False, NF4), []
    (stored, parts), decoder = random_packed(NF4, spec.shape), WeightDecoder(reports.append)
    for _ in range(2):
        found = decoder.decode(spec, stored.cuda(), torch.empty(4096, dtype=spec.dtype, device="cuda"))
        assert_same_bits(found.cpu(), NF4.unpack(parts, spec.shape, spec.dtype))
    (warning,) = warnings_in(reports)
    assert "its nf4 weights differ" in warning


@pytest.mark.parametrize("packing", [FP8, NF4], ids=str)
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_a_damaged_weight_is_not_hidden(packing, damage):
    weight = torch.ones(4, 64)
    weight[2, 5] = damage
    assert not packing.unpack(packed(weight, packing), weight.shape).isfinite().all()
