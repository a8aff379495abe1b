"""SHA-256 sums of a model's files, in the form that `sha256sum --check` reads."""

import hashlib
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from megatune_engine.errors import ModelError
from megatune_engine.reports import Reporter, SavedFile
from megatune_engine.system.disk_io import IoTask, ProgressCounter, run_tasks

SUMS_NAME = "SHA256SUMS"
_READ_BYTES = 16 * 2**20


def file_sha256(path: Path, progress: ProgressCounter | None = None) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            digest.update(piece)
            if progress:
                progress.advance(len(piece))
    return digest.hexdigest()


def list_files(folder: Path, known: Sequence[SavedFile]) -> tuple[SavedFile, ...]:
    """Every file with its sum. Those that are `known` are not read again."""
    by_name = {file.name: file for file in known}
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return tuple(
        by_name.get(name) or SavedFile(name, path.stat().st_size, file_sha256(path))
        for name, path in sorted(paths.items())
    )


def write_sums(folder: Path, known: Sequence[SavedFile]) -> tuple[SavedFile, ...]:
    """Writes the folder's SHA256SUMS. Returns every file, that one included. `known` is as for `list_files`."""
    files = list_files(folder, known)
    (folder / SUMS_NAME).write_text("".join(f"{file.sha256}  {file.name}\n" for file in files))
    return list_files(folder, files)


def verify_weights(folder: Path, report: Reporter = lambda _: None) -> None:
    """Checks the weights against the folder's sums, if it has any. Users may edit the other files."""
    sums = _listed_sums(folder)
    paths = [path for path in folder.glob("*.safetensors") if path.name in sums]
    progress = ProgressCounter(report, "loading", sum(path.stat().st_size for path in paths))

    def verify(path: Path) -> None:
        if file_sha256(path, progress) != sums[path.name]:
            raise ModelError(
                f"{path.name} is damaged: it does not match its sum in {SUMS_NAME}.", param="model"
            )

    run_tasks([IoTask(partial(verify, path), _READ_BYTES) for path in paths])


def weight_sums(paths: Sequence[Path], report: Reporter) -> list[str]:
    """The SHA-256 of each file. One is read only if neither its folder's sums nor the hub's cache gives that."""
    known = {path: _listed_sums(path.parent).get(path.name) or _blob_sum(path) for path in paths}
    unknown = [path for path in paths if not known[path]]
    progress = ProgressCounter(report, "loading", sum(path.stat().st_size for path in unknown))
    sums = run_tasks([IoTask(partial(file_sha256, path, progress), _READ_BYTES) for path in unknown])
    known.update(zip(unknown, sums, strict=True))
    return list(known.values())


def _blob_sum(path: Path) -> str:
    """The hub's cache links each file to a blob that is named by its sum."""
    found = path.is_symlink() and re.search(r"\bblobs/([0-9a-f]{64})$", path.readlink().as_posix())
    return found[1] if found else ""


def _listed_sums(folder: Path) -> dict[str, str]:
    if not (folder / SUMS_NAME).is_file():
        return {}
    lines = (line.partition("  ") for line in (folder / SUMS_NAME).read_text(errors="replace").splitlines())
    return {name: expected for expected, _, name in lines}
