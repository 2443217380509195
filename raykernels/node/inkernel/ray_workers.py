"""`raykernels.ray_workers`, and the thread that lets idle workers go and calls them back.

The thread reads what Ray's own autoscaler reads. So a worker that holds an object is not idle, and no object is lost.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
import time
from typing import Any, NamedTuple

from ...errors import InvalidRequest, RayKernelsError
from ...wire.private_ray import SetRayWorkers, Workers
from . import own, private_ray

LOOK_EVERY, LOOK_WHILE_WAITING = 1, 0.1


class Wanted(NamedTuple):
    number: int
    profile: str | None


_pool: _Pool | None = None


def ray_workers(count: int, profile: str | None = None) -> None:
    """Set how many workers this sandboxed kernel's private Ray has, and return once they have joined it.

    A worker is a kernel of `profile`, by default this kernel's own. If Ray is not running, this calls `ray.init()`.
    After an interrupt the workers still come. After an error there are as many as before.
    """
    if not isinstance(count, int) or isinstance(count, bool) or not 0 <= count < 2**16:
        raise InvalidRequest(f"count must be a whole number of workers, as in ray_workers(4), not {count!r}.")
    if not (profile is None or isinstance(profile, str)):
        raise InvalidRequest(f"profile must be a profile's name, not {profile!r}.")
    if not (private_ray.applies() and own.inside()):
        raise InvalidRequest(
            "ray_workers() grows the private Ray of a sandboxed kernel, and this is not such a kernel. In other "
            "kernels ray.init() joins the whole cluster."
        )
    ray = importlib.import_module("ray")
    if not ray.is_initialized():
        if not count:
            return
        ray.init()
    if not private_ray.is_started_here():
        raise InvalidRequest("This kernel has joined a Ray that it did not start. Call ray.shutdown() first.")
    _current_pool().resize(Wanted(count, profile))


def wanted() -> tuple[int, str | None] | None:
    """What `ray_workers` last asked for. A checkpoint keeps this."""
    return (*_pool.wanted,) if _pool and _pool.is_current and _pool.wanted.number else None


def want_again(saved: tuple[int, str | None] | None) -> None:
    """Have the workers come when the Ray of a kernel that has woken or recovered is next used."""
    if saved and private_ray.applies() and private_ray.is_started_here():
        _current_pool().wanted = Wanted(*saved)


def are_working() -> bool:
    """Whether, a moment ago, a worker ran a task or an actor."""
    return bool(_pool and _pool.is_current and _pool.are_working)


def _current_pool() -> _Pool:
    global _pool
    if _pool is None or not _pool.is_current:
        _pool = _Pool()
    return _pool


def _node() -> Any:
    return sys.modules["ray._private.worker"]._global_node


def _is_working(node: Any) -> bool:
    """A node whose only activity is to hold objects does no work."""
    return not node.idle_duration_ms and any("object_store_memory" not in text for text in node.node_activity)


class _Pool:
    """The workers of one `ray.init()`."""

    def __init__(self) -> None:
        self.wanted = Wanted(0, None)
        self.are_working = False
        self._head = _node()
        self._awake = 0
        """How many of the wanted workers have not gone for being idle."""
        self._was_used = True
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="raykernels-ray-workers", daemon=True).start()

    @property
    def is_current(self) -> bool:
        return self._head is _node()

    def _ask(self, leaving: list[Any] = [], *, is_awaited: bool = False) -> Workers:  # noqa: B006
        port = int(self._head.gcs_address.rpartition(":")[2])
        addresses = tuple(node.node_ip_address for node in leaving)
        return own.ask(SetRayWorkers(self._awake, self.wanted.profile, port, addresses, is_awaited))

    def _state(self) -> Any:
        tables = importlib.import_module("ray.core.generated.autoscaler_pb2")
        reply = self._head.get_gcs_client().get_cluster_resource_state(10)
        return tables.GetClusterResourceStateReply.FromString(reply).cluster_resource_state

    @staticmethod
    def _nodes(state: Any, addresses: list[str]) -> list[Any]:
        return [node for node in state.node_states if node.node_ip_address in addresses]

    def resize(self, wanted: Wanted) -> None:
        with self._lock:
            before = self.wanted, self._awake
            present = self._nodes(self._state(), self._ask().addresses)
            present.sort(key=lambda node: node.idle_duration_ms)
            self.wanted, self._awake = wanted, wanted.number
            try:
                workers = self._ask(present[wanted.number :], is_awaited=True)
                while not self._have_settled(workers):
                    if workers.failure:
                        raise workers.failure.error()
                    time.sleep(LOOK_WHILE_WAITING)
                    workers = self._ask(is_awaited=True)
            except RayKernelsError:
                self.wanted, self._awake = before
                self._ask()
                raise

    def _have_settled(self, workers: Workers) -> bool:
        """Whether Ray lists just the wanted workers."""
        alive = {node["NodeManagerAddress"] for node in sys.modules["ray"].nodes() if node["Alive"]}
        return len(workers.addresses) == self._awake and alive == {self._head.node_ip_address, *workers.addresses}

    def _watch(self) -> None:
        while self.is_current:
            # Ray's own errors say more when its head is out of reach, and the supervisor reports the workers'.
            with self._lock, contextlib.suppress(Exception):
                if self.wanted.number:
                    self._tend()
            time.sleep(LOOK_EVERY)
        if _pool is self:
            self._awake = 0
            self._ask()

    def _tend(self) -> None:
        state, workers = self._state(), self._ask()
        nodes = self._nodes(state, workers.addresses)
        self.are_working = any(map(_is_working, nodes))
        is_used = any(
            node.available_resources.get(kind, 0) < node.total_resources.get(kind, 0)
            for node in self._nodes(state, [self._head.node_ip_address, *workers.addresses])
            for kind in ("CPU", "GPU")
        )
        has_demand = bool(state.pending_resource_requests or state.pending_gang_resource_requests)
        has_begun, self._was_used = is_used and not self._was_used, is_used
        if has_demand or has_begun:
            self._awake = self.wanted.number
            self._ask()
        elif idle := [node for node in nodes if 0 < workers.idle_timeout <= node.idle_duration_ms / 1000]:
            self._awake -= len(idle)
            self._ask(idle)
