"""The bytes that a cell's output takes, both ways, counted by a TCP proxy that the client is made to dial."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import socketserver
import threading
from collections.abc import Iterator
from unittest import mock

from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import port_names

from ..errors import RayKernelsError
from .harness import OURS, Bench, Row, client_of, local_manager, run_cell, running, times_less
from .workloads import SETUP, WORKLOADS

PLAIN = "plain ZMQ"


class Meter:
    def __init__(self) -> None:
        self._sizes: list[int] = []

    @contextlib.contextmanager
    def proxy(self, host: str, port: int) -> Iterator[int]:
        """Yield a port on loopback that leads to `host:port`."""

        def carry(near: socket.socket, *_: object) -> None:
            with contextlib.suppress(OSError), socket.create_connection((host, port)) as far:
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := (source := select.select([near, far], [], [])[0][0]).recv(2**18):
                    self._sizes.append(len(data))
                    (far if source is near else near).sendall(data)

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), carry) as server:  # type: ignore[arg-type]
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
            try:
                yield server.server_address[1]
            finally:
                server.shutdown()

    def take(self) -> int:
        """Return the bytes that have passed since the last call."""
        sizes, self._sizes = self._sizes, []
        return sum(sizes)

    def kilobytes(self, client: BlockingKernelClient, cell: str) -> float:
        self.take()
        run_cell(client, cell)
        return self.take() / 1000


def measure(bench: Bench) -> list[Row]:
    workloads = [work for work in WORKLOADS if not work.needs or bench.has(work.name, work.needs)]
    rows = []
    with contextlib.ExitStack() as stack:
        sides = {OURS: _ours(bench, stack), PLAIN: _plain(stack)}
        for work in workloads:
            for _, client in sides.values():
                run_cell(client, f"{SETUP}\n{work.setup}")
            trials = {
                label: functools.partial(meter.kilobytes, client, work.cell) for label, (meter, client) in sides.items()
            }
            found = bench.interleave(work.name, trials, bench.runs // 3 + 1)  # bytes vary little
            rows.append(times_less(work.name, "kB", found[OURS], found[PLAIN], "times fewer bytes", work.target))
    return rows


def _ours(bench: Bench, stack: contextlib.ExitStack) -> tuple[Meter, BlockingKernelClient]:
    with bench.start() as kernel:
        link = kernel.info().link
    if link is None or link.carrier != "zmq":
        raise RayKernelsError("Bytes cannot be counted through Ray Client. Open the relay's port, or forward it.")
    host, _, port = link.address.rpartition(":")
    near = stack.enter_context((meter := Meter()).proxy(host.strip("[]"), int(port)))
    stack.enter_context(mock.patch.dict(os.environ, RAYKERNELS_RELAY=f"127.0.0.1:{near}"))
    return meter, stack.enter_context(client_of(stack.enter_context(bench.start()).connection_file))


def _plain(stack: contextlib.ExitStack) -> tuple[Meter, BlockingKernelClient]:
    meter, manager = Meter(), stack.enter_context(running(local_manager()))
    with client_of(manager.get_connection_info()) as direct:
        run_cell(direct, "pass")  # This waits until the kernel listens.
    ports = {name: stack.enter_context(meter.proxy(manager.ip, getattr(manager, name))) for name in port_names}
    return meter, stack.enter_context(client_of({**manager.get_connection_info(), **ports}))
