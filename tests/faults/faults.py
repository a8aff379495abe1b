"""Each fault strikes while a job is training. One that must end the attempt returns the cause to be named."""

import signal
import time
from contextlib import suppress

import psutil
import redis

from megatune_core.task_queue import JOB_QUEUE, JOB_TASK, celery_app
from testkit.greed import greed
from testkit.processes import is_alive, wait_until

FAULTS = []

LEASE_RAN_OUT = "The lease of .* ran out"
SHUTTING_DOWN = "The worker is shutting down"


def fault(function):
    FAULTS.append(function)
    return function


def loses_no_step(function):
    """No step that the struck trainer has finished may be trained again."""
    function.loses_no_step = True
    return function


def restart(process, number=signal.SIGKILL):
    process.stop(number)
    process.start().wait_until_ready()


def catch_in_mid_save(campaign, target):
    trap = (campaign.notes / target.name).with_suffix(".trap")
    trap.touch()
    wait_until(lambda: not trap.exists() or not is_alive(target.trainer), "a save to begin")
    trap.unlink(missing_ok=True)


@fault
def kill_api(campaign, target):
    restart(campaign.service.api)


@fault
def kill_worker(campaign, target):
    restart(target.worker)
    return LEASE_RAN_OUT


@fault
def kill_worker_in_mid_save(campaign, target):
    catch_in_mid_save(campaign, target)
    return kill_worker(campaign, target)


@fault
@loses_no_step
def terminate_worker(campaign, target):
    restart(target.worker, signal.SIGTERM)
    return SHUTTING_DOWN


@fault
def freeze_worker_past_its_lease(campaign, target):
    """Either of its processes, or both."""
    main, pool = psutil.Process(target.worker.pid), target.worker.child()
    frozen = campaign.random.choice([[main], [pool], [main, pool]])
    for process in frozen:
        process.suspend()
    campaign.ending_of(target)
    time.sleep(campaign.random.uniform(0, 2))  # so that it sometimes wakes beside the next attempt
    for process in frozen:
        process.resume()
    return LEASE_RAN_OUT


@fault
def kill_pool_process(campaign, target):
    target.worker.child().kill()
    wait_until(lambda: not target.worker.is_running, "the worker to exit")
    target.worker.start()
    return LEASE_RAN_OUT


@fault
def kill_trainer(campaign, target):
    with suppress(psutil.NoSuchProcess):
        target.trainer.kill()
    return "killed by SIGKILL"


@fault
def kill_trainer_in_mid_save(campaign, target):
    catch_in_mid_save(campaign, target)
    return kill_trainer(campaign, target)


@fault
def run_out_of_memory(campaign, target):
    """What the kernel does, without exhausting the machine: count a kill, and send SIGKILL."""
    target.worker.oom_counter.write_text(f"oom_kill {time.time_ns()}\n")
    kill_trainer(campaign, target)
    return "ran out of memory"


@fault
@loses_no_step
def close_terminal(campaign, target):
    target.worker.close_window()
    target.worker.send(signal.SIGHUP)  # as its shell would, on top of the kernel's
    wait_until(lambda: not target.worker.is_running, "the worker to exit")
    assert target.worker.stop() == 0
    target.worker.start()
    return SHUTTING_DOWN


@fault
def lose_the_hub(campaign, target):
    """The next attempt cannot download its model."""
    outage = (campaign.notes / target.name).with_suffix(".outage")
    outage.touch()
    cause = kill_trainer(campaign, target)
    wait_until(lambda: not outage.exists() or campaign.has_ended(target), "the next attempt")
    if outage.exists():
        outage.unlink()
    else:
        campaign.service.wait_for_message(
            target.job_id, "answered 429. The job is back in the queue, to try again"
        )
    return cause


@fault
def let_a_project_be_greedy(campaign, target):
    with greed(campaign.greedy_client, campaign.model):
        time.sleep(campaign.random.uniform(2, 4))
        assert campaign.service.get("/healthz")["status"] == "ok"


@fault
def kill_redis(campaign, target):
    campaign.redis.stop()
    campaign.submit()
    campaign.redis.start().wait_until_ready()


@fault
def flush_redis(campaign, target):
    with redis.from_url(campaign.redis.url) as connection:
        connection.flushall()


@fault
def freeze_redis(campaign, target):
    campaign.redis.send(signal.SIGSTOP)
    campaign.submit()
    time.sleep(campaign.random.uniform(1, 7))  # on both sides of the socket timeout
    campaign.redis.send(signal.SIGCONT)


@fault
def repeat_messages(campaign, target):
    with celery_app(campaign.service.settings) as app:
        for job_id in 5 * list(campaign.jobs):
            app.send_task(JOB_TASK, [job_id], task_id=job_id, queue=JOB_QUEUE)


@fault
def crash_database(campaign, target):
    restart(campaign.postgresql, signal.SIGQUIT)  # no shutdown checkpoint: it has to recover
