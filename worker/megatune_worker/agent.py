"""A worker's loop: take the oldest job, or else a short request, or else wait."""

import logging
import secrets
import shutil
import socket
import threading
from dataclasses import replace

from megatune_core.jobs import inferences, leases, workers
from megatune_core.processes.background import persist, repeat
from megatune_core.processes.logs import log_context
from megatune_core.service import Service
from megatune_core.storage import scratch
from megatune_engine.system.machine import Machine
from megatune_worker.attempt import Attempt
from megatune_worker.responder import Responder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 5  # without a wake-up


class Agent:
    def __init__(self, service: Service, device: str, machine: Machine, trainer: str) -> None:
        self.id = f"worker-{socket.gethostname()}-{secrets.token_hex(3)}"
        self.stopping = threading.Event()
        self._service = service
        self._device = device
        self._machine = machine
        self._trainer = trainer
        self._woken = threading.Event()
        self._responder = Responder(service, self.id, device, self.stopping)
        self._period = min(_SECONDS_BETWEEN_LOOKS, service.settings.lease_seconds / 4)

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self.stopping.set()
        self._woken.set()

    def run(self) -> None:
        log.info("%s is ready, on %s.", self.id, self._machine.gpu_name or "the CPU")
        gone = threading.Event()
        persist("heartbeat", self._beat)
        heartbeat = repeat("heartbeat", self._beat, self._period, gone)
        while not self.stopping.is_set():
            self._woken.clear()
            persist("agent", self._work_while_there_is_any)
            if not self.stopping.is_set():
                self._woken.wait(self._period)
        gone.set()
        heartbeat.join()
        persist("shutdown", self._withdraw)

    def _work_while_there_is_any(self) -> None:
        db, settings = self._service.db, self._service.settings
        scratch.remove_abandoned(settings.scratch_dir)
        while not self.stopping.is_set():
            if lease := leases.claim(db, self.id, settings.lease_seconds):
                with log_context(job_id=lease.job_id):
                    attempt = Attempt(self._service, lease, self.stopping)
                    attempt.run(self._trainer, self._device, make_room=self._responder.unload)
                self._service.doorbell.ring()  # the job may now be another worker's to take
            elif inference := inferences.claim(db, self.id):
                self._responder.answer(inference)
            else:
                self._responder.unload_if_idle()
                return

    def _beat(self) -> None:
        settings = self._service.settings
        machine = replace(self._machine, disk_bytes=shutil.disk_usage(settings.data_dir).free)
        with self._service.db.write() as session:
            workers.announce(session, self.id, self._device, machine, settings.lease_seconds)
        if leases.reap(self._service.db):
            self._service.doorbell.ring()

    def _withdraw(self) -> None:
        self._responder.unload()
        with self._service.db.write() as session:
            workers.withdraw(session, self.id)
