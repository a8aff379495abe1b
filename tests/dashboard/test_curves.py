import math
import re

import pytest
from playwright.sync_api import expect

from testkit.processes import wait_until
from tests.dashboard.charts import append_to_curve, heights, job_with_curve, picture, point_at

SPIKE_AT = 61_803
NOT_VALIDATED = "Validation \N{EN DASH}"


def test_a_curve_of_100_000_steps_comes_thinned_and_zooms_in_to_single_steps(page, visit, service, project):
    losses = [2 / math.log(step + 2) + 0.02 * math.sin(step) for step in range(1, 100_001)]
    losses[SPIKE_AT - 1] = 9.5
    job_id = job_with_curve(service, project, [{"train_loss": loss} for loss in losses])
    chart = page.get_by_role("figure", name="Loss")

    with page.expect_response("**/metrics?max_points=*") as outline:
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


def test_a_curve_grows_while_the_job_runs_even_from_a_chosen_first_step(page, visit, project, tmp_path):
    job_id = project.submit(script={"hold_at": 2, "release": str(tmp_path / "release")})
    visit(f"jobs/{job_id}")
    chart = page.get_by_role("figure", name="Loss")
    expect(chart).to_contain_text("Training 0.5")
    page.get_by_label("First step").fill("1")
    page.get_by_label("Last step").click()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_enabled()
    expect(page.get_by_label("Last step")).to_have_value("")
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


def test_smoothing_is_unbiased_at_the_start_and_steps_over_gaps(page):
    page.goto("/")
    script = "async () => (await import('/dashboard/charts/smoothing.js')).smoothed([4, null, 1, 1], 0.5)"
    assert page.evaluate(script) == [4, None, 2, pytest.approx(2.5 / 1.75)]


def validated_every_25_steps(service, project):
    rows = [{"train_loss": 1 - step / 200} for step in range(1, 101)]
    for step in (25, 50, 75, 100):
        rows[step - 1]["valid_loss"] = 2 - step / 100
    return job_with_curve(service, project, rows)


def test_a_value_is_read_out_only_with_the_step_that_measured_it(page, visit, service, project):
    visit(f"jobs/{validated_every_25_steps(service, project)}")
    chart = page.get_by_role("figure", name="Loss")
    readings = {
        13: ["Training 0.935", NOT_VALIDATED],
        25: ["Training 0.875", "Validation 1.75"],
        49: ["Training 0.755", "Validation 1.75 at step 25"],
    }
    for step, texts in readings.items():
        point_at(chart, step / 100)
        expect(chart.locator("header > small")).to_have_text(f"step {step}")
        expect(chart.get_by_role("listitem")).to_have_text(texts)


def test_zooming_between_two_validations_keeps_their_line(page, visit, service, project):
    visit(f"jobs/{validated_every_25_steps(service, project)}")
    chart = page.get_by_role("figure", name="Loss")
    page.get_by_label("First step").fill("30")
    page.get_by_label("Last step").click()
    page.keyboard.type("40\n")
    expect(page.get_by_label("Last step")).to_have_value("40")
    expect(chart.get_by_role("listitem")).to_have_text(["Training 0.8", "Validation 1.75 at step 25"])
    # The axis runs from 0.8 to 1.7 with a margin of 6% at each end, and the line is at 1.65 at step 35.
    assert heights(chart, series=1)[0] == pytest.approx((0.85 / 0.9 + 0.06) / 1.12, abs=0.02)

    page.get_by_label("Last step").fill("20")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The first step must come before the last.")
    page.get_by_role("button", name="Reset zoom").click()
    expect(page.get_by_label("First step")).to_have_value("")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_thinned_curve_is_smoothed_to_its_true_mean_as_it_grows(page, visit, service, project):
    # Its extremes average 2, and its steps 1.125.
    rows = [{"train_loss": 3 if step % 16 == 0 else 1} for step in range(1, 21_001)]
    job_id = job_with_curve(service, project, rows[:20_000])
    visit(f"jobs/{job_id}")
    chart = page.get_by_role("figure", name="Loss")
    expect(chart).to_contain_text("step 20,000")
    script = """async (id) => {
        const { History } = await import("/dashboard/charts/history.js");
        const { lineOf } = await import("/dashboard/charts/lines.js");
        window.kept ??= new History();
        await kept.update({ id, step: Math.random() }, null);
        return lineOf({ key: "train_loss", noisy: true }, kept, 0.6).trend;
    }"""
    assert page.evaluate(script, job_id)["values"] == pytest.approx([1.125] * 1250)
    assert min(heights(chart, series=0)) == pytest.approx((0.125 / 2 + 0.06) / 1.12, abs=0.02)

    append_to_curve(service, job_id, rows[20_000:])
    with page.expect_request(re.compile("after_step=20000&mean_of=16")):
        trend = page.evaluate(script, job_id)
    assert trend["steps"] == [16 * group + 8.5 for group in range(1312)] + [20_996.5]


@pytest.mark.parametrize("losses", [(-5, -0.5, -0.05, -0.005), (2, 0.01, 0, -0.3), (0, 0, 0, 0)])
def test_the_log_scale_draws_a_curve_that_is_not_positive(page, visit, service, project, losses):
    visit(f"jobs/{job_with_curve(service, project, [{'train_loss': loss} for loss in losses])}")
    chart = page.get_by_role("figure", name="Loss")
    wait_until(lambda: heights(chart, series=0), "the curve")
    linear = picture(chart)
    page.get_by_label("Log scale").check()
    wait_until(lambda: picture(chart) != linear, "a new picture")
    assert all(heights(chart, series=0, share=share) for share in (0.3, 0.6, 0.9))


def test_no_figure_of_a_tile_is_cut_off(page, visit, service, project):
    names = [f"{split}_reward_{side}" for split in ("train", "valid") for side in ("chosen", "rejected")]
    rows = [{"train_loss": 1.0} | dict.fromkeys(names, -0.001234), dict.fromkeys(names[:2], -0.001234)]
    visit(f"jobs/{job_with_curve(service, project, rows)}")
    expect(page.get_by_role("figure", name="rejected")).to_contain_text("Validation -0.001234 at step 1")
    is_cut = "parts => parts.some((part) => part.scrollWidth > part.clientWidth + 1 && part.clientWidth)"
    for width in (1280, 900, 340):
        page.set_viewport_size({"width": width, "height": 700})
        assert not page.locator(".tiles line-chart header, .tiles line-chart header *").evaluate_all(is_cut)
