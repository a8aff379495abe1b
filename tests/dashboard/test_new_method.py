import json

import pytest
from playwright.sync_api import expect

from testkit.client import JOBS, jsonl
from testkit.service import run_service
from tests.new_method import GRADER, ROWS, environment_with_new_method


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new-method")
    with run_service(folder, toy=True, environment=environment_with_new_method(folder)) as service:
        yield service


def test_the_form_offers_a_new_method_with_its_own_hyperparameters(page, form, project):
    method = page.get_by_label("Method")
    expect(method).to_have_value("supervised")
    expect(page.get_by_label("Grader")).to_have_count(0)
    form.choose(jsonl(ROWS))
    page.get_by_text("More settings").click()
    method.select_option(label="DPO")
    page.get_by_label("Beta").fill("0.5")

    method.select_option(label="Best of N")
    expect(page.get_by_text("Imitate the best of several replies.")).to_be_visible()
    expect(page.get_by_label("Beta")).to_have_count(0)
    expect(page.get_by_label("Candidates")).to_have_value("")
    expect(page.get_by_label("Candidates")).to_have_attribute("placeholder", "4")
    form.fill({"Grader": json.dumps(GRADER), "Candidates": "6", "Keep ties": "No", "Pick": "median"})
    form.start()

    expect(page.locator(".page-header .badge")).to_have_text("Succeeded")
    expect(page.locator(".page-header")).to_contain_text("Best of N")
    (job,) = project.get(JOBS)["data"]
    wanted = {"candidates": 6, "keep_ties": False, "pick": "median"}
    assert wanted.items() <= job["method"]["best_of_n"]["hyperparameters"].items()
