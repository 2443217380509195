"""The magics in a real JupyterLab."""

from lab import jupyterlab
from playwright.sync_api import expect

WIDGETS = """%%raykernel
import ipywidgets, os
@ipywidgets.interact(n=(0, 10))
def square(n=3):
    print(f"{n} squared is {n * n} in process {os.getpid()}")"""


def test_a_widget_works_through_a_remote_cell(cluster, tmp_path):
    with jupyterlab(tmp_path) as lab:
        lab.new_notebook("Python 3")
        started = lab.run("%load_ext raykernels\n%raykernel start browser --cpus 0.1")
        expect(started.locator("table")).to_contain_text("CPU=0.1")
        local = lab.run("import os; os.getpid()").locator(".jp-RenderedText")
        output = lab.run(WIDGETS)
        captured = output.locator(".widget-output")
        expect(captured).to_contain_text("3 squared is 9")
        output.locator(".noUi-handle").press("ArrowRight")
        expect(captured).to_contain_text("4 squared is 16")
        assert (
            "3 squared" not in output.inner_text() and captured.inner_text().split()[-1] != local.inner_text().strip()
        )
        lab.screenshot("magics-widget")

        asking = lab.run("%%raykernel\nprint('Hello,', input('Name? ')); 1 / 0")
        asking.locator("input").fill("Ada")
        asking.locator("input").press("Enter")
        expect(asking).to_contain_text("Hello, Ada")
        expect(asking).to_contain_text("ZeroDivisionError: division by zero")

        expect(lab.run("%raykernel ls\n%raykernel logs -n 1\n%raykernel stop")).to_contain_text("Stopped browser.")
        lab.screenshot("magics-reports")
