"""The JupyterLab extension in Chromium. The server has only a user's credential, and reaches the relay by a proxy."""

import contextlib
import os
import re
from types import SimpleNamespace

import nbformat
import pytest
import requests
from lab import browsing, expect, serving
from nbformat.v4 import new_code_cell, new_notebook
from proxy import Network
from support import RayCluster, Threads, cli, cli_json, until

import raykernels
from raykernels.client.discovery import access
from raykernels.jupyter import kernelspec

CONFIG = """
park_after = 2
users.isolation = "process"
pool.burst = 0
quotas.ada.resources = { CPU = 6 }

[profiles.small]
description = "For trying things"
resources = { CPU = 0.5, memory = "400Mi" }
max = { CPU = 4, memory = "2Gi" }

[profiles.gpu]
resources = { CPU = 1, GPU = 1, memory = "1Gi" }
label_selector = { name = "gpu" }

[profiles.other]
preload = ["json"]
"""
NVIDIA_SMI = """#!/bin/sh
[ "$*" = "--query-gpu=utilization.gpu,memory.used,memory.total --format=csv,noheader,nounits --id=0" ] &&
    echo "35, 2048, 16384"
"""
GATE = "import os, time\ndef gate(name):\n    while not os.path.exists({folder!r} + '/' + name): time.sleep(0.02)"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (project := folder / "project").mkdir()
    (folder / "nvidia-smi").write_text(NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    kinds = {"ray": {}, "named": {"name": "together", "detached": True}}
    for name, values in kinds.items():
        kernelspec.install(name, kernelspec.build(name, {"profile": "small", **values}), prefix=str(folder))
    with RayCluster(cpus=4) as cluster:
        cluster.add_node("gpu", 2, gpus=1, env={"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"})
        cluster.up(CONFIG)
        token = cli_json("token", "create", "ada", env=cluster.env)["token"]
        env = {"RAYKERNELS_HOME": str(folder / "home"), "RAYKERNELS_CLUSTER": "", "RAYKERNELS_SYNC_ALWAYS": "1"}
        cli("login", input=token, env=env)
        with contextlib.closing(Network(access.from_token(token).relays[0])) as network:
            env |= {"RAYKERNELS_RELAY": network.address, "JUPYTER_PATH": str(folder / "share/jupyter")}
            with serving(project, env=env) as url, browsing(url) as lab:
                yield SimpleNamespace(cluster=cluster, network=network, project=project, env=env, lab=lab, url=url)


@pytest.fixture
def lab(site):
    yield site.lab
    site.lab.screenshot(os.environ["PYTEST_CURRENT_TEST"].split("::")[1].split()[0])
    site.lab.page.goto("about:blank")
    site.lab.page.set_viewport_size({"width": 1200, "height": 900})
    site.lab.url, site.network.up = site.url, True
    for session in ask(site, "GET", "api/sessions").json():
        ask(site, "DELETE", f"api/sessions/{session['id']}")
    for info in kernels(site):
        raykernels.get(info.id, "ada", cluster=site.cluster.address).close()


def ask(site, method, path, **options):
    return requests.request(method, f"{site.url}/{path}", headers={"Authorization": "token secret"}, **options)


def kernels(site):
    return raykernels.list_kernels("ada", cluster=site.cluster.address)


@contextlib.contextmanager
def holding(site, **resources):
    """Another user's kernel has these. It is busy, so it is not parked."""
    with Threads() as threads, raykernels.start(cluster=site.cluster.address, **resources) as kernel:
        threads.submit(kernel.execute, "import time; time.sleep(600)")
        until(lambda: kernel.info().state == "busy")
        yield


def write(site, name, *cells, kernel="ray", **metadata):
    metadata["kernelspec"] = {"name": kernel, "display_name": kernel}
    nbformat.write(new_notebook(cells=list(map(new_code_cell, cells or [""])), metadata=metadata), site.project / name)


def status(lab):
    return lab.page.locator(".jp-NotebookPanel:visible .rk-Status")


def banner(lab):
    return lab.page.locator(".jp-NotebookPanel:visible .rk-Banner")


def open_notebook(site, lab, name, *cells, **options):
    write(site, name, *cells, **options)
    lab.open(name)
    expect(status(lab)).to_contain_text(re.compile(r"(Idle|Parked).*/ \d+ [MG]iB"))


def dialog(lab):
    return lab.page.locator(".jp-Dialog")


def save(site, lab, name):
    before = (site.project / name).stat().st_mtime_ns
    lab.save()
    assert (site.project / name).stat().st_mtime_ns != before
    expect(lab.page.locator(".jp-mod-dirty")).to_have_count(0)
    return nbformat.read(site.project / name, 4)


def test_the_toolbar_follows_the_kernel_and_watching_keeps_nothing_awake(site, lab):
    open_notebook(site, lab, "states.ipynb")
    expect(status(lab)).to_contain_text("Parked")
    lab.run("import time; kept = b'x' * (150 * 2**20)\nwhile True: pass")
    expect(status(lab)).to_contain_text(re.compile(r"BusyCPU [\d.]+ / 0.5(1[5-9]|2\d)\d / 400 MiB"))
    expect(status(lab)).not_to_contain_text("CPU 0 /")
    lab.press("notebook:interrupt-kernel")
    expect(status(lab)).to_contain_text("Parked")

    [info] = kernels(site)
    cli("hibernate", info.name, "--namespace=ada", env=site.cluster.env)
    expect(status(lab)).to_contain_text("Hibernated")
    lab.open("states.ipynb")
    expect(status(lab)).to_contain_text("Hibernated")
    expect(lab.cell(0)).to_have_count(1)
    assert [info.state for info in kernels(site)] == ["hibernated"]

    with holding(site, num_cpus=4), holding(site, num_cpus=2):
        output = lab.run("len(kept)")
        expect(status(lab)).to_contain_text("Waiting")
        expect(banner(lab)).to_contain_text("Waiting for CPU=0.5")
        lab.screenshot("waiting")
    expect(output).to_contain_text(str(150 * 2**20))

    site.network.cut(stay_down=True)
    expect(status(lab)).to_contain_text("Reconnecting")
    lab.command("raykernels:panel")
    expect(lab.page.locator(".rk-Panel")).to_contain_text("The cluster cannot be reached")
    output = lab.run("6 * 7")
    lab.screenshot("unreachable")
    site.network.up = True
    expect(output).to_contain_text("42")
    expect(banner(lab)).to_have_count(0)


def test_a_resize_shows_its_losses_can_be_cancelled_and_is_remembered(site, lab):
    open_notebook(site, lab, "size.ipynb")
    expect(lab.run("kept = 42; running = (n for n in range(3)); print('set')")).to_contain_text("set")
    status(lab).focus()
    lab.page.keyboard.press("Enter")
    expect(dialog(lab)).to_contain_text("your quota allows 6; the profile allows 4")
    expect(dialog(lab).locator("option:disabled")).to_have_text("other (needs a new kernel)")
    lab.screenshot("size")
    dialog(lab).get_by_label("CPUs").fill("5")
    lab.page.keyboard.press("Enter")
    expect(banner(lab)).to_contain_text("The kernel keeps its size. The profile 'small' allows CPU=4 at most")

    def choose_gpu():
        status(lab).click()
        dialog(lab).get_by_label("Profile").select_option("gpu")
        expect(dialog(lab).get_by_label("GPUs")).to_have_value("1")
        lab.click("Apply", dialog(lab))

    with holding(site, num_gpus=1):
        choose_gpu()
        expect(banner(lab)).to_contain_text("Waiting for CPU=1, ")
        lab.click("Cancel", banner(lab))
        expect(banner(lab)).to_contain_text("The resize was cancelled")
    choose_gpu()
    expect(dialog(lab)).to_contain_text(re.compile("Resize without these?.*running"))
    lab.screenshot("losses")
    assert [info.profile for info in kernels(site)] == ["small"]
    lab.click("Resize anyway", dialog(lab))
    expect(banner(lab)).to_contain_text("Resized to 1 CPU, 1 GiB, 1 GPU. It lost running")
    expect(lab.run("kept")).to_contain_text("42")
    expect(status(lab)).to_contain_text("GPU 0.35 / 1")

    size = save(site, lab, "size.ipynb").metadata.raykernels
    lab.command("notebook:shutdown-kernel")
    until(lambda: not kernels(site))
    lab.open("size.ipynb")
    expect(status(lab)).to_contain_text("GPU 0.35 / 1")
    [info] = kernels(site)
    assert "Asked for CPU=1, " in cli("explain", info.name, "--namespace=ada", env=site.cluster.env).stdout
    lab.command("notebook:shutdown-kernel")

    open_notebook(site, lab, "theirs.ipynb", raykernels=size)
    expect(banner(lab)).to_contain_text("This notebook asks for 1 CPU, 1 GPU, 1 GiB, with the profile gpu.")
    lab.screenshot("proposal")
    assert [info.profile for info in kernels(site)] == ["small"]
    lab.click("Resize", banner(lab))
    expect(status(lab)).to_contain_text("GPU")


def test_a_death_has_one_message_and_checkpoints_can_be_steered(site, lab):
    def has_checkpoint(count):
        with raykernels.get(kernels(site)[0].id, "ada", cluster=site.cluster.address) as kernel:
            return count in [one.execution_count for one in kernel.checkpoints()]

    def choose(label):
        lab.page.get_by_title("Checkpoints, and more").click()
        lab.page.get_by_role("menuitem", name=label).click()

    open_notebook(site, lab, "death.ipynb")
    lab.run("import os; os._exit(7)")
    expect(banner(lab)).to_contain_text("exited with code 7. Its variables are lost. The next cell starts it again.")
    expect(lab.run("answer = 42; print('set')")).to_contain_text("set")
    until(lambda: has_checkpoint(1))
    lab.run("import time; greedy = b'x' * (450 * 2**20); time.sleep(600)")
    expect(banner(lab)).to_contain_text(re.compile("its limit is 400 MiB. It is back.*after cell 1. Cell 2 is not"))
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
    lab.screenshot("death")
    expect(dialog(lab)).to_have_count(0)
    lab.click("Give it 800 MiB")
    expect(status(lab)).to_contain_text("/ 800 MiB")

    choose("Save a Checkpoint")
    dialog(lab).locator("input").fill("good")
    lab.page.keyboard.press("Enter")
    expect(banner(lab)).to_contain_text("Saved the checkpoint good of cell 1.")
    expect(lab.run("answer = 43; print('set')")).to_contain_text("set")
    until(lambda: has_checkpoint(3))
    expect(lab.run("answer = 44; print('set')")).to_contain_text("set")
    choose("Undo the Last Cell")
    expect(banner(lab)).to_contain_text("The variables are back as they were after cell 3.")
    expect(lab.run("answer")).to_contain_text("43")
    choose("Go Back to a Checkpoint")
    dialog(lab).get_by_label("good").check()
    lab.screenshot("checkpoints")
    lab.click("Go back", dialog(lab))
    expect(banner(lab)).to_contain_text("The variables are back.")
    expect(lab.run("answer")).to_contain_text("42")
    lab.command("apputils:change-theme", theme="JupyterLab Light")
    expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-light", "true")


def test_the_side_panel(site, lab):
    name, panel = "<img src=x onerror=alert(1)>.ipynb", lab.page.locator(".rk-Panel")
    (site.project / ".gitignore").write_text("*.big\n")
    (site.project / "<b>data.big").touch()
    write(site, name)
    lab.open()
    expect(lab.page.locator(".jp-LauncherCard[title^='ray'] img").first).to_have_attribute("src", re.compile("svg"))
    lab.screenshot("launcher")
    lab.command("docmanager:open", path=name)
    lab.page.get_by_title("Ray Kernels").click()
    expect(panel).to_contain_text(re.compile(f"Kernels of ada{re.escape(name)}.*GPU1 of 1 free.*CPU0.5 of 6 used"))
    expect(panel).to_contain_text("In sync.Left out:<b>data.big in .gitignore")
    expect(panel.get_by_text("dashboard")).to_have_count(0)

    code = "import http.server as h, threading as t\ns = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)"
    output = lab.run(f"{code}\nt.Thread(target=s.serve_forever, daemon=True).start(); print('port', s.server_port)")
    expect(output).to_contain_text("port")
    panel.get_by_label("Port").fill(port := re.findall(r"port (\d+)", output.inner_text())[0])
    lab.page.keyboard.press("Enter")
    assert "Directory listing" in requests.get(panel.get_by_role("link", name=port).get_attribute("href")).text
    lab.screenshot("panel")
    lab.page.set_viewport_size({"width": 480, "height": 700})
    lab.command("application:toggle-left-area")
    lab.command("raykernels:resize")
    expect(dialog(lab).get_by_label("CPUs")).to_be_in_viewport(ratio=1)
    lab.screenshot("narrow")
    lab.page.keyboard.press("Escape")
    lab.page.set_viewport_size({"width": 1200, "height": 900})

    lab.open()
    expect(lab.page.locator("#filebrowser")).to_be_visible()  # A new layout shows this, in the panel's place.
    expect(lab.page.locator(".jp-Launcher")).to_be_visible()
    lab.command("raykernels:panel")
    expect(panel).to_be_visible()
    expect(panel).to_contain_text(re.compile(f"{re.escape(name)}(Idle|Parked)"))
    lab.click(f"Hibernate {name}", panel)
    lab.click("Hibernate anyway", dialog(lab))
    expect(panel).to_contain_text("Hibernated")
    lab.click(f"Open {name}", panel)
    expect(status(lab)).to_contain_text("Hibernated")
    lab.click(f"Stop {name}", panel)
    lab.click("Stop", dialog(lab))
    expect(panel).to_contain_text("You have none.")
    expect(status(lab)).to_contain_text("Stopped")


def test_outputs_are_there_after_the_tab_was_closed_and_after_the_server_was_stopped(site, lab, tmp_path):
    def counts_and_outputs():
        cells = save(site, lab, "long.ipynb").cells
        texts = [[out.get("text") or out.data["text/plain"] for out in cell.outputs] for cell in cells]
        return [(cell.execution_count, "".join(text)) for cell, text in zip(cells, texts, strict=True)]

    def history():
        return cli("logs", kernels(site)[0].name, "--namespace=ada", env=site.cluster.env).stdout

    write(
        site,
        "long.ipynb",
        GATE.format(folder=str(tmp_path)) + "\nprint('opening'); gate('closed'); print('unseen')",
        "print('edited')",
        "for n in range(3): display('x' * 2**20)\nget_ipython().display_pub.clear_output(); print('end')",
        "shown = display('half', display_id=True); gate('reopened'); shown.update('whole'); print('live')",
        "print('before'); gate('stopped'); print('after', 'the stop')",
        "%raykernel status\n6 * 7",
    )
    with serving(site.project, env=site.env) as lab.url:
        lab.open("long.ipynb")
        expect(status(lab)).to_contain_text("/ 400 MiB")
        lab.command("raykernels:detach")
        expect(banner(lab)).to_contain_text("goes on running")
        lab.command("notebook:run-all-cells")
        expect(lab.cell(0).locator(".jp-OutputArea")).to_contain_text("opening")
        notebook = save(site, lab, "long.ipynb")
        lab.page.goto("about:blank")
        notebook.cells[1].source = "print('since')"
        nbformat.write(notebook, site.project / "long.ipynb")
        (tmp_path / "closed").mkdir()
        until(lambda: "'half'\n" in history())

        lab.open("long.ipynb")
        expect(lab.cell(3).locator(".jp-OutputArea")).to_have_text("'half'")
        expect(lab.cell(5).locator(".jp-InputPrompt")).to_have_text("[*]:")
        (tmp_path / "reopened").mkdir()
        expect(lab.cell(4).locator(".jp-OutputArea")).to_contain_text("before")
        cells = counts_and_outputs()
        assert cells[:2] == [(1, "opening\nunseen\n"), (None, "")]
        assert re.fullmatch(r"\[raykernels\] 2 MiB of this cell's output was not kept.*\nend\n", cells[2][1])
        assert cells[3:] == [(4, "'whole'live\n"), (None, "before\n"), (None, "")]
        lab.page.goto("about:blank")
    (tmp_path / "stopped").mkdir()
    until(lambda: "\n42" in history())
    cli("hibernate", kernels(site)[0].name, "--namespace=ada", env=site.cluster.env)

    lab.url = site.url
    lab.open("long.ipynb")
    expect(lab.cell(5).locator(".jp-InputPrompt")).to_have_text("[6]:")
    expect(status(lab)).to_contain_text("Hibernated")
    assert counts_and_outputs()[:5] == [*cells[:4], (5, "before\nafter the stop\n")]

    lab.command("notebook:clear-all-cell-outputs")
    cleared = counts_and_outputs()
    lab.open("long.ipynb")
    expect(lab.cell(5)).to_contain_text("6 * 7")
    expect(lab.run("print('again')")).to_contain_text("again")
    expect(lab.cell(5).locator(".jp-InputPrompt")).to_have_text("[7]:")
    assert counts_and_outputs()[:5] == cleared[:5] == [(None, "")] * 5


def test_a_second_notebook_on_a_named_kernel_is_told(site, lab):
    open_notebook(site, lab, "first.ipynb", kernel="named")
    expect(banner(lab)).to_have_count(0)
    open_notebook(site, lab, "second.ipynb", kernel="named")
    expect(banner(lab)).to_contain_text(re.compile("shares the kernel together.*first.ipynb"))
    expect(lab.run("1")).to_contain_text("shares the kernel 'together'")


def test_other_kernels_are_left_alone_and_the_routes_need_a_login(site, lab):
    write(site, "local.ipynb", kernel="python3")
    lab.open("local.ipynb")
    lab.wait_until_idle()
    lab.run("import os; os._exit(1)")
    expect(dialog(lab)).to_contain_text("appears to have died")
    expect(status(lab)).to_have_count(0)
    [session] = ask(site, "GET", "api/sessions").json()
    route = f"raykernels/kernels/{session['kernel']['id']}"
    assert ask(site, "POST", route, json={"action": "undo"}).json()["message"] == "This notebook has no Ray kernel."
    assert "not valid" in ask(site, "POST", "raykernels/cluster", data="{").json()["message"]
    for method, path in [("POST", route), ("GET", "raykernels/cluster"), ("GET", "raykernels/events")]:
        assert requests.request(method, f"{site.url}/{path}", allow_redirects=False).status_code in (302, 403)
