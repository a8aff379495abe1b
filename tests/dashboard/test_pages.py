import re

from playwright.sync_api import expect

from megatune_core import keys
from testkit.client import JOBS, chat_rows, jsonl

MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"


def tab_to(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {target}")


def test_a_key_is_checked_kept_for_the_tab_and_dropped_once_revoked(page, service, project):
    page.goto("/")
    for wrong in ("wrong", "ключ"):
        page.get_by_label("API key").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("does not accept")

    page.get_by_label("API key").fill(f" {project.api_key} ")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    page.reload()
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert page.evaluate("localStorage.length") == 0

    keys.revoke_key(service.db, project.project)
    expect(page.get_by_role("alert")).to_contain_text("no longer accepts")
    assert page.evaluate("sessionStorage.length") == 0


def test_a_job_is_followed_paused_resumed_cancelled_and_deleted_by_keyboard(page, visit, project):
    job_id = project.submit(script={"hold_at": 3})
    waiting_id = project.submit()
    visit("")
    waiting, running = page.locator("tbody tr").nth(0), page.locator("tbody tr").nth(1)
    expect(running).to_contain_text(re.compile(r"Running\s+Step 3 of 5"))
    expect(waiting).to_contain_text("Number 1 in the queue")
    project.post(f"{JOBS}/{waiting_id}/cancel")

    def press(target):
        tab_to(page, target)
        page.keyboard.press("Enter")

    press(page.get_by_role("link", name="Workers"))
    expect(page.get_by_role("main")).to_contain_text("Host memory")
    press(page.get_by_role("link", name=job_id))
    status = page.locator(".page-header .badge")
    press(page.get_by_role("button", name="Pause"))
    expect(status).to_have_text("Paused")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()
    page.keyboard.press("Enter")
    expect(status).to_have_text("Running")

    cancel = page.get_by_role("button", name="Cancel", exact=True)
    press(cancel)
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    with page.expect_response(f"**/{job_id}/checkpoints*"):
        pass
    expect(cancel).to_be_focused()  # also after a refresh
    assert project.job(job_id)["status"] == "running"

    press(cancel)
    press(page.get_by_role("button", name="Cancel job"))
    expect(status).to_have_text("Cancelled")
    press(page.get_by_role("button", name="Delete"))
    press(page.get_by_role("button", name="Delete job"))
    expect(page.locator("tbody tr")).to_have_count(1)
    page.goto(f"/#/jobs/{job_id}")
    expect(page.get_by_role("heading", name="Not found")).to_be_visible()


def test_what_users_wrote_stays_text(page, visit, project):
    file = project.upload(
        chat_rows(toy={"say": MARKUP, "raise_at": 2}), name=f"{MARKUP.replace('/', '')}.jsonl"
    )
    body = {"model": "toy", "training_file": file["id"], "suffix": MARKUP, "metadata": {MARKUP: MARKUP}}
    project.wait_for(project.post(JOBS, body)["id"], "failed")
    injected = page.locator("main :is(img, b:not(.legend b))")

    visit("")
    expect(page.get_by_role("link", name=MARKUP)).to_be_visible()
    expect(injected).to_have_count(0)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.get_by_role("alert")).to_contain_text("illegal memory access")
    expect(page.get_by_role("region", name="Events")).to_contain_text(MARKUP)
    expect(page.get_by_role("region", name="Settings")).to_contain_text(f"{MARKUP}: {MARKUP}")
    expect(page.get_by_role("region", name="Settings")).to_contain_text(file["filename"])
    expect(injected).to_have_count(0)


