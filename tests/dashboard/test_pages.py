import re

from playwright.sync_api import expect

from testkit.client import JOBS, chat_rows

MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"


def tab_to(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab never reaches {target}")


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
    injected = page.locator("main :is(img, b:not(.legend b, .drop-zone b, summary b))")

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
    page.get_by_role("button", name="Edit and run again").click()
    expect(page.locator(".drop-zone").first).to_contain_text(file["filename"])
    expect(injected).to_have_count(0)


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
        "files": "Files",
        "exports": "Exports",
        "evaluations": "Evaluations",
        "evaluations/new": "New evaluation",
        f"jobs/{ids[0]}": "w" * 60,
        f"compare/{','.join(ids)}": "Compare 2 jobs",
    }
    for address, title in titles.items():
        page.goto(f"/#/{address}")
        expect(page.get_by_role("heading", level=1)).to_have_text(title)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, address


def test_browsers_ask_whether_a_module_has_changed_before_they_use_their_copy(service):
    for path in ("/", "/dashboard/main.js", "/dashboard/methods.js"):
        assert service.http.get(path).headers["cache-control"] == "no-cache"
