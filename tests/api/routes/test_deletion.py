from testkit.client import CHECKPOINTS, JOBS, error_of


def stored(client, job_id):
    folder = client.service.settings.data_dir / "storage/jobs" / job_id
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/*"))


def source_of(client, job_id):
    events = client.get(f"{JOBS}/{job_id}/events", limit=100)["data"]
    return next(event["data"]["source"] for event in events if "source" in event["data"])


def test_deleting_a_job_frees_all_that_it_made(client_on_each):
    client = client_on_each
    job = client.train(checkpoint_interval=2)
    assert stored(client, job["id"])
    client.delete(f"{JOBS}/{job['id']}")
    assert stored(client, job["id"]) == []
    assert [file["id"] for file in client.get("/v1/files")["data"]] == [job["training_file"]]
    assert error_of(client.http.get(f"/v1/models/{job['fine_tuned_model']}"), 404)


def test_what_an_unfinished_job_needs_cannot_be_deleted(client):
    first = client.train()
    job = client.wait_for(client.submit(first["fine_tuned_model"], script={"hold_at": 1}), "running", step=1)
    client.post(f"{JOBS}/{job['id']}/pause")
    client.wait_for(job["id"], "paused")
    needed = [
        f"/v1/files/{job['training_file']}",
        f"{JOBS}/{first['id']}",
        f"/v1/models/{first['fine_tuned_model']}",
        f"{CHECKPOINTS}/{client.checkpoints(job['id'])[0]['id']}",
    ]
    for path in needed:
        assert job["id"] in error_of(client.http.delete(path), 409)["message"]
    client.post(f"{JOBS}/{job['id']}/cancel")
    assert stored(client, job["id"]) == ["1-1/model"]
    assert client.delete(needed[0])["deleted"]
    assert client.delete(needed[1])["deleted"]


def test_a_teacher_is_kept_until_its_student_is_done(client):
    teacher = client.train()
    student = client.submit(method="distillation", teacher=teacher["fine_tuned_model"], script={"hold_at": 1})
    assert student in error_of(client.http.delete(f"{JOBS}/{teacher['id']}"), 409)["message"]
    client.post(f"{JOBS}/{student}/cancel")
    client.wait_for(student, "cancelled")
    assert client.delete(f"{JOBS}/{teacher['id']}")["deleted"]


def test_an_adapter_keeps_its_base(client_on_each):
    client = client_on_each
    base = client.train()
    adapter = client.train(base["fine_tuned_model"], lora={})
    further = client.train(adapter["fine_tuned_model"], lora={})
    source = source_of(client, further["id"])
    assert (source["name"], source["revision"]) == (base["fine_tuned_model"], adapter["model_revision"])
    assert base["id"] in source["location"]
    assert adapter["id"] in source["adapter"]
    assert source["adapter_name"] == adapter["fine_tuned_model"]

    client.delete(f"{JOBS}/{adapter['id']}")
    assert further["fine_tuned_model"] in error_of(client.http.delete(f"{JOBS}/{base['id']}"), 409)["message"]
    client.delete(f"{JOBS}/{further['id']}")
    assert client.delete(f"{JOBS}/{base['id']}")["deleted"]


def test_retention_keeps_the_newest_models_one_state_and_what_is_in_use(client, tmp_path):
    script = {"hold_at": 2, "release": str(tmp_path / "go"), "pace": 0.02}
    job_id = client.submit(script=script, checkpoint_interval=1, max_steps=8)
    client.wait_for(job_id, "running", step=2)
    client.post(f"{JOBS}/{job_id}/pause")
    client.wait_for(job_id, "paused")
    assert stored(client, job_id) == ["1-1/model", "1-2/model", "1-2/state"]

    adapter = client.train(client.checkpoints(job_id)[-1]["fine_tuned_model_checkpoint"], lora={})
    (tmp_path / "go").touch()
    client.post(f"{JOBS}/{job_id}/resume")
    client.train(adapter["fine_tuned_model"])  # it runs after the resumed job has been tidied
    assert [(each["step_number"], each["resumable"]) for each in client.checkpoints(job_id)] == [
        (8, False),
        (7, False),
        (6, False),
        (1, False),
    ]
    assert stored(client, job_id) == ["1-1/model", "2-6/model", "2-7/model", "2-final/model"]


def test_a_failed_job_whose_file_is_gone_is_not_resumed(client):
    job = client.wait_for(client.submit(script={"raise_at": 1}), "failed")
    client.delete(f"/v1/files/{job['training_file']}")
    assert error_of(client.http.post(f"{JOBS}/{job['id']}/resume"), 400)["param"] == "training_file"
