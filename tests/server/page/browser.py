"""Chromium, kept to loopback, and a tab that notes whatever should not happen in it."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.harness import PATIENCE

_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
expect.set_options(timeout=1000 * PATIENCE)


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.fail("The web page's tests need chromium on the PATH. On Debian: apt-get install chromium", False)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


@contextlib.contextmanager
def tab(browser, url, refusals=(), **options):
    """The console may report replies with the statuses in `refusals`, and nothing else."""
    errors, requests = [], []
    with browser.new_context(**options) as context:
        context.set_default_timeout(1000 * PATIENCE)
        context.on("request", lambda request: requests.append(request.url))
        context.on("weberror", lambda error: errors.append(str(error.error)))
        context.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page = context.new_page()
        page.goto(url)
        yield page
    assert [error for error in errors if not any(f"status of {status}" in error for status in refusals)] == []
    assert [each for each in requests if not each.startswith(url.rpartition("/")[0] + "/")] == []


def ask(page, text):
    """Sends a message, and returns the body of its request."""
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/completions") as sent:
        page.get_by_label("Message", exact=True).press("Enter")
    return sent.value.post_data_json


def last_answer(page):
    """Once it has ended."""
    answer = page.locator(".answer").last
    answer.locator(".actions").wait_for()
    return answer
