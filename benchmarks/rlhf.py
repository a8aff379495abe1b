"""The speed of DPO and GRPO on one GPU, on random weights: `python -m benchmarks.rlhf`.

`--shape tiny` tries it on a CPU. A figure that fails is recorded as such, and the others go on.
"""

import argparse
import dataclasses
import math
import statistics
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from benchmarks.record import Figures, Results
from benchmarks.rig import ROW, Rig, host_figures, time_steps, timed
from megatune_engine.data.examples import Example, Row
from megatune_engine.data.rendering import Renderer
from megatune_engine.methods.dpo import dpo_objective, pair_sums
from megatune_engine.methods.reinforcement import Reinforcement
from megatune_engine.planning.hyperparameters import resolve
from megatune_engine.planning.job import PreparedJob
from megatune_engine.reports import Message, Report
from megatune_engine.spec import DataFile, Hyperparameters, JobSpec, ModelSource
from testkit.shapes import shape, training_flops

UPDATE = {"learning_rate": 1e-6, "max_grad_norm": 1.0}
WARM_UP = 2  # steps. The second waits for the first update, which compiles its kernels
SUPERVISED_STEPS, GRPO_STEPS = 2, 3
GRADER = {
    "type": "text_similarity",
    "evaluation_metric": "cosine",
    "input": "{{sample.output_text}}",
    "reference": "{{item.words}}",
}


@dataclasses.dataclass(frozen=True)
class Sizes:
    pairs: int = 21  # of rows from ROW / 2 to ROW tokens: about 65,000 in a step
    longest_row: int = ROW
    prompts: int = 16  # of 64 to 192 tokens
    group: int = 8
    reply: int = 256


TINY = Sizes(pairs=2, longest_row=64, prompts=2, group=2, reply=8)


class Bench:
    def __init__(self, name: str) -> None:
        self.sizes = TINY if name == "tiny" else Sizes()
        self.rig = Rig(shape(name, 12 if name == "tiny" else None))
        self.engine = self.rig.engine
        self.messages: list[str] = []
        self.draw = np.random.default_rng(0).integers
        self.prompts = [self._row(self.draw(64, 193), 0) for _ in range(self.sizes.prompts)]
        # Half of each row is prompt.
        lengths = self.draw(
            self.sizes.longest_row // 2,
            self.sizes.longest_row + 1,
            (WARM_UP + SUPERVISED_STEPS, 2 * self.sizes.pairs),
        )
        self.steps = [[self._row(length, length // 2) for length in step] for step in lengths]
        # One plan serves every figure. It caches no units on the GPU, as generation could not let them stay.
        self.rig.prepare(max(sum(map(len, rows)) for rows in self.steps), cache=False)

    def supervised(self) -> Figures:
        return self.rig.measure(self.steps, WARM_UP)

    def dpo(self) -> Figures:
        """On the same rows as `supervised`, under the same plan."""
        scored = [timed(lambda rows=rows: pair_sums(self.engine.score(rows), rows)) for rows in self.steps]
        references, losses = iter(sums for sums, _ in scored), []

        def step(rows: list[Row]) -> None:
            losses.append(self.engine.step(rows, dpo_objective(rows, next(references), 0.1), **UPDATE).loss)

        figures = time_steps(step, self.rig.skeleton, self.steps, WARM_UP)
        reference_seconds = [round(seconds, 3) for _, seconds in scored[WARM_UP:]]
        # The reference is a forward pass, which is a third of a step's useful work.
        flops = sum(training_flops(self.rig.skeleton, rows) for rows in self.steps[WARM_UP:]) * 4 / 3
        return figures | {
            "reference_seconds": reference_seconds,
            "tflops_with_reference": round(
                flops / sum(figures["step_seconds"] + reference_seconds) / 1e12, 1
            ),
            "first_loss_minus_ln_2": losses[0] - math.log(2),
        }

    def grpo(self, beta: float) -> Figures:
        """The method's own steps, back to back, so that each one's rollouts wait for the last one's update."""
        method = Reinforcement(self._job(beta), self.engine, self._note, {})
        sampling, training = [], []
        for step in range(WARM_UP + GRPO_STEPS):
            batch, seconds = timed(lambda step=step: method.make_batch(step + 1, range(self.sizes.prompts)))
            sampling.append(round(seconds, 2))
            result, seconds = timed(
                lambda batch=batch: self.engine.step(batch.rows, batch.objective, **UPDATE)
            )
            training.append(round(seconds, 2))
        steps = np.add(sampling, training)
        return {
            "generated_tokens": len(result.scores),
            "generated_tokens_per_second": round(GRPO_STEPS * len(result.scores) / steps[WARM_UP:].sum()),
            "mean_prompt_tokens": statistics.mean(map(len, self.prompts)),
            "seconds": {
                "update, generation, grading and reference": sampling[WARM_UP:],
                "training": training[WARM_UP:],
            },
            "warm_up_seconds": steps[:WARM_UP].round(1).tolist(),
            "plan": dataclasses.asdict(self.engine.plan),
            "grad_norm": result.grad_norm,
            "curves": batch.metrics(result.scores),
        }

    def _job(self, beta: float) -> PreparedJob:
        """A job on random prompts, whose words are the numbers of their tokens."""
        vocabulary = {str(token): token for token in range(self.rig.config.vocab_size)}
        words = Tokenizer(models.WordLevel(vocabulary | {"</s>": len(vocabulary)}, "0"))
        # The model cannot write this end token, so every reply has its full length.
        renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>"))
        item = {"words": " ".join(list(vocabulary)[:: max(2, len(vocabulary) // 2000)])}
        asked = Hyperparameters(
            batch_size=self.sizes.prompts,
            group_size=self.sizes.group,
            max_new_tokens=self.sizes.reply,
            beta=beta,
        )
        nowhere = Path(tempfile.gettempdir())
        return PreparedJob(
            spec=JobSpec(
                model=ModelSource(location="random"),
                training_file=DataFile(nowhere, "random"),
                method="reinforcement",
                grader=GRADER,
            ),
            hyperparameters=resolve(
                asked, "reinforcement", examples=10**6, parameters=self.rig.skeleton.parameters
            ),
            files=None,
            skeleton=self.rig.skeleton,
            renderer=renderer,
            training=[Example((row,), item) for row in self.prompts],
            validation=None,
            scratch=nowhere,
        )

    def _row(self, length: int, trained: int) -> Row:
        return Row(
            self.draw(1, self.rig.config.vocab_size, length, np.int32), np.arange(length) >= length - trained
        )

    def _note(self, report: Report) -> None:
        if isinstance(report, Message):
            self.messages.append(report.text)


FIGURES: dict[str, Callable[[Bench], Figures]] = {
    "supervised": Bench.supervised,
    "dpo": Bench.dpo,
    "grpo": lambda bench: bench.grpo(beta=0),
    "grpo_with_reference": lambda bench: bench.grpo(beta=0.02),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="7b")
    parser.add_argument("--only", nargs="+", choices=FIGURES, help="keeps the other figures")
    options = parser.parse_args()
    host = host_figures()
    results, bench = Results(f"rlhf-{options.shape}", update=bool(options.only)), Bench(options.shape)
    for name in options.only or FIGURES:
        try:
            figures, seconds = timed(lambda name=name: FIGURES[name](bench))
            figures["wall_seconds"] = round(seconds)
        except Exception as error:
            traceback.print_exc()
            figures = {"failed": repr(error)[:500]}
        results.add(name, figures | {"host": host, "messages": bench.messages})
        bench.messages = []


if __name__ == "__main__":
    main()
