"""Creating, finding and calling the service's Ray actors.

Each has one method, `call`, which takes the same encoded operations as the link does. Unlike pickles, those stay
readable when a newer controller meets an older kernel actor.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import logging
import os
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError, RayError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import logs
from ..model import RAY_NAMESPACE
from ..net.retry import Backoff
from ..net.rpc import ActorDied, Dispatcher
from ..net.tasks import TaskGroup
from ..wire.calls import Call, Failure, Return, decode, encode
from ..wire.service import Principal
from .handles import CONTROLLER, RELAY, BadRuntimeEnv, Handle, Successors
from .portable import portable

log = logging.getLogger(__name__)

_CLASSES = {
    CONTROLLER: ("controller.actor", "Controller"),
    RELAY: ("relay.actor", "Relay"),
    "kernel": ("kernel.actor", "KernelActor"),
    "template": ("template.actor", "TemplateActor"),
    "preemptor": ("preemption.preemptor", "Preemptor"),
}
"""An actor's class follows from the first word of its name, so that the actors' packages need not import each other."""


@functools.cache
def _remote(kind: str) -> Any:
    """Wrap an actor's class, once: Ray uploads it anew each time that it is wrapped."""
    module, name = _CLASSES[kind]
    return ray.remote(portable(getattr(importlib.import_module(f"{__package__}.{module}"), name)))


def environment_for(node_id: str, wanted: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the runtime_env, over the service's own, for a worker on this node. This blocks.

    The nodes of one host share Ray's folder, and Ray does not lock a pip environment there: the second node to build
    one ruins it for both. So each of them gets an environment of its own.
    """
    wanted = wanted or {}
    if pip := ray.get_runtime_context().runtime_env.get("pip"):
        from ..packages.runtime_envs import pip_for_node  # few need it, and every actor imports this module

        hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
        is_shared = list(hosts.values()).count(hosts.get(node_id)) > 1
        return {**wanted, "pip": pip_for_node(wanted.get("pip") or pip, node_id if is_shared else None)}
    return wanted


def create(name: str, node_id: str, *args: object, may_move: bool = False, **options: Any) -> RayHandle:
    """Create a named, detached actor that holds no CPU, or find the one that already has that name."""
    if runtime_env := environment_for(node_id, options.pop("runtime_env", None)):
        options["runtime_env"] = runtime_env
    actor = (
        _remote(name.partition("-")[0])
        .options(
            name=name,
            namespace=RAY_NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            max_concurrency=100_000,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=may_move),
            **options,
        )
        .remote(*args)
    )
    return RayHandle(name, actor)


def find(name: str) -> Any | None:
    """Ray's own handle to one of our actors, or None if no living actor has that name. This blocks."""
    try:
        return ray.get_actor(name, namespace=RAY_NAMESPACE)
    except ValueError:
        return None


async def handle(name: str) -> RayHandle | None:
    actor = await asyncio.to_thread(find, name)
    return RayHandle(name, actor) if actor else None


def successors(name: str) -> Successors:
    return Successors(name, handle)


def names() -> list[str]:
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == RAY_NAMESPACE]


def run_ahead_of_batch() -> None:
    """Ray's workers run at nice 15, where a busy kernel would starve its own link. Only the privileged may undo it."""
    with logs.ignoring("raise this actor's priority", OSError):
        for thread in os.listdir("/proc/self/task"):
            os.setpriority(os.PRIO_PROCESS, int(thread), 0)


class Served:
    """The base of our actors. A subclass sets `dispatcher`, or overrides `call`."""

    dispatcher: Dispatcher

    def __init__(self) -> None:
        logs.to_stderr()
        self.tasks = TaskGroup()
        context = ray.get_runtime_context()
        self.tasks.spawn(self._exit_if_killed(context.get_actor_name(), context.current_actor))

    @staticmethod
    async def _exit_if_killed(name: str | None, this: object) -> None:
        """A Ray worker that is told to die just before it becomes an actor ignores that, and would stay for ever."""
        await asyncio.sleep(1)  # the lookup takes CPU time, and a user may be waiting for this actor
        if name and await asyncio.to_thread(find, name) != this:
            log.info("The actor %s exits, since it was killed as it started.", name)
            os._exit(0)

    async def call(self, call: bytes, principal: bytes) -> bytes:
        return encode(await self.dispatcher.answer(decode(call, Call), decode(principal, Principal)))

    async def watch(self) -> None:
        """Never return, so that the caller gets an error as soon as this actor dies."""
        await asyncio.Event().wait()


class RayHandle(Handle):
    def __init__(self, name: str, actor: Any) -> None:
        self.name, self.actor = name, actor

    async def forward(self, call: Call, principal: Principal) -> Return | Failure:
        try:
            answer = await self.actor.call.remote(encode(call), encode(principal))
        except RuntimeEnvSetupError as error:
            raise BadRuntimeEnv(str(error)) from None
        except RayError as error:
            raise ActorDied(str(error)) from None
        return decode(answer, Return | Failure)

    async def death(self) -> ActorDied:
        backoff = Backoff(f"reach the actor {self.name}", 0.1, 0.2)
        while True:
            try:
                await self.actor.watch.remote()
            except ActorDiedError as error:
                return ActorDied(str(error))
            except RayActorError as error:  # it is unreachable or restarting, and Ray has yet to decide
                await backoff.wait(error)

    def kill(self) -> None:
        with logs.ignoring(f"kill the actor {self.name}", ValueError):
            ray.kill(self.actor)
