"""Strikes a cluster with seeded faults while it trains, then checks that every job came through whole."""

import random
import re
import time
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil

from megatune_core.jobs.scheduling.lifecycle import CRASH_CAP
from megatune_worker.app import TRAINER
from testkit.client import FINISHED, JOBS, chat_rows
from testkit.disks import CannotMountError, mounted
from testkit.processes import Process, is_alive, wait_until
from testkit.servers import run_postgresql, run_redis
from testkit.service import TOY_TRAINER, run_service
from tests.faults.faults import FAULTS, LEASE_RAN_OUT
from tests.faults.full_disks import DISK_FAULTS

_PAIRS = [{"prompt": f"Say {n}.", "chosen": f"{n}!", "rejected": "No."} for n in range(6)]
_SCHEDULE = {"max_steps": 30, "batch_size": 2, "checkpoint_interval": 3, "learning_rate": 1e-3}
_RECIPES = [
    (chat_rows(7), {"type": "supervised", "supervised": {"hyperparameters": _SCHEDULE}}),
    (_PAIRS, {"type": "dpo", "dpo": {"hyperparameters": _SCHEDULE | {"lora": {"rank": 2}}}}),
]
_FAILURES_THAT_FAULTS_CAUSE = f"ran out of memory|[Nn]o (room|space)|is free|{CRASH_CAP} crashes"


@dataclass
class Target:
    job_id: str
    name: str
    trainer: psutil.Process
    worker: Process
    last_event: int


class Campaign:
    def __init__(self, service, postgresql, redis, notes, model, seed, disks):
        self.service, self.postgresql, self.redis, self.notes = service, postgresql, redis, notes
        self.random = random.Random(seed)
        self.struck = Counter()
        self.resumed = 0
        self.jobs = {}  # ids, to their file's name and their recipe
        self.model = model
        self.greedy_client = service.new_project()
        self.data_disk, self.storage_disk = disks or (None, None)
        self.faults = FAULTS + DISK_FAULTS if disks else FAULTS
        self._spared = []  # the targets of faults that may lose no step
        self._processes = set()

    def run(self, count, log=lambda line: None):
        unbroken = [self.submit() for _ in _RECIPES]
        self._finish_all()
        expected = [self.service.outcome(job_id) for job_id in unbroken]
        assert all("attempt 2" not in self.service.messages(job_id) for job_id in unbroken)

        deck = []
        while self.struck.total() < count:
            deck = deck or self.random.sample(self.faults, len(self.faults))
            if self._strike(deck[-1]):
                self.struck[deck[-1].__name__] += 1
                log(f"{self.struck.total():3} {deck.pop().__name__}")
        self._finish_all()

        for job_id, (_, recipe) in self.jobs.items():
            assert self.service.outcome(job_id) == expected[recipe], self.service.messages(job_id)
        assert not [target for target in self._spared if self._has_lost_a_step(target)]
        assert not list(self.notes.glob("*.twice")), "a job ran twice at once"
        wait_until(lambda: not self._orphans(), self._orphans, seconds=30)
        wait_until(lambda: not self._litter(), self._litter, seconds=60, pause=0.5)

    def submit(self):
        name, recipe = f"job{len(self.jobs)}.jsonl", len(self.jobs) % len(_RECIPES)
        rows, method = _RECIPES[recipe]
        body = {
            "model": self.model,
            "training_file": self.service.upload(rows, name)["id"],
            "method": method,
        }
        job_id = self.service.post(JOBS, body | {"seed": recipe})["id"]
        self.jobs[job_id] = name, recipe
        return job_id

    def has_changed(self, target):
        return self._changes(target.job_id)[0][0] > target.last_event

    def has_ended(self, target):
        return self.service.job(target.job_id)["status"] in FINISHED

    def ending_of(self, target):
        """What the job's events say about the end of the attempt that was struck."""
        later = wait_until(
            lambda: [e for n, e in self._changes(target.job_id) if n > target.last_event], "an ending"
        )
        return later[-1]["message"]

    def _strike(self, fault):
        """Returns False if the attempt ended by itself first. A loaded machine can also cost it its lease."""
        target = wait_until(self._aim, "a job to be training", seconds=600, pause=0.2)
        time.sleep(self.random.uniform(0, 1))
        self._processes.update(each for worker in self.service.workers for each in worker.descendants())
        if (cause := fault(self, target)) is None:
            return True
        ending = self.ending_of(target)
        assert re.search(f"{cause}|succeeded|{LEASE_RAN_OUT}", ending), f"{fault.__name__}: {ending}"
        if (has_struck := bool(re.search(cause, ending))) and hasattr(fault, "loses_no_step"):
            self._spared.append(target)
        return has_struck

    def _has_lost_a_step(self, target):
        lines = (self.notes / target.name).with_suffix(".steps").read_text().splitlines()
        trained = [tuple(map(int, line.split())) for line in lines]
        last = max(index for index, (pid, _) in enumerate(trained) if pid == target.trainer.pid)
        return any(step <= trained[last][1] for _, step in trained[last + 1 :])

    def _aim(self):
        unfinished = self._unfinished()
        if len(unfinished) < len(self.service.workers):
            self.submit()
        for job in self.random.sample(unfinished, len(unfinished)):
            name = self.jobs[job["id"]][0]
            last_event, change = self._changes(job["id"])[0]
            for note in self.notes.glob(name.replace("jsonl", "*.training")):
                with suppress(psutil.NoSuchProcess, StopIteration):
                    trainer = psutil.Process(int(note.suffixes[0][1:]))
                    main_pid = psutil.Process(trainer.ppid()).ppid()  # its parent is the pool process
                    worker = next(each for each in self.service.workers if each.pid == main_pid)
                    if change["data"]["status"] == "running" and is_alive(trainer):
                        return Target(job["id"], name, trainer, worker, last_event)
        return None

    def _changes(self, job_id):
        """Events that changed the job's status, newest first, each with its number."""
        events = self.service.get(f"{JOBS}/{job_id}/events", type="message", limit=1000)["data"]
        return [(int(each["id"].partition("-")[2]), each) for each in events if "status" in each["data"]]

    def _unfinished(self):
        """Resumes failed jobs as their user would, but only if a fault explains the failure."""
        jobs = self.service.get(JOBS, limit=1000)["data"]
        assert {job["id"] for job in jobs} == set(self.jobs)
        for job in jobs:
            if job["status"] == "failed":
                assert re.search(_FAILURES_THAT_FAULTS_CAUSE, job["error"]["message"]), job["error"]
                self.service.post(f"{JOBS}/{job['id']}/resume")
                self.resumed += 1
        return [job for job in jobs if job["status"] != "succeeded"]

    def _finish_all(self):
        wait_until(lambda: not self._unfinished(), self._unfinished, seconds=1200, pause=0.5)

    def _orphans(self):
        """Of all that workers have started, only the pool process of each running worker may still be alive."""
        pools = {worker.child() for worker in self.service.workers}
        return [process for process in self._processes - pools if is_alive(process)]

    def _litter(self):
        """Scratch and outbox folders, and stored checkpoints that no job lists."""
        data = self.service.settings.data_dir
        stored = Counter(folder.parent.name for folder in data.glob("storage/jobs/*/*"))
        extra = [job_id for job_id in self.jobs if stored[job_id] != len(self.service.checkpoints(job_id))]
        return [*data.glob("scratch/work-*"), *data.glob("scratch/outbox/*"), *extra]


