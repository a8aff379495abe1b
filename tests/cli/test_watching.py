import signal
from contextlib import closing

from megatune_cli import watching
from megatune_cli.client import Client
from testkit.client import JOBS
from testkit.processes import wait_until
from testkit.servers import run_postgresql
from testkit.service import run_service


def test_a_watch_outlasts_a_restart_of_the_service(megatune, project, toy_service, tmp_path):
    job_id = project.submit(script={"hold_at": 1, "release": str(tmp_path / "release")})
    with megatune.process(f"jobs watch {job_id}", prints="Loaded.") as command:
        toy_service.api.stop()
        wait_until(lambda: "Trying again" in command.log.read_text(), command.log.read_text)
        toy_service.api.start().wait_until_ready()
        (tmp_path / "release").touch()
        wait_until(lambda: not command.is_running, command.log.read_text)
        assert command.stop() == 0
    assert command.log.read_text().count("Loaded.") == 1


def test_a_watch_outlasts_a_restart_of_the_database(terminal, tmp_path):
    with (
        run_postgresql() as postgresql,
        run_service(tmp_path, toy=True, workers=0, database_url=postgresql.new_database()) as service,
    ):
        terminal.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
        job_id = service.submit()
        with terminal.process(f"jobs watch {job_id}", prints="Created") as command:
            postgresql.stop(signal.SIGQUIT)
            wait_until(lambda: "Trying again" in command.log.read_text(), command.log.read_text)
            postgresql.start().wait_until_ready()
            service.post(f"{JOBS}/{job_id}/cancel")
            wait_until(lambda: not command.is_running, command.log.read_text)
            assert command.stop() == 4


def test_an_interrupt_does_not_cancel_a_job_whose_model_waits_to_be_stored(project, toy_service, tmp_path):
    job_id = project.submit(script={"hold_at": 1, "release": str(tmp_path / "go")}, resumable=False)
    project.wait_for(job_id, "running", step=1)
    obstacle = toy_service.settings.data_dir / "storage/jobs" / job_id
    obstacle.parent.mkdir(exist_ok=True)
    obstacle.touch()
    (tmp_path / "go").touch()
    project.wait_for_phase(job_id, "waiting_for_storage")
    with closing(Client(project.url, project.api_key, embedded=True)) as client:
        watching._handle_interrupt(client, job_id)
    obstacle.unlink()
    project.wait_for(job_id, "succeeded")
