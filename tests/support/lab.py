"""A real JupyterLab, driven in Chromium."""

import contextlib
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import free_port, until

PATIENCE = int(os.environ.get("RAYKERNELS_TEST_PATIENCE", 90)) * 1000
expect.set_options(timeout=PATIENCE)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Lab:
    def __init__(self, page, url=""):
        self.page, self.url = page, url

    def open(self, path=""):
        """Load JupyterLab anew, as after closing the tab, with only this file open."""
        self.page.goto(f"{self.url}/lab{path and '/tree/'}{path}?token=secret&reset")
        self.page.wait_for_function("window.jupyterapp && !document.querySelector('#jupyterlab-splash')")
        self.page.evaluate("jupyterapp.restored.then(() => null)")

    def command(self, name, **arguments):
        self.page.wait_for_function("name => jupyterapp.commands.hasCommand(name)", arg=name)
        self.page.evaluate("([name, given]) => { jupyterapp.commands.execute(name, given) }", [name, arguments])

    def save(self):
        """Wait for the whole command, since JupyterLab ignores the next save until then."""
        self.page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")

    def cell(self, number):
        return self.page.locator(".jp-NotebookPanel:visible .jp-CodeCell").nth(number)

    def click(self, label, within=None):
        (within or self.page).get_by_role("button", name=label, exact=True).click()

    def new_notebook(self, kernel):
        self.page.add_style_tag(content=".Toastify { display: none }")
        self.page.locator(f".jp-LauncherCard[data-category='Notebook'][title^='{kernel}']").first.click()
        self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.page.locator("#jp-main-statusbar")).to_contain_text("Idle")

    def run(self, code):
        """Type into the last cell and run it. Returns its output area."""
        cells = self.page.locator(".jp-NotebookPanel:visible .jp-CodeCell")
        cell = cells.nth(cells.count() - 1)
        cell.locator(".cm-content").fill(code)
        count = cells.count()
        self.page.keyboard.press("Shift+Enter")
        expect(cells).to_have_count(count + 1)
        return cell.locator(".jp-OutputArea").first

    def press(self, command):
        self.page.locator(f".jp-NotebookPanel-toolbar [data-command='{command}']").click()

    def screenshot(self, name):
        if folder := os.environ.get("RAYKERNELS_TEST_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))


@contextlib.contextmanager
def serving(folder, command=(sys.executable, "-m", "jupyterlab"), env=None):
    """Run a Jupyter server, and yield its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root", "--IdentityProvider.token=secret"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly", "--ServerApp.port_retries=0"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--expose-app-in-browser"]
    server = subprocess.Popen([*command, *options], cwd=folder, env={**os.environ, **(env or {})})

    def answers():
        assert server.poll() is None
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/api"):
            return True

    try:
        until(answers, 120)
        yield url
    finally:
        server.terminate()
        try:
            server.wait(60)
        finally:
            server.kill()


@contextlib.contextmanager
def browsing(url):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser, args=QUIET)
        page = chromium.new_page(viewport={"width": 1200, "height": 900})
        page.set_default_timeout(PATIENCE)
        page.on("dialog", lambda dialog: dialog.accept())  # It asks before a tab with unsaved changes is closed.
        page.on("pageerror", lambda error: print("In the browser:", error))  # pytest shows these if the test fails
        page.on("requestfailed", lambda request: print("In the browser:", request.failure, request.url))
        try:
            yield Lab(page, url)
        finally:
            Lab(page).screenshot("last")


@contextlib.contextmanager
def jupyterlab(folder, command=(sys.executable, "-m", "jupyterlab"), env=None):
    with serving(folder, command, env) as url, browsing(url) as lab:
        lab.open()
        yield lab
