"""Tests of `report.html` in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import idkrun

pytestmark = pytest.mark.browser

NAME_WITH_MARKUP = "<img src=x onerror=document.title='ran'> $5"


@pytest.fixture
def page():
    chromium_path = shutil.which("chromium")
    assert chromium_path, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path, chromium_sandbox=os.geteuid() != 0)
        yield browser.new_page(offline=True, viewport={"width": 420, "height": 800})


def test_report_is_self_contained_and_escapes_user_text(page, tmp_path):
    policy_path = tmp_path / "policies.py"
    policy_path.write_text(f"POLICIES = {{{NAME_WITH_MARKUP!r}: lambda costs, *_: [len(costs) - 1]}}")
    run_result = idkrun.run("sweep-lambda", out=tmp_path / "run", scenarios=20, policy_file=policy_path)
    figure_count = len(list(run_result.folder.glob("*.png")))
    row_count = len(run_result.tables["results.csv"])
    report_path = (run_result.folder / "report.html").rename(tmp_path / "report.html")
    shutil.rmtree(run_result.folder)

    requested_urls = []
    console_messages = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(report_path.as_uri())

    assert requested_urls == [report_path.as_uri()]
    assert not console_messages
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * figure_count
    assert NAME_WITH_MARKUP in page.inner_text("body")
    assert "8.8%" in page.inner_text("body")
    assert page.inner_text("#command").startswith("idkrun sweep-lambda --set scenarios=20")
    assert "scenarios: 20" in page.inner_text("#settings")
    page.click("summary")
    assert page.locator("details tbody tr:visible").count() == row_count
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
