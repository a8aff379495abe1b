import hashlib
import tarfile

import pytest
from playwright.sync_api import expect

from testkit.client import CHECKPOINTS, JOBS, jsonl
from testkit.servers import run_service

QUESTION, ANSWER = "<b>Who?</b>", "  <img src=x>\nMe."


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model_folder):
    """With the real engine."""
    with run_service(tmp_path_factory.mktemp("dashboard"), models_dir=tiny_model_folder.parent) as service:
        yield service


def test_from_an_upload_through_the_preview_and_training_to_a_download(page, visit, project, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(jsonl([{"ask": QUESTION, "say": ANSWER}] * 4))
    visit("")
    page.get_by_role("main").get_by_role("link", name="New job").click()
    page.get_by_label("Base model").fill("tiny")
    page.get_by_label("Training file").set_input_files(tmp_path / "data.jsonl")
    page.get_by_label("Validation file").set_input_files(tmp_path / "data.jsonl")
    page.get_by_label("Learning rate").fill("1e-2")
    page.get_by_text("More settings").click()
    page.get_by_label("Columns").fill('{"prompt": "ask", "completion": "say"}')
    page.get_by_label("Other hyperparameters").fill('{"max_steps": 6, "eval_samples": 1}')
    page.get_by_role("button", name="Preview").click()

    example = page.locator("pre.example").first
    expect(example).to_contain_text(QUESTION)
    assert example.locator("mark").all_text_contents() == [f"{ANSWER}<|im_end|>"]
    expect(page.get_by_role("region", name="Memory plan")).to_contain_text("Optimizer state")
    assert project.get(JOBS)["data"] == []

    page.get_by_label("Name", exact=True).fill("first")
    expect(page.get_by_text("The form has changed")).to_be_visible()
    page.get_by_role("button", name="Start training").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download model").click()

    (job,) = project.get(JOBS)["data"]
    assert (job["suffix"], job["step"]) == ("first", 6)
    assert job["method"]["supervised"]["hyperparameters"]["learning_rate"] == 0.01
    listed = project.get(f"{CHECKPOINTS}/{project.checkpoints(job['id'])[0]['id']}/files")["data"]
    with tarfile.open(download.value.path()) as archive:
        sums = {
            entry.name: hashlib.sha256(archive.extractfile(entry).read()).hexdigest() for entry in archive
        }
    assert sums == {file["name"]: file["sha256"] for file in listed}

    expect(page.locator("line-chart h3")).to_contain_text(
        ["Loss", "Learning rate", "Gradient norm", "Tokens a second", "Memory"]
    )
    expect(page.get_by_role("figure", name="Loss")).to_contain_text(
        f"Validation {job['latest_metrics']['valid_loss']:.4g}"
    )
    expect(page.locator(".reply h3")).to_have_text(["Before training", "After step 6"])
    expect(page.locator(".prompt")).to_contain_text(QUESTION)
    expect(page.locator("main :is(img, .prompt b)")).to_have_count(0)
