"""Which checkpoints a job keeps. The service keeps the newest three."""

import re

from megatune_core.db.tables import Checkpoint
from megatune_core.jobs.results.checkpoints import best_of
from testkit.client import CHECKPOINTS
from testkit.processes import wait_until

LOSSES = [5, 1, 1, 4, 3, 6, 7, 8]


def kept(client, job_id):
    return {each["step_number"]: each["best"] for each in client.checkpoints(job_id)}


def test_retention_spares_the_best_and_says_what_it_deletes(client_on_each):
    client = client_on_each
    job = client.train(script={"valid_losses": LOSSES}, max_steps=8, checkpoint_interval=1)
    wait_until(lambda: kept(client, job["id"]) == {8: False, 7: False, 6: False, 2: True}, "the pruning")

    messages, best = client.messages(job["id"]), client.checkpoints(job["id"])[-1]
    gone = r"Deleted the checkpoint of step (\d), as a job keeps its newest 3 and its best|of step (\d) is skipped"
    assert sorted(map("".join, re.findall(gone, messages))) == ["1", "3", "4", "5"]
    assert f"Step 2 validated better: that is {best['fine_tuned_model_checkpoint']}." in messages
    assert client.get(f"{CHECKPOINTS}/{best['id']}") == best
    assert best["metrics"]["full_valid_loss"] == best["metrics"]["valid_loss"] == 1

    client.delete(f"{CHECKPOINTS}/{best['id']}")
    assert kept(client, job["id"]) == {8: False, 7: False, 6: True}


def test_with_no_validation_none_is_the_best(client):
    assert kept(client, client.train(max_steps=2)["id"]) == {2: False}


def test_the_best_outlasts_a_storage_outage_and_the_others_do_not_pile_up(client, tmp_path):
    script = {"valid_losses": [9, *LOSSES], "hold_at": 1, "release": str(tmp_path / "go")}
    job_id = client.submit(script=script, max_steps=9, checkpoint_interval=3)
    client.wait_for(job_id, "running", step=1)
    obstacle = client.service.settings.data_dir / "storage/jobs" / job_id
    obstacle.touch()
    (tmp_path / "go").touch()
    client.wait_for_message(job_id, "The checkpoint of step 6 is skipped")
    outbox = client.service.settings.outbox_dir / f"{job_id}.1"
    assert sorted(path.name for path in outbox.glob("*/")) == ["step-000003", "step-000009"]
    obstacle.unlink()
    client.wait_for(job_id, "succeeded")
    assert kept(client, job_id) == {9: False, 3: True}


def test_a_step_that_is_saved_again_after_a_crash_leaves_the_best_its_name():
    first, again, later = (
        Checkpoint(id=name, step=step, metrics={"valid_loss": 0.0})
        for name, step in (("a", 3), ("c", 3), ("b", 4))
    )
    assert best_of([again, later, first]) is first
