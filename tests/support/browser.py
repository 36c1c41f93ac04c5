"""Opens a page in Chromium, offline."""

import shutil
from contextlib import contextmanager

import pytest

MARKUP = "</script><script>document.title='run'</script><svg onload=alert(1)><!--"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright  # a GPU host need not have it

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@contextmanager
def opened(browser, path):
    """The page must ask for nothing but itself, and complain of nothing."""
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: complaints.append(str(what)))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()] and complaints == []
