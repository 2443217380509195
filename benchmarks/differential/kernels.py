"""Local ipykernels, started anew or forked from a template that has imported some libraries, as `preload` does."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from raykernels.node.inkernel.agent import REQUEST

TIMEOUT = 600
_INSTALL = "__import__('raykernels.node.inkernel.agent').node.inkernel.agent.install(get_ipython().kernel)"
_ENVIRONMENT = {
    # Every kernel hashes strings alike. Otherwise two stock kernels would print a set in different orders.
    "PYTHONHASHSEED": "0",
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    "PYDEVD_DISABLE_FILE_VALIDATION": "1",
    "OMP_NUM_THREADS": "1",
    "SOURCE_DATE_EPOCH": "0",
}


class Launcher:
    """Starts kernels. With `preload`, one template forks them, and another forks the fresh process of each save."""

    def __init__(self, folder: Path, preload: Sequence[str] | None) -> None:
        self._folder = folder
        self._environment = os.environ | _ENVIRONMENT | {"IPYTHONDIR": str(folder / "ipython")}
        self._templates = []
        # The second template has other addresses and other hashes, as a fresh process has.
        for name, seed in () if preload is None else (("kernels", "0"), ("trials", "1")):
            command = [sys.executable, __file__, str(folder / name), *(preload or ())]
            environment = self._environment | {"PYTHONHASHSEED": seed}
            self._templates.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
        for template in self._templates:
            if not template.stdout or not template.stdout.readline():
                raise SystemExit(f"A template could not import {', '.join(preload or ())}.")

    def start(self, folder: Path) -> Kernel:
        name = self._folder / uuid.uuid4().hex[:8]
        file, _ = write_connection_file(f"{name}.json", transport="ipc", ip=str(name), key=b"key")
        if self._templates:
            return Kernel(_fork(str(self._folder / "kernels"), str(folder), self._environment, file)[1], file)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", file]
        quiet = subprocess.DEVNULL
        return Kernel(psutil.Popen(command, cwd=folder, env=self._environment, stdout=quiet, stderr=quiet), file)

    def close(self) -> None:
        for template in self._templates:
            template.kill()
            template.wait()


@contextlib.contextmanager
def launching(preload: Sequence[str] | None) -> Iterator[Launcher]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Launcher(Path(folder), preload)) as launcher:
        yield launcher


class Kernel:
    """A stock ipykernel, which also answers the requests to save and to restore."""

    def __init__(self, process: psutil.Process, file: str) -> None:
        self.process = process
        self._client = BlockingKernelClient(connection_file=file)
        self._client.load_connection_file()
        self._client.start_channels(stdin=False, hb=False, control=False)
        self._client.iopub_channel.get_msg(timeout=TIMEOUT)  # its welcome, after which no output is missed
        self.execute(_INSTALL, silent=True)

    def execute(self, code: str, silent: bool = False) -> list[dict[str, Any]]:
        """Run a cell, and return what it published."""
        messages: list[dict[str, Any]] = []
        options = {"silent": silent, "allow_stdin": False, "stop_on_error": False, "timeout": TIMEOUT}
        self._client.execute_interactive(code, output_hook=messages.append, **options)
        return messages

    def request(self, op: str, **content: Any) -> dict[str, Any]:
        self._client.shell_channel.send(self._client.session.msg(REQUEST, {"op": op, **content}))
        for _ in range(TIMEOUT):
            if self._client.shell_channel.socket.poll(1000):
                return self._client.get_shell_msg()["content"]
            if not self.process.is_running():
                break
        return {"status": "error", "evalue": "the kernel died or hung"}

    def close(self) -> None:
        self._client.stop_channels()
        with contextlib.suppress(psutil.Error):
            for process in (*self.process.children(recursive=True), self.process):
                process.kill()


def _fork(template: str, folder: str, environment: dict[str, str], file: str | None) -> tuple[Connection, Any]:
    """Have a template fork a kernel with this connection file, or without one the fresh process of a save."""
    connection = Client(template)
    connection.send((folder, environment, file))
    return connection, _Forked(connection.recv())


class _Forked(psutil.Process):
    """A template's child, which may have ended already."""

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            super().kill()


def _serve(address: str, preload: Sequence[str]) -> None:
    del sys.path[0]
    for name in ("ipykernel.debugger", "IPython.extensions.storemagic", "raykernels.node.snapshot", *preload):
        importlib.import_module(name)
    listener = Listener(address)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while True:
        with listener.accept() as connection:
            if os.fork() == 0:
                try:
                    _become(connection, str(Path(address).with_name("trials")))
                finally:
                    os._exit(1)


def _become(connection: Connection, trials: str) -> None:
    from ipykernel.kernelapp import IPKernelApp

    from raykernels.node.snapshot import trial

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    folder, environment, file = connection.recv()
    os.chdir(folder)
    os.environ.update(environment)
    connection.send(os.getpid())
    if file is None:
        trial.serve(connection.fileno())
    trial.launch = lambda: _fork(trials, os.getcwd(), dict(os.environ), None)
    sys.argv = ["ipykernel_launcher.py", "-f", file]
    IPKernelApp.launch_instance(sys.argv[1:])


if __name__ == "__main__":
    # IPython puts the user's namespace in place of `__main__`, and the forks go on using this module's.
    _this = sys.modules["__main__"]
    _serve(sys.argv[1], sys.argv[2:])
