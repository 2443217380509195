"""The main job, in a browser."""

import re
import sys

from lab import expect, jupyterlab
from support import until

import raykernels


def checkpoints():
    with raykernels.get(raykernels.list_kernels("lab")[0].name, "lab") as kernel:
        return kernel.checkpoints()


def test_a_notebook_on_a_ray_kernel(cluster, tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n0,1\n1,3\n2,2\n3,5\n")
    command = [sys.executable, "-m", "raykernels", "lab", "--gpus=1", "--namespace=lab", "--checkpoints"]
    with jupyterlab(tmp_path, command) as lab:
        lab.new_notebook("Python 3 (Ray")
        expect(lab.run("%raykernel status")).to_contain_text("GPU")
        assert [info.resources for info in raykernels.list_kernels("lab")] == [{"CPU": 1, "GPU": 1}]

        plot = lab.run("import pandas as pd\npd.read_csv('data.csv').plot(x='x', figsize=(5, 1.8));")
        expect(plot.locator("img")).to_be_visible()

        slider = lab.run("from ipywidgets import interact\ninteract(lambda n: print('square', n * n), n=(0, 10));")
        expect(slider).to_contain_text("square 25")
        slider.locator(".noUi-handle").press("ArrowRight")
        expect(slider).to_contain_text("square 36")
        lab.screenshot("notebook")

        sleeper = lab.run("import time; print('asleep'); time.sleep(600)")
        expect(sleeper).to_contain_text("asleep")
        lab.press("notebook:interrupt-kernel")
        expect(sleeper).to_contain_text("KeyboardInterrupt")

        [before] = raykernels.list_kernels("lab")
        lab.press("notebook:restart-kernel")
        lab.page.locator(".jp-Dialog .jp-mod-accept").click()
        until(lambda: raykernels.list_kernels("lab")[0].pid not in (before.pid, None))
        lab.wait_until_idle()
        expect(lab.run("pd")).to_contain_text("NameError")

        expect(lab.run("answer = 6 * 7; print('set')")).to_contain_text("set")
        until(lambda: 2 in [one.execution_count for one in checkpoints()])
        expect(lab.run("import os; answer = 0; os._exit(7)")).to_contain_text("exited with code 7")
        expect(lab.run("answer")).to_contain_text(re.compile(r"as they were after cell 2.*42", re.S))
        lab.screenshot("death")
        until(lambda: 4 in [one.execution_count for one in checkpoints()])
        expect(lab.run("answer = 'mistake'; print('set')")).to_contain_text("set")
        expect(lab.run("%raykernel undo")).to_contain_text("stay")
        expect(lab.run("answer")).to_contain_text("42")
        lab.screenshot("undo")
    until(lambda: not raykernels.list_kernels("lab"))
