"""Small whole jobs, run in this process."""

import json
from dataclasses import dataclass, field

from safetensors.torch import load_file

from megatune_engine.reports import Message, Metrics, Saved
from megatune_engine.spec import DataFile, Hyperparameters, JobSpec, ModelSource
from megatune_engine.training import train


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return DataFile(path, path.name)


def sums(count, start=0):
    """Conversations of differing lengths."""
    return [
        {
            "messages": [
                {"role": "user", "content": f"{n}+{n}?"},
                {"role": "assistant", "content": f"{2 * n}{'!' * (n % 4)}"},
            ]
        }
        for n in range(start, start + count)
    ]


def supervised_spec(model_folder, folder, **hyperparameters):
    return JobSpec(
        model=ModelSource(location=str(model_folder)),
        training_file=write_jsonl(folder / "train.jsonl", sums(10)),
        validation_file=write_jsonl(folder / "valid.jsonl", sums(3, start=10)),
        hyperparameters=Hyperparameters(**{"batch_size": 4, "eval_samples": 0} | hyperparameters),
    )


@dataclass
class Run:
    reports: list = field(default_factory=list)
    finished: bool = False

    def of(self, kind):
        return [report for report in self.reports if isinstance(report, kind)]

    def curve(self, name):
        return {row.step: row.values[name] for row in self.of(Metrics) if name in row.values}

    @property
    def warnings(self):
        return [message.text for message in self.of(Message) if message.level == "warn"]

    @property
    def last_checkpoint(self):
        return self.of(Saved)[-1].folder

    def weights(self):
        shards = (self.last_checkpoint / "model").glob("*.safetensors")
        return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def run_job(spec, folder, *, stop_after=None, device="cpu", **options):
    run = Run()
    run.finished = train(
        spec,
        folder=folder,
        report=run.reports.append,
        device=device,
        should_stop=lambda: run.of(Metrics)[-1].step == stop_after,
        **options,
    )
    return run
