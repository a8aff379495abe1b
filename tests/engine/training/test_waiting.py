"""Training on a real file system that fills up."""

import pytest
import torch

from megatune_engine.checkpoints import saving
from megatune_engine.errors import CheckpointError
from megatune_engine.reports import Metrics, Progress, Saved
from megatune_engine.training import train, waiting
from testkit.disks import mounted_or_skip
from tests.engine.jobs import Run, run_job, supervised_spec


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "_PAUSE_SECONDS", 0)
    with mounted_or_skip(tmp_path / "disk") as disk:
        yield disk


@pytest.fixture(scope="module")
def spec(tiny_model_folder, tmp_path_factory):
    return supervised_spec(
        tiny_model_folder, tmp_path_factory.mktemp("data"), max_steps=5, checkpoint_interval=2
    )


@pytest.fixture(scope="module")
def unbroken(spec, tmp_path_factory):
    return run_job(spec, tmp_path_factory.mktemp("unbroken")).weights()


def waits(run):
    return sum(report.phase == "waiting_for_space" for report in run.of(Progress))


def run_on(disk, spec, *, fill_at, leaving=0, free_after_waits=3, should_stop=lambda run: False):
    run = Run()

    def report(news):
        run.reports.append(news)
        if isinstance(news, Metrics) and news.step == fill_at:
            disk.fill(leaving)
        if waits(run) == free_after_waits:
            disk.free()

    run.finished = train(
        spec, folder=disk.folder / "job", report=report, device="cpu", should_stop=lambda: should_stop(run)
    )
    return run


@pytest.mark.parametrize("leaving", [0, 60 * 10**6])
def test_a_periodic_save_is_skipped_and_the_final_one_waits(disk, spec, unbroken, leaving):
    run = run_on(disk, spec, fill_at=3, leaving=leaving)
    assert run.finished
    assert [saved.step for saved in run.of(Saved)] == [2, 5]
    skipped, waiting_for = run.warnings
    assert skipped.startswith("The checkpoint of step 4 is skipped. The disk is too full")
    assert waiting_for.startswith("Waiting to save the final model")
    assert waiting_for.endswith(f"it needs 67.4 MB, and {leaving / 1e6:.1f} MB is free.")
    torch.testing.assert_close(run.weights(), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("leaving", [0, 2**12, 2**15, 2**17])
def test_a_disk_that_fills_in_the_middle_of_a_save_leaves_no_half_checkpoint(
    disk, spec, unbroken, monkeypatch, leaving
):
    monkeypatch.setattr(saving, "lack_of_space", lambda folder, size: None)
    run = run_on(disk, spec, fill_at=5, leaving=leaving)
    assert "No space left on device" in run.warnings[0]
    assert sorted(path.name for path in disk.folder.glob("job/*step*")) == [
        saved.folder.name for saved in run.of(Saved)
    ]
    torch.testing.assert_close(run.weights(), unbroken, rtol=0, atol=0)


def test_a_stop_waits_until_it_can_be_resumed_from(disk, spec, unbroken, tmp_path):
    first = run_on(disk, spec, fill_at=3, should_stop=lambda run: run.of(Metrics)[-1].step == 3)
    assert (first.finished, first.of(Saved)[-1].step, waits(first)) == (False, 3, 3)
    second = run_job(spec, tmp_path / "second", resume_from=first.last_checkpoint)
    torch.testing.assert_close(second.weights(), unbroken, rtol=0, atol=0)


def test_a_stop_that_is_called_off_while_it_waits_lets_training_go_on(disk, spec, unbroken):
    run = run_on(
        disk, spec, fill_at=3, should_stop=lambda run: run.of(Metrics)[-1].step == 3 and not waits(run)
    )
    assert run.finished
    assert [saved.step for saved in run.of(Saved)] == [2, 5]
    torch.testing.assert_close(run.weights(), unbroken, rtol=0, atol=0)


def test_a_used_folder_is_refused_at_the_start_unless_the_job_goes_on_from_its_last_checkpoint(
    spec, tmp_path
):
    first = run_job(spec, tmp_path, stop_after=3)
    for resume_from in (None, first.of(Saved)[0].folder):
        reports = []
        with pytest.raises(CheckpointError, match=r"already holds step-00000[23], from an earlier run"):
            train(spec, folder=tmp_path, report=reports.append, device="cpu", resume_from=resume_from)
        assert reports == []
    assert run_job(spec, tmp_path, resume_from=first.last_checkpoint).finished
