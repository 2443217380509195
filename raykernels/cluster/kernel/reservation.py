"""What a kernel actor holds of its node.

The actor creates its own placement groups, so Ray frees them however it dies. CPUs, GPUs and the rest are
separate groups, so that an idle kernel can give back one kind and keep the others.
"""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ... import logs
from ...errors import RayKernelsError
from ...model import Devices, KernelInfo, Resources
from ...net.retry import Backoff
from ...net.rpc import ActorDied
from ...net.tasks import TaskGroup
from ...units import format_resources
from ..handles import HELD_BY, Handle
from ..preemption_ops import Borrow, EndLoan

if TYPE_CHECKING:
    from ..backend import Backend
    from ..groups import Group
    from ..placeholders import Placeholder

log = logging.getLogger(__name__)

EVICT_WITHIN = 60


@dataclass(eq=False)
class _Part:
    """Some of a kernel's resources, and the placement group or the placeholder task that holds them."""

    resources: Resources
    group: Group | None = None
    placeholder: Placeholder | None = None
    devices: Devices = field(default_factory=dict)
    borrowed: bool = False
    """The kernel uses them although Ray has yet to grant them."""
    tasks: TaskGroup = field(default_factory=TaskGroup)

    def release(self) -> None:
        self.tasks.cancel()
        if self.group:
            self.group.remove()
        if self.placeholder:
            self.placeholder.release()


def _kinds(resources: Resources) -> list[Resources]:
    rest = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
    single = [{name: amount} for name, amount in resources.items() if name not in rest]
    return [*single, rest] if rest else single


