"""The actors that are started ahead on each node: spares, templates and the preemptor."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError

from ...config import Config
from ...errors import InvalidRequest, RayKernelsError
from ...net.rpc import spawn
from ...wire.service import Expect, Join, Prepare, StandBy, WhereIsRelay
from .. import actors, environments
from ..actors import Handle
from ..environments import Environment
from ..kernel.actor import KernelActor
from ..preemption.preemptor import Preemptor
from ..store import Store
from ..template.actor import TemplateActor

REFILL_DELAY = 0.3
"""A new spare takes a second of CPU, so it waits for the first cell of the kernel that it replaces."""
AT_ONCE = 2
"""Spares that may be starting on one node."""


@dataclass
class _Node:
    spares: list[Handle] = field(default_factory=list)
    starting: set[asyncio.Task[None]] = field(default_factory=set)
    standing_by: dict[Handle, str] = field(default_factory=dict)
    """The key of the template whose prewarmed kernel a spare holds."""
    last_key: str = ""
    waiting: int = 0
    taken_at: float = 0
    templates: dict[str, asyncio.Task[tuple[Handle, str]]] = field(default_factory=dict)
    used_at: dict[str, float] = field(default_factory=dict)
    preemptor: Any = None
    warmed: bool = False


class Pool:
    def __init__(self, config: Callable[[], Config], build: str, store: Store) -> None:
        self._config, self._build, self._store = config, build, store
        self._nodes: defaultdict[str, _Node] = defaultdict(_Node)
        self._warm: Collection[str] = ()
        self._relay = actors.Lasting(actors.RELAY)

    def spare_counts(self) -> dict[str, int]:
        return {node_id: len(node.spares) for node_id, node in self._nodes.items()}

    def is_warm(self, node_id: str) -> bool:
        return node_id in self._warm

    def key(self, environment: Environment) -> str:
        return environment.key(self._build, self._config())

    async def spare(self, node_id: str, environment: Environment) -> Handle:
        """Raises RayError if the node cannot start one."""
        node = self._nodes[node_id]
        node.waiting += 1
        try:
            while not node.spares:
                if len(node.starting) < node.waiting:
                    self._start_spare(node_id)
                done, _ = await asyncio.wait(node.starting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
        finally:
            node.waiting -= 1
        node.taken_at = time.monotonic()
        asyncio.get_running_loop().call_later(REFILL_DELAY + 0.01, self._refill, node_id)
        node.last_key = self.key(environment)
        node.spares.remove(spare := max(node.spares, key=lambda spare: node.standing_by.get(spare) == node.last_key))
        node.standing_by.pop(spare, None)
        return spare

    def give_back(self, node_id: str, spare: Handle) -> None:
        self._nodes[node_id].spares.insert(0, spare)

    def _start_spare(self, node_id: str) -> None:
        async def start() -> None:
            name = f"kernel-{uuid.uuid4().hex[:12]}"
            try:
                spare = Handle(name, await asyncio.to_thread(actors.create, KernelActor, name, node_id, name))
                try:
                    await spare.call(Join(await self._relay.call(WhereIsRelay(actor=True))))
                except RayKernelsError:
                    spare.kill()
                    raise
            finally:
                node.starting.discard(task)
            node.spares.append(spare)
            spawn(watch(spare))
            self._refill(node_id)

        async def watch(spare: Handle) -> None:
            with contextlib.suppress(RayError, RayKernelsError):
                if spare in node.spares and node_id in self._warm and not node.waiting:
                    await self._stand_by(node_id, spare)
            await spare.death()
            node.standing_by.pop(spare, None)
            if spare in node.spares:
                node.spares.remove(spare)

        node = self._nodes[node_id]
        node.starting.add(task := asyncio.ensure_future(start()))
        task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _stand_by(self, node_id: str, spare: Handle) -> None:
        """For another kernel like the last."""
        node = self._nodes[node_id]
        if (task := node.templates.get(key := node.last_key)) and task.done() and not task.exception():
            socket = task.result()[1]
        else:
            key, socket = self.key(Environment()), await self.template(node_id, Environment())
        node.standing_by[spare] = key
        await spare.call(StandBy(socket))

    def _refill(self, node_id: str) -> None:
        node = self._nodes[node_id]
        if node_id in self._warm and not node.waiting and time.monotonic() >= node.taken_at + REFILL_DELAY:
            while len(node.spares) + len(node.starting) < self._config().pool.spares and len(node.starting) < AT_ONCE:
                self._start_spare(node_id)

    async def template(self, node_id: str, environment: Environment, *, check: bool = False) -> str:
        """The socket of a fork server. With `check`, the one that we know of is not taken on trust."""
        node, key = self._nodes[node_id], self.key(environment)
        node.used_at[key] = time.monotonic()
        task = node.templates.get(key)
        if task is None or (task.done() and (check or task.exception())):
            task = node.templates[key] = asyncio.ensure_future(self._start_template(node_id, key, environment))
        template, socket = await asyncio.shield(task)
        if node.waiting and not self._config().pool.spares:  # so the fork takes place while Ray starts the actor
            with contextlib.suppress(RayError, RayKernelsError):
                await template.call(Expect())
        return socket

    def _preparation(self) -> Prepare:
        """Each spare holds a prewarmed kernel, so a template's own are for restarts and for what was not foreseen."""
        return Prepare(min(self._config().pool.spares, 2))

    async def _start_template(self, node_id: str, key: str, environment: Environment) -> tuple[Handle, str]:
        def create() -> Handle:
            environments.offer_packages(environment.runtime_env, self._store)
            options = {"runtime_env": environments.compose(environment.runtime_env)} if environment.runtime_env else {}
            try:
                return Handle(
                    name, actors.create(TemplateActor, name, node_id, *environment.arguments(config), **options)
                )
            except (ValueError, TypeError) as error:
                raise InvalidRequest(f"The runtime_env is not valid: {error}") from None

        name, config = f"template-{node_id}-{key}", self._config()
        for last_try in (False, True):
            template = await asyncio.to_thread(create)
            try:
                return template, await template.call(self._preparation())
            except (RayError, RayKernelsError) as error:
                template.kill()
                if isinstance(error, RuntimeEnvSetupError):
                    raise InvalidRequest(f"The runtime_env could not be set up: {_gist(str(error))}") from None
                if last_try and environment.runtime_env and isinstance(error, RayError):
                    raise InvalidRequest(f"No worker could start in this runtime_env: {_gist(str(error))}") from None
                if last_try or isinstance(error, RayKernelsError):
                    raise
                await asyncio.sleep(0.2)  # we may have found a dying one by its name
        raise AssertionError

    async def preemptor(self, node_id: str, *, anew: bool = False) -> Any:
        node = self._nodes[node_id]
        if node.preemptor is None or anew:
            settings = self._config().preemption
            node.preemptor = await asyncio.to_thread(
                actors.create, Preemptor, f"preemptor-{node_id}", node_id, settings
            )
        return node.preemptor

    async def reconfigure(self) -> None:
        for node in self._nodes.values():
            node.warmed = False
            if node.preemptor:
                with contextlib.suppress(RayError):
                    await node.preemptor.configure.remote(self._config().preemption)
            for task in list(node.templates.values()):
                if task.done() and not task.exception():
                    with contextlib.suppress(RayError, RayKernelsError):
                        await task.result()[0].call(self._preparation())

    def adopt(self, name: str, actor: Any) -> None:
        """A template or preemptor that an earlier controller started."""
        kind, node_id, *key = name.split("-")
        if kind == "preemptor":
            self._nodes[node_id].preemptor = actor
        else:
            self._nodes[node_id].used_at[key[0]] = time.monotonic()

    def tend(self, warm: Collection[str], in_use: dict[str, set[str]]) -> None:
        """Fill the `warm` nodes, and clear the others. `in_use` has the template keys of each node's kernels."""
        self._warm, config, now = warm, self._config(), time.monotonic()
        plain = self.key(Environment())
        for node_id in {*warm, *self._nodes}:
            node, needed = self._nodes[node_id], in_use.get(node_id)
            cold = node_id not in warm and needed is None and not node.waiting
            if node_id in warm:
                self._refill(node_id)
                if not node.warmed:
                    node.warmed = True
                    spawn(self._warm_up(node_id))
            while len(node.spares) > (config.pool.spares if node_id in warm else 0) and not node.waiting:
                node.spares.pop().kill()
            for key, used_at in list(node.used_at.items()):
                task = node.templates.get(key)
                if key in (needed or ()) or (task and not task.done()):
                    node.used_at[key] = now
                elif cold or (key != plain and now > used_at + config.pool.linger):
                    node.templates.pop(key, None)
                    del node.used_at[key]
                    actors.kill(f"template-{node_id}-{key}")
                    for spare in [spare for spare in node.spares if node.standing_by.get(spare) == key]:
                        node.spares.remove(spare)
                        spare.kill()
            if cold and not node.starting and not node.used_at:
                if node.preemptor:
                    ray.kill(node.preemptor)
                del self._nodes[node_id]

    async def _warm_up(self, node_id: str) -> None:
        with contextlib.suppress(RayError):
            await self.template(node_id, Environment())
            if self._config().preemption.enabled:
                await (await self.preemptor(node_id)).offer.remote()

    async def filled(self) -> None:
        await asyncio.gather(*map(self._warm_up, self._warm))
        while starting := [task for node in self._nodes.values() for task in node.starting]:
            await asyncio.wait(starting)


def _gist(text: str) -> str:
    """The lines of Ray's long report that name the cause."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    causes = [line for line in lines if line.lower().startswith(("error", "\N{MULTIPLICATION SIGN}", "╰"))]
    return " ".join(causes[-2:] or lines[-1:])[:600]
