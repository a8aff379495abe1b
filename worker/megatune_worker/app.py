"""A worker process: one agent that runs jobs, and a Celery consumer that wakes it.

The Celery task only rings a bell and is acknowledged at once. No message is held for the length of a job, so
neither a redelivery nor a dead broker can start, repeat or stop one.
"""

import signal
import threading
from types import FrameType

from megatune_core import wakeups
from megatune_core.errors import ServiceError
from megatune_core.processes import children
from megatune_core.processes.background import repeat
from megatune_core.processes.logs import configure_logging
from megatune_core.service import Service
from megatune_core.settings import load_settings
from megatune_worker.agent import Agent

TRAINER = "megatune_engine.training:train"

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(device: str = "auto", trainer: str = TRAINER) -> None:
    """Work until SIGTERM or SIGINT, which checkpoints and requeues the job. A second one ends it at once."""
    configure_logging()
    service = Service(load_settings())
    try:
        machine = children.call(
            "megatune_engine.system.machine:Machine.detect",
            device,
            service.settings.scratch_dir,
            timeout=600,
        )
    except children.ChildError as error:
        raise ServiceError(f"Cannot use the device {device!r}: {error}") from None
    agent = Agent(service, device, machine, trainer)

    def stop(number: int, frame: FrameType | None) -> None:
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        agent.stop()

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    _listen_for_wakeups(service, agent)
    # The signal handler takes the agent's locks, so the agent must not be on the handler's thread.
    thread = threading.Thread(target=agent.run, name="agent")
    thread.start()
    thread.join()


def _listen_for_wakeups(service: Service, agent: Agent) -> None:
    app = wakeups.celery_app(service.settings)
    app.set_default()  # where Celery's pool looks its tasks up

    @app.task(name=wakeups.WAKE_TASK, shared=False)
    def wake() -> None:
        agent.wake()

    def consume() -> None:
        app.WorkController(
            hostname=agent.id,
            queues=[wakeups.queue_of(agent.id)],
            pool_cls="solo",
            concurrency=1,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        ).start()

    repeat("celery", consume, 5, agent.stopping)
