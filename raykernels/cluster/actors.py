"""Creating our actors, and calling them.

They all have one method, `call`, which takes the same encoded operations as the link does. Unlike pickles,
those stay readable when a newer controller meets an older kernel actor.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import ClusterUnreachable
from ..model import RAY_NAMESPACE
from ..net.rpc import Dispatcher
from ..wire.calls import Call, Failure, Op, R, Return, call_of, decode, encode, result_of
from ..wire.service import SERVICE, Principal

CONTROLLER, RELAY = "controller", "relay"


@functools.cache
def _remote(kind: type) -> Any:
    """Ray uploads a class anew each time that it is wrapped."""
    return ray.remote(kind)


def create(kind: type, name: str, node_id: str, *args: object, **options: Any) -> Any:
    """A named, detached actor that holds no resources; or the one that already has that name."""
    return (
        _remote(kind)
        .options(
            name=name,
            namespace=RAY_NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            max_concurrency=100_000,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            **options,
        )
        .remote(*args)
    )


def find(name: str) -> Any | None:
    try:
        return ray.get_actor(name, namespace=RAY_NAMESPACE)
    except ValueError:
        return None


def names() -> list[str]:
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == RAY_NAMESPACE]


def kill(name: str) -> None:
    if handle := find(name):
        with contextlib.suppress(ValueError):
            ray.kill(handle)


def run_ahead_of_batch() -> None:
    """Ray's workers run at nice 15, where a busy kernel would starve its own link. Only the privileged may undo it."""
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            os.setpriority(os.PRIO_PROCESS, int(thread), 0)


class Served:
    """The base of an actor that answers operations."""

    dispatcher: Dispatcher

    async def call(self, call: bytes, principal: bytes) -> bytes:
        return encode(await self.dispatcher.answer(decode(call, Call), decode(principal, Principal)))

    async def watch(self) -> None:
        """Never returns, so that it fails as soon as the actor dies."""
        await asyncio.Event().wait()


class Handle:
    """One actor. Calls raise RayActorError if it has died."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name, self.actor = name, actor

    async def call(self, op: Op[R]) -> R:
        return result_of(op, await self.forward(call_of(0, op), SERVICE))

    async def forward(self, call: Call, principal: Principal) -> Return | Failure:
        return decode(await self.actor.call.remote(encode(call), encode(principal)), Return | Failure)

    async def death(self) -> ActorDiedError:
        while True:
            try:
                await self.actor.watch.remote()
            except ActorDiedError as error:
                return error
            except RayActorError:
                await asyncio.sleep(0.1)  # unreachable or restarting: Ray has yet to decide

    def kill(self) -> None:
        ray.kill(self.actor)


class Lasting(Handle):
    """The controller or the relay: a call waits for its successor if it has died."""

    PATIENCE = 60

    def __init__(self, name: str) -> None:
        super().__init__(name, None)

    async def forward(self, call: Call, principal: Principal) -> Return | Failure:
        for _ in range(self.PATIENCE * 10):
            self.actor = self.actor or await asyncio.to_thread(find, self.name)
            if self.actor:
                try:
                    return await super().forward(call, principal)
                except RayActorError:
                    self.actor = None
            await asyncio.sleep(0.1)
        raise ClusterUnreachable(f"The service's {self.name} does not answer. Run `raykernels up`.")
