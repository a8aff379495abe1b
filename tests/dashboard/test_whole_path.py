import hashlib
import json
import re
import tarfile

import pytest
from playwright.sync_api import expect

from testkit.client import CHECKPOINTS, EVALUATIONS, EXPORTS, JOBS, jsonl
from testkit.service import run_service
from tests.dashboard.forms import FormDriver

QUESTION, ANSWER = "<b>Who?</b>", "  <img src=x>\nMe."


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model_folder):
    """With the real engine."""
    with run_service(tmp_path_factory.mktemp("dashboard"), models_dir=tiny_model_folder.parent) as service:
        yield service


def test_from_an_upload_through_the_preview_and_training_to_a_download(page, form, project):
    rows = jsonl([{"ask": QUESTION, "say": ANSWER}] * 4)
    form.choose(rows)
    form.choose(rows, "held.jsonl", "Validation file (optional)")
    form.map_columns({"Prompt": "ask", "Reply": "say"})
    other = '{"max_steps": 6, "eval_samples": 1}'
    form.fill({"Base model": "tiny", "Learning rate": "1e-2", "Other hyperparameters": other})
    form.press("Preview")

    example = page.locator("pre.example").first
    expect(example).to_contain_text(QUESTION)
    assert example.locator("mark").all_text_contents() == [f"{ANSWER}<|im_end|>"]
    expect(page.get_by_role("region", name="Memory plan")).to_contain_text("Optimizer state")
    expect(page.get_by_role("region", name="Preview")).to_contain_text(re.compile(r"Estimated time\s*\d+s"))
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


def test_a_preview_labels_the_two_sides_of_a_pair(page, form):
    form.choose(jsonl([{"prompt": "Hi", "chosen": "Hello" + "\n." * 60, "rejected": "Go away"}]))
    form.fill({"Base model": "tiny", "Method": "DPO"})
    form.press("Preview")
    sides = page.get_by_role("region", name="Preview").locator("figure")
    expect(sides.locator("figcaption")).to_have_text(["Chosen", "Rejected"])
    expect(sides.locator("mark")).to_have_text([re.compile("^Hello"), "Go away<|im_end|>"])
    box, reply = (sides.first.locator(part).bounding_box() for part in (".from-its-end", "mark"))
    assert 0 < reply["y"] - box["y"] < box["height"]  # a long reply opens where it begins


def test_a_preview_says_which_replies_are_desirable(page, form):
    form.choose(b"prompt,completion,Liked\nHi,Hello,true\nHi,Go away,false\n", "votes.csv")
    form.fill({"Base model": "tiny", "Method": "KTO"})
    form.map_columns({"Label (true is good)": "Liked"})
    form.press("Preview")
    expect(page.locator("#preview figcaption")).to_have_text(["Desirable", "Undesirable"])


def test_a_model_is_evaluated_beside_its_base(page, visit, project, tmp_path):
    rows = [{"prompt": "Who?", "completion": "Me."}]
    job = project.train("tiny", rows=rows * 4, max_steps=40, learning_rate=1e-2, eval_samples=0)
    visit(f"jobs/{job['id']}")
    page.locator(".page-header").get_by_role("button", name="Evaluate").click()
    form = FormDriver(page, tmp_path)
    form.choose(b"q,a\nWho?,Me.\nWho?,You.\nWho?,Me.\n", "test.csv", "File of test rows")
    form.map_columns({"Prompt": "q", "Reply": "a"}, "File of test rows")
    form.fill({"Longest reply": "0"})
    form.press("Start evaluating")
    expect(form.error("Longest reply")).to_contain_text("“Longest reply”")
    form.fill({"Longest reply": "8"})
    form.press("Start evaluating")

    base, tuned = (page.get_by_role("region", name="Results").locator("tbody tr").nth(n) for n in range(2))
    expect(base).to_contain_text(re.compile(r"tiny\s*0.000"))
    expect(tuned).to_contain_text(re.compile(r"0.667.*2 better, 0 worse", re.DOTALL))
    expect(page.locator(".exchange > small")).to_have_text(["Line 2", "Line 4"])
    expect(page.locator(".reply.ahead p")).to_have_text(["Me.", "Me."])
    page.get_by_label("Which rows").select_option(label="All rows (3)")
    expect(page.locator(".reply.expected p")).to_have_text(["Me.", "You.", "Me."])
    assert_fits_a_phone(page)

    # A result file that takes many reads, with characters and lines that straddle them.
    (evaluation,) = project.get(EVALUATIONS)["data"]
    path = f"/v1/files/{evaluation['result_file']}/content"
    row = json.loads(project.http.get(path).text.splitlines()[0])
    row["messages"][0]["content"] = question = "Кто\u2028🙂" * 200
    scores = [[{"score": n % 2}, {"score": n % 3 // 2}] for n in range(1800)]
    lines = "".join(json.dumps(row | {"replies": each}, ensure_ascii=False) + "\n" for each in scores)
    page.route(f"**{path}", lambda route: route.fulfill(body=lines))
    page.reload()
    expect(tuned).to_contain_text("300 better, 600 worse")
    assert page.locator(".prompt").all_text_contents() == [question] * 20

    page.get_by_role("link", name="Evaluations").click()
    expect(page.locator(".scored > b")).to_have_text(["0.000", "0.667"])


def test_an_adapter_is_exported_downloaded_and_deleted(page, visit, project, tmp_path):
    job = project.train("tiny", max_steps=1, lora={"rank": 2}, eval_samples=0)
    visit(f"jobs/{job['id']}")
    page.locator(".page-header").get_by_role("link", name="Export").click()
    form = FormDriver(page, tmp_path)
    form.press("Start exporting")
    expect(form.error("Format")).to_contain_text("MEGATUNE_LLAMA_CPP_DIR")
    form.fill({"Format": "Merged model", "Push to Hugging Face": "me/mine"})
    form.press("Start exporting")
    expect(form.error("Push to Hugging Face")).to_contain_text("MEGATUNE_ALLOW_HUB_PUSH")
    form.fill({"Push to Hugging Face": ""})
    form.press("Start exporting")
    expect(page.get_by_role("region", name="Result")).to_contain_text("model.safetensors")
    assert_fits_a_phone(page)

    page.get_by_role("link", name=job["fine_tuned_model"]).click()
    exports = page.get_by_role("region", name="Exports")
    with page.expect_download() as download:
        exports.get_by_role("button", name="Download").click()
    with tarfile.open(download.value.path()) as archive:
        assert "model.safetensors" in archive.getnames()

    exports.get_by_role("link", name="Merged model").click()
    expect(page.get_by_role("heading", name="Merged model")).to_be_visible()
    form.press("Delete")
    form.press("Delete export")
    expect(page.get_by_text("No exports yet")).to_be_visible()
    assert project.get(EXPORTS)["data"] == []


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
