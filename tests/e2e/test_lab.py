"""The main job, in a browser."""

import sys

from lab import expect, jupyterlab
from support import until

import raykernels


def test_a_notebook_on_a_ray_kernel(cluster, tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n0,1\n1,3\n2,2\n3,5\n")
    with jupyterlab(tmp_path, [sys.executable, "-m", "raykernels", "lab", "--gpus=1", "--namespace=lab"]) as lab:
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

        expect(lab.run("import os; os._exit(7)")).to_contain_text("exited with code 7")
        lab.page.locator(".jp-Dialog .jp-mod-accept").click()  # "It will restart automatically"
        expect(lab.run("6 * 7")).to_contain_text("42")
        lab.screenshot("death")
    until(lambda: not raykernels.list_kernels("lab"))
