import math

import pytest
from playwright.sync_api import expect

from megatune_core.db.tables import Job
from megatune_core.jobs import curves
from megatune_engine.reports import Metrics
from testkit.processes import wait_until

SPIKE_AT = 61_803


def job_with_curve(service, project, rows):
    job_id = project.train(max_steps=1)["id"]
    with service.db.write() as session:
        job = session.get_one(Job, job_id)
        curves.rewind(session, job, None)
        curves.record(session, job, [Metrics(step, values, 0) for step, values in enumerate(rows, start=1)])
    return job_id


def picture(chart):
    return chart.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def test_a_curve_of_100_000_steps_comes_thinned_and_zooms_in_to_single_steps(page, visit, service, project):
    losses = [2 / math.log(step + 2) + 0.02 * math.sin(step) for step in range(1, 100_001)]
    losses[SPIKE_AT - 1] = 9.5
    job_id = job_with_curve(service, project, [{"train_loss": loss} for loss in losses])
    chart = page.get_by_role("figure", name="Loss")

    with page.expect_response("**/metrics?*") as outline:
        visit(f"jobs/{job_id}")
    rows = outline.value.json()["data"]
    assert len(rows) <= 1500
    assert {"step": SPIKE_AT, "train_loss": 9.5} in rows

    pictures = [picture(chart)]
    for change in (page.get_by_label("Log scale").check, lambda: page.get_by_label("Smoothing").fill("0.95")):
        change()
        pictures.append(wait_until(lambda: (new := picture(chart)) not in pictures and new, "a new picture"))

    plot = chart.locator(".u-over")
    width = plot.bounding_box()["width"]
    plot.hover(position={"x": width * 0.5, "y": 50})
    page.mouse.down()
    plot.hover(position={"x": width * 0.7, "y": 50})
    for _ in range(2):  # a drag outlasts the page's refreshing
        page.wait_for_event("response")
    page.mouse.up()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_enabled()
    bounds = page.get_by_label("First step"), page.get_by_label("Last step")
    assert [int(bound.input_value()) for bound in bounds] == pytest.approx([50_000, 70_000], abs=300)

    with page.expect_response(
        f"**/metrics?after_step={SPIKE_AT - 11}&before_step={SPIKE_AT + 11}*"
    ) as detail:
        for bound, step in zip(bounds, (SPIKE_AT - 10, SPIKE_AT + 10), strict=True):
            bound.fill(str(step))
            bound.press("Enter")
    assert len(detail.value.json()["data"]) == 21
    plot.hover()
    expect(chart).to_contain_text("step 61,803")
    expect(chart).to_contain_text("Training 9.5")

    page.get_by_role("button", name="Reset zoom").click()
    wait_until(lambda: picture(chart) == pictures[-1], "the whole curve again")


def test_a_curve_grows_while_the_job_runs(page, visit, project, tmp_path):
    job_id = project.submit(script={"hold_at": 2, "release": str(tmp_path / "release")})
    visit(f"jobs/{job_id}")
    chart = page.get_by_role("figure", name="Loss")
    expect(chart).to_contain_text("Training 0.5")
    (tmp_path / "release").touch()
    expect(chart).to_contain_text("Training 0.2")
    expect(chart).to_contain_text("Validation 0.5")


def test_rewards_lead_and_unknown_or_broken_metrics_are_drawn_too(page, visit, service, project):
    rows = [
        {"train_loss": loss, "train_reward_mean": 0.25, "train_new_thing": 7} for loss in (-0.1, None, 0.0)
    ]
    visit(f"jobs/{job_with_curve(service, project, rows)}")
    expect(page.locator("line-chart h3")).to_have_text(["Reward", "Loss", "New thing"])
    expect(page.get_by_role("figure", name="New thing")).to_contain_text("7")


def test_jobs_of_different_lengths_share_a_chart(page, visit, project):
    project.train(max_steps=2, batch_size=3)
    project.train(max_steps=5, batch_size=3)
    visit("")
    expect(page.get_by_role("checkbox")).to_have_count(2)
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare").click()

    expect(page.locator("line-chart .legend b")).to_contain_text(["0.2", "0.5"])
    expect(page.get_by_role("rowheader")).to_have_text(["Status", "max_steps"])
    page.get_by_label("Metric").select_option(label="Tokens a second")
    expect(page.locator("line-chart .legend b")).to_have_text(["100", "100"])


def test_smoothing_is_unbiased_at_the_start_and_steps_over_gaps(page):
    page.goto("/")
    script = "async () => (await import('/dashboard/charts/smoothing.js')).smoothed([4, null, 1, 1], 0.5)"
    assert page.evaluate(script) == [4, None, 2, pytest.approx(2.5 / 1.75)]
