import pytest
from playwright.sync_api import expect

from megatune_core import keys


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


def sign_in(tab, key, remember=False):
    tab.goto("/")
    tab.get_by_label("API key").fill(key)
    tab.get_by_label("Stay signed in").set_checked(remember)
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("button", name="Sign out")).to_be_visible()


@pytest.mark.parametrize("remember", [False, True])
def test_signing_out_in_one_tab_signs_out_the_others(page, project, remember):
    other = page.context.new_page()
    other.goto("/")
    sign_in(page, project.api_key, remember)
    if not remember:
        sign_in(other, project.api_key)
    expect(other.get_by_role("banner")).to_contain_text(f"Project {project.project}")

    page.get_by_role("button", name="Sign out").click()
    expect(other.get_by_role("alert")).to_have_text("You were signed out in another tab.")
    expect(other.get_by_role("banner")).not_to_contain_text(project.project)
    assert other.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_draft_stays_with_its_project(page, form, service, project):
    for key, text in [(service.new_project().api_key, ""), (project.api_key, "toy")]:
        page.get_by_role("button", name="Sign out").click()
        sign_in(page, key)
        page.goto("/#/new")
        expect(form.field("Base model")).to_have_value(text)
