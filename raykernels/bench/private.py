"""What isolation costs and gives: a private Ray beside a plain one, a flooded relay, and a sandbox on busy cores."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import zmq
from jupyter_client.blocking.client import BlockingKernelClient

from ..client import api
from ..client.discovery import access, clusters, relay
from ..client.kernel import Kernel
from ..config import Config, Profile
from ..errors import IsolationUnavailable
from ..net.connection import Keys
from ..wire import ops
from ..wire.users import Credential, Issue
from .harness import SLIVER, Bench, Figure, Row, client_of, connected, local_manager, run_cell, settle, times_as_much

PRIVATE, PLAIN = "private Ray", "plain Ray"
MEMORY = 4 * 2**30
TASKS = 3000
_PLAIN_INIT = """
import os; os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import ray
ray._private.node.Node.start_api_server = lambda *arguments, **options: None  # it would query cloud metadata
start = lambda: ray.init("local", num_cpus=%d, object_store_memory=%d, include_dashboard=False)
"""
_JOBS = {
    "Small tasks": f"ray.get([nothing.remote() for _ in range({TASKS})]); None",
    "A Ray Data job": (
        "ray.data.range_tensor(40_000, shape=(1000,), override_num_blocks=32)"
        ".map_batches(lambda rows: {'sum': (rows['data'] ** 0.5).sum(axis=1)}).sum('sum')"
    ),
}
_SPIN = """
import os, time
def spin(seconds, processes):
    end, before = time.monotonic() + seconds, sum(os.times()[2:4])
    for _ in range(processes):
        if os.fork() == 0:
            while time.monotonic() < end: pass
            os._exit(0)
    for _ in range(processes):
        os.wait()
    return (sum(os.times()[2:4]) - before) / seconds
"""


def measure(bench: Bench) -> list[Row]:
    with bench.configured(Config(profiles={"any": Profile(ray_workers=1)})):
        try:
            return [*_rays(bench), _between_nodes(bench), *_floods(bench), _held(bench)]
        except IsolationUnavailable as error:
            bench.notes.append(f"A private Ray: left out. {error}")
            return []


def _rays(bench: Bench) -> list[Row]:
    """Only one Ray runs at a time, since an idle one would slow the other."""
    cpus = os.cpu_count() or 1
    jobs = _JOBS if importlib.util.find_spec("pandas") else {"Small tasks": _JOBS["Small tasks"]}
    times: dict[tuple[str, str], list[float]] = {}

    def trial(label: str, client: BlockingKernelClient) -> float:
        settle()
        started = run_cell(client, "start(); None")
        run_cell(client, "nothing = ray.remote(lambda: None)")
        for what, code in jobs.items():
            run_cell(client, code)  # its workers start, and import what it needs
            times.setdefault((what, label), []).append(run_cell(client, code))
        run_cell(client, "ray.shutdown()")
        return started

    with (
        bench.start(num_cpus=cpus, memory=MEMORY, isolation="sandbox") as kernel,
        client_of(kernel.connection_file) as ours,
        connected(local_manager()) as theirs,
    ):
        run_cell(ours, "import ray; start = ray.init")
        run_cell(theirs, _PLAIN_INIT % (cpus, 0.3 * MEMORY))
        trials = {PRIVATE: functools.partial(trial, PRIVATE, ours), PLAIN: functools.partial(trial, PLAIN, theirs)}
        found = bench.interleave("A private Ray", trials)
    rows = [times_as_much("ray.init()", "ms", found[PRIVATE], found[PLAIN], target="1.2 or less")]
    for what in jobs:
        private, plain = (Figure.of(label, times[what, label]) for label in (PRIVATE, PLAIN))
        rows.append(times_as_much(what, "ms", private, plain, target="1.11 or less"))
    return rows


def _between_nodes(bench: Bench) -> Row:
    setup = """
import numpy, ray, raykernels
raykernels.ray_workers(1, "any")
def fetch(ip):
    make = ray.remote(resources={f"node:{ip}": 0.01}, num_cpus=0)(lambda: numpy.ones(2**28, "u1"))
    ray.get(make.remote())
