import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

from megatune_engine.streaming.gradient_drain import GradientDrain
from megatune_engine.streaming.gradient_sum import GradientSum, add_plainly, choose_add
from megatune_engine.system.compiler import Compiler
from testkit.plain_pytorch import warnings_in

KERNELS = [
    pytest.param("cpu", False, id="plain"),
    pytest.param("cuda", False, id="plain on a GPU", marks=pytest.mark.cuda),
    pytest.param("cuda", True, id="fused", marks=pytest.mark.cuda),
]


def forbid(report):
    pytest.fail(report.text)


@pytest.mark.parametrize(("device", "compiled"), KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("knows_last", "widens"), [(False, False), (True, False), (False, True)])
def test_any_number_of_terms_is_summed_in_fp32_and_rounded_once(device, compiled, dtype, knows_last, widens):
    generator = torch.Generator().manual_seed(0)
    for count in range(1, 6):
        terms = [torch.randn(67, 67, generator=generator).to(device, dtype) for _ in range(count)]
        terms[::3] = [term.T for term in terms[::3]]  # autograd may return any strides
        before = [term.clone() for term in terms]
        total = GradientSum(terms[0], choose_add(torch.device(device), Compiler(compiled, forbid)))
        for term in terms[1:]:
            if widens:
                total.widen()
            total.add(term, last=knows_last and term is terms[-1])
        found = torch.empty(67, 67, dtype=dtype, device=device)
        total.write_to(found)
        assert torch.equal(found, sum(term.float() for term in before).to(dtype))
        torch.testing.assert_close(terms, before, rtol=0, atol=0)


def test_the_heads_first_gradient_is_not_held_beside_its_fp32_sum():
    weight, gradients = torch.ones(3, dtype=torch.bfloat16, requires_grad=True), []
    weight.register_hook(lambda gradient: gradients.append(weakref.ref(gradient.untyped_storage())))
    drain = GradientDrain(None, None, None, SimpleNamespace(device=weight.device), Compiler(False, forbid))
    drain.backward([2 * weight], [torch.ones_like(weight)], {"head": weight})
    assert [storage() for storage in gradients] == [None]


@pytest.mark.cuda
def test_the_fused_kernel_reaches_every_element_of_a_large_stack_of_experts():
    ones = torch.ones(2**31 + 2**12, dtype=torch.bfloat16, device="cuda")
    choose_add(ones.device, Compiler(True, forbid))(ones, ones, ones)
    assert ones.min().item() == ones.max().item() == 2


def test_a_fused_kernel_that_fails_gives_way_to_the_plain_one_and_says_so(monkeypatch):
    def works_once(first, second, out):
        calls.append(out)
        if len(calls) > 1:
            raise RuntimeError("no kernel image")
        add_plainly(first, second, out)

    calls, reports, found = [], [], torch.empty(3)
    kernels = SimpleNamespace(add_fused=works_once)
    monkeypatch.setitem(sys.modules, "megatune_engine.streaming.triton_sum", kernels)
    compiler = Compiler(True, reports.append)
    total = GradientSum(torch.ones(3), choose_add(torch.device("cuda"), compiler))
    for value in (2.0, 4.0, 8.0):
        total.add(torch.full((3,), value), last=False)
    total.write_to(found)
    assert found.tolist() == [15, 15, 15]
    assert (len(calls), compiler.enabled) == (2, False)
    (warning,) = warnings_in(reports)
    assert "the kernel that sums gradients did not run" in warning
    assert "no kernel image" in warning
