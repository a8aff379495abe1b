import pytest

from testkit.client import JOBS, error_of


def test_samples_are_listed_by_step(client):
    path = f"{JOBS}/{client.train()['id']}/samples"
    assert client.get(path, step=0)["data"] == [
        {"step": 0, "samples": [{"prompt": "Say 0.", "reply": "What?", "reward": None}]}
    ]
    newest = client.get(path, order="desc", limit=1)
    assert (newest["data"][0]["step"], newest["has_more"]) == (5, True)


def test_metrics_are_averaged_in_groups_of_steps(client_on_each):
    client = client_on_each
    job_id = client.train()["id"]
    losses = [row.get("train_loss") for row in client.metrics(job_id)]
    assert [(row["step"], row.get("train_loss")) for row in client.metrics(job_id, mean_of=3)] == [
        (0, None),
        (3, pytest.approx(sum(losses[1:4]) / 3)),
        (5, pytest.approx(sum(losses[4:]) / 2)),
    ]
    (row,) = client.metrics(job_id, mean_of=3, after_step=3, before_step=5)
    assert (row["step"], row["train_loss"]) == (4, losses[4])
    for query in ("mean_of=0", "mean_of=2&max_points=9"):
        assert error_of(client.http.get(f"{JOBS}/{job_id}/metrics?{query}"), 400)["param"] == "mean_of"
