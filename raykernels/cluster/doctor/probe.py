"""The doctor: measures every node at once, with a task on each that needs no CPU."""

from __future__ import annotations

import asyncio
import pickle
import platform
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil
import ray
from msgspec import Struct
from msgspec.structs import replace

from ... import __version__, paths
from ...config import Config, Sandbox, Users
from ...net.rpc import handler
from ...net.tasks import limited
from ...node.linux import mounts, shm
from ...node.sandbox import isolation
from ...policy import health
from ...units import format_duration
from ...wire.calls import ProtocolError, decode, encode
from ...wire.health import Check, Diagnose, Diagnosis, NodeHealth, NodeShm, ProbeShm, Scratch, ShmReport, Versions
from .. import actors
from ..private import store
from . import pitfalls

STEP_TIMEOUT = 3.0
"""How long a node waits for its raylet, the relay or its scratch disk."""


class HealthRequest(Struct):
    """The settings that a node needs for its checks beyond the object store."""

    scratch_dir: str | None
    relay: str | None
    sandbox: Sandbox = Sandbox()
    uses_sandboxes: bool = False


class Answer(Struct):
    shm: NodeShm
    health: NodeHealth | None = None


class Doctor:
    def __init__(
        self,
        config: Callable[[], Config],
        autoscaling: Callable[[], bool],
        relay: Callable[[], str | None] = lambda: None,
        check_state: Callable[[], Awaitable[Check | None]] | None = None,
    ) -> None:
        """`relay` gives the `host:port` that kernel actors dial, and `check_state` what is wrong in state_dir."""
        self._check_state = check_state
        self._config = config
        self._autoscaling = autoscaling
        self._relay = relay
        # Two probes at once would both count on the same room in a store.
        self._one_at_a_time = asyncio.Lock()

    @handler
    async def probe_shm(self, op: ProbeShm) -> ShmReport:
        return _report(await self._examine_nodes(op.timeout, None))

    @handler
    async def diagnose(self, op: Diagnose) -> Diagnosis:
        config = self._config()
        relay = self._relay()
        levels = {config.isolation, *(profile.isolation for profile in config.profiles.values())}
        uses_sandboxes = "sandbox" in levels or config.users != Users() or bool(config.groups)
        wanted = HealthRequest(config.scratch_dir, relay, config.sandbox, uses_sandboxes)
        answers = await self._examine_nodes(op.timeout, wanted)
        report = _report(answers)
        nodes = [answer.health for answer in answers if answer.health]
        checks = [Check("nodes", *health.judge_answers(nodes, len(answers)))]
        if nodes:
            checks += [
                Check("versions", *health.judge_versions(nodes, op.client)),
                Check("relay", *health.judge_relay(nodes, relay)),
                Check("scratch", *health.judge_scratch(nodes, self._autoscaling())),
                Check("isolation", *health.judge_isolation(nodes, config.isolation, config)),
            ]
        if warnings := health.list_warnings(nodes):
            checks.append(Check("hosts", "warn", warnings))
        if self._check_state and (state := await self._check_state()):
            checks.append(state)
        address = await asyncio.to_thread(store.dashboard_address)
        dashboard = address and f"http://{address}"
        checks += [
            Check("shared memory", *health.judge_stores(report.nodes)),
            Check("dashboard", "ok", f"{dashboard} (as seen from the head)" if dashboard else "This head serves none."),
        ]
        return Diagnosis(all(check.verdict != "fail" for check in checks), checks, report, nodes, dashboard)

    async def _examine_nodes(self, timeout: float, wanted: HealthRequest | None) -> list[Answer]:
        async with self._one_at_a_time:
            nodes = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
            nodes.sort(key=lambda node: ("node:__internal_head__" not in node["Resources"], _named(node).label))
            return await asyncio.gather(*(_examine_node(node, timeout, wanted) for node in nodes))


def _report(answers: list[Answer]) -> ShmReport:
    nodes = [answer.shm for answer in answers]
    return ShmReport(all(node.verdict != "fail" for node in nodes), nodes)


def _named(node: dict[str, Any], **fields: Any) -> NodeShm:
    return NodeShm(node_id=node["NodeID"], host=node["NodeManagerHostname"], **fields)


async def _examine_node(node: dict[str, Any], timeout: float, wanted: HealthRequest | None) -> Answer:
    runtime_env = await asyncio.to_thread(actors.environment_for, node["NodeID"])
    task = _examine_task.options(label_selector={"ray.io/node-id": node["NodeID"]}, runtime_env=runtime_env or None)
    answer = await asyncio.to_thread(task.remote, node, encode(wanted))
    try:
        return decode(await limited(timeout, asyncio.wrap_future(answer.future())), Answer)
    except asyncio.TimeoutError:
        await asyncio.to_thread(ray.cancel, answer, force=True)
        problem = (
            f"The node did not answer within {format_duration(timeout)}, so kernels may not start there. "
            "Look at its load and at raylet.out in its Ray logs, or allow a longer timeout."
        )
    except (ray.exceptions.RayError, ProtocolError) as error:
        cause = repr(error.cause) if isinstance(error, ray.exceptions.RayTaskError) else str(error)
        problem = (
            f"The probe failed on the node, as kernels may: {' '.join(cause.split())[:300].rstrip('.')}. "
            "Look at its Ray logs, and check that it has the head's packages."
        )
    return Answer(_named(node, verdict="fail", advice=problem))


