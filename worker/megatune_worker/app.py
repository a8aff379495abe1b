"""A worker's main process: Celery's consumer, the heartbeat and the database poller.

The tasks run in one pool process that is forked from it. Neither process outlives the other.
"""

import logging
import multiprocessing
import os
import secrets
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from celery import signals
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer

from megatune_core.errors import ServiceError
from megatune_core.jobs.scheduling import leases, workers
from megatune_core.processes import work
from megatune_core.processes.background import log_errors, repeat
from megatune_core.processes.children import ChildError
from megatune_core.processes.forks import Requester
from megatune_core.processes.hang_up import on_hang_up
from megatune_core.processes.logs import configure_logging
from megatune_core.service import Service
from megatune_core.settings import load_settings
from megatune_core.task_queue import JOB_QUEUE, celery_app
from megatune_engine.system.machine import Machine
from megatune_worker import poller
from megatune_worker.tasks import Tasks

log = logging.getLogger(__name__)

TRAINER = "megatune_engine.training:train"

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(device: str = "auto", trainer: str = TRAINER) -> None:
    """Work until SIGTERM, SIGINT or SIGHUP, which checkpoints and requeues the job.

    A second SIGTERM or SIGINT ends it at once. SIGHUP never does, however often it comes.
    """
    configure_logging()
    signals.setup_logging.connect(lambda **_: None, weak=False)  # a receiver keeps Celery from replacing ours
    service = Service(load_settings())
    worker = CeleryWorker(service, device, _detect(service, device), trainer)
    for number in _STOP_SIGNALS:
        signal.signal(number, worker.on_stop_signal)
    with on_hang_up(worker.stop_gracefully):
        worker.start()
    sys.exit(worker.exitcode)


def _detect(service: Service, device: str) -> Machine:
    """Measure the hardware in a child process, so that this one never imports torch."""
    nobody = Requester("", lambda: None)
    try:
        machine: Machine = service.forks.call(work.DETECTION, nobody, device, service.settings.scratch_dir)
    except ChildError as error:
        raise ServiceError(f"Cannot use the device {device!r}: {error}") from None
    finally:
        service.forks.close()
    if machine.gpu_problem:
        log.warning("This worker trains on the CPU. %s", machine.gpu_problem)
    return machine


class CeleryWorker(WorkController):
    def __init__(self, service: Service, device: str, machine: Machine, trainer: str) -> None:
        self._id = f"worker-{socket.gethostname()}-{secrets.token_hex(3)}"
        self._service = service
        self._device = device
        self._machine = machine
        # The pool process inherits it. Only poll it: `set` would hang on a waiter that was interrupted.
        self._stopping = multiprocessing.Event()
        self._stopped = threading.Event()
        app = celery_app(service.settings)
        app.set_default()
        Tasks(service.settings, self._id, device, trainer, self._stopping).register(app)
        super().__init__(
            app,
            hostname=self._id,
            queues=[JOB_QUEUE, self._id],
            consumer_cls=_Consumer,
            pool_cls="prefork",
            concurrency=1,
            # Celery's event loop feeds the pool only while the broker is up. Without it, threads do.
            use_eventloop=False,
            pool_putlocks=False,  # the consumer must not block on a busy pool
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )

    def on_pool_started(self) -> None:
        """Called after the fork, so that the pool process inherits no database connection."""
        threading.Thread(target=self._exit_with_the_pool_process, daemon=True).start()
        with log_errors("heartbeat"):
            self._beat()
        period = self._service.settings.heartbeat_seconds
        self._heartbeat = repeat("heartbeat", self._beat, period, self._stopped)
        repeat("poller", partial(poller.run_waiting_task, self._service, self._id, self), 1, self._stopped)
        log.info("%s is ready, on %s.", self._id, self._machine.gpu_name or "the CPU")

    def on_stop_signal(self, *_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        self.stop_gracefully()

    def stop_gracefully(self) -> None:
        state.should_stop = 0  # starts Celery's warm shutdown, with this exit status
        self._stopping.set()  # now, as the consumer may be waiting on a frozen broker

    def on_close(self) -> None:
        """Celery waits for the running task, so tell it to checkpoint."""
        self._stopping.set()

    def on_stopped(self) -> None:
        self._stopped.set()
        self._heartbeat.join()
        with log_errors("shutdown"), self._service.db.write() as session:
            workers.deregister(session, self._id)
        super().on_stopped()

    def _beat(self) -> None:
        settings = self._service.settings
        machine = replace(
            self._machine,
            disk_bytes=shutil.disk_usage(settings.data_dir).free,
            host_share=settings.host_share,
        )
        with self._service.db.write() as session:
            workers.heartbeat(session, self._id, self._device, machine, settings.lease_seconds)
        leases.reap(self._service.db)

    def _exit_with_the_pool_process(self) -> None:
        """A killed pool process can keep the pool's lock, and Celery's replacement would wait for it for ever."""
        (pid,) = self.pool.info["processes"]
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if state.should_stop is None and self.exitcode is None:
            log.error("The pool process of %s has died, so the worker exits.", self._id)
            os._exit(1)


class _Consumer(Consumer):
    """Celery's consumer, changed to outlast any broker error and to start a task as soon as the pool is free."""

    def start(self) -> None:
        self.controller.on_pool_started()
        self.channel_errors += (Exception,)  # reconnect after any error, or a damaged broker would stop a job
        super().start()

    def on_close(self) -> None:
        """Called after each such error, and Celery would try again at once."""
        super().on_close()
        time.sleep(2)

    def loop(self, *_: object) -> None:
        """Celery's blocking loop takes 2 seconds to notice a free pool, and each chat reply would wait for it."""
        seconds = 0.02 if self.connection.transport.driver_type == "redis" else 1  # other brokers are polled
        self.task_consumer.on_message = self.create_task_handler()
        self.task_consumer.consume()
        while True:
            state.maybe_shutdown()
            with suppress(TimeoutError):
                self.connection.drain_events(timeout=seconds)
