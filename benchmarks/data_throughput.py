"""Time and peak memory of checking and tokenizing a large training file, in each format.

python -m benchmarks.data_throughput --megabytes 100 1000
python -m benchmarks.data_throughput --megabytes 100 --formats jsonl --model ORG/NAME

With a model, each file is tokenized on one core, by one process with the tokenizer's own threads, and on all
cores. The model may be a folder that has only the tokenizer's files, and then no network is needed.
"""

import argparse
import csv
import gzip
import hashlib
import json
import os
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from benchmarks.record import Figures, Results, in_fresh_process
from megatune_engine.data.layouts import check_layout
from megatune_engine.spec import DataFile
from megatune_engine.system.machine import usable_cores

FORMATS = ["jsonl", "json", "jsonl.gz", "csv", "parquet"]


def exchanges(megabytes: int) -> Iterator[tuple[str, str]]:
    """Questions and answers cut from Python's own manual, about 1 kB a pair."""
    words = " ".join(topics.values()).split()
    generator = random.Random(0)

    def passage(longest: int) -> str:
        start = generator.randrange(len(words) - longest)
        return " ".join(words[start : start + generator.randint(5, longest)])

    remaining = megabytes * 10**6
    while remaining > 0:
        question, answer = passage(100), passage(220)
        remaining -= len(question) + len(answer)
        yield question, answer


def write_file(path: Path, megabytes: int) -> None:
    pairs = exchanges(megabytes)
    chats = (
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in pairs
    )
    if path.suffix == ".parquet":
        write_parquet(path, chats)
        return
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["question", "answer"])
            csv.writer(file).writerows(pairs)
        elif path.suffix == ".json":  # all on one line, as json.dump writes it
            file.writelines(("," if number else "[") + json.dumps(chat) for number, chat in enumerate(chats))
            file.write("]")
        else:
            file.writelines(json.dumps(chat) + "\n" for chat in chats)


def write_parquet(path: Path, chats: Iterator[dict]) -> None:
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(list(islice(chats, 200_000)))
    with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
        while len(table):
            writer.write_table(table)
            table = pyarrow.Table.from_pylist(list(islice(chats, 200_000)))


def measure_checking(path: Path) -> Figures:
    start = time.process_time()
    check_layout(DataFile(path, path.name), "supervised", {})
    return {
        "file_mb": round(path.stat().st_size / 1e6),
        "cpu_seconds": round(time.process_time() - start, 1),
        "peak_mb": peak_mb(),
    }


def measure_tokenizing(path: Path, model: str, cores: int, threads: bool) -> Figures:
    """`cpu_seconds` and `peak_mb` are this process's alone. It reads the file, so its time bounds the speed."""
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads).lower()
    from transformers import AutoTokenizer

    from megatune_engine.data.rendering import Renderer
    from testkit.tokenized_files import prepare

    renderer = Renderer(AutoTokenizer.from_pretrained(model))
    helpers = HelperMemory()
    start, cpu_start = time.perf_counter(), time.process_time()
    dataset = prepare(
        DataFile(path, path.name),
        method="supervised",
        columns={},
        renderer=renderer,
        max_seq_len=2048,
        folder=path.parent,
        report=lambda _: helpers.sample(),
        cores=cores,
    )
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    times = os.times()
    digest = hashlib.sha256()
    for example in dataset:
        for row in example.rows:
            digest.update(row.tokens.tobytes() + row.trained.tobytes())
    megabytes = path.stat().st_size / 1e6
    return {
        "file_mb": round(megabytes),
        "examples": dataset.summary.examples,
        "tokens": dataset.summary.tokens,
        "rows_sha256": digest.hexdigest(),
        "seconds": round(seconds, 1),
        "mb_per_second": round(megabytes / seconds, 2),
        "cpu_seconds": round(cpu_seconds, 1),
        "peak_mb": peak_mb(),
        "helpers": len(helpers.peaks),
        "helpers_cpu_seconds": round(times.children_user + times.children_system, 1),
        "helper_peak_mb": round(max(helpers.peaks.values(), default=0) / 1e6),
    }


class HelperMemory:
    """Sampled once a second, since the kernel's own peak for a child includes its parent's memory."""

    def __init__(self) -> None:
        self.peaks: dict[int, int] = {}
        self._sampled_at = time.monotonic()

    def sample(self) -> None:
        if time.monotonic() - self._sampled_at < 1:
            return
        self._sampled_at = time.monotonic()
        for child in psutil.Process().children():
            self.peaks[child.pid] = max(self.peaks.get(child.pid, 0), child.memory_info().rss)


def peak_mb() -> int:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)


def compare_cores(path: Path, model: str, title: str, results: Results) -> None:
    ways = {"one core": (1, False), "one process": (1, True), "all cores": (usable_cores(), True)}
    digests = set()
    for way, (cores, threads) in ways.items():
        figures = in_fresh_process(measure_tokenizing, path, model, cores, threads)
        results.add(f"{title}, {way}", figures)
        digests.add(figures["rows_sha256"])
    if len(digests) > 1:
        raise SystemExit(f"{title}: the rows differ with the number of cores.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000], help="of text")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--model", help="tokenize for this model or folder; without it, only read and check")
    options = parser.parse_args()
    results = Results("data-tokenizing" if options.model else "data-checking", ("transformers", "pyarrow"))
    for extension in options.formats:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"train.{extension}")
                in_fresh_process(write_file, path, megabytes)
                title = f"{megabytes} MB of text as {extension}"
                if options.model:
                    compare_cores(path, options.model, title, results)
                else:
                    results.add(title, in_fresh_process(measure_checking, path))


if __name__ == "__main__":
    main()
