"""What the JupyterLab extension costs its server, and how soon it is told of a change."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from ..client import api
from ..client.kernel import Kernel
from ..errors import RayKernelsError
from ..jupyter import kernelspec
from ..wire.session import Channel
from .harness import SLIVER, Bench, Figure, Row, settle, times_as_much

NOTEBOOKS = 20
WATCH_FOR = 6
NAMESPACE = "bench-lab"
CHANGING = "import itertools, time\nfor n in itertools.count(): data = b'x' * (n % 23 * 2**20); time.sleep(0.7)"
"""A cell whose use is different each time that it is read."""


class _Server:
    def __init__(self, process: psutil.Process, port: int, token: str) -> None:
        self.process, self._address, self._header = process, f"127.0.0.1:{port}", {"Authorization": f"token {token}"}

    def ask(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(
            urllib.request.Request(f"http://{self._address}/{path}", data, self._header)
        ) as got:
            return json.load(got)

    @contextlib.contextmanager
    def watching(self, kernels: list[str]) -> Iterator[queue.SimpleQueue[dict[str, Any]]]:
        """Give the orders that a browser gives for its open notebooks, and yield the statuses that it is sent."""
        import websocket

        events: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        connection = websocket.create_connection(f"ws://{self._address}/raykernels/events", header=self._header)

        def read() -> None:
            with contextlib.suppress(websocket.WebSocketException, OSError, ValueError):
                while event := json.loads(connection.recv()):
                    events.put(event.get("status") or {})

        for kernel in kernels:
            for order in ("watch", "follow"):
                connection.send(json.dumps({"order": order, "key": kernel, "kernel": kernel}))
        threading.Thread(target=read, daemon=True).start()
        try:
            yield events
        finally:
            connection.abort()


@contextlib.contextmanager
def _serving(bench: Bench) -> Iterator[_Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    values = {"cluster": bench.cluster, "cpus": SLIVER, "shared_actor": True, "namespace": NAMESPACE}
    with tempfile.TemporaryDirectory(prefix="raykernels-") as folder:
        kernelspec.install("bench", kernelspec.build("bench", values), prefix=folder)
        os.mkdir(root := f"{folder}/notebooks")
        token = secrets.token_hex(16)
        env = {**os.environ, "JUPYTER_PATH": f"{folder}/share/jupyter", "JUPYTER_TOKEN": token}
        command = [sys.executable, "-m", "jupyter_server", f"--port={port}", "--allow-root", "--log-level=ERROR"]
        command.append("--ServerApp.jpserver_extensions=raykernels.lab=True")
        with subprocess.Popen(command, cwd=root, env=env) as process:
            try:
                server = _Server(psutil.Process(process.pid), port, token)
                while process.poll() is None:
                    with contextlib.suppress(OSError):
                        server.ask("api")
                        break
                    time.sleep(0.1)
                else:
                    raise RayKernelsError("Jupyter Server did not start. Install raykernels[lab].")
                yield server
            finally:
                process.terminate()


def measure(bench: Bench) -> list[Row]:
    def cpu() -> float:
        time.sleep(1)  # A browser that has just come is sent each kernel's history.
        began, before = time.monotonic(), sum(server.process.cpu_times()[:2])
        time.sleep(WATCH_FOR)
        return 100 * (sum(server.process.cpu_times()[:2]) - before) / (time.monotonic() - began)

    def watched() -> float:
        with server.watching(ids):
            return cpu()

    def cost(what: str) -> Row:
        settle(30)
        ours, plain = bench.interleave(what, {"watched": watched, "not watched": cpu}, bench.runs // 2 + 1).values()
        return Row(what, "% of a core", ours, plain, ours.median - plain.median, "points more", "under 2")

    with _serving(bench) as server, contextlib.ExitStack() as stack:
        ids = [server.ask("api/kernels", {"name": "bench"})["id"] for _ in range(NOTEBOOKS)]
        infos = api.list_kernels(NAMESPACE, cluster=bench.cluster)
        kernels = [stack.enter_context(api.get(info.id, NAMESPACE, cluster=bench.cluster)) for info in infos]
        rows = [cost(f"The server's CPU, with {NOTEBOOKS} idle notebooks")]
        with server.watching(ids) as events:
            rows.append(_delay(bench, kernels[0], events))
        for kernel in kernels:
            kernel._bridge.send(Channel.SHELL, "execute_request", {"code": CHANGING, "silent": False}).close()
        return [*rows, cost(f"The server's CPU, with {NOTEBOOKS} busy notebooks")]


def _delay(bench: Bench, kernel: Kernel, events: queue.SimpleQueue[dict[str, Any]]) -> Row:
    def until(state: str, change: Callable[[], object]) -> float:
        change()
        began = time.perf_counter()
        while (event := events.get(timeout=60)).get("name") != kernel.name or event["state"] != state:
            pass
        return (time.perf_counter() - began) * 1000

    def sleep() -> None:
        kernel._bridge.send(
            Channel.SHELL, "execute_request", {"code": "import time; time.sleep(60)", "silent": False}
        ).close()

    samples = []
    for _ in range(2 * bench.runs):
        samples += [until("busy", sleep), until("idle", kernel.interrupt)]
    slowest, second = Figure.of(f"the slowest of {len(samples)}", [max(samples)]), Figure.of("a second", [1000])
    return times_as_much("From a change of state to the browser", "ms", slowest, second, "of it", "1 or less")
