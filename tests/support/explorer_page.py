"""Starts `hwbed explore` and headless Chromium, and works the page as a user does."""

import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

_OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
)
_BUSY = (
    "#form [aria-busy=true], dialog [aria-busy=true], #overview-results[aria-busy=true], "
    "[role=tabpanel]:not([hidden]) [aria-busy=true]"
)


@contextmanager
def explorer(*arguments, hwbed=(sys.executable, "-m", "hwbed"), **options):
    """Yield the page's address. Ctrl-C must then stop the server cleanly."""
    command = [*hwbed, "explore", "--no-browser", "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(30)
            finally:
                server.kill()
    assert server.returncode == 0


def fetch(address, body=None, **headers):
    """Return the status and the body of a request that comes from no browser."""
    parts = urlsplit(address)
    with closing(HTTPConnection(parts.netloc)) as connection:
        connection.request(
            "GET" if body is None else "POST", address.partition(parts.netloc)[2], body, headers
        )
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert path, "The explorer's tests need Chromium on PATH, as from `apt-get install chromium`."
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_OFFLINE) as made,
    ):
        yield made


class Tab:
    def __init__(self, page):
        self.page, self.faults = page, []
        page.on("pageerror", lambda error: self.faults.append(str(error)))

    def __call__(self, selector):
        return self.page.locator(selector)

    def open(self, address):
        self.page.goto(address)
        self("#tabs button").first.wait_for()
        return self.rest()

    def rest(self):
        self.page.wait_for_function("busy => !document.querySelector(busy)", arg=_BUSY, polling=20)
        return self

    def field(self, key, within="#form"):
        found = self(f'{within} [data-key="{key}"]')
        if not found.is_visible():
            self(f'{within} details:has([data-key="{key}"]) > summary').click()
        return found

    def type(self, key, text, within="#form"):
        box = self.field(key, within).locator("input[type=text]")
        box.fill(str(text))
        box.press("Enter")
        return self.rest()

    def choose(self, key, label, within="#form"):
        self.field(key, within).locator("select").select_option(label=label)
        return self.rest()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()
        return self.rest()

    def view(self, name):
        self(f"#{name}-tab").click()
        return self.rest()

    def upload(self, name, path):
        with self.page.expect_file_chooser() as chooser:
            self.button(name).click()
        with self.page.expect_response("**/api/overview"):
            chooser.value.set_files(path)
        return self.rest()

    def download(self, name, folder):
        with self.page.expect_download() as started:
            self.button(name).click()
        started.value.save_as(path := Path(folder, started.value.suggested_filename))
        return path

    def figures(self):
        read = "tiles => tiles.map(({dataset}) => [dataset.figure, Number(dataset.value)])"
        return dict(self(".tile[data-value]").evaluate_all(read))
