"""Time and peak memory of checking and tokenizing a large training file, in each format.

python benchmarks/data_throughput.py --megabytes 100 1000
python benchmarks/data_throughput.py --megabytes 100 1000 --formats jsonl --model ORG/NAME
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

from megatune_engine.data.layouts import check_layout
from megatune_engine.spec import DataFile

FORMATS = ["jsonl", "json", "jsonl.gz", "csv", "parquet"]


def exchanges(megabytes):
    """Questions and answers cut from Python's own manual, about 1 kB a pair."""
    words = " ".join(topics.values()).split()
    generator = random.Random(0)

    def passage(longest):
        start = generator.randrange(len(words) - longest)
        return " ".join(words[start : start + generator.randint(5, longest)])

    remaining = megabytes * 10**6
    while remaining > 0:
        question, answer = passage(100), passage(220)
        remaining -= len(question) + len(answer)
        yield question, answer


def write_file(path, megabytes):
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


def write_parquet(path, chats):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(list(islice(chats, 200_000)))
    with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
        while len(table):
            writer.write_table(table)
            table = pyarrow.Table.from_pylist(list(islice(chats, 200_000)))


def measure(path, model):
    """CPU seconds, peak resident megabytes of the whole process, and what was done."""
    file = DataFile(path, path.name)
    if model is None:
        start = time.process_time()
        check_layout(file, "supervised", {})
        done = "checked"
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
        done = f"{summary.examples:,} examples, {summary.tokens:,} tokens"
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, done


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_workers=1) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000], help="of text")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--model", help="tokenize for this model; without it, only read and check")
    options = parser.parse_args()
    for extension in options.formats:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"train.{extension}")
                in_fresh_process(write_file, path, megabytes)
                seconds, peak, done = in_fresh_process(measure, path, options.model)
                print(
                    f"{extension:9} {megabytes:5} MB of text, {path.stat().st_size / 1e6:5.0f} MB file: "
                    f"{seconds:7.1f} CPU s, peak {peak:4.0f} MB, {done}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
