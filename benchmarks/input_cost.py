"""CPU time and peak memory of the costliest kinds of input, at one size and at ten times that size.

python -m benchmarks.input_cost
python -m benchmarks.input_cost --only "CSV columns" "Parquet rows"

The conversations need the tokenizer of SmolLM2-135M-Instruct, and TRL for its copy of Qwen3's chat template.
"""

import argparse
import json
import os
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from benchmarks.record import Figures, Results, in_fresh_process
from megatune_engine.data.layouts import check_layout
from megatune_engine.errors import EngineError
from megatune_engine.graders import check_grader_size, parse_grader, run_grader
from megatune_engine.spec import DataFile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The quick brown fox jumps over the lazy dog. "
RUNS = 3
REPLY, REFERENCE = SENTENCE * 20, SENTENCE[::-1] * 20

Work = Callable[[], str]
"""What is timed. It says what came of the input."""


def similarity(metric: str, variables: int) -> dict[str, Any]:
    return {
        "type": "text_similarity",
        "evaluation_metric": metric,
        "input": "{{sample.output_text}}" * (variables // 2),
        "reference": "{{item.answer}}" * (variables // 2),
    }


def multi(parts: int, formula: str = "a") -> dict[str, Any]:
    names = ["a", *(f"part{number}" for number in range(1, parts))]
    graders = dict.fromkeys(names, similarity("fuzzy_match", 2))
    return {"type": "multi", "graders": graders, "calculate_output": formula}


def grading(config: dict[str, Any], replies: int = 1) -> Work:
    """Several `replies` are for a grader that is too quick to time on one."""
    warm_up = parse_grader(similarity(config.get("evaluation_metric", "fuzzy_match"), 2), allow_python=False)
    run_grader(warm_up, {"answer": REFERENCE}, REPLY, models={})  # so that importing the metric is not timed

    def work() -> str:
        check_grader_size(config)
        grader = parse_grader(config, allow_python=False)
        for _ in range(replies):
            if error := run_grader(grader, {"answer": REFERENCE}, REPLY, models={}).error:
                return f"refused: {error}"
        return "graded"

    return work


def conversation(messages: int, folder: Path, template: str | None = None, max_seq_len: int = 2048) -> Work:
    from transformers import AutoTokenizer

    from megatune_engine.data.rendering import Renderer
    from testkit.tokenized_files import prepare

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if template:
        tokenizer.chat_template = (resources.files("trl") / f"chat_templates/{template}.jinja").read_text()
    roles = ["user", "assistant"] * (messages // 2)
    chat = [{"role": role, "content": f"{number}. {SENTENCE}"} for number, role in enumerate(roles)]
    path = folder / "train.jsonl"
    path.write_text(json.dumps({"messages": chat}))
    renderer = Renderer(tokenizer)

    def work() -> str:
        dataset = prepare(
            DataFile(path, path.name),
            method="supervised",
            columns={},
            renderer=renderer,
            max_seq_len=max_seq_len,
            folder=folder,
            report=lambda _: None,
        )
        return f"{dataset.summary.tokens} tokens, {dataset.summary.trained_tokens} trained"

    return work


def write_long_row(strings: int, path: Path) -> None:
    import pyarrow.parquet

    texts = pyarrow.DictionaryArray.from_arrays([0] * strings, ["a" * 10**6])
    table = pyarrow.table({"text": pyarrow.ListArray.from_arrays([0, strings], texts)})
    pyarrow.parquet.write_table(table, path, compression="zstd")


def write_rows(rows: int, path: Path) -> None:
    import pyarrow.parquet

    table = pyarrow.table({"prompt": [f"{number}?" for number in range(rows)], "completion": [REPLY] * rows})
    pyarrow.parquet.write_table(table, path)


def parquet(write: Callable[[int, Path], None], size: int, folder: Path) -> Work:
    path = folder / "train.parquet"
    in_fresh_process(write, size, path)
    return checking(path)


def csv_table(folder: Path, *, columns: int, rows: int, cells: int) -> Work:
    header = ["prompt", "completion", *(f"column{number}" for number in range(columns - 2))]
    row = ["a"] * cells
    path = folder / "train.csv"
    path.write_text(",".join(header) + "\n" + (",".join(row) + "\n") * rows)
    return checking(path)


def full_csv(columns: int, folder: Path) -> Work:
    return csv_table(folder, columns=columns, rows=100, cells=columns)


def sparse_csv(columns: int, folder: Path) -> Work:
    """Short rows under a wide header, so that the file grows tenfold while rows times columns grows a hundredfold."""
    return csv_table(folder, columns=columns, rows=3 * columns, cells=2)


def checking(path: Path) -> Work:
    def work() -> str:
        check_layout(DataFile(path, path.name), "supervised", {})
        return "accepted"

    return work


# Each has its smaller size, and a function of a size and a folder.
CASES: dict[str, tuple[int, Callable[[int, Path], Work]]] = {
    "conversation messages": (200, conversation),
    "conversation messages with Qwen3's template": (200, partial(conversation, template="qwen3")),
    "conversation messages with Qwen3's template and long sequences": (
        200,
        partial(conversation, template="qwen3", max_seq_len=32_768),
    ),
    "Parquet rows": (10_000, partial(parquet, write_rows)),
    "Parquet strings in one row": (1, partial(parquet, write_long_row)),
    "CSV columns": (1_600, full_csv),
    "CSV columns and short rows": (1_600, sparse_csv),
    "rouge_2 variables": (100, lambda size, _: grading(similarity("rouge_2", size))),
    "fuzzy_match variables": (20, lambda size, _: grading(similarity("fuzzy_match", size))),
    "multi parts": (10, lambda size, _: grading(multi(size), replies=100)),
    "formula operators": (9, lambda size, _: grading(multi(1, "a" + "+a" * size), replies=1_000)),
    # These are refused, at the larger size or at both.
    "Parquet strings past the limit": (80, partial(parquet, write_long_row)),
    "CSV columns past the limit": (16_000, sparse_csv),
    "fuzzy_match variables past the limit": (80, lambda size, _: grading(similarity("fuzzy_match", size))),
    "multi parts past the limit": (200, lambda size, _: grading(multi(size))),
    "formula operators that are not allowed": (99, lambda size, _: grading(multi(1, "a" + "|a" * size))),
}


def measure(case: str, size: int) -> Figures:
    """Time and memory include those of the process that decodes Parquet."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        work = CASES[case][1](size, Path(folder))
        start = cpu_seconds()
        try:
            outcome = work()
        except EngineError as error:
            outcome = f"refused: {error}"
        seconds = cpu_seconds() - start
    peak_bytes = 1024 * sum(usage.ru_maxrss for usage in usages())
    return {"cpu_seconds": round(seconds, 3), "peak_mb": round(peak_bytes / 1e6), "outcome": outcome}


def usages() -> list[resource.struct_rusage]:
    return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]


def cpu_seconds() -> float:
    return sum(usage.ru_utime + usage.ru_stime for usage in usages())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    results = Results("input-cost", ("transformers", "pyarrow", "rapidfuzz"), update=True)
    for case in parser.parse_args().only:
        smaller, _ = CASES[case]
        for size in (smaller, 10 * smaller):
            runs = [in_fresh_process(measure, case, size) for _ in range(RUNS)]
            results.add(f"{case}, {size}", min(runs, key=lambda run: run["cpu_seconds"]))


if __name__ == "__main__":
    main()
