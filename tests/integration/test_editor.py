"""VS Code, as its extension's source has it: kernelProcess.node.ts, kernelEnvVarsService.node.ts and
rawKernelConnection.node.ts of microsoft/vscode-jupyter."""

import contextlib
import os
import re
import subprocess
import sys
import uuid

import psutil
import pytest
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import get_kernel_spec
from kernelspecs import install, messages_until_idle, run, text_of
from support import alive, until

import raykernels

HOST = "import subprocess, sys; print(subprocess.Popen(sys.argv[1:]).pid, flush=True); input()"
"""The extension's host process, which starts a kernel with no session of its own and no JPY_PARENT_PID."""


class Notebook:
    """One open notebook."""

    def __init__(self, name, folder):
        self.spec, self.folder, self.session = get_kernel_spec(name), folder, uuid.uuid4().hex
        self.started = contextlib.ExitStack()
        self.launch()

    def launch(self):
        file = str(self.folder / f"kernel-v3{os.urandom(20).hex()}.json")
        write_connection_file(file, ip="127.0.0.1", key=uuid.uuid4().hex.encode())
        env = {name: text for name, text in os.environ.items() if name != "JPY_PARENT_PID"}
        for name, text in self.spec.env.items():
            env[name] = re.sub(r"(?<!\\)\$\{(\w+)\}", lambda found: env.get(found[1], ""), text).replace("\\$", "$")
        command = [sys.executable, "-Sc", HOST, *(word.replace("{connection_file}", file) for word in self.spec.argv)]
        self.host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, cwd=self.folder)
        self.started.enter_context(self.host)
        self.started.callback(self.host.kill)
        self.launcher = psutil.Process(int(self.host.stdout.readline()))
        self.client = BlockingKernelClient(connection_file=file)
        self.client.load_connection_file()
        self.client.session.session = self.session
        self.client.start_channels(hb=False)
        self.started.callback(self.client.stop_channels)
        self.client.kernel_info(reply=True, timeout=60)
        self.client.wait_for_ready(60)

    def close(self):
        """It sends no shutdown_request, and does not wait."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self.launcher.children(recursive=True), self.launcher]:
                process.terminate()

    def restart(self):
        self.close()
        self.launch()


@pytest.fixture
def open_notebook(cluster, tmp_path):
    with contextlib.ExitStack() as stack:

        def open_notebook(*options):
            notebook = Notebook(install("editor", "provisioner", "--namespace=vscode", *options), tmp_path)
            stack.enter_context(notebook.started)
            stack.callback(notebook.close)
            return notebook

        yield open_notebook
    for info in raykernels.list_kernels("vscode"):
        with contextlib.suppress(raykernels.RayKernelsError):
            raykernels.get(info.name, "vscode").close()


def test_launch_interrupt_restart_and_close(open_notebook):
    secret = r"a$b $$ ${HOME} \$ 100%24"
    notebook = open_notebook("--name=mine", f"--env=SECRET={secret}")
    assert run(notebook.client, "import os; x = 1; print(os.environ['SECRET'])") == f"{secret}\n"
    request = notebook.client.execute("import time; print(flush=True); time.sleep(600)", stop_on_error=False)
    until(lambda: notebook.client.get_iopub_msg(timeout=60)["msg_type"] == "stream")
    notebook.client.control_channel.send(notebook.client.session.msg("interrupt_request", {}))
    assert "KeyboardInterrupt" in text_of(messages_until_idle(notebook.client, request))
    notebook.restart()
    assert run(notebook.client, "print('x' in dir())") == "False\n"
    notebook.close()
    until(lambda: not raykernels.list_kernels("vscode"))


def test_a_detached_kernel_outlives_its_notebook_and_restart_restarts_it(open_notebook):
    first = open_notebook("--detached", "--name=lasting")
    run(first.client, "x = 1")
    first.close()
    second = open_notebook("--detached", "--name=lasting")
    assert run(second.client, "print(x)") == "1\n"
    second.restart()
    assert run(second.client, "print('x' in dir())") == "False\n"


def test_a_crash_of_the_editor_frees_the_kernel(open_notebook):
    notebook = open_notebook("--grace=1h")
    notebook.host.kill()
    until(lambda: not alive(notebook.launcher.pid))
    until(lambda: not raykernels.list_kernels("vscode"))
