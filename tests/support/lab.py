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

expect.set_options(timeout=90_000)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Lab:
    def __init__(self, page):
        self.page = page

    def new_notebook(self, kernel):
        self.page.add_style_tag(content=".Toastify { display: none }")
        self.page.locator(f".jp-LauncherCard[data-category='Notebook'][title^='{kernel}']").first.click()
        self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.page.locator("#jp-main-statusbar")).to_contain_text("Idle")

    def run(self, code):
        """Type into the last cell and run it. Returns its output area."""
        cells = self.page.locator(".jp-Notebook .jp-CodeCell")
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
def jupyterlab(folder, command=(sys.executable, "-m", "jupyterlab"), env=None):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root", "--IdentityProvider.token=secret"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly", "--ServerApp.port_retries=0"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen([*command, *options], cwd=folder, env={**os.environ, **(env or {})})

    def serving():
        assert server.poll() is None
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/api"):
            return True

    try:
        until(serving, 120)
        with sync_playwright() as playwright:
            chromium = playwright.chromium.launch(executable_path=browser, args=QUIET)
            page = chromium.new_page(viewport={"width": 1200, "height": 900})
            page.set_default_timeout(90_000)
            page.goto(f"{url}/lab?token=secret&reset")
            try:
                yield Lab(page)
            finally:
                Lab(page).screenshot("last")
    finally:
        server.terminate()
        try:
            server.wait(60)
        finally:
            server.kill()
