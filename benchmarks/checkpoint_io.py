"""Loading, saving and restoring a model, as a share of the disk's measured bandwidth, and the memory it takes.

python -m benchmarks.checkpoint_io --folder /path/on/the/disk
python -m benchmarks.checkpoint_io --layers 4 --vocabulary 32000

The default is Qwen2.5-3B's shape, which needs 54 GB of disk and 46 GB of memory. Files are dropped from the page
cache before they are read.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, starmap
from pathlib import Path

import psutil
import torch
from transformers import Qwen2Config

from benchmarks.disk import disk_bandwidth, faster
from benchmarks.record import Figures, Results
from megatune_engine.checkpoints.loading import load_weights
from megatune_engine.checkpoints.shards import TensorGroup, split_into_shards
from megatune_engine.checkpoints.state import open_state
from megatune_engine.models.hub import INDEX_NAME, locate
from megatune_engine.models.json_files import write_json
from megatune_engine.models.skeleton import build_skeleton
from megatune_engine.models.tensor_files import TensorHeader
from megatune_engine.spec import ModelSource
from megatune_engine.store.host_store import HostStore
from megatune_engine.system.disk_io import ProgressCounter, run_tasks
from testkit.loaded_models import Loaded, ignore
from testkit.tiny_models import tiny_tokenizer


def random_tensor(shape: torch.Size) -> torch.Tensor:
    """Incompressible, and quicker to make than one drawn whole."""
    return torch.randn(shape[-1]).bfloat16().expand(shape) * torch.randn(*shape[:-1], 1).bfloat16()


def write_source(folder: Path, config: Qwen2Config) -> None:
    config.save_pretrained(folder)
    groups = [
        TensorGroup.of_one(
            name, TensorHeader(spec.shape, spec.dtype), lambda shape=spec.shape: random_tensor(shape)
        )
        for name, spec in build_skeleton(config, torch.bfloat16).tensors.items()
    ]
    shards = split_into_shards("model", groups)
    run_tasks([shard.writing(folder, ProgressCounter(ignore, "saving", 0)) for shard in shards])
    write_json(
        folder / INDEX_NAME, {"weight_map": {key: shard.name for shard in shards for key in shard.headers}}
    )


def fill_with_noise(store: HostStore) -> None:
    """So that it is resident and incompressible, as after training. Drawing every value would take minutes."""
    noise = torch.empty(2**25, dtype=torch.int16).random_()
    for arrays in store.arrays.values():
        for array in arrays.present.values():
            for piece in array.view(torch.int16).split(len(noise)):
                piece.copy_(noise[: len(piece)])


def drop_from_cache(folder: Path) -> int:
    """Drops the folder's files from the page cache, and returns their size."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in paths)


@contextmanager
def measured() -> Iterator[Figures]:
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    row, start, cpu_start = {}, time.perf_counter(), time.process_time()
    yield row
    done.set()
    row |= {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "extra_gb": (max(resident) - resident[0]) / 1e9,
    }


def measure(folder: Path, config: Qwen2Config) -> dict[str, Figures]:
    write_source(source := folder / "source", config)
    files = locate(ModelSource(location=str(source)))
    skeleton = build_skeleton(files.config, torch.bfloat16)
    store, step = HostStore(skeleton), folder / "step"
    fill_with_noise(store)
    store.read(next(iter(skeleton.tensors)))  # compiles

    sizes, probes = {"load": drop_from_cache(source)}, [disk_bandwidth(folder)]
    with measured() as load:
        load_weights(files, skeleton, store, seed=0, report=ignore)
    probes.append(disk_bandwidth(folder))
    with measured() as save:
        Loaded(files, skeleton, store).save(step, progress={}, tokenizer=tiny_tokenizer())
    sizes |= {"save": drop_from_cache(step), "restore": drop_from_cache(step / "state")}
    probes.append(disk_bandwidth(folder))
    with measured() as restore:
        open_state(step).restore(store, ignore)
    probes.append(disk_bandwidth(folder))

    rows = {"load": load, "save": save, "restore": restore}
    for (name, row), disk in zip(rows.items(), starmap(faster, pairwise(probes)), strict=True):
        rate = sizes[name] / row["seconds"]
        row |= {"gb": sizes[name] / 1e9, "gb_a_second": rate / 1e9}
        row["share_of_disk"] = rate / (disk.written if name == "save" else disk.read)
    rounded = {name: {key: round(value, 2) for key, value in row.items()} for name, row in rows.items()}
    probed = {"gb_a_second": [probe.in_gb for probe in probes]}
    return {"model": {"parameters": skeleton.parameters}, **rounded, "disk": probed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    options = parser.parse_args()
    config = Qwen2Config(
        vocab_size=options.vocabulary,
        hidden_size=2048,
        intermediate_size=11008,
        num_hidden_layers=options.layers,
        num_attention_heads=16,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    results = Results("checkpoint-io")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for name, figures in measure(Path(folder).resolve(), config).items():
            results.add(name, figures)


if __name__ == "__main__":
    main()