def _examine(node: dict[str, Any], request: bytes) -> bytes:
    """Examine this node. Both messages are msgpack, not pickle, since the node may have another release of ours."""
    answer = Answer(_examine_store(node))
    wanted: HealthRequest | None = decode(request, HealthRequest | None)
    if wanted:
        levels = isolation.available(wanted.sandbox)
        answer.health = NodeHealth(
            label=answer.shm.label,
            versions=Versions(platform.python_version(), __version__, ray.__version__),
            scratch=_examine_scratch(wanted.scratch_dir),
            isolation=levels,
            sandbox=None if levels["sandbox"] else isolation.describe(wanted.sandbox),
            relay_problem=wanted.relay and _dial(wanted.relay),
            warnings=tuple(pitfalls.of_this_node(node["Resources"], sandboxes=wanted.uses_sandboxes)),
        )
    return encode(answer)


_examine_task = ray.remote(num_cpus=0, max_retries=0)(_examine)


def _examine_store(node: dict[str, Any]) -> NodeShm:
    try:
        found = shm.inspect(node["NodeID"])
    except OSError as error:
        reason = f"{error}" if sys.platform == "linux" else "the probe reads Linux's /proc"
        return _named(node, verdict="warn", advice=f"The store could not be located: {reason}.")
    found = replace(found, node_id=node["NodeID"], host=node["NodeManagerHostname"])
    if found.memory_limit != psutil.virtual_memory().total:
        found = replace(found, ray_memory=int(node["Resources"].get("memory", 0)))
    if stats := _stats(node):
        found = replace(found, used=stats.used, spilled_total=stats.spilled_total)
    if size := health.probe_size(found):
        rounds = _time_rounds(size)
        # The first write to a page of the store is several times slower, so go over the same pages again.
        if stats and _shrinks_to(node, stats.used):
            rounds += _time_rounds(size)
        put, get, copy = (size / min(times) for times in zip(*rounds, strict=True))
        found = replace(found, probe_size=size, put_speed=put, get_speed=get, copy_speed=copy)
    verdict, advice = health.judge_store(found)
    return replace(found, verdict=verdict, advice=advice)


def _stats(node: dict[str, Any]) -> store.StoreStats | None:
    return store.store_stats(node["NodeManagerAddress"], node["NodeManagerPort"], STEP_TIMEOUT)


def _shrinks_to(node: dict[str, Any], used: int) -> bool:
    """Wait for Ray to free the probe's objects, which it does once a second."""
    deadline = time.monotonic() + 1.5
    while (stats := _stats(node)) and stats.used > used and time.monotonic() < deadline:
        time.sleep(0.2)
    return stats is not None and stats.used <= used


def _time_rounds(size: int) -> list[tuple[float, float, float]]:
    """Return, for each round, the seconds to put `size` bytes, to get and read them, and to copy them locally."""
    source, target = memoryview(bytearray(b"\1") * size), memoryview(bytearray(b"\2") * size)
    rounds = []
    for _ in range(health.PROBE_ROUNDS):
        started = time.perf_counter()
        # Out of band, as an array travels: a get only maps it, so the bytes have to be read too.
        reference = ray.put(pickle.PickleBuffer(source))
        put = time.perf_counter()
        target[:] = memoryview(ray.get(reference)).cast("B")
        got = time.perf_counter()
        target[:] = source
        rounds.append((put - started, got - put, time.perf_counter() - got))
        del reference
    return rounds


def _examine_scratch(scratch_dir: str | None) -> Scratch:
    name = scratch_dir or "The default scratch folder"
    found = [Scratch(path=name, problem=f"no answer from its disk in {format_duration(STEP_TIMEOUT)}")]

    def write() -> None:
        try:
            root = paths.private_dir(Path(scratch_dir) if scratch_dir else paths.home() / "scratch")
            with tempfile.TemporaryFile(dir=root, buffering=0) as file:
                file.write(bytes(4096))
            mount = mounts.holding(root.resolve(), root.stat().st_dev)
            filesystem = mount and mount.filesystem
            free = shutil.disk_usage(root).free
            found.append(
                Scratch(path=str(root), filesystem=filesystem, in_memory=health.in_memory(filesystem or ""), free=free)
            )
        except OSError as error:
            found.append(Scratch(path=name, problem=error.strerror or repr(error)))

    # A dead network mount never returns, and the rest of the answer should not be lost to it.
    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    writer.join(STEP_TIMEOUT)
    return found[-1]


def _dial(address: str) -> str | None:
    """Try a TCP connection. Return why it failed, or None if it worked."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), STEP_TIMEOUT).close()
    except OSError as error:
        return error.strerror or str(error)
    return None
