"""The actors that are started ahead on each node: spares, templates and the preemptor."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ... import logs
from ...config import Config
from ...errors import InvalidRequest, RayKernelsError
from ...net.retry import Backoff
from ...net.rpc import ActorDied
from ...net.tasks import Changes, TaskGroup
from ...wire.calls import Op, encode
from ...wire.service import Configure, Expect, Join, Prepare, StandBy, WhereIsRelay
from ..handles import BadRuntimeEnv, Handle
from ..preemption_ops import MeasurePreemptible
from ..slots import MAX_SLOTS, Host, Slot
from ..store import Store
from .environments import Environment

if TYPE_CHECKING:
    from ..backend import Backend

log = logging.getLogger(__name__)

REFILL_DELAY, LONGEST_REFILL_DELAY = 0.3, 2
"""A new spare takes a second of CPU, so it waits for the first cell of the kernel that it replaces."""
REFILL_DELAY_EACH = 0.06
"""Each further start in a burst puts off new spares by this many seconds, which is about what that start takes."""
AT_ONCE = 2
"""How many spares may be starting on one node."""
BURST_WITHIN = 3
"""A node keeps as many spares as it has lately given out within so many seconds, up to `pool.burst`."""
NEW_FOR = 30


@dataclass
class _Node:
    spares: list[Slot] = field(default_factory=list)
    shared: list[Host] = field(default_factory=list)
    sharing: asyncio.Lock = field(default_factory=asyncio.Lock)
    asked_at: list[float] = field(default_factory=list)
    """When each spare of the present burst was asked for. One whose actor has come back is left out."""
    new_since: dict[Handle, float] = field(default_factory=dict)
    """When each slot that is still open was given a kernel, if that was lately."""
    burst: int = 0
    burst_at: float = 0
    starting: dict[str, asyncio.Task[Exception | None]] = field(default_factory=dict)
    standing_by: dict[Handle, str] = field(default_factory=dict)
    """The key of the template whose prewarmed kernel a spare holds."""
    changes: Changes = field(default_factory=Changes)
    last_key: str = ""
    waiting: int = 0
    refill_at: float = 0
    templates: dict[str, asyncio.Task[tuple[Handle, str]]] = field(default_factory=dict)
    used_at: dict[str, float] = field(default_factory=dict)
    preemptor: Handle | None = None
    warmed: bool = False


class Pool:
    def __init__(
        self, backend: Backend, config: Callable[[], Config], build: str, store: Store, tasks: TaskGroup
    ) -> None:
        self._backend, self._config, self._build, self._store, self._tasks = backend, config, build, store, tasks
        self._nodes: defaultdict[str, _Node] = defaultdict(_Node)
        self._warm: Collection[str] = ()

    def spare_counts(self) -> dict[str, int]:
        return {node_id: len(node.spares) for node_id, node in self._nodes.items()}

    def is_warm(self, node_id: str) -> bool:
        return node_id in self._warm

    def key(self, environment: Environment) -> str:
        return environment.key(self._build, self._config())

    def _wanted(self, node: _Node) -> int:
        pool = self._config().pool
        is_recent = pool.spares and time.monotonic() < node.burst_at + pool.linger
        return max(pool.spares, min(node.burst, pool.burst) if is_recent else 0)

    def note_new_kernel(self, node_id: str, slot: Handle) -> int:
        """Return how many other kernels have lately come to this node, and are still there."""
        node, now = self._nodes[node_id], time.monotonic()
        others = {other: at for other, at in node.new_since.items() if now < at + NEW_FOR and other is not slot}
        node.new_since = {**others, slot: now}
        return len(others)

    async def slot(self, node_id: str, environment: Environment, shared_by: str | None) -> Handle:
        """Take a slot for a kernel. Raises `ActorDied` if the node cannot start an actor."""
        if shared_by is None:
            return await self._spare(node_id, environment)
        node = self._nodes[node_id]
        async with node.sharing:  # kernels that come together must not each take an actor
            hosts = (host for host in node.shared if host.shared_by == shared_by and len(host.slots) < MAX_SLOTS)
            if (host := next(hosts, None)) is None:
                slot = await self._spare(node_id, environment)
                slot.host.shared_by = shared_by
                node.shared.append(slot.host)
                return slot
            slot = host.slot()
        self._refill_later(node_id)
        joining = self._tasks.spawn(self._join(node_id, slot))
        try:
            await asyncio.shield(joining)
        except asyncio.CancelledError:
            joining.add_done_callback(lambda _: slot.kill())
            raise
        return slot

    async def _join(self, node_id: str, slot: Slot) -> None:
        """Make a slot in its actor, and from then on wait for it to close."""
        try:
            await slot.call(Join(await self._backend.relay.call(WhereIsRelay(actor=True))))
        except (ActorDied, RayKernelsError):
            slot.kill()
            raise
        finally:
            self.keep(slot, node_id)

    def keep(self, slot: Handle, node_id: str = "") -> Handle:
        """Once an actor's last slot has closed, make a spare of it again, or kill it."""

        async def watch(slot: Slot) -> None:
            await slot.death()
            host, node = slot.host, self._nodes.get(node_id, _Node())
            host.slots.discard(slot.name)
            node.standing_by.pop(slot, None)
            node.new_since.pop(slot, None)
            if slot in node.spares:
                node.spares.remove(slot)
            if host in node.shared and not host.slots:
                node.shared.remove(host)
            if host.slots:
                return
            # It is ready sooner than any spare that is starting, and `tend` ends those that are then too many.
            if host.is_reusable and node_id in self._warm and len(node.spares) < self._wanted(node):
                del node.asked_at[-1:]
                self._start_spare(node_id, host.actor)
            else:
                host.actor.kill()

        if isinstance(slot, Slot):
            self._tasks.spawn(watch(slot))
        return slot

    async def _spare(self, node_id: str, environment: Environment) -> Slot:
        node, now = self._nodes[node_id], time.monotonic()
        node.asked_at = [*(at for at in node.asked_at if now < at + BURST_WITHIN), now]
        if len(node.asked_at) >= self._wanted(node):
            node.burst, node.burst_at = len(node.asked_at), now
        node.waiting += 1
        try:
            while not node.spares:
                if len(node.starting) < node.waiting:
                    self._start_spare(node_id)
                starting = list(node.starting.values())
                await node.changes.until(lambda: node.spares or any(task.done() for task in starting))  # noqa: B023
                for task in starting:
                    if task.done() and (failure := task.result()):
                        raise failure
        finally:
            node.waiting -= 1
        self._refill_later(node_id)
        node.last_key = self.key(environment)
        spare = max(node.spares, key=lambda spare: node.standing_by.get(spare) == node.last_key)
        node.spares.remove(spare)
        node.standing_by.pop(spare, None)
        return spare

    def give_back(self, node_id: str, slot: Handle) -> None:
        if isinstance(slot, Slot) and not slot.host.shared_by:
            self._nodes[node_id].spares.insert(0, slot)
        else:
            slot.kill()

    def _start_spare(self, node_id: str, used: Handle | None = None) -> None:
        """Make a spare, in a new actor or in one whose kernels have closed."""

        async def start() -> Exception | None:
            try:
                spare = Host(used or await self._backend.create_actor(name, node_id, name), self._tasks).slot()
                await self._join(node_id, spare)
            except (ActorDied, RayKernelsError) as error:
                log.warning("The spare %s did not start: %s", name, error)
                return error
            finally:
                del node.starting[name]
            node.spares.append(spare)
            self._tasks.spawn(stand_by(spare))
            self._refill(node_id)
            return None

        async def stand_by(spare: Slot) -> None:
            with logs.ignoring(f"have the spare {name} stand by", ActorDied, RayKernelsError):
                if spare in node.spares and node_id in self._warm and not node.waiting:
                    await self._stand_by(node_id, spare)

        node, name = self._nodes[node_id], used.name if used else f"kernel-{uuid.uuid4().hex[:12]}"
        node.starting[name] = self._tasks.spawn(start())
        node.starting[name].add_done_callback(lambda _: node.changes.notify())

    async def _stand_by(self, node_id: str, spare: Handle) -> None:
        """Have a spare connect to a prewarmed kernel of the kind that was last asked for on its node."""
        node = self._nodes[node_id]
        if (task := node.templates.get(key := node.last_key)) and task.done() and not task.exception():
            socket = task.result()[1]
        else:
            key, socket = self.key(Environment()), await self.template(node_id, Environment())
        node.standing_by[spare] = key
        await spare.call(StandBy(socket))

    def _refill_later(self, node_id: str) -> None:
        node, now = self._nodes[node_id], time.monotonic()
        delay = min(max(REFILL_DELAY, node.refill_at + REFILL_DELAY_EACH - now), LONGEST_REFILL_DELAY)
        node.refill_at = now + delay
        asyncio.get_running_loop().call_later(delay + 0.01, self._refill, node_id)

    def _refill(self, node_id: str) -> None:
        node = self._nodes[node_id]
        if node_id in self._warm and not node.waiting and time.monotonic() >= node.refill_at:
            while len(node.spares) + len(node.starting) < self._wanted(node) and len(node.starting) < AT_ONCE:
                self._start_spare(node_id)

    async def template(self, node_id: str, environment: Environment, *, check: bool = False) -> str:
        """The socket of the environment's fork server, started if need be. `check` makes sure that it still runs."""
        node, key = self._nodes[node_id], self.key(environment)
        node.used_at[key] = time.monotonic()
        task = node.templates.get(key)
        if task is None or (task.done() and (check or task.exception())):
            task = node.templates[key] = self._tasks.spawn(self._start_template(node_id, key, environment))
        template, socket = await asyncio.shield(task)
        if node.waiting and not self._config().pool.spares:  # so the fork takes place while Ray starts the actor
            with logs.ignoring(f"tell {template.name} of a kernel on its way", ActorDied, RayKernelsError):
                await template.call(Expect())
        return socket

    def has_template(self, node_id: str) -> bool:
        return node_id in self._nodes and bool(self._nodes[node_id].templates)

    async def ask_template(self, node_id: str, op: Op[None]) -> None:
        """Have the actor of a node's plain template do something there. It is started if need be."""
        await self.template(node_id, Environment())
        template, _ = await self._nodes[node_id].templates[self.key(Environment())]
        await template.call(op)

    def _preparation(self) -> Prepare:
        """Each spare holds a prewarmed kernel, so a template's own are for restarts and for what was not foreseen."""
        return Prepare(min(self._config().pool.spares, 2))

    async def _start_template(self, node_id: str, key: str, environment: Environment) -> tuple[Handle, str]:
        async def start() -> tuple[Handle, str]:
            arguments = environment.arguments(self._config())
            template = await self._backend.create_actor(name, node_id, *arguments, runtime_env=environment.runtime_env)
            try:
                return template, await template.call(self._preparation())
            except BadRuntimeEnv as error:
                template.kill()
                raise InvalidRequest(f"The runtime_env could not be set up: {_gist(str(error))}") from None
            except (ActorDied, RayKernelsError):
                template.kill()
                raise

        name = f"template-{node_id}-{key}"
        await asyncio.to_thread(self._upload_packages, environment.runtime_env)
        try:  # twice, since we may find a dying one by its name
            return await Backoff(f"start {name}", 0.4, tries=2).retry(start, ActorDied)
        except ActorDied as error:
            if environment.runtime_env:
                raise InvalidRequest(f"No worker could start in this runtime_env: {_gist(str(error))}") from None
            raise

    def _upload_packages(self, runtime_env: dict[str, Any]) -> None:
        """Give Ray the folders of a runtime_env that a client has sent over the link."""
        for uri in [runtime_env.get("working_dir", ""), *runtime_env.get("py_modules", [])]:
            if uri.startswith("gcs://") and (file := self._store.blob(f"packages/{uri[len('gcs://') :]}")).exists():
                with logs.ignoring(f"note that {file} is in use", OSError):
                    file.touch()
                self._backend.offer_package(uri, file.read_bytes())

    async def preemptor(self, node_id: str, *, anew: bool = False) -> Handle:
        node = self._nodes[node_id]
        if node.preemptor is None or anew:
            settings = encode(self._config().preemption)
            node.preemptor = await self._backend.create_actor(f"preemptor-{node_id}", node_id, settings)
        return node.preemptor

    async def reconfigure(self) -> None:
        for node in list(self._nodes.values()):
            node.warmed = False
            if node.preemptor:
                with logs.ignoring(f"configure {node.preemptor.name}", ActorDied):
                    await node.preemptor.call(Configure(self._config()))
            for task in list(node.templates.values()):
                if task.done() and not task.exception():
                    with logs.ignoring("configure a template", ActorDied, RayKernelsError):
                        await task.result()[0].call(self._preparation())

    def adopt(self, actor: Handle) -> None:
        """Take on a template or a preemptor that an earlier controller started."""
        kind, node_id, *key = actor.name.split("-")
        if kind == "preemptor":
            self._nodes[node_id].preemptor = actor
        else:
            self._nodes[node_id].used_at[key[0]] = time.monotonic()

    def tend(self, warm: Collection[str], in_use: dict[str, set[str]]) -> None:
        """Fill the `warm` nodes, and clear the others. `in_use` has the template keys of each node's kernels."""
        self._warm, config, now = warm, self._config(), time.monotonic()
        plain = self.key(Environment())
        for node_id in sorted({*warm, *self._nodes}):
            node, needed = self._nodes[node_id], in_use.get(node_id)
            cold = node_id not in warm and needed is None and not node.waiting
            if node_id in warm:
                self._refill(node_id)
                if not node.warmed:
                    node.warmed = True
                    self._tasks.spawn(self._warm_up(node_id))
            while len(node.spares) > (self._wanted(node) if node_id in warm else 0) and not node.waiting:
                node.spares.pop().kill()
            for key, used_at in list(node.used_at.items()):
                task = node.templates.get(key)
                if key in (needed or ()) or (task and not task.done()):
                    node.used_at[key] = now
                elif cold or (key != plain and now > used_at + config.pool.linger):
                    node.templates.pop(key, None)
                    del node.used_at[key]
                    self._tasks.spawn(self._stop_template(f"template-{node_id}-{key}"))
                    for spare in [spare for spare in node.spares if node.standing_by.get(spare) == key]:
                        node.spares.remove(spare)
                        spare.kill()
            if cold and not node.starting and not node.used_at and not node.shared:
                if node.preemptor:
                    node.preemptor.kill()
                del self._nodes[node_id]

    async def _stop_template(self, name: str) -> None:
        log.info("The template %s is stopped, since no kernel has used it lately.", name)
        if template := await self._backend.find_actor(name):
            template.kill()

    async def _warm_up(self, node_id: str) -> None:
        with logs.ignoring(f"warm up the node {node_id}", ActorDied):
            await self.template(node_id, Environment())
            await self._backend.start_idle_worker(node_id)
            if self._config().preemption.enabled:
                await (await self.preemptor(node_id)).call(MeasurePreemptible())

    async def filled(self) -> None:
        await asyncio.gather(*map(self._warm_up, self._warm))
        while starting := [task for node in self._nodes.values() for task in node.starting.values()]:
            await asyncio.wait(starting)


def _gist(text: str) -> str:
    """The lines of Ray's long report that name the cause."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    causes = [line for line in lines if line.lower().startswith(("error", "\N{MULTIPLICATION SIGN}", "╰"))]
    return " ".join(causes[-2:] or lines[-1:])[:600]
