import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from testkit.processes import program
from testkit.service import run_service
from tests.dashboard.forms import FormDriver

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright runs, its event loop is in the way of other tests'."""
    expect.set_options(timeout=PATIENCE_MS)
    # The shell draws pages with the same engine, but builds no browser window around each tab.
    path = shutil.which("chromium-headless-shell") or program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    with run_service(tmp_path_factory.mktemp("dashboard"), toy=True, allow_python_graders=True) as service:
        yield service


@pytest.fixture
def project(service):
    return service.new_project()


@pytest.fixture
def page(browser, service):
    """A signed-out tab. Any test fails if it throws, breaks its security policy or asks another host."""
    faults = []
    with browser.new_context(base_url=service.url) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(f"{service.url}/") or faults.append(sent.url))
        yield page
    assert faults == []


@pytest.fixture
def visit(page, project):
    """Opens an address in `page`, signing in on the way."""

    def visit(address):
        page.goto(f"/#/{address}")
        page.get_by_label("API key").fill(project.api_key)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()

    return visit


@pytest.fixture
def form(page, visit, tmp_path):
    """The new job's form, with a base model."""
    visit("new")
    page.get_by_label("Base model").fill("toy")
    return FormDriver(page, tmp_path)