here, there = sorted(node["NodeManagerAddress"] for node in ray.nodes())
"""
    with bench.start(num_cpus=SLIVER, isolation="sandbox") as kernel, client_of(kernel.connection_file) as client:
        run_cell(client, setup)
        places = {"from a worker": "fetch(there)", "from its own node": "fetch(here)"}
        trials = {label: functools.partial(run_cell, client, code) for label, code in places.items()}
        far, near = bench.interleave("Workers", trials).values()
    return times_as_much("A task's result of 256 MiB", "ms", far, near)


def _log_in(bench: Bench, namespace: str) -> str:
    """Issue a credential, and return the name of the cluster as it is saved with that credential."""
    endpoint = clusters.find(bench.cluster)
    public, secret = (key.decode() for key in zmq.curve_keypair())
    relay.ask(endpoint, Issue(Credential(key=public, namespace=namespace)))
    assert endpoint.access
    token = access.to_token(endpoint.access.relays, Keys(endpoint.access.keys.relay, secret), namespace)
    access.save(access.named(namespace), access.from_token(token))
    return namespace


@contextlib.contextmanager
def _flooding(kind: str, cluster: str) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-m", __name__, kind, cluster], stdout=subprocess.PIPE) as flooder:
        try:
            assert flooder.stdout and flooder.stdout.readline()
            time.sleep(3)  # past what it may send in a burst
            yield
        finally:
            flooder.kill()


def _floods(bench: Bench) -> list[Row]:
    def round_trip(kind: str | None) -> float:
        with _flooding(kind, flooders[kind]) if kind else contextlib.nullcontext():
            return Figure.of("", [run_cell(client, "6 * 7") for _ in range(100)]).median

    # Each has a namespace of its own, since the relay shuts one out for a while after its flood.
    flooders = {kind: _log_in(bench, f"flooder-{kind}") for kind in ("calls", "frames", "data")}
    with api.start(cluster=_log_in(bench, "bystander")) as kernel, client_of(kernel.connection_file) as client:
        run_cell(client, "6 * 7")
        trials = {kind or "no flood": functools.partial(round_trip, kind) for kind in (None, *flooders)}
        found = bench.interleave("Floods", trials, bench.runs // 2 + 1)
    quiet = found.pop("no flood")
    what = "Another user's round trip, in a flood of {}".format
    return [times_as_much(what(kind), "ms", figure, quiet, target="1.5 or less") for kind, figure in found.items()]


def _held(bench: Bench) -> Row:
    def cores(kernel: Kernel, rivals: int) -> float:
        busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(rivals)]
        try:
            kernel.execute("spin(3, 16)")  # it uses up what it has saved
            return float(kernel.execute("spin(10, 16)").raise_for_error().text or 0)
        finally:
            for process in busy:
                process.kill()
                process.wait()

    with bench.start(num_cpus=0.5, isolation="sandbox") as kernel:
        kernel.execute(_SPIN)
        crowded, alone = (cores(kernel, rivals) for rivals in (os.cpu_count() or 1, 0))
    what = "16 busy processes in a sandbox of 0.5 CPUs"
    return times_as_much(
        what, "cores", Figure.of("others want the cores", [crowded]), Figure.of("idle cores", [alone]), "times as much"
    )


def _flood(kind: str, cluster: str) -> None:
    """Send as fast as the relay takes it, and dial again when it hangs up."""
    import asyncio

    from ..client import loop
    from ..errors import RayKernelsError
    from ..wire import frames

    async def over_one_connection() -> None:
        with contextlib.closing(await relay.dial(clusters.find(cluster), mend=False)) as connection:

            async def call() -> None:
                while True:
                    await connection.call(ops.ListKernels())

            if kind == "calls":
                await asyncio.gather(*(call() for _ in range(60)))
            while not connection.lost.done():
                for _ in range(100):
                    connection.send(frames.pack(frames.Kind.PING))
                await asyncio.sleep(0)

    if kind == "data":
        kernel, data = api.start(cluster=cluster, checkpoints=False, grace=1), os.urandom(2**25)
        print(flush=True)
        while True:
            kernel.push(data=data)
    print(flush=True)
    while True:
        with contextlib.suppress(RayKernelsError):
            loop.run(over_one_connection())


if __name__ == "__main__":
    _flood(*sys.argv[1:])
