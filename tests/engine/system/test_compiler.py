"""A generated kernel that reads back what it has stored must not race with itself."""

import re

import pytest
import torch
from torch._inductor import config
from torch._inductor.codegen.triton import TritonScheduling
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm, apply_rotary_pos_emb

from megatune_engine.system.compiler import UNCOMPILED, Compiler


def test_a_barrier_stands_between_a_store_and_its_read_back(monkeypatch):
    def stores_and_reads_back(values):
        stored = values.float()
        for _ in range(16):  # too much work to do twice
            stored = (stored * 1.01).sin()
        return stored, (stored * (stored * values).sum(-1, keepdim=True)).bfloat16()

    def keep_source(scheduling, source, *_):
        sources.append(source)
        raise RuntimeError("there is no Triton here to build it")

    sources = []
    monkeypatch.setattr(TritonScheduling, "define_kernel", keep_source)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "")
    with config.patch({"cpu_backend": "triton", "triton.persistent_reductions": False}):
        Compiler(True, lambda report: None).run(stores_and_reads_back, torch.randn(1000, 256).bfloat16())
    (source,) = sources
    assert re.findall(r"tl\.(store(?=\(out_ptr0)|range|debug_barrier|load(?=\(out_ptr0))", source) == [
        *("range", "store"),
        "debug_barrier",
        *("range", "load"),
    ]


@pytest.mark.cuda
def test_the_gradient_of_gated_queries_is_right_at_full_size():
    """The sizes are Qwen3.5 27B's. Without the barrier, warps of this backward pass read stale memory."""

    def normalized_and_rotated(projected):
        queries = norm(projected.chunk(2, dim=-1)[0]).transpose(1, 2)
        return apply_rotary_pos_emb(queries, queries, cos, sin)[0].transpose(1, 2).contiguous()

    def gradient(compiler):
        return compiler.run(
            normalized_and_rotated,
            projected,
            then=lambda output: torch.autograd.grad(output, (projected, norm.weight), of_output)[0],
        )

    torch.manual_seed(0)
    norm = Qwen3_5RMSNorm(256).to("cuda", torch.bfloat16)
    projected, of_output, cos, sin = (
        torch.randn(1, 15_025, *shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((24, 512), (24, 256), (64,), (64,))
    )
    projected.requires_grad_()
    compiler = Compiler(True, lambda report: None)
    for _ in range(5):
        of_output.normal_()  # so that what the last round left in memory is wrong
        found, expected = gradient(compiler).float(), gradient(UNCOMPILED).float()
        assert (found - expected).norm() < 0.01 * expected.norm()
    assert compiler.enabled
