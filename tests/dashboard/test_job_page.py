import re

import pytest
from playwright.sync_api import expect

from megatune_core.db.tables import Checkpoint, Job, SampleSet
from megatune_core.jobs.scheduling import lifecycle
from megatune_core.storage.backend import Storage
from testkit.client import CHECKPOINTS, JOBS, chat_rows


def main_buttons(page):
    return page.locator(".page-header .primary")


def test_a_failed_job_leads_to_resuming_only_if_that_could_help(page, visit, service, project):
    broken = project.wait_for(project.submit(script={"raise_at": 2, "print": "Last words"}), "failed")["id"]
    visit(f"jobs/{broken}")
    expect(main_buttons(page)).to_have_text(["Resume"])
    page.get_by_text("Log", exact=True).click()
    expect(page.locator(".log pre")).to_contain_text(re.compile("Last words.*Traceback", re.DOTALL))

    with service.db.write() as session:
        job = session.get_one(Job, broken)
        job.status = lifecycle.Status.RUNNING
        lifecycle.fail(session, job, "training_failed", "It diverged. Lower learning_rate.", "learning_rate")
    expect(main_buttons(page)).to_have_text(["Edit and run again"])
    advice = "It diverged. Lower “Learning rate”."
    expect(page.get_by_role("alert")).to_have_text(advice)
    main_buttons(page).click()
    expect(page.get_by_label("Learning rate")).to_be_focused()
    expect(page.get_by_role("alert")).to_have_text(advice)


def test_the_time_left_is_the_plan_s_until_the_speed_is_known(page, visit, service, project):
    job_id = project.submit(script={"hold_at": 1})
    project.wait_for(job_id, "running", step=1)
    with service.db.write() as session:
        session.get_one(Job, job_id).memory = {"device": "cpu", "step_seconds": 30}
    visit(f"jobs/{job_id}")
    expect(page.get_by_role("region", name="Overview")).to_contain_text(
        re.compile(r"Time left\s*about 2m 0s")
    )
    project.post(f"{JOBS}/{job_id}/cancel")


def test_took_leaves_out_the_time_spent_paused(page, visit, service, project, tmp_path):
    job_id = project.submit(script={"hold_at": 2, "release": str(tmp_path / "release")})
    project.wait_for(job_id, "running", step=2)
    project.post(f"{JOBS}/{job_id}/pause")
    project.wait_for(job_id, "paused")
    with service.db.write() as session:
        session.get_one(Job, job_id).started_at -= 86_400  # as if the pause had lasted a day
    (tmp_path / "release").touch()
    project.post(f"{JOBS}/{job_id}/resume")
    seconds = project.wait_for(job_id, "succeeded")["running_seconds"]
    visit(f"jobs/{job_id}")
    expect(page.locator(".figures dd").last).to_have_text(re.compile(rf"^(\d+m )?{seconds % 60}s$"))


def test_downloads_arrive_or_say_why_not(page, visit, service, project):
    job_id = project.train()["id"]
    visit(f"jobs/{job_id}")
    page.get_by_role("region", name="Checkpoints").get_by_text("Files", exact=True).click()
    for button, start_of_file in [("config.json", b"{}"), ("Results CSV", b"step,")]:
        with page.expect_download() as download:
            page.get_by_role("button", name=button).click()
        assert download.value.path().read_bytes().startswith(start_of_file)

    with service.db.read() as session:
        key = session.get_one(Checkpoint, project.checkpoints(job_id)[0]["id"]).key
    Storage(service.settings.storage).delete(f"{key}/model/config.json")
    for button in ("config.json", "Download model"):
        page.get_by_role("button", name=button).click()
        expect(page.get_by_role("alert")).to_contain_text(
            re.compile("could not start.*config.json is missing")
        )
        expect(page.get_by_role("alert")).to_be_in_viewport()
        page.get_by_role("button", name="Dismiss").click()