@contextmanager
def start_campaign(folder, seed, *, lease_seconds, models_dir=None):
    """With `models_dir`, the engine trains its model `tiny`. Without, the toy trainer runs."""
    (notes := folder / "notes").mkdir()
    environment = {
        "HF_HUB_OFFLINE": "1",
        "WITNESS_FOLDER": str(notes),
        "WITNESS_TRAINER": TRAINER if models_dir else TOY_TRAINER,
    }
    with run_postgresql() as postgresql, run_redis(folder) as redis, ExitStack() as mounts:
        try:
            disks = [mounts.enter_context(mounted(folder / name)) for name in ("data", "data/storage")]
        except CannotMountError as error:
            disks = []
            warnings.warn(f"No disk will be filled, as {error}", stacklevel=1)
        settings = {
            "database_url": postgresql.new_database(),
            "broker_url": redis.url,
            "models_dir": models_dir,
        }
        with run_service(
            folder,
            toy=not models_dir,
            fresh_children=True,
            workers=0,
            environment=environment,
            lease_seconds=lease_seconds,
            **settings,
        ) as service:
            for number in range(2):
                counter = folder / f"oom-{number}"
                setup = (
                    f"import pathlib, megatune_worker.oom as oom; oom.COUNTERS = [pathlib.Path('{counter}')]"
                )
                service.add_worker(
                    "tests.faults.witness:train", setup, in_terminal=True
                ).oom_counter = counter
            yield Campaign(service, postgresql, redis, notes, "tiny" if models_dir else "toy", seed, disks)
