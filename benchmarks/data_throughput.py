"""Time and peak memory of checking and tokenizing a large training file, in each format.

python -m benchmarks.data_throughput --megabytes 100 1000
python -m benchmarks.data_throughput --megabytes 100 1000 --formats jsonl --model ORG/NAME
"""

import argparse
import csv
import gzip
import json
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.record import Figures, Results, in_fresh_process
from megatune_engine.data.layouts import check_layout
from megatune_engine.spec import DataFile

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


def measure(path: Path, model: str | None) -> Figures:
    """The peak is the whole process's."""
    file = DataFile(path, path.name)
    if model is None:
        start = time.process_time()
        check_layout(file, "supervised", {})
        counts = {}
    else:
        from transformers import AutoTokenizer

        from megatune_engine.data.dataset import prepare
        from megatune_engine.data.rendering import Renderer

        renderer = Renderer(AutoTokenizer.from_pretrained(model))
        start = time.process_time()
        summary = prepare(
            file,
            method="supervised",
            columns={},
            renderer=renderer,
            max_seq_len=2048,
            folder=path.parent,
            report=lambda _: None,
        ).summary
        counts = {"examples": summary.examples, "tokens": summary.tokens}
    return counts | {
        "file_mb": round(path.stat().st_size / 1e6),
        "cpu_seconds": round(time.process_time() - start, 1),
        "peak_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000], help="of text")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--model", help="tokenize for this model; without it, only read and check")
    options = parser.parse_args()
    results = Results("data-tokenizing" if options.model else "data-checking", ("transformers", "pyarrow"))
    for extension in options.formats:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"train.{extension}")
                in_fresh_process(write_file, path, megabytes)
                figures = in_fresh_process(measure, path, options.model)
            results.add(f"{megabytes} MB of text as {extension}", figures)


if __name__ == "__main__":
    main()
