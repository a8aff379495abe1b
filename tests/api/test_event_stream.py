import json

from testkit.client import JOBS, error_of


def frames(client, job_id, **options):
    with client.http.stream("GET", f"{JOBS}/{job_id}/stream", **options) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        frame = {}
        for line in response.iter_lines():
            if line:
                name, _, value = line.partition(": ")
                frame[name] = value
            elif "data" in frame:
                yield frame | {"data": json.loads(frame["data"])}
                frame = {}


def of_kind(kind, some):
    return [frame["data"] for frame in some if frame["event"] == kind]


def test_a_stream_is_live_and_goes_on_from_where_it_was_cut(client_on_each, tmp_path):
    client = client_on_each
    job_id = client.submit(script={"hold_at": 2, "release": str(tmp_path / "go")})
    before = []
    for frame in frames(client, job_id):
        before.append(frame)
        if frame["event"] == "metrics" and frame["data"]["step"] == 2:
            break
    (tmp_path / "go").touch()
    after = list(frames(client, job_id, headers={"Last-Event-ID": before[-1]["id"]}))

    assert [row["step"] for row in of_kind("metrics", before + after)] == [0, 1, 2, 3, 4, 5]
    assert of_kind("event", before + after) == client.get(f"{JOBS}/{job_id}/events", limit=100)["data"][::-1]
    assert of_kind("job", after)[-1] == client.job(job_id)
    assert after[-1]["data"] == {"status": "succeeded"}


def test_a_long_history_arrives_whole_before_done(client):
    job_id = client.train(max_steps=2500)["id"]
    history = list(frames(client, job_id, params={"after_step": 10}))
    assert [row["step"] for row in of_kind("metrics", history)] == list(range(11, 2501))
    assert len(of_kind("event", history)) < 120
    assert [row["step"] for row in client.metrics(job_id, after_step=7, before_step=10)] == [8, 9]
    assert len(client.metrics(job_id, max_points=100)) <= 100


def test_mistakes_get_a_status_before_the_stream_begins(client):
    assert error_of(client.http.get(f"{JOBS}/ftjob-none/stream"), 404)
    assert error_of(client.http.get(f"{JOBS}/{client.submit()}/stream", headers={"Last-Event-ID": "x"}), 400)