def test_the_best_checkpoint_is_marked_and_goes_to_an_evaluation_with_the_final_one(page, visit, project):
    job = project.train(script={"valid_losses": [0.9, 0.3, 0.6, 0.7, 0.8]}, checkpoint_interval=1)
    (best,) = [checkpoint for checkpoint in project.checkpoints(job["id"]) if checkpoint["best"]]
    visit(f"jobs/{job['id']}")
    expect(page.get_by_role("region", name="Overview")).to_contain_text(
        "step 2, with a validation loss of 0.3"
    )
    expect(main_buttons(page)).to_have_text(["Download final model"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the best").click()
    assert best["id"] in download.value.url
    expect(page.locator(".checkpoint", has_text="Best")).to_contain_text("Step 2 · validation loss 0.3")

    page.locator(".page-header").get_by_role("button", name="Evaluate").click()
    names = ["toy", job["fine_tuned_model"], best["fine_tuned_model_checkpoint"], ""]
    for letter, name in zip("ABCD", names, strict=True):
        expect(page.get_by_label(f"Model {letter}")).to_have_value(name)

    page.go_back()
    row = page.locator(".checkpoint", has_text="Step 2 ")
    row.get_by_text("Files").click()
    row.get_by_role("button", name="Delete this checkpoint").click()
    page.get_by_role("button", name="Delete checkpoint").click()
    expect(row).to_have_count(0)
    assert project.http.get(f"{CHECKPOINTS}/{best['id']}").status_code == 404


def test_a_sample_shows_its_calls_and_folds_its_reasoning_away(page, visit, project):
    visit(f"jobs/{project.train()['id']}")
    reply = page.locator(".reply.after")
    expect(reply.locator("> p")).to_have_text(["0!", "count({})"])
    expect(reply.get_by_text("It asks for 0.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("It asks for 0.")).to_be_visible()


def test_a_long_prompt_opens_at_its_question(page, visit, service, project):
    job_id = project.train()["id"]
    with service.db.write() as session:
        prompt = "Background.\n" * 100 + "What now?"
        session.get_one(SampleSet, (job_id, 5)).samples = [
            {"prompt": prompt, "reply": "This.", "reward": None}
        ]
    visit(f"jobs/{job_id}")
    expect(page.locator(".prompt")).to_contain_text("What now?")
    text, window = (
        page.locator(".prompt").bounding_box(),
        page.locator(".exchange .from-its-end").bounding_box(),
    )
    assert text["y"] < window["y"] - 1000
    assert text["y"] + text["height"] == pytest.approx(window["y"] + window["height"], abs=1)


def test_either_of_two_sampled_steps_can_be_chosen_when_there_is_no_step_0(page, visit, service, project):
    job_id = project.train()["id"]
    with service.db.write() as session:  # as a reinforcement job with no validation data leaves them
        session.get_one(SampleSet, (job_id, 0)).step = 1
    visit(f"jobs/{job_id}")
    expect(page.locator(".reply")).to_have_text([re.compile("After step 5")])
    page.get_by_label("Step of the replies").select_option("1", timeout=10_000)
    expect(page.locator(".reply")).to_have_text([re.compile(r"After step 1\s+What\?")])


def test_a_long_setting_is_folded(page, visit, project):
    paths = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(80)]
    visit(f"jobs/{project.train(lora={'rank': 4, 'target_modules': paths})['id']}")
    settings = page.get_by_role("region", name="Settings")
    expect(settings).to_contain_text(re.compile(r"LoRA rank\s*4"))
    expect(settings.get_by_text(paths[-1])).to_be_hidden()
    settings.locator("summary").click()
    expect(settings.get_by_text(paths[-1])).to_be_visible()


def test_files_show_their_space_and_can_be_deleted(page, visit, project):
    job = project.train()
    spare = project.upload(chat_rows(padding="x" * 500_000), name="spare.jsonl")
    visit("files")
    space = page.get_by_role("region", name="Space")
    expect(space.get_by_role("listitem")).to_contain_text(
        ["Uploads 2 MB", f"Jobs {job['bytes'] / 1000:.3g} kB"]
    )
    row = page.get_by_role("row").filter(has_text="spare.jsonl")
    expect(row).to_contain_text("2 MB")

    row.get_by_role("button", name="Delete").click()
    page.get_by_role("button", name="Delete file").click()
    expect(space).not_to_contain_text("2 MB")
    assert project.http.get(f"/v1/files/{spare['id']}").status_code == 404
    space.get_by_role("link").click()
    expect(page.locator(".page-header")).to_contain_text(job["id"])
