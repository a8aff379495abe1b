import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from megatune_engine.layers.slot_attention import attend_plainly

pytestmark = pytest.mark.cuda

DEVICE = "cuda"
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


@pytest.fixture
def kernels():
    from megatune_engine.layers.kernels import triton_slots

    torch.manual_seed(0)
    return triton_slots


def assert_near(found, expected, tolerance):
    """Each head by itself, so that one wrong head cannot hide."""
    errors = (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance


@pytest.mark.parametrize(
    ("heads", "groups", "widths", "length", "softcap", "has_sinks", "dtype"),
    [
        pytest.param(28, 4, (128, 128), 450, None, False, torch.bfloat16, id="grouped"),
        pytest.param(64, 8, (64, 64), 128, None, True, torch.bfloat16, id="sinks"),
        pytest.param(8, 4, (256, 256), 300, 2.0, False, torch.bfloat16, id="soft cap"),
        pytest.param(4, 4, (192, 128), 70, None, False, torch.bfloat16, id="latent"),
        pytest.param(32, 4, (512, 512), 70, None, False, torch.bfloat16, id="wide"),
        pytest.param(71, 1, (64, 64), 70, None, False, torch.bfloat16, id="one head of keys"),
        pytest.param(8, 2, (128, 128), 3000, None, False, torch.bfloat16, id="split"),
        pytest.param(6, 2, (24, 8), 2100, 3.0, True, torch.float32, id="all at once"),
    ],
)
def test_attention_is_the_plain_one(kernels, heads, groups, widths, length, softcap, has_sinks, dtype):
    counts = torch.tensor([1, 2, 65, length // 2, length - 1, length], device=DEVICE)
    query = torch.randn(len(counts), heads, widths[0], device=DEVICE).to(dtype)
    key, value = (
        torch.randn(len(counts), groups, length, width, device=DEVICE).to(dtype) for width in widths
    )
    sinks = 3 * torch.randn(heads, device=DEVICE).to(dtype) if has_sinks else None
    settings = counts, widths[0] ** -0.5, softcap, sinks
    expected = attend_plainly(query.double(), key.double(), value.double(), *settings)
    for row, count in enumerate(counts.tolist()):
        key[row, :, count:] = value[row, :, count:] = torch.nan
    assert_near(kernels.attend(query, key, value, *settings), expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("heads", "groups", "widths", "normalize", "dtype"),
    [(48, 16, (128, 128), True, torch.bfloat16), (4, 4, (24, 40), False, torch.float32)],
)
def test_a_step_of_the_delta_rule_is_that_of_transformers(kernels, heads, groups, widths, normalize, dtype):
    # The three are views of one projection's output, as in a model.
    sizes = [groups * widths[0], groups * widths[0], heads * widths[1]]
    parts = torch.randn(3, 1, sum(sizes), device=DEVICE).to(dtype).split(sizes, -1)
    query, key, value = (
        part.unflatten(-1, (n, -1)) for part, n in zip(parts, (groups, groups, heads), strict=True)
    )
    log_decay, beta = (
        -torch.rand(3, 1, heads, device=DEVICE),
        torch.rand(3, 1, heads, device=DEVICE).to(dtype),
    )
    state = torch.randn(3, heads, *widths, device=DEVICE)
    expected, expected_state = torch_recurrent_gated_delta_rule(
        *(query.float(), key, value),
        g=log_decay,
        beta=beta,
        initial_state=state.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalize,
    )
    inputs = (part[:, 0] for part in (query, key, value, log_decay, beta))
    assert_near(kernels.delta_rule_step(*inputs, state, normalize), expected[:, 0], TOLERANCES[dtype])
    assert_near(state, expected_state, 1e-5)
