"""The engine's speed on one GPU, on random weights in real shapes: `python -m benchmarks.speed TABLE`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.families import families
from benchmarks.record import RESULTS, Results
from benchmarks.rig import ROW, Rig, even_rows
from benchmarks.timeline import profile_step
from megatune_engine.data.examples import Row
from megatune_engine.spec import Lora
from testkit.shapes import shape

LARGE_STEP, SMALL_STEP = 65_536, 16_384


def seven_b(results: Results, layers: int | None) -> None:
    """On the small card, every unit streams and the host updates all of them."""
    rig, small_card = Rig(shape("7b", layers)), 24 * 10**9
    results.add("65,536 tokens in 24 GB", rig.measure_even(LARGE_STEP, gpu_bytes=small_card, timed=2))
    summary, spans = profile_step(lambda: rig.step(even_rows(rig.config, LARGE_STEP)))
    results.add("profile in 24 GB", summary)
    (RESULTS / "7b-timeline.json").write_text(json.dumps(spans) + "\n")

    results.add("65,536 tokens", rig.measure_even(LARGE_STEP))
    results.add("65,536 tokens, ragged", rig.measure(_ragged_steps(rig, 4)))
    results.add("16,384 tokens", rig.measure_even(SMALL_STEP))


def fourteen_b(results: Results, layers: int | None) -> None:
    results.add("65,536 tokens", Rig(shape("14b", layers), "compact").measure_even(LARGE_STEP, timed=2))


def lora(results: Results, layers: int | None) -> None:
    rig = Rig(shape("32b", layers), lora=Lora(rank=16))
    results.add("65,536 tokens", rig.measure_even(LARGE_STEP, timed=2, warm_up=1))


def experts(results: Results, layers: int | None) -> None:
    rig = Rig(shape("30b-a3b", layers or 23), "compact")
    results.add("65,536 tokens", rig.measure_even(LARGE_STEP))
    results.add("profile", profile_step(lambda: rig.step(even_rows(rig.config, LARGE_STEP)))[0])


def _ragged_steps(rig: Rig, count: int) -> list[list[Row]]:
    """Rows with the lengths and the trained shares of real conversations."""
    shapes = iter(json.loads(Path(__file__).with_name("chat_lengths.json").read_text())["rows"] * count)
    draw, steps = np.random.default_rng(0).integers, []
    for _ in range(count):
        rows: list[Row] = []
        while sum(map(len, rows)) < LARGE_STEP - ROW:
            length, trained = next(shapes)
            rows.append(
                Row(draw(0, rig.config.vocab_size, length, np.int32), np.arange(length) >= length - trained)
            )
        steps.append(rows)
    return steps


TABLES: dict[str, Callable[[Results, int | None], None]] = {
    "7b": seven_b,
    "14b": fourteen_b,
    "lora": lora,
    "experts": experts,
    "families": families,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--layers", type=int, help="fewer, for a machine with less memory")
    parser.add_argument(
        "--only", nargs="+", default=(), metavar="RUN", help="of `families`: repeat just these"
    )
    arguments = parser.parse_args()
    results = Results(arguments.table, update=bool(arguments.only), only=arguments.only)
    TABLES[arguments.table](results, arguments.layers)
