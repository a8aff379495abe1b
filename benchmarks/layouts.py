"""Whether the smaller state layouts learn: one real fine-tune under each, and under plain bf16 rounding.

    python -m benchmarks.layouts TRAIN.jsonl VALID.jsonl

The store and the optimizer are the engine's own, with bf16 weights and gradients as beside a GPU. The gradients
come from a plain model that computes in fp32 from those weights, because bf16 arithmetic is slow on most CPUs.
"""

import argparse
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.record import Figures, Results
from megatune_engine.checkpoints.loading import load_weights
from megatune_engine.data.examples import Example
from megatune_engine.data.order import examples_at
from megatune_engine.optimizer.overlapped import Optimizer
from megatune_engine.planning.job import PreparedJob
from megatune_engine.spec import DataFile, Hyperparameters, JobSpec, ModelSource, StateLayout
from megatune_engine.store.device_cache import DeviceCache
from megatune_engine.store.host_store import HostStore
from megatune_engine.system.streams import Streams
from megatune_engine.training.prepare import prepare_job
from testkit.loaded_models import ignore
from testkit.plain_pytorch import CPU, plain_scores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = Hyperparameters(max_steps=200, batch_size=2, learning_rate=1e-5, lr_schedule="constant")
_VALIDATE_EVERY = 50


@dataclasses.dataclass(frozen=True)
class Variant:
    layout: StateLayout
    rounds_to_nearest: bool = False  # each update, which is what dropping the residual does


VARIANTS = {
    "full": Variant("full"),
    "lean": Variant("lean"),
    "compact": Variant("compact"),
    "nearest": Variant("full", rounds_to_nearest=True),
}


def fine_tune(job: PreparedJob, model: PreTrainedModel, variant: Variant) -> Figures:
    assert job.validation is not None
    store, settings = HostStore(job.skeleton, variant.layout), job.hyperparameters
    load_weights(job.files, job.skeleton, store, seed=0, report=ignore)
    optimizer = Optimizer(store, Streams(CPU), seed=0)
    no_cache = DeviceCache(store, [], Streams(CPU), fresh=True)
    losses = {0: _validation_loss(model, store, job.validation)}
    for step in range(1, settings.max_steps + 1):
        chosen = examples_at(step, examples=len(job.training), batch_size=settings.batch_size, seed=0)
        loss = _loss(model, store, [job.training[index] for index in chosen])
        names, weights = zip(*model.named_parameters(), strict=True)
        gradients = torch.autograd.grad(loss, weights)
        for name, gradient in zip(names, gradients, strict=True):
            store.write(name, gradient, "gradient")
        scale = min(1.0, settings.max_grad_norm / torch.nn.utils.get_total_norm(gradients).item())
        optimizer.step(no_cache, {}, settings.learning_rate, settings.weight_decay, scale)
        optimizer.wait()
        if variant.rounds_to_nearest:
            for arrays in store.arrays.values():
                arrays.present["residual"].zero_()
        if step % _VALIDATE_EVERY == 0:
            losses[step] = _validation_loss(model, store, job.validation)
    return {"valid_loss": losses}


@torch.no_grad()
def _validation_loss(model: PreTrainedModel, store: HostStore, examples: Sequence[Example]) -> float:
    return round(_loss(model, store, examples).item(), 4)


def _loss(model: PreTrainedModel, store: HostStore, examples: Sequence[Example]) -> torch.Tensor:
    """Under the bf16 weights, which are those that stream and are exported."""
    for block, arrays in store.arrays.items():
        model.load_state_dict(block.views(arrays.weight), strict=False)
    return -plain_scores(model, [row for example in examples for row in example.rows]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs=2)
    training, validation = (DataFile(path, path.name) for path in parser.parse_args().files)
    spec = JobSpec(
        model=ModelSource(location=MODEL),
        training_file=training,
        validation_file=validation,
        hyperparameters=SETTINGS,
    )
    model, results = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), Results("layouts")
    with tempfile.TemporaryDirectory() as scratch:
        job = prepare_job(spec, torch.bfloat16, Path(scratch), ignore)
        for name, variant in VARIANTS.items():
            results.add(name, fine_tune(job, model, variant))


if __name__ == "__main__":
    main()
