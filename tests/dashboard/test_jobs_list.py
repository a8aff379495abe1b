from playwright.sync_api import expect

from megatune_core.db.tables import Job, new_id
from testkit.client import JOBS


def test_jobs_are_searched_and_filtered_and_the_address_keeps_both(page, visit, project):
    endings = {"support bot": None, "support fails": {"raise_at": 1}, "sales bot": None}
    ids = [
        project.post(JOBS, project.job_body(script=script) | {"suffix": name})["id"]
        for name, script in endings.items()
    ]
    project.wait_for(ids[-1], "succeeded")
    visit("")
    names = page.locator("tbody .name")
    page.get_by_label("Search").press_sequentially("support")
    expect(names).to_have_text(["support fails", "support bot"])
    page.get_by_label("Status").select_option("Succeeded")
    expect(names).to_have_text(["support bot"])

    page.reload()
    expect(page.get_by_label("Search")).to_have_value("support")
    expect(names).to_have_text(["support bot"])
    page.get_by_label("Search").fill("nothing like it")
    page.get_by_role("button", name="Show all").click()
    expect(names).to_have_count(3)


def test_back_finds_the_list_as_it_was_left(page, visit, service, project):
    job = project.train()
    with service.db.write() as session:
        stored = {
            column.name: getattr(session.get_one(Job, job["id"]), column.name)
            for column in Job.__table__.columns
        }
        session.add_all(
            Job(**stored | {"id": new_id("ftjob-"), "name": f"{job['id']} {n}"}) for n in range(39)
        )
    visit("")
    page.get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Show older jobs").click()
    link = page.locator("tbody .name").nth(35)
    link.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    link.click()
    expect(page.get_by_role("region", name="Overview")).to_be_visible()
    assert page.evaluate("scrollY") == 0 < scrolled

    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(40)
    assert page.evaluate("scrollY") == scrolled
    expect(page.get_by_role("checkbox").first).to_be_checked()
    page.get_by_role("button", name="Untick all").click()
    expect(page.get_by_role("checkbox").first).not_to_be_checked()
