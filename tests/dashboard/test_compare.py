from playwright.sync_api import expect

from testkit.client import JOBS, chat_rows
from tests.dashboard.charts import point_at


def test_jobs_of_different_lengths_share_a_chart(page, visit, project):
    project.train(max_steps=2, batch_size=3)
    project.train(max_steps=5, batch_size=3)
    visit("")
    expect(page.get_by_role("checkbox")).to_have_count(2)
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare").click()

    expect(page.locator("line-chart .legend b")).to_contain_text(["0.2", "0.5"])
    expect(page.get_by_role("rowheader")).to_have_text(["Status", "Most steps"])
    page.get_by_label("Metric").select_option(label="Loss: Validation")
    point_at(page.get_by_role("figure"), 2 / 5)
    expect(page.get_by_role("figure").get_by_role("listitem")).to_contain_text(["2 at step 0", "0.5"])
    page.get_by_label("Metric").select_option(label="Tokens a second")
    expect(page.locator("line-chart .legend b")).to_have_text(["100", "100"])


def two_jobs(project, visit):
    """Their files have one name and one size."""
    bodies = [project.job_body(rows=chat_rows(note=name)) | {"suffix": name} for name in ("one", "two")]
    ids = [project.wait_for(project.post(JOBS, body)["id"], "succeeded")["id"] for body in bodies]
    visit(f"compare/{','.join(ids)}")
    return ids


def test_files_differ_by_their_content_and_a_deleted_job_is_left_out(page, visit, project):
    first, second = two_jobs(project, visit)
    expect(page.get_by_role("rowheader")).to_have_text(["Status", "Training file"])

    project.delete(f"{JOBS}/{first}")
    expect(page.get_by_role("main").get_by_role("status")).to_have_text("Deleted, and so left out: one.")
    expect(page.get_by_role("figure").get_by_role("listitem")).to_contain_text(["two 0.2"])
    project.delete(f"{JOBS}/{second}")
    expect(page.get_by_role("heading", name="Not found")).to_be_visible()


def test_on_a_phone_every_value_has_its_setting_and_its_job_beside_it(page, visit, project):
    page.set_viewport_size({"width": 340, "height": 1400})
    two_jobs(project, visit)
    row = page.get_by_role("row").filter(has_text="Training file")
    for part in (row.get_by_role("rowheader"), *row.get_by_role("cell").all()):
        expect(part).to_be_in_viewport(ratio=1)
    names = "cells => cells.map((cell) => getComputedStyle(cell, '::before').content)"
    assert row.get_by_role("cell").evaluate_all(names) == ['"one"', '"two"']
