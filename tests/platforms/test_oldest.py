"""From end to end on the oldest Python and the oldest of every dependency. `make test-oldest` runs this.

`make test-newest` runs a part of it on the newest Python.
"""

import importlib.metadata
import json
import os
import platform
import subprocess

import pytest
from ingress import cluster_with_jobs
from kernelspecs import WAYS, install, run, running
from support import cli, cli_json, until, value

import raykernels
from raykernels.client.discovery import access

CONFIG = """
park_after = 0
pool.spares = 1
profiles.secret.runtime_env.env_vars.PASSWORD = "hunter2"
"""


def from_elsewhere(site, *arguments):
    """Run a command on a machine whose Python, and perhaps Ray, is not the cluster's."""
    command = [os.environ["RAYKERNELS_TEST_OTHER_PYTHON"], "-m", "raykernels", *arguments]
    done = subprocess.run([*command, "--address", f"http://127.0.0.1:{site.dashboard_port}"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.fixture(scope="module")
def site():
    with cluster_with_jobs(2, gpus=1, resources={"neuron_cores": 2}) as site:
        (config := site.folder / "config.toml").write_text(CONFIG)
        from_elsewhere(site, "up", "--config", config)
        yield site


def test_these_are_the_oldest():
    found = [platform.python_version(), *map(importlib.metadata.version, ["ray", "ipykernel", "jupyter_client"])]
    assert [version.rpartition(".")[0] for version in found] == ["3.10", "2.52", "6.29", "8.6"]


def test_up_left_no_secret_in_rays_logs_or_folders(site):
    secrets = [b"hunter2", access.load(access.named("default")).keys.secret.encode()]
    files = [file for file in (site.folder / "ray/session_latest").resolve().rglob("*") if file.is_file()]
    assert any(file.name.startswith("job-driver-raykernels") for file in files)
    assert [file for file in files if any(secret in file.read_bytes() for secret in secrets)] == []


def test_a_kernel_runs_is_interrupted_hibernates_and_restarts(site, starter, tmp_path):
    kernel = starter(workdir=tmp_path)
    assert value(kernel, "import platform\nplatform.python_version()") == platform.python_version()
    assert value(kernel, "import ray\nray.get(ray.remote(lambda: 42).remote())") == 42
    sleep = "import time; kept = [1]; print(flush=True); time.sleep(600)"
    result = kernel.execute(sleep, timeout=60, on_output=lambda output: "text" in output and kernel.interrupt())
    assert result.error.ename == "KeyboardInterrupt"
    kernel.execute("ray.remote(lambda: 0).options(resources={'nowhere': 1}).remote();")
    with pytest.raises(raykernels.StateLoss, match="Ray tasks"):
        kernel.hibernate()
    kernel.execute("ray.shutdown()")
    kernel.hibernate()
    assert value(kernel, "kept") == [1]
    kernel.restart()
    assert value(kernel, "'kept' in dir()") is False


def test_a_kernel_that_crashes_is_restored_from_its_checkpoint(site, starter):
    kernel = starter(checkpoints=True)
    kernel.execute("class Point:\n    x = 3\npoint, large = Point(), bytearray(b'a' * 2**23)")
    with pytest.raises(raykernels.KernelDied, match="SIGSEGV"):
        kernel.execute("point.x = 4; import ctypes; ctypes.string_at(0)")
    report = kernel.restore()
    assert (report.skipped, report.doubts) == ({}, {})
    assert value(kernel, "[point.x, large.count(b'a')]") == [3, 2**23]


def test_accelerators(site, starter):
    kernel = starter(resources={"CPU": 1, "GPU": 1, "neuron_cores": 2})
    names = ["CUDA_VISIBLE_DEVICES", "NEURON_RT_VISIBLE_CORES"]
    assert value(kernel, f"import os\n[os.environ[name] for name in {names}]") == ["0", "0,1"]


def test_a_sandbox(site, starter):
    kernel = starter(isolation="sandbox")
    assert value(kernel, f"import os\nos.access({str(site.folder / 'config.toml')!r}, os.R_OK)") is False


def test_a_kernel_borrows_from_batch_work(site, starter):
    site.ray("import time\nbatch = [ray.remote(lambda: time.sleep(600)).remote() for _ in range(2)]\n0")
    until(lambda: site.free("CPU") == 0)
    assert value(starter(timeout=60), "6 * 7") == 42
    site.ray("[ray.cancel(task, force=True) for task in batch]")


@pytest.mark.parametrize("way", WAYS)
def test_a_kernelspec(site, way):
    with running(install(way, way)) as (manager, client):
        assert run(client, "x = 1; print(6 * 7)") == "42\n"
        manager.restart_kernel()
        client.wait_for_ready(60)
        assert run(client, "print('x' in dir())") == "False\n"


def test_the_doctor(site):
    checks = json.loads(cli("doctor", "--json", "--timeout=60", check=False).stdout)["checks"]
    assert [check for check in checks if check["verdict"] == "fail"] == []


def test_down(site):
    until(lambda: cli_json("ls") == [])
    from_elsewhere(site, "down")
    assert site.ray("ray.util.list_named_actors(all_namespaces=True)") == []