def test_the_form_names_a_mistake_and_keeps_what_was_typed(page, visit, project, tmp_path):
    def choose(content):
        file = tmp_path / f"{len(content)}.jsonl"
        file.write_bytes(content)
        page.get_by_label("Training file").set_input_files(file)

    visit("new")
    start, alert = page.get_by_role("button", name="Start training"), page.get_by_role("alert").last
    page.get_by_label("Base model").fill("toy")
    choose(jsonl(chat_rows(1)) + b"{oops\n")
    expect(alert).to_contain_text("line 2")

    large = jsonl(chat_rows(17, padding="x" * 2**20))  # more than one part
    choose(large)
    for text, complaint in [("many", "must be a number"), ("0", "between 1 and")]:
        page.get_by_label("Batch size").fill(text)
        start.click()
        expect(alert).to_contain_text(complaint)
        expect(page.get_by_label("Batch size")).to_be_focused()

    page.get_by_label("Batch size").fill("2")
    start.click()
    expect(page.locator(".page-header .badge")).to_have_text("Succeeded")
    (job,) = project.get(JOBS)["data"]
    assert project.http.get(f"/v1/files/{job['training_file']}/content").content == large

    page.get_by_text("Files", exact=True).click()
    for button, start_of_file in [("config.json", b"{}"), ("Results CSV", b"step,")]:
        with page.expect_download() as download:
            page.get_by_role("button", name=button).click()
        assert download.value.path().read_bytes().startswith(start_of_file)


def test_an_outage_is_shown_and_outlasted(page, visit):
    visit("")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_text("The service does not answer")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("The service does not answer")).to_be_hidden()


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    page.emulate_media(color_scheme="dark")
    page.goto("/")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_role("button", name="Switch to the light theme").click()
    page.reload()
    expect(page.get_by_role("button", name="Switch to the dark theme")).to_be_visible()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_no_page_is_wider_than_a_phone(page, visit, project):
    ids = [project.post(JOBS, project.job_body() | {"suffix": "w" * 60})["id"] for _ in range(2)]
    project.wait_for(ids[-1], "succeeded")
    page.set_viewport_size({"width": 340, "height": 700})
    visit("")
    titles = {
        "": "Jobs",
        "new": "New job",
        "workers": "Workers",
        f"jobs/{ids[0]}": "w" * 60,
        f"compare/{','.join(ids)}": "Compare 2 jobs",
    }
    for address, title in titles.items():
        page.goto(f"/#/{address}")
        expect(page.get_by_role("heading", level=1)).to_have_text(title)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, address


def test_a_sample_shows_its_calls_and_folds_its_reasoning_away(page, visit, project):
    visit(f"jobs/{project.train()['id']}")
    reply = page.locator(".reply.after")
    expect(reply.locator("> p")).to_have_text("0!\ncount({})")
    expect(reply.get_by_text("It asks for 0.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("It asks for 0.")).to_be_visible()


def start_job(page, visit, tmp_path, method, typed):
    (tmp_path / "data.jsonl").write_bytes(jsonl(chat_rows(answer="1")))
    visit("new")
    page.get_by_label("Base model").fill("toy")
    page.get_by_label("Method").select_option(method)
    page.get_by_label("Training file").set_input_files(tmp_path / "data.jsonl")
    page.get_by_text("More settings").click()
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Start training").click()


def test_the_form_takes_a_teacher(page, visit, project, tmp_path):
    start_job(page, visit, tmp_path, "distillation", {"Teacher": "toy"})
    expect(page.locator(".page-header .badge")).to_have_text("Succeeded")
    assert project.get(JOBS)["data"][0]["method"]["distillation"]["teacher"] == "toy"


def test_the_form_takes_an_environment_and_samples_show_its_results(page, visit, tmp_path):
    start_job(page, visit, tmp_path, "reinforcement", {"Environment": "def call(name): ..."})
    expect(page.get_by_role("alert").last).to_contain_text("arguments")
    expect(page.get_by_label("Environment")).to_be_focused()

    page.get_by_label("Environment").fill("def call(name, arguments, item, state): ...")
    page.get_by_role("button", name="Start training").click()
    expect(page.locator(".reply.after > p")).to_have_text(["count({})", "<b>0</b>", "0!"])
