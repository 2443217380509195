"""Finds each request a node, making room where it must, and seats the kernel on an actor there."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from ...config import Config
from ...errors import KernelDied, StartTimeout
from ...model import ISOLATED, KernelInfo, Request, Resources
from ...net.rpc import spawn
from ...net.tasks import within
from ...policy import admission, capacity, queue
from ...policy.admission import covers
from ...policy.capacity import Capacity, Node, shortfall
from ...policy.queue import FairQueue, Ticket
from ...units import format_duration, format_resources
from ...wire.service import Assignment, Claim, Status
from .. import service
from ..actors import Handle
from ..environments import environment_of
from ..kernel.reservation import remove_group
from ..private import autoscaler, core
from .pool import Pool
from .preemptible import Offers

log = logging.getLogger(__name__)
GROUP_PREFIX = "raykernels-waiting-"
MAX_GROUPS = 64
"""Of one shape: enough to show the autoscaler a demand."""
ASK_AT_MOST = 8
"""Nodes that are asked at once to make room."""
RETRY_EVERY = 0.25
SLOW = 10
"""A start that has its node and takes longer than this says so."""


class NodeChoice(NamedTuple):
    node: Node
    from_batch: bool = False
    group: str | None = None
    split: bool = False


class Assigned(NamedTuple):
    actor: Handle
    status: Status
    choice: NodeChoice
    waited: float


@dataclass(eq=False)
class _Waiter:
    ticket: Ticket
    say: Callable[[str], None]
    choice: NodeChoice | None = None
    passed_over: bool = False
    has_split: bool = False
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    refused: dict[str, float] = field(default_factory=dict)
    """Nodes where Ray has just refused what seemed free."""


class _Group(NamedTuple):
    name: str
    group: PlacementGroup
    ready: asyncio.Future[Any]


class Placer:
    def __init__(
        self,
        config: Callable[[], Config],
        pool: Pool,
        describe: Callable[[Node], Awaitable[list[KernelInfo]]],
        park: Callable[[KernelInfo], Awaitable[None]],
    ) -> None:
        self._config, self._pool, self._describe, self._park = config, pool, describe, park
        self.capacity, self.queue = Capacity(), FairQueue()
        self.growth: Sequence[admission.Shape] | None = []
        self._waiters: dict[Ticket, _Waiter] = {}
        self._groups: dict[queue.Shape, list[_Group]] = {}
        self._splitting: dict[str, set[str]] = {}
        """What kernels are letting go of for a moment. No waiting group may be there to take it."""
        self._offers = Offers(pool)
        self._poked = asyncio.Event()
        spawn(self._pump())

    @property
    def autoscaling(self) -> bool:
        return self.growth != []

    async def survey(self) -> None:
        def look() -> tuple[list[Node], Sequence[admission.Shape] | None]:
            free, draining = core.free_resources(), core.draining_nodes()
            nodes = [
                Node(
                    (node_id := node["NodeID"]),
                    dict(node["Resources"]),
                    dict(node.get("Labels") or {}),
                    node["NodeManagerHostname"],
                    service.HEAD in node["Resources"],
                    node_id in draining,
                    free.get(node_id, {}),
                )
                for node in ray.nodes()
                if node["Alive"]
            ]
            return nodes, autoscaler.node_types()

        nodes, self.growth = await asyncio.to_thread(look)
        self.capacity.observe(nodes)
        self._offers.tend(self.capacity.nodes.values() if self._config().preemption.enabled else ())

    def _recount(self) -> None:
        for node_id, free in core.free_resources().items():
            if node := self.capacity.nodes.get(node_id):
                node.free = free

    async def check_feasible(self, request: Request) -> None:
        if not self._suitable(request.resources, request.label_selector):
            await self.survey()  # a node may have just joined
            admission.check_feasible(request, self.capacity.nodes.values(), self.growth)

    def _suitable(self, want: Resources, selector: dict[str, str]) -> list[Node]:
        return [node for node in self.capacity.nodes.values() if node.suits(want, selector)]

    def hold(self, node_id: str | None, key: str, resources: Resources | None) -> None:
        self.capacity.hold(node_id, key, resources, time.time())
        if self._waiters:
            self._poked.set()

    async def assignment(
        self,
        key: str,
        request: Request,
        assignment: Callable[[Node], Assignment],
        say: Callable[[str], None],
        *,
        restoring: bool,
    ) -> Assigned:
        """An actor that holds the request's resources, which are counted under `key`."""
        began, crashes, environment = time.time(), 0, environment_of(request)
        waiter = _Waiter(Ticket(key, request.namespace, request.resources, request.label_selector, began), say)
        while True:
            choice = await self._wait(waiter, request, began + request.timeout)
            waited, spare, status = time.time() - began, None, None
            slow = asyncio.get_running_loop().call_later(SLOW, say, f"Preparing its environment on {choice.node.host}.")
            try:
                preparing = asyncio.ensure_future(self._pool.template(choice.node.id, environment))
                preparing.add_done_callback(lambda task: task.cancelled() or task.exception())
                spare = await self._pool.spare(choice.node.id, environment)
                template = await asyncio.shield(preparing)
                claimed, spare = spare, None
                try:
                    status = await claimed.call(
                        Claim(
                            assignment(choice.node), template, choice.from_batch, choice.group, restoring, choice.split
                        )
                    )
                except BaseException:
                    claimed.kill()
                    raise
                if status:
                    choice.node.draining |= request.isolation == "node"
                    return Assigned(claimed, status, choice, waited)
                spare = claimed
            except RayError as error:
                if (crashes := crashes + 1) > 4:
                    raise KernelDied(f"No kernel actor could start on {choice.node.host}: {error}") from None
                await self.survey()
            finally:
                slow.cancel()
                if self._splitting.pop(key, None):
                    self._poked.set()
                if spare:
                    self._pool.give_back(choice.node.id, spare)
                if not status:
                    self._let_go(key, choice)
            waiter.refused[choice.node.id] = time.time()
            if choice.from_batch:
                await asyncio.sleep(RETRY_EVERY)
                waiter.passed_over = True

    def _let_go(self, key: str, choice: NodeChoice) -> None:
        self._splitting.pop(key, None)
        self.hold(choice.node.id, key, None)
        remove_group(choice.group)

    async def _wait(self, waiter: _Waiter, request: Request, deadline: float) -> NodeChoice:
        ticket, waiter.choice = waiter.ticket, None
        self.queue.add(ticket)
        self._waiters[ticket] = waiter
        self._poked.set()
        try:
            while True:
                if waiter.passed_over and time.time() > deadline:
                    raise StartTimeout(
                        f"The kernel did not get its resources in {format_duration(request.timeout)}. "
                        f"{self.shortage(ticket)} Allow a longer timeout, ask for less, or see `raykernels ls --all`."
                    )
                waiter.answered.clear()
                await waiter.answered.wait()
                if waiter.choice:
                    return waiter.choice
                waiter.passed_over = True
                await self.check_feasible(request)  # its only node may have gone
                if waiter.choice:
                    return waiter.choice
                if time.time() > ticket.arrived + RETRY_EVERY:
                    waiter.say(self.shortage(ticket))
        except BaseException:
            if waiter.choice:
                self._let_go(ticket.kernel, waiter.choice)
            raise
        finally:
            if self._waiters.pop(ticket, None):
                self.queue.remove(ticket)
                self._poked.set()

    def shortage(self, ticket: Ticket, *, pinned: bool = False) -> str:
        """Why a request waits, with the numbers."""
        want = f"Waiting for {format_resources(ticket.want)}"
        more = " The autoscaler has been asked for a node." if self.autoscaling and not pinned else ""
        if not (nodes := self._suitable(ticket.want, ticket.selector)):
            return f"{want}: no node can hold that yet.{more}"
        best = min(
            nodes, key=lambda node: sum(a / ticket.want[n] for n, a in shortfall(ticket.want, node.free).items())
        )
        short = shortfall(ticket.want, best.free) or shortfall(ticket.want, best.unheld)
        if not short:
            return f"{want}, behind requests that have waited longer.{more}"
        free = format_resources({name: max(0, ticket.want[name] - lack) for name, lack in short.items()})
        return f"{want}: {'its node' if pinned else 'the node with most room'} has {free} free.{more}"

    async def _pump(self) -> None:
        while True:
            await within(RETRY_EVERY if self._waiters else None, self._poked)
            self._poked.clear()
            try:
                while await self._serve_one():
                    pass
                self._tend_groups()
            except Exception:
                log.exception("Placing failed, and will be tried again")
            for waiter in self._waiters.values():
                waiter.answered.set()

    async def _serve_one(self) -> bool:
        now = time.time()
        for ticket in (fronts := self.queue.fronts(now)):
            if (waiter := self._waiters.get(ticket)) is None:
                continue
            nodes = queue.open_to(ticket, fronts, self.capacity.nodes.values(), now)
            refused = {node_id for node_id, at in waiter.refused.items() if now < at + RETRY_EVERY}
            choice = self._landed(ticket, nodes) or await self.room(nodes, ticket.kernel, ticket.want, refused)
            if choice and self._waiters.pop(ticket, None):
                self.queue.remove(ticket)
                self.capacity.hold(choice.node.id, ticket.kernel, ticket.want, time.time())
                scarce = ticket.want.keys() - {"CPU", "memory", ISOLATED}
                if choice.group and scarce and "CPU" in ticket.want and not waiter.has_split:
                    choice, waiter.has_split, self._splitting[ticket.kernel] = choice._replace(split=True), True, scarce
                waiter.choice = choice
                waiter.answered.set()
                return True
        return False

    async def room(
        self, nodes: list[Node], key: str, want: Resources, refused: Collection[str] = (), sparing: str = ""
    ) -> NodeChoice | None:
        """In order: what is free, what idle kernels give up, and what batch work yields.

        The caller must `hold` the answer before it awaits anything.
        """

        def free(among: Iterable[Node]) -> NodeChoice | None:
            found = capacity.best_free(among, key, want, self._pool.spare_counts(), time.time())
            return NodeChoice(found) if found else None

        def fits(node: Node, resources: Resources) -> bool:
            return covers(node.left_for(key, time.time()), resources)

        trusted = [node for node in nodes if node.id not in refused]
        if not nodes:
            return None
        # The last survey will do if it shows room: should that have gone since, Ray refuses and we are asked again.
        if (choice := free(trusted)) and covers(choice.node.free, want):
            return choice
        self._recount()
        if choice := free(trusted):
            return choice
        spares = self._pool.spare_counts()
        nodes = sorted(nodes, key=lambda node: not spares.get(node.id))
        if "CPU" in want and self._config().park_after:
            rest = {name: amount for name, amount in want.items() if name != "CPU"}
            for node in [node for node in nodes if node.held.keys() - {sparing} and fits(node, rest)][:ASK_AT_MOST]:
                spare_cpus = min(node.left_for(key, time.time()).get("CPU", 0), node.free.get("CPU", 0))
                kernels = [kernel for kernel in await self._describe(node) if kernel.id != sparing]
                lack = [want["CPU"] - spare_cpus, want["CPU"] - node.left_for(key, time.time()).get("CPU", 0)]
                # Failing all that it lacks, at least enough that it may borrow the remainder.
                if idle := next(
                    filter(None, (capacity.to_park(node, cpus, kernels, time.time()) for cpus in lack)), []
                ):
                    await asyncio.gather(*map(self._park, idle))
                    if choice := free([node] if node in trusted else []):
                        return choice
        if self._config().preemption.enabled:
            able = [node for node in nodes if fits(node, want)][:ASK_AT_MOST]
            if lender := next((node for node in able if self._offers.lends(node, want)), None):
                return NodeChoice(lender, from_batch=True)
            offers = await asyncio.gather(*map(self._offers.renew, able))
            for node, offer in zip(able, offers, strict=True):
                yields = offer.cpus or offer.evictable
                if yields and fits(node, want) and capacity.can_make_room(node, want, offer.cpus, offer.evictable):
                    return NodeChoice(node, from_batch=True)
        return None

    def _landed(self, ticket: Ticket, nodes: list[Node]) -> NodeChoice | None:
        """A waiting group that Ray has granted. It goes to whoever's turn it is, not to whom it was made for."""
        groups = self._groups.get(ticket.shape, [])
        for landed in [group for group in groups if group.ready.done()]:
            node_id = placement_group_table(landed.group)["bundles_to_node_id"].get(0)
            if node_id and node_id not in self.capacity.nodes:
                continue  # a new node, which the next survey brings
            groups.remove(landed)
            node = self.capacity.nodes.get(node_id)
            if node and node in nodes and covers(node.left_for(ticket.kernel, time.time()), ticket.want):
                return NodeChoice(node, group=landed.name)
            remove_placement_group(landed.group)
        return None

    def _tend_groups(self) -> None:
        """One unpinned group for each waiting request: that is what Ray's scheduler and autoscaler can see."""
        now = time.time()
        fronts = self.queue.fronts(now)
        wanted = {ticket.shape: ticket for ticket in fronts if ticket.want}
        for shape in {*wanted, *self._groups}:
            groups, ticket = self._groups.setdefault(shape, []), wanted.get(shape)
            count = min(self.queue.count(shape), MAX_GROUPS) if ticket else 0
            if ticket and not self.autoscaling and queue.overdue_before(ticket, fronts, now):
                count = 0  # it could land on what an overdue request is waiting for
            if ticket and any(scarce & ticket.want.keys() for scarce in self._splitting.values()):
                count = min(count, sum(group.ready.done() for group in groups))
                groups.sort(key=lambda group: not group.ready.done())
            while len(groups) > count:
                remove_placement_group(groups.pop().group)
            while ticket and len(groups) < count:
                name = f"{GROUP_PREFIX}{ticket.kernel}-{uuid.uuid4().hex[:6]}"
                selector = [ticket.selector] if ticket.selector else None
                group = placement_group([ticket.want], name=name, lifetime="detached", bundle_label_selector=selector)
                ready = asyncio.wrap_future(group.ready().future())
                ready.add_done_callback(lambda future: None if future.exception() else self._poked.set())
                groups.append(_Group(name, group, ready))
            if not groups:
                del self._groups[shape]
