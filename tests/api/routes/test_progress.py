from testkit.client import JOBS


def test_samples_are_listed_by_step(client):
    path = f"{JOBS}/{client.train()['id']}/samples"
    assert client.get(path, step=0)["data"] == [
        {"step": 0, "samples": [{"prompt": "Say 0.", "reply": "What?", "reward": None}]}
    ]
    newest = client.get(path, order="desc", limit=1)
    assert (newest["data"][0]["step"], newest["has_more"]) == (5, True)
