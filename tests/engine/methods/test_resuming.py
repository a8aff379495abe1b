import itertools

import pytest
import torch

from megatune_engine.catalog import METHODS
from megatune_engine.reports import Metrics, Saved
from megatune_engine.spec import Lora
from tests.engine.jobs import run_job
from tests.engine.methods.jobs import (
    samples_of,
    spec_for,
)

MEASURED = ("tokens_per_second", "host_memory_bytes", "gpu_memory_bytes")


def curves_after(step, job):
    rows = (row for row in job.of(Metrics) if row.step > step)
    return [
        (row.step, row.trained_tokens, {k: v for k, v in row.values.items() if k not in MEASURED})
        for row in rows
    ]


def cases():
    for method, lora in itertools.product(METHODS, [None, Lora(rank=2)]):
        name = f"{method}-{'lora' if lora else 'full'}"
        quick = [pytest.mark.quick] if name in ("supervised-full", "dpo-lora") else []
        yield pytest.param("cpu", method, lora, id=f"cpu-{name}")
        yield pytest.param("cuda", method, lora, id=f"cuda-{name}", marks=[pytest.mark.cuda, *quick])


@pytest.mark.parametrize(("device", "method", "lora"), list(cases()))
def test_a_resumed_job_equals_an_unbroken_one_bit_for_bit(device, method, lora, tiny_model_folder, tmp_path):
    spec = spec_for(method, tiny_model_folder, tmp_path, lora=lora, max_steps=4, checkpoint_interval=2)
    unbroken = run_job(spec, tmp_path / "unbroken", device=device)
    halfway = unbroken.of(Saved)[0]
    resumed = run_job(spec, tmp_path / "resumed", resume_from=halfway.folder, device=device)

    assert [step for step, *_ in curves_after(2, resumed)] == [3, 4]
    assert curves_after(0, resumed) == curves_after(2, unbroken)
    assert samples_of(resumed).get(4) == samples_of(unbroken).get(4)
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), rtol=0, atol=0)
    assert min(resumed.curve("grad_norm").values()) > 0
