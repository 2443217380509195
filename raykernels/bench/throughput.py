"""One large binary buffer from the kernel, beside the most that encryption and a relay's hop allow."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient

from .harness import LOCAL, OURS, Bench, Row, client_of, connected, local_manager, run_cell, settle, times_as_much
from .workloads import BUFFER, MAKE_BUFFER, SEND_BUFFER

PIECE = 256 * 1024
WHOLE, PIECES = "bare CurveZMQ, whole", "bare CurveZMQ, in pieces"


def speed(client: BlockingKernelClient) -> float:
    """Return the speed, in MB/s, at which one large buffer comes from the kernel."""
    return BUFFER / 1000 / run_cell(client, SEND_BUFFER, timeout=600)


def _rate(transfer: Callable[[], object]) -> float:
    began = time.perf_counter()
    transfer()
    return BUFFER / 1e6 / (time.perf_counter() - began)


def measure(bench: Bench) -> list[Row]:
    what = "A 64 MiB buffer"
    with (
        bench.start() as kernel,
        client_of(kernel.connection_file) as ours,
        connected(local_manager()) as local,
        _bare() as bare,
    ):
        for client in (ours, local):
            run_cell(client, MAKE_BUFFER)
        kernel.push(pushed=(data := bytearray(os.urandom(BUFFER))))
        trials: dict[str, Callable[[], float]] = {
            OURS: functools.partial(speed, ours),
            "push": lambda: _rate(lambda: kernel.push(pushed=data)),
            "pull": lambda: _rate(lambda: kernel.pull("pushed")),
            WHOLE: functools.partial(bare, BUFFER),
            PIECES: functools.partial(bare, PIECE),
            LOCAL: functools.partial(speed, local),
        }
        settle()
        found = bench.interleave(what, trials)
    pairs = [(what, OURS, WHOLE, "0.8 or more"), (what, OURS, PIECES, "0.7 or more"), (what, OURS, LOCAL, "")]
    pairs += [(f"{way} of 64 MiB", way, PIECES, "0.7 or more") for way in ("push", "pull")]
    return [
        times_as_much(title, "MB/s", found[ours], found[theirs], "times as fast", target)
        for title, ours, theirs, target in pairs
    ]


@contextlib.contextmanager
def _bare() -> Iterator[Callable[[int], float]]:
    """A sender and a proxy, each in a process of its own, with both hops encrypted. Yields a trial by piece size."""
    public, secret = zmq.curve_keypair()
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()

    def start(target: Callable[..., None], *arguments: Any) -> None:
        (process := processes.Process(target=target, args=arguments, daemon=True)).start()
        stack.callback(process.join)
        stack.callback(process.kill)

    def trial(size: int) -> float:
        began, received = time.perf_counter(), 0
        socket.send(b"%d" % size)
        while received < BUFFER:
            received += len(socket.recv(copy=False))
        return BUFFER / 1e6 / (time.perf_counter() - began)

    with contextlib.ExitStack() as stack:
        start(_proxy, secret, theirs)
        theirs.close()
        front, back = ours.recv()
        start(_send, public, back)
        socket = stack.enter_context(_dial(public, front))
        trial(PIECE)
        yield trial


def _dial(server_key: bytes, port: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    socket.curve_serverkey, socket.linger = server_key, 0
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.connect(f"tcp://127.0.0.1:{port}")
    return socket


def _proxy(secret: bytes, ports: Connection) -> None:
    front, back = ends = [zmq.Context().socket(zmq.DEALER) for _ in range(2)]
    for socket in ends:
        socket.curve_server, socket.curve_secretkey = True, secret
    ports.send([socket.bind_to_random_port("tcp://127.0.0.1") for socket in ends])
    zmq.proxy(front, back)


def _send(server_key: bytes, port: int) -> None:
    socket, data = _dial(server_key, port), memoryview(os.urandom(BUFFER))
    while size := int(socket.recv()):
        for start in range(0, BUFFER, size):
            socket.send(data[start : start + size], copy=False)
