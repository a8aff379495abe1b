"""The state from which a job resumes exactly.

state/manifest.json           the format's version, and the size and SHA-256 of every other file
state/progress.json           the training loop's own record
state/tensors*.safetensors    "weight/NAME", "mean/NAME" and "variance/NAME" of every trainable tensor
state/attachments/NAME        files that a method wants back
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatune_engine.checkpoints.shards import PIECE_BYTES, PiecewiseTensor, Shard, split_into_shards
from megatune_engine.errors import CheckpointError, ModelError
from megatune_engine.models.checksums import file_sha256
from megatune_engine.models.json_files import write_json
from megatune_engine.models.tensor_files import StoredTensor, TensorHeader, list_tensors
from megatune_engine.reports import Reporter, SavedFile
from megatune_engine.spec import StateLayout
from megatune_engine.store.host_store import HostStore, array_dtypes
from megatune_engine.store.units import Block
from megatune_engine.system import host_memory
from megatune_engine.system.disk_io import IoTask, ProgressCounter, run_tasks

FORMAT_VERSION = 2  # differs from 1 only in that progress.json has the job's date and fingerprint

_MANIFEST = "manifest.json"
_PROGRESS = "progress.json"
_ATTACHMENTS = "attachments"
_TENSORS = "tensors"


@dataclass(frozen=True)
class ResumableState:
    folder: Path  # of the state
    progress: dict[str, Any]
    attachments: dict[str, Path]
    shards: list[SavedFile]

    def restore(self, store: HostStore, report: Reporter) -> None:
        """Fills in every trainable tensor. Files are summed as they load, so after an error `store` is unusable."""
        wanted = state_headers(store.layouts)
        counter = ProgressCounter(report, "loading", sum(shard.bytes for shard in self.shards))

        def load(shard: SavedFile) -> list[str]:
            tensors = _list_fitting(self.folder, shard, wanted)
            _verify_sum(self.folder, shard, partial(_load_and_sum, tensors, store, counter))
            return list(tensors)

        loaded = run_tasks([IoTask(partial(load, shard), PIECE_BYTES) for shard in self.shards])
        if missing := set(wanted).difference(*loaded):
            raise CheckpointError(f"The checkpoint belongs to another model: it has no {min(missing)}.")


def open_state(folder: Path) -> ResumableState:
    """Checks all but the tensors' sums, which `restore` checks as it reads them."""
    state = folder / "state"
    if not state.is_dir():
        raise CheckpointError(f"Checkpoint {folder.name} holds no optimizer state, so it cannot be resumed.")
    listed = _read_manifest(state)
    shards = [file for file in listed if file.name.startswith(_TENSORS)]
    for file in listed:
        path = state / file.name
        if not path.is_file():
            raise _damaged(state, f"{file.name} is missing")
        if (size := path.stat().st_size) != file.bytes:
            raise _damaged(state, f"{file.name} has {size} bytes, not {file.bytes}")
        if file not in shards:
            _verify_sum(state, file)
    paths = [state / file.name for file in listed]
    attachments = {path.name: path for path in paths if path.parent.name == _ATTACHMENTS}
    return ResumableState(state, json.loads((state / _PROGRESS).read_bytes()), attachments, shards)


def state_headers(layouts: Mapping[Block, StateLayout]) -> dict[str, TensorHeader]:
    """The saved tensors, in the store's dtypes. A bf16 weight and its 16-bit residual are saved as one fp32."""
    headers: dict[str, TensorHeader] = {}
    for block, layout in layouts.items():
        if not block.trainable:
            continue
        dtypes = array_dtypes(block, layout)
        if "residual" in dtypes:
            dtypes["weight"] = torch.float32
        for name, (_, shape) in block.places.items():
            headers |= {f"{part}/{name}": TensorHeader(shape, dtypes[part]) for part in HostStore.state_parts}
    return headers


def state_shards(store: HostStore) -> list[Shard]:
    groups = []
    for key, header in state_headers(store.layouts).items():
        part, _, name = key.partition("/")
        read = partial(store.read_elements, name, part=part)
        groups.append(PiecewiseTensor(key, header, read, is_trained=part == "weight"))
    return split_into_shards(_TENSORS, groups)


def write_records(state: Path, progress: dict[str, Any], attachments: Mapping[str, Path]) -> None:
    write_json(state / _PROGRESS, progress)
    for name, path in attachments.items():
        (state / _ATTACHMENTS).mkdir(exist_ok=True)
        shutil.copyfile(path, state / _ATTACHMENTS / name)


def write_manifest(state: Path, files: Iterable[SavedFile]) -> None:
    write_json(state / _MANIFEST, {"version": FORMAT_VERSION, "files": [asdict(file) for file in files]})


def _read_manifest(state: Path) -> list[SavedFile]:
    try:
        manifest = json.loads((state / _MANIFEST).read_bytes())
        if manifest["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"Checkpoint {state.parent.name} has format version {manifest['version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade MegaTune to resume it."
            )
        files = [SavedFile(**entry) for entry in manifest["files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(state, f"{_MANIFEST} cannot be read") from error
    if not any(file.name == _PROGRESS for file in files):
        raise _damaged(state, f"{_MANIFEST} does not list {_PROGRESS}")
    return files


def _list_fitting(
    state: Path, shard: SavedFile, wanted: Mapping[str, TensorHeader]
) -> dict[str, StoredTensor]:
    try:
        tensors = list_tensors(state / shard.name)
        for key, stored in tensors.items():
            _check_fit(key, stored, wanted.get(key))
    except (ModelError, CheckpointError):
        _verify_sum(state, shard)  # a damaged header can look like another model's
        raise
    return tensors


def _load_and_sum(
    tensors: Mapping[str, StoredTensor], store: HostStore, counter: ProgressCounter, path: Path
) -> str:
    """One pass over a file, through one buffer. A safetensors file is a header and then tensors, with no gaps."""
    digest, buffer = hashlib.sha256(), host_memory.allocate(PIECE_BYTES, torch.uint8)
    header_bytes = path.stat().st_size - sum(stored.bytes for stored in tensors.values())
    with path.open("rb") as file:
        digest.update(file.read(header_bytes))
        counter.advance(header_bytes)
        for key, stored in sorted(tensors.items(), key=lambda entry: entry[1].offset):
            part, _, name = key.partition("/")
            for start in range(0, stored.bytes, PIECE_BYTES):
                piece = buffer[: stored.bytes - start]
                raw = piece.numpy().data
                digest.update(raw[: file.readinto(raw)])
                store.write_elements(name, start // stored.dtype.itemsize, piece.view(stored.dtype), part)
                counter.advance(len(piece))
    return digest.hexdigest()


def _verify_sum(state: Path, file: SavedFile, sum_of: Callable[[Path], str] = file_sha256) -> None:
    try:
        found = sum_of(state / file.name)
    except OSError as error:
        raise _damaged(state, f"{file.name} cannot be read ({error.strerror})") from error
    if found != file.sha256:
        raise _damaged(state, f"{file.name} does not match its SHA-256 sum")


def _check_fit(key: str, stored: StoredTensor, wanted: TensorHeader | None) -> None:
    if wanted is None or stored.shape != wanted.shape:
        raise CheckpointError(f"The checkpoint belongs to another model: its {key} has no place in this one.")
    if stored.dtype.itemsize > wanted.dtype.itemsize:
        raise CheckpointError(
            f"The checkpoint holds {key} more exactly than this job's optimizer_state can.",
            param="optimizer_state",
        )


def _damaged(state: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"Checkpoint {state.parent.name} is damaged: {cause}.")