class Reservation:
    def __init__(self, backend: Backend, actor: str, kernel: KernelInfo, *, names_jobs: bool) -> None:
        """`names_jobs` says whether the kernel's user may learn whose work made room."""
        self._names_jobs = names_jobs
        self._backend, self._id, self._node_id = backend, kernel.id, kernel.node_id or ""
        self._label = f"{kernel.namespace}/{kernel.name}"
        self._prefix = f"{HELD_BY}{actor}-"
        self._parts: list[_Part] = []
        self._loan: Borrow | None = None
        self._tasks = TaskGroup()
        self.story: list[str] = []
        self.on_granted: Callable[[], object] = lambda: None
        """Called when borrowed resources have become reserved."""
        self.on_lost: Callable[[Resources], object] = lambda lost: None
        """Called when a placeholder task was killed, with what it held."""
        self.working: Callable[[], bool] = lambda: True

    @property
    def holding(self) -> Resources:
        """All that the kernel has, borrowed CPUs included."""
        total: Resources = {}
        for part in self._parts:
            for name, amount in part.resources.items():
                total[name] = round(total.get(name, 0) + amount, 4)
        return total

    @property
    def borrowed(self) -> float:
        return sum(part.resources.get("CPU", 0) for part in self._parts if part.borrowed)

    @property
    def devices(self) -> Devices:
        found: Devices = {}
        for part in self._parts:
            for kind, ids in part.devices.items():
                if ids:  # Ray gives them in no order, and several parts may be shares of one device
                    found[kind] = sorted({*found.get(kind, ()), *ids}, key=lambda name: (len(name), name))
        return found

    async def _preemptor(self) -> Handle | None:
        return await self._backend.find_actor(f"preemptor-{self._node_id}")

    def _tell(self, story: list[str], without_names: str) -> None:
        self.story += story if self._names_jobs or not story else [without_names]

    def _ask(self, resources: Resources) -> Group:
        name = self._prefix + uuid.uuid4().hex[:8]
        return self._backend.create_group(name, resources, {"ray.io/node-id": self._node_id})

    def _add(self, part: _Part) -> None:
        self._parts.append(part)
        if part.borrowed:
            part.tasks.spawn(self._acquire(part))
        elif part.placeholder:
            part.tasks.spawn(self._watch(part, part.placeholder))

    async def take(self, want: Resources, *, from_batch: bool = False) -> bool:
        """Add all of `want`, or nothing. With `from_batch`, CPUs that Ray refuses are borrowed and the rest evicted."""
        if from_batch and want.keys() == {"CPU"}:  # it runs at once whatever Ray answers, so that is not waited for
            self._add(_Part(want, borrowed=True))
            return True
        parts = [_Part(resources, self._ask(resources)) for resources in _kinds(want)]
        try:
            answers = await asyncio.gather(*(part.group.granted() for part in parts if part.group))
            refused = [part for part, granted in zip(parts, answers, strict=True) if not granted]
            if refused and not from_batch:
                log.info("Ray refused the kernel %s %s.", self._id, format_resources(refused[0].resources))
                return False
            need: Resources = {}
            for part in refused:
                part.borrowed = "CPU" in part.resources
                if not part.borrowed:
                    parts.remove(part)
                    part.release()
                    need |= part.resources
            if need:
                taken, story = await self._backend.evict(await self._preemptor(), self._label, need, EVICT_WITHIN)
                parts += [_Part(held.resources, placeholder=held, devices=held.devices) for held in taken]
                self._tell(story, "Evicted batch work.")
            for part in parts:
                part.devices = await part.group.devices() if part.group else part.devices
            while parts:
                self._add(parts.pop(0))
            return True
        except RayKernelsError as error:
            log.info("The kernel %s could not take %s: %s", self._id, format_resources(want), error)
            return False
        finally:
            for part in parts:
                part.release()

    async def adopt(self, name: str) -> None:
        """Take over the group that the controller made for the request while it waited."""
        group = self._backend.find_group(name)
        self._add(part := _Part(group.resources, group))
        part.devices = await group.devices()

    async def exchange(self, name: str, want: Resources) -> bool:
        """Give up that group, and take the same in parts. Ray needs a moment to see that they are free."""
        self._backend.remove_group(name)
        backoff = Backoff(f"split the group {name}", 0.03, 0.03, tries=26)
        while await backoff.wait("Ray has yet to free it"):
            if await self.take(want):
                return True
        return False

    async def _acquire(self, part: _Part) -> None:
        """Turn what is borrowed into a reservation. A group is cheap, but never wins against a queue of tasks."""
        if part.group is None:
            await asyncio.sleep(0.1)  # asking Ray takes CPU time, and the kernel's first cell goes first
            part.group = self._ask(part.resources)
        group = part.group
        if "CPU" in part.resources:
            racing = part.tasks.spawn(self._race(part))
            await asyncio.wait([group.ready, racing], return_when=asyncio.FIRST_COMPLETED)
            racing.cancel()
        if part.placeholder:
            part.group = None
            group.remove()
            part.tasks.spawn(self._watch(part, part.placeholder))
        else:
            await asyncio.wait([group.ready])
        part.borrowed = False
        self.on_granted()

    async def _race(self, part: _Part) -> None:
        part.placeholder = await self._backend.win_cpus(part.resources["CPU"], self.working)

    async def _watch(self, part: _Part, placeholder: Placeholder) -> None:
        await placeholder.killed()
        self._drop(part)
        self.on_lost(part.resources)

    async def announce_loan(self, pid: int | None) -> None:
        """Tell the node's preemptor when the process `pid` starts or stops running on CPUs that batch work holds."""
        loan = Borrow(self._id, self._label, pid, self.borrowed) if pid and self.borrowed else None
        if loan != self._loan and (preemptor := await self._preemptor()):
            with logs.ignoring("tell the preemptor of a loan", ActorDied, RayKernelsError):
                if loan:
                    await preemptor.call(loan)
                    self._tasks.spawn(self._renew(loan, preemptor))
                else:
                    self._tell(await preemptor.call(EndLoan(self._id)), "Borrowed CPUs from batch work.")
                self._loan = loan

    async def _renew(self, loan: Borrow, preemptor: Handle) -> None:
        """Tell each of the preemptor's successors, which know nothing of the loan."""
        await preemptor.death()
        backoff = Backoff("find the preemptor's successor", 1, 3)
        while self._loan is loan and not await self._preemptor():
            await backoff.wait("there is none yet")
        if self._loan is loan:
            self._loan = None
            await self.announce_loan(loan.pid)

    def can_shrink(self, keep: Resources) -> bool:
        """Whether `shrink` would leave us the same GPUs and custom resources. Those cannot be taken back safely."""
        return not any(
            any(keep.get(name) for name in part.resources.keys() - {"CPU", "memory"})
            and any(keep.get(name, 0) < self.holding[name] for name in part.resources)
            for part in self._parts
        )

    async def shrink(self, keep: Resources) -> None:
        """Give back what is beyond `keep`. A group cannot shrink, so the remainder is asked for again."""
        holding = self.holding
        for part in [p for p in self._parts if any(keep.get(name, 0) < holding[name] for name in p.resources)]:
            self._drop(part)
        left = self.holding
        again = {name: round(min(amount, holding.get(name, 0)) - left.get(name, 0), 4) for name, amount in keep.items()}
        parts = [_Part(kind, self._ask(kind)) for kind in _kinds({name: n for name, n in again.items() if n > 0})]
        self._parts += parts
        for part in parts:
            if part.group and not await part.group.granted():
                part.borrowed = True
                part.tasks.spawn(self._acquire(part))

    def _drop(self, part: _Part) -> None:
        self._parts.remove(part)
        part.release()

    def close(self) -> None:
        self._tasks.cancel()
        for part in list(self._parts):
            self._drop(part)
