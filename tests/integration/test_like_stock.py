"""Where a kernel that is awake could differ from a stock ipykernel, and does not."""

import gzip
import os
import sys

import pytest
from jupyter_client.manager import KernelManager
from kernelspecs import WAYS, install, messages_until_idle, run, running
from support import until, value

OTHER_PREFIX = """
    import jupyter_core.paths, os, site, sys, sysconfig
    noted = [sysconfig.get_path('data'), site.getsitepackages()[0], jupyter_core.paths.ENV_JUPYTER_PATH[0]]
    [path for path in noted if not path.startswith(sys.prefix)]
"""


@pytest.mark.parametrize("way", WAYS)
def test_the_managers_folder_arguments_variables_and_id_reach_the_kernel(cluster, way, tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path)
    manager = KernelManager(kernel_name=install(f"stock-{way}", way, "--env", "MODE"))
    manager.connection_file = str(tmp_path / "kernel-1234-abcd.json")
    env = {**os.environ, "MODE": "old", "JPY_SESSION_NAME": "Untitled.ipynb"}
    arguments = ["--InteractiveShell.ast_node_interactivity=none"]
    with running(manager, cwd="notebooks", env=env, extra_arguments=arguments) as (_, client):
        assert run(client, "import os; print(os.getcwd())") == f"{tmp_path}/notebooks\n"
        assert run(client, "print(get_ipython().ast_node_interactivity)") == "none\n"
        name = "import ipykernel; print(os.path.basename(ipykernel.get_connection_file()))"
        assert run(client, name) == "kernel-1234-abcd.json\n"
        manager.update_env(env={"MODE": "new", "JPY_SESSION_NAME": "renamed.ipynb"})
        manager.restart_kernel()
        client.wait_for_ready(60)
        assert run(client, "import os; print(os.environ['MODE'], __session__)") == "new renamed.ipynb\n"


def test_libraries_size_themselves_for_the_grant(start):
    kernel = start(num_cpus=1)
    workers = (
        "import concurrent.futures as f, joblib\n[joblib.effective_n_jobs(-1), f.ProcessPoolExecutor()._max_workers]"
    )
    assert value(kernel, workers) == [1, 1]
    kernel.resize(num_cpus=3)
    assert value(kernel, "f.ProcessPoolExecutor()._max_workers") == 3


def test_a_library_that_sizes_its_own_ray_joins_the_cluster(start):
    kernel = start()
    said = kernel.execute("import ray; ray.init(num_cpus=1, object_store_memory=10**8)").raise_for_error().stdout
    assert "joins this kernel's cluster, so it ignores num_cpus, object_store_memory." in said
    assert value(kernel, "ray.cluster_resources()['CPU']") == 8


def test_the_prefix_has_the_nodes_programs_and_data(start):
    kernel = start(label_selector={"name": "a"})
    prefix = value(kernel, "__import__('sys').prefix")
    assert prefix != sys.prefix
    assert os.path.isfile(f"{prefix}/share/jupyter/kernels/python3/kernel.json")
    assert kernel.execute(f"!{prefix}/bin/jupyter --paths").stdout.count(f"{prefix}/share/jupyter") == 1
    assert value(kernel, OTHER_PREFIX) == []


def test_a_clean_shutdown_waits_for_threads_and_finalises_modules(start, tmp_path):
    (tmp_path / "results.py").write_text("import gzip\nfile = gzip.open('module.gz', 'wt')\nfile.write('whole')")
    kernel = start(workdir=tmp_path)
    code = """
        import ctypes, results, subprocess, threading
        children = [subprocess.Popen(line, shell=True) for line in ("true", "trap '' TERM; sleep 100")]
        def outlive():
            threading.main_thread().join()
            open('thread', 'w').close()
        threading.Thread(target=outlive).start()
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b'buffered', ctypes.c_void_p(libc.fopen(b'native', b'w')))
    """
    kernel.execute(code).raise_for_error()
    kernel.close()
    assert (tmp_path / "thread").exists()
    assert gzip.decompress((tmp_path / "module.gz").read_bytes()) == b"whole"
    assert (tmp_path / "native").read_text() == "buffered"


def test_good_news_is_not_red_and_waits_for_a_cell_that_is_shown(cluster):
    def streams(code, **options):
        messages = messages_until_idle(client, client.execute(code, **options))
        return [message["content"] for message in messages if message["msg_type"] == "stream"]

    with running(install("resizing", "provisioner", "--name", "resizing")) as (_, client):
        streams("%raykernel resize --cpus 2")
        until(lambda: cluster.free("CPU") == 6)
        assert streams("pass", silent=True) == []
        assert streams("pass", store_history=False) == []
        assert until(lambda: streams("pass")) == [{"name": "stdout", "text": "[raykernels] Resized to CPU=2.\n"}]
