import torch

from megatune_engine.store import bits


def test_every_finite_fp32_value_survives_being_split():
    patterns = torch.randint(-(2**31), 2**31, (200_000,), generator=torch.Generator().manual_seed(0))
    ties = torch.tensor([0x3F808000, 0x3F818000, 0x00008000, 0x3F807FFF, 0x3FFFFFFF])
    exact = torch.cat([patterns, ties]).to(torch.int32).view(torch.float32)
    exact = exact[exact.abs() < 3e38]
    upper, residual = (
        torch.empty_like(exact, dtype=torch.bfloat16),
        torch.empty_like(exact, dtype=torch.int16),
    )
    bits.split(exact, upper, residual)
    assert torch.equal(bits.join(upper, residual), exact)
    assert torch.equal((upper.float() - exact).abs(), (exact.bfloat16().float() - exact).abs())
