"""Finds each request a node, making room where it must, and assigns the kernel to an actor there."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ...config import Config
from ...errors import KernelDied, StartTimeout
from ...model import ISOLATED, KernelInfo, Request, Resources
from ...net.retry import Backoff
from ...net.rpc import ActorDied
from ...net.tasks import TaskGroup, within
from ...policy import admission, capacity, holders, queue
from ...policy.admission import covers
from ...policy.capacity import Capacity, Node, shortfall
from ...policy.queue import FairQueue, Ticket
from ...units import format_duration, format_resources
from ...wire.service import Assignment, Claim, Status
from ..handles import Handle
from .environments import environment_of
from .pool import Pool
from .preemptible import PreemptibleCapacity

if TYPE_CHECKING:
    from ..backend import Backend
    from ..groups import Group

log = logging.getLogger(__name__)
GROUP_PREFIX = "raykernels-waiting-"
MAX_GROUPS = 64
"""How many waiting requests of one shape get a placement group. That is enough to show the autoscaler a demand."""
ASK_AT_MOST = 8
"""How many nodes are asked at once to make room."""
RETRY_EVERY = 0.25
SLOW = 10
"""A start that has its node and takes longer than this says so."""


class NodeChoice(NamedTuple):
    node: Node
    from_batch: bool = False
    group: str | None = None
    split: bool = False


@dataclass
class Assigned:
    """An actor that holds a request's resources. Until it is `installed` as the kernel's, they count under `key`."""

    key: str
    request: Request
    actor: Handle
    status: Status
    choice: NodeChoice
    waited: float
    installed: bool = False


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
    home: str | None = None


class Placer:
    def __init__(
        self,
        backend: Backend,
        config: Callable[[], Config],
        pool: Pool,
        describe: Callable[[Node], Awaitable[list[KernelInfo]]],
        park: Callable[[KernelInfo], Awaitable[None]],
        info_of: Callable[[str], KernelInfo | None],
        tasks: TaskGroup,
    ) -> None:
        self._backend, self._tasks, self._info_of = backend, tasks, info_of
        self._config, self._pool, self._describe, self._park = config, pool, describe, park
        self.capacity, self.queue = Capacity(), FairQueue()
        self.growth: Sequence[admission.Shape] | None = []
        self._waiters: dict[Ticket, _Waiter] = {}
        self._groups: dict[queue.Shape, list[Group]] = {}
        self._splitting: dict[str, set[str]] = {}
        """Resources that kernels free for a moment as they split a group. No waiting group may take them."""
        self._claiming: dict[str, str] = {}
        """The node of each request that awaits its actor. Until that reserves them, Ray counts its resources free."""
        self._landed_on_claim: dict[queue.Shape, str] = {}
        """For a shape whose group Ray has granted on such resources, the request that they belong to."""
        self._preemptible = PreemptibleCapacity(pool, tasks)
        self._poked = asyncio.Event()
        tasks.spawn(self._pump())

    @property
    def autoscaling(self) -> bool:
        return self.growth != []

    async def survey(self) -> None:
        nodes, self.growth = await asyncio.to_thread(self._backend.survey)
        self.capacity.observe(nodes)
        self._preemptible.tend(self.capacity.nodes.values() if self._config().preemption.enabled else ())

    def _recount(self) -> None:
        for node_id, free in self._backend.free_resources().items():
            if node := self.capacity.nodes.get(node_id):
                node.free = free

    async def check_feasible(self, request: Request) -> None:
        if not self._suitable(request.resources, request.label_selector):
            await self.survey()  # a node may have just joined
            admission.check_feasible(request, self.capacity.nodes.values(), self.growth)

    def _suitable(self, want: Resources, selector: dict[str, str]) -> list[Node]:
        return [node for node in self.capacity.nodes.values() if node.suits(want, selector)]

    def account(self, node_id: str | None, key: str, resources: Resources | None) -> None:
        self.capacity.account(node_id, key, resources, time.time())
        if self._waiters:
            self._poked.set()

    async def assign(
        self, key: str, assignment: Assignment, say: Callable[[str], None], *, restoring: bool, home: str | None
    ) -> Assigned:
        """Wait for a node, and claim an actor on it. `say` is told again and again what for, and may raise.

        The node `home`, which has the kernel's checkpoints, is taken if it has room.
        """
        request, began, crashes = assignment.request, time.time(), 0
        ticket = Ticket(key, request.namespace, request.resources, request.label_selector, began, bool(request.grant))
        waiter = _Waiter(ticket, say, home=home)
        backoff = Backoff(f"take resources from batch work for {key}", RETRY_EVERY, 2 * RETRY_EVERY)
        while True:
            choice = await self._wait(waiter, request, began + request.timeout)
            node, waited, claimed = choice.node, time.time() - began, None
            try:
                claimed = await self._claim(choice, assignment, say, restoring)
            except ActorDied as error:
                log.warning("A kernel actor on %s died as it was claimed: %s", node.host, error.reason)
                if (crashes := crashes + 1) > 4:
                    raise KernelDied(f"No kernel actor could start on {node.host}: {error}") from None
                await self.survey()
            finally:
                self._end_claim(key)
                if claimed is None:
                    self._let_go(key, choice)
            if claimed:
                node.draining |= request.isolation == "node"
                return Assigned(key, request, *claimed, choice, waited)
            log.info("The request %s did not get what seemed free on %s, and is placed again.", key, node.host)
            waiter.refused[node.id] = time.time()
            if choice.from_batch:  # asking batch work again at once would get the same answer
                await backoff.wait("Ray refused")
                waiter.passed_over = True

    async def _claim(
        self, choice: NodeChoice, assignment: Assignment, say: Callable[[str], None], restoring: bool
    ) -> tuple[Handle, Status] | None:
        """Give the kernel to a spare on the chosen node. None means that Ray refused it the resources."""
        node, environment = choice.node, environment_of(assignment.request)
        preparing = self._tasks.spawn(self._pool.template(node.id, environment))
        spare = await self._pool.slot(
            node.id, environment, admission.actor_shared_by(assignment.request, assignment.config)
        )
        try:
            timeout: float = SLOW
            deadline = time.time() + assignment.request.timeout
            while not preparing.done() and not (await asyncio.wait([preparing], timeout=timeout))[0]:
                if time.time() > deadline and environment.runtime_env.keys() & {"pip", "uv", "conda"}:
                    raise StartTimeout(
                        f"Ray did not set up the runtime_env on {node.host} in "
                        f"{format_duration(assignment.request.timeout)}, and is still trying. Check that the node "
                        "reaches its index, allow a longer timeout, or use `packages`, which shows its progress."
                    )
                say(f"Preparing its environment on {node.host}.")
                timeout = RETRY_EVERY
            template = preparing.result()
        except BaseException:
            self._pool.give_back(node.id, spare)
            raise
        info = replace(assignment.info, node_id=node.id, host=node.host)
        others = self._pool.note_new_kernel(node.id, spare)
        assignment = replace(assignment, info=info, group=choice.group, new_neighbours=others)
        try:
            status = await spare.call(
                Claim(assignment, template, choice.from_batch, choice.group, restoring, choice.split)
            )
        except BaseException:
            spare.kill()
            raise
        if status is None:
            self._pool.give_back(node.id, spare)
            return None
        return spare, status

    def _end_claim(self, key: str) -> None:
        """Note that Ray has answered a request's claim, or never will, so that waiting groups may be made again."""
        self._splitting.pop(key, None)
        self._claiming.pop(key, None)
        self._landed_on_claim = {shape: other for shape, other in self._landed_on_claim.items() if other != key}
        if self._waiters:
            self._poked.set()

    def _let_go(self, key: str, choice: NodeChoice) -> None:
        self._end_claim(key)
        self.account(choice.node.id, key, None)
        self._backend.remove_group(choice.group)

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
        where = "its node" if pinned else "the node with most room"
        return f"{want}: {where} has {free} free.{self._holders(ticket, best, short)}{more}"

    def _holders(self, ticket: Ticket, node: Node, short: Resources) -> str:
        others = ((self._info_of(key), held) for key, held in node.held.items() if not ticket.kernel.startswith(key))
        kernels = [(info, held) for info, held in others if info]
        jobs = self._preemptible.holders.get(node, []) if self._config().preemption.enabled else []
        text = holders.describe(short, kernels, jobs, ticket.namespace if ticket.is_of_user else None)
        if not self._config().preemption.enabled and any(node.unheld[name] > node.free.get(name, 0) for name in short):
            text += " Batch work keeps what it has, since preemption is off."
        return f" {text.strip()}" if text else ""

    def shortage_in_full(self, kernel: str) -> str | None:
        """Why a credential user's kernel waits, with the names that only the administrator is shown."""
        tickets = (ticket for ticket in self._waiters if ticket.is_of_user and ticket.kernel.startswith(kernel))
        return next((self.shortage(dataclasses.replace(ticket, is_of_user=False)) for ticket in tickets), None)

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
            at_home = [node for node in nodes if node.id == waiter.home and node.id not in refused]
            has_room = capacity.best_free(at_home, ticket.kernel, ticket.want, {}, now)
            choice = self._landed(ticket, nodes) or await self.room(
                at_home if has_room else nodes, ticket.kernel, ticket.want, refused
            )
            if choice and self._waiters.pop(ticket, None):
                self.queue.remove(ticket)
                self.capacity.account(choice.node.id, ticket.kernel, ticket.want, time.time())
                if not choice.group:
                    self._claiming[ticket.kernel] = choice.node.id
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
        """Choose a node for `want`. It tries what is free, then parking idle kernels, then what batch work yields.

        The caller must `account` for the answer before it awaits anything.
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
                    log.info("Idle kernels on %s are parked, to make room for %s.", node.host, key)
                    await asyncio.gather(*map(self._park, idle))
                    if choice := free([node] if node in trusted else []):
                        return choice
        if self._config().preemption.enabled:
            able = [node for node in nodes if fits(node, want)][:ASK_AT_MOST]
            if lender := next((node for node in able if self._preemptible.lends(node, want)), None):
                return NodeChoice(lender, from_batch=True)
            answers = await asyncio.gather(*map(self._preemptible.renew, able))
            for node, batch in zip(able, answers, strict=True):
                yields = batch.cpus or batch.evictable
                if yields and fits(node, want) and capacity.can_make_room(node, want, batch.cpus, batch.evictable):
                    return NodeChoice(node, from_batch=True)
        return None

    def _landed(self, ticket: Ticket, nodes: list[Node]) -> NodeChoice | None:
        """Take a waiting group that Ray has granted. It goes to whoever's turn it is, not to whom it was made for."""
        groups = self._groups.get(ticket.shape, [])
        for landed in [group for group in groups if group.ready.done()]:
            node_id = landed.node_id()
            if node_id and node_id not in self.capacity.nodes:
                continue  # a new node, which the next survey brings
            node = self.capacity.nodes.get(node_id or "")
            if node and node in nodes and covers(node.left_for(ticket.kernel, time.time()), ticket.want):
                groups.remove(landed)
                return NodeChoice(node, group=landed.name)
            if claimant := next((key for key, there in self._claiming.items() if there == node_id), None):
                if self.autoscaling:
                    continue  # the others would land there in turn, and the autoscaler would see no demand
                self._landed_on_claim[ticket.shape] = claimant
            groups.remove(landed)
            landed.remove()
        return None

    def _tend_groups(self) -> None:
        """Keep one unpinned group for each waiting request, since that is what Ray's scheduler and autoscaler see."""
        now = time.time()
        fronts = self.queue.fronts(now)
        wanted = {ticket.shape: ticket for ticket in fronts if ticket.want}
        for shape in list({**wanted, **self._groups}):
            groups, ticket = self._groups.setdefault(shape, []), wanted.get(shape)
            count = min(self.queue.count(shape), MAX_GROUPS) if ticket else 0
            if ticket and not self.autoscaling and queue.overdue_before(ticket, fronts, now):
                count = 0  # it could land on what an overdue request is waiting for
            if shape in self._landed_on_claim:
                count = min(count, len(groups))  # a new one would land there too
            if ticket and any(scarce & ticket.want.keys() for scarce in self._splitting.values()):
                count = min(count, sum(group.ready.done() for group in groups))
                groups.sort(key=lambda group: not group.ready.done())
            while len(groups) > count:
                groups.pop().remove()
            while ticket and len(groups) < count:
                name = f"{GROUP_PREFIX}{ticket.kernel}-{uuid.uuid4().hex[:6]}"
                groups.append(self._backend.create_group(name, ticket.want, ticket.selector, detached=True))
                groups[-1].ready.add_done_callback(lambda ready: None if ready.exception() else self._poked.set())
            if not groups:
                del self._groups[shape]
