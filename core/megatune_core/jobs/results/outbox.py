"""Checkpoints that are saved on a worker's disk and not yet published. They outlive the worker's process.

`JOB.ATTEMPT/step-N` is a checkpoint, and `step-N.json` beside it is its manifest. Only the very next attempt may
adopt the folder, since any attempt in between may have rewritten the curves.
"""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from megatune_core.db.tables import Job
from megatune_core.jobs.scheduling.leases import Lease
from megatune_core.jobs.scheduling.lifecycle import TERMINAL
from megatune_core.service import Service
from megatune_core.settings import Settings
from megatune_engine.reports import Metrics, Planned, Samples, Saved
from megatune_engine.system.disk_io import sync_to_disk


@dataclass(frozen=True)
class Manifest:
    """A checkpoint, with the reports before it that the database did not have yet."""

    saved: Saved
    unwritten: tuple[Planned | Metrics | Samples, ...]

    @property
    def path(self) -> Path:
        return self.saved.folder.with_suffix(".json")

    def write(self) -> None:
        if not self.path.exists():
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps(_MANIFEST.dump_python(self, mode="json")))
            sync_to_disk(draft)
            sync_to_disk(draft.rename(self.path), self.path.parent, self.path.parent.parent)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        shutil.rmtree(self.saved.folder, ignore_errors=True)


_MANIFEST = TypeAdapter(Manifest)


class Outbox:
    """One attempt's folder. Open it before the job reports any progress: see `_may_be_published`."""

    def __init__(self, settings: Settings, lease: Lease) -> None:
        self.folder = settings.outbox_dir / f"{lease.job_id}.{lease.attempt}"
        with suppress(FileNotFoundError):
            self.folder.with_suffix(f".{lease.attempt - 1}").rename(self.folder)

    def adopted(self) -> list[Manifest]:
        """What the last attempt left, oldest first."""
        manifests = []
        for path in self.folder.glob("*.json"):
            found = _MANIFEST.validate_python(json.loads(path.read_text()))
            manifests.append(replace(found, saved=replace(found.saved, folder=path.with_suffix(""))))
        # A checkpoint without a manifest, as when that attempt died in between, cannot be published.
        for path in set(self.folder.glob("*/")) - {manifest.saved.folder for manifest in manifests}:
            shutil.rmtree(path, ignore_errors=True)
        return sorted(manifests, key=lambda manifest: manifest.saved.step)

    def add(self, saved: Saved, unwritten: tuple[Planned | Metrics | Samples, ...]) -> Manifest:
        moved = saved.folder.rename(self.folder / saved.folder.name)
        manifest = Manifest(replace(saved, folder=moved), unwritten)
        with suppress(OSError):  # on a full disk. Each try to publish it tries this again
            manifest.write()
        return manifest


def held_jobs(settings: Settings) -> set[str]:
    """The ids of the jobs that have a checkpoint in this machine's outbox."""
    return {manifest.parent.stem for manifest in settings.outbox_dir.glob("*/*.json")}


def remove_stale(service: Service) -> None:
    """Remove the folders that no attempt will publish."""
    for folder in list(service.settings.outbox_dir.glob("*.*")):
        with service.db.read() as session:
            job = session.get(Job, folder.stem)
        if job is None or not _may_be_published(job, attempt=int(folder.suffix[1:])):
            shutil.rmtree(folder, ignore_errors=True)


def _may_be_published(job: Job, attempt: int) -> bool:
    """A folder is published by its own attempt or by the next, which adopts it while its phase is `starting`."""
    is_about_to_be_adopted = job.attempt == attempt + 1 and job.phase == "starting"
    return job.status not in TERMINAL and (job.attempt <= attempt or is_about_to_be_adopted)
