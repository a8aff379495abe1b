"""What a quantized base costs: one real LoRA job under each `lora.base_precision`.

    python -m benchmarks.base_precision TRAIN.jsonl VALID.jsonl

Each adapter is then also put on the model's own weights, as stock peft or a merge would put it.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.record import Figures, Results
from megatune_engine.reports import Metrics, Report, Saved
from megatune_engine.spec import DataFile, Hyperparameters, JobSpec, Lora, ModelSource
from megatune_engine.training import train
from megatune_engine.training.prepare import prepare_job
from testkit.loaded_models import ignore
from testkit.plain_pytorch import plain_scores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = Hyperparameters(max_steps=100, batch_size=2, learning_rate=5e-4, eval_interval=100, eval_samples=0)


def fine_tune(spec: JobSpec, folder: Path) -> Figures:
    reports: list[Report] = []
    train(spec, folder=folder, report=reports.append)
    rows = (each for each in reports if isinstance(each, Metrics) and "valid_loss" in each.values)
    curve = {row.step: round(row.values["valid_loss"], 4) for row in rows}
    adapter = [each for each in reports if isinstance(each, Saved)][-1].folder / "model"
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), adapter
    )
    validation = prepare_job(spec, torch.float32, folder, ignore).validation
    with torch.no_grad():
        loss = -plain_scores(model, [row for example in validation for row in example.rows]).mean()
    return {"valid_loss": curve, "on_the_models_own_weights": round(loss.item(), 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs=2)
    training, validation = (DataFile(path, path.name) for path in parser.parse_args().files)
    results = Results("base-precision")
    for precision in ("bf16", "fp8", "nf4"):
        spec = JobSpec(
            model=ModelSource(location=MODEL),
            training_file=training,
            validation_file=validation,
            hyperparameters=dataclasses.replace(SETTINGS, lora=Lora(base_precision=precision)),
        )
        with tempfile.TemporaryDirectory() as folder:
            results.add(precision, fine_tune(spec, Path(folder)))


if __name__ == "__main__":
    main()
