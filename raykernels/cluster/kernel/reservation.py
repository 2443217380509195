"""What a kernel actor holds of its node.

The actor creates its own placement groups, so Ray frees them however it dies. CPUs, GPUs and the rest are
separate groups, so that an idle kernel can give back one kind and keep the others.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...errors import RayKernelsError
from ...model import Resources
from ...net.rpc import spawn
from .. import actors
from . import placeholders as holds

log = logging.getLogger(__name__)
_REFUSED = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")
EVICT_WITHIN = 60
_HELD_BY = "raykernels-held-by-"


@dataclass(eq=False)
class _Part:
    resources: Resources
    release: Callable[[], None]
    group: PlacementGroup | None = None
    gpu_ids: list[str] = field(default_factory=list)
    chase: asyncio.Task[None] | None = None
    """Until Ray has granted it."""


def _kinds(resources: Resources) -> list[Resources]:
    rest = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
    single = [{name: amount} for name, amount in resources.items() if name not in rest]
    return [*single, rest] if rest else single


async def granted(group: PlacementGroup) -> bool:
    """Ray's first answer."""
    ready = asyncio.wrap_future(group.ready().future())
    ready.add_done_callback(lambda future: future.cancelled() or future.exception())
    wait = 0.003
    while not (await asyncio.wait([ready], timeout=wait))[0]:
        table = placement_group_table(group)
        if table["state"] == "CREATED":
            return True
        if table["stats"]["scheduling_state"] in _REFUSED:
            return False
        wait = min(wait * 1.5, 0.1)
    return ready.exception() is None


def _gpu_ids() -> list[str]:
    return [str(gpu) for gpu in ray.get_gpu_ids()]


def sweep() -> None:
    """Ray frees an actor's groups as it dies, but never one whose request was on its way just then. This blocks."""
    groups = [group for group in placement_group_table().values() if group["state"] != "REMOVED"]
    living = set(actors.names())
    for name in [group["name"] for group in groups if group["name"].startswith(_HELD_BY)]:
        if name.removeprefix(_HELD_BY).rpartition("-")[0] not in living:
            remove_group(name)


def remove_group(name: str | None) -> None:
    if name:
        with contextlib.suppress(ValueError):
            remove_placement_group(ray.util.get_placement_group(name))


class Reservation:
    def __init__(
        self, actor_name: str, node_id: str, on_granted: Callable[[], object], working: Callable[[], bool]
    ) -> None:
        self._node_id, self._on_granted, self._working = node_id, on_granted, working
        self._prefix = f"{_HELD_BY}{actor_name}-"
        self._parts: list[_Part] = []
        self.story: list[str] = []

    @property
    def holding(self) -> Resources:
        """Borrowed CPUs included."""
        total: Resources = {}
        for part in self._parts:
            for name, amount in part.resources.items():
                total[name] = round(total.get(name, 0) + amount, 4)
        return total

    @property
    def borrowed(self) -> float:
        return sum(part.resources.get("CPU", 0) for part in self._parts if part.chase)

    @property
    def gpu_ids(self) -> list[str]:
        return [gpu for part in self._parts for gpu in part.gpu_ids]

    def preemptor(self) -> Any | None:
        return actors.find(f"preemptor-{self._node_id}")

    def _ask(self, resources: Resources) -> _Part:
        group = placement_group(
            [resources],
            name=self._prefix + uuid.uuid4().hex[:8],
            bundle_label_selector=[{"ray.io/node-id": self._node_id}],
        )
        return _Part(resources, lambda: remove_placement_group(group), group)

    async def take(self, want: Resources, label: str, *, from_batch: bool = False) -> bool:
        """Add all of `want`, or nothing."""
        if from_batch and want.keys() == {"CPU"}:  # it runs at once whatever Ray answers, so that is not waited for
            self._parts.append(loan := _Part(want, lambda: None))
            loan.chase = spawn(self._chase(loan))
            return True
        parts = [self._ask(resources) for resources in _kinds(want)]
        try:
            answers = await asyncio.gather(*(granted(part.group) for part in parts if part.group))
            refused = [part for part, ok in zip(parts, answers, strict=True) if not ok]
            if refused and not from_batch:
                return False
            if evict := [part for part in refused if "CPU" not in part.resources]:
                for part in evict:
                    parts.remove(part)
                    part.release()
                need = {name: amount for part in evict for name, amount in part.resources.items()}
                taken, story = await holds.evict(self.preemptor(), label, need, EVICT_WITHIN)
                parts += [_Part(hold.resources, hold.release, gpu_ids=hold.gpu_ids) for hold in taken]
                self.story += story
            for part in parts:
                await self._find_gpus(part)
            for part in refused:
                if "CPU" in part.resources:
                    part.chase = spawn(self._chase(part))
            self._parts += parts
            parts = []
            return True
        except (RayKernelsError, RayError):
            return False
        finally:
            for part in parts:
                part.release()

    async def adopt(self, name: str) -> None:
        """The group that the request waited on."""
        group = ray.util.get_placement_group(name)
        part = _Part(dict(group.bundle_specs[0]), lambda: remove_placement_group(group), group)
        self._parts.append(part)
        await self._find_gpus(part)

    async def exchange(self, name: str, want: Resources, label: str) -> bool:
        """Give up that group, and take the same in parts. Ray needs a moment to see that it is free."""
        remove_group(name)
        for _ in range(25):
            await asyncio.sleep(0.02)
            if await self.take(want, label):
                return True
        return False

    async def _find_gpus(self, part: _Part) -> None:
        if part.group and "GPU" in part.resources:
            inside = PlacementGroupSchedulingStrategy(part.group)
            task = ray.remote(_gpu_ids).options(num_cpus=0, num_gpus=part.resources["GPU"], scheduling_strategy=inside)
            part.gpu_ids = await task.remote()

    async def _chase(self, part: _Part) -> None:
        """Turn what is borrowed into a reservation. A group is cheap, but never wins against a queue of tasks."""
        if part.group is None:
            await asyncio.sleep(0.1)  # a first cell goes first
            asked = self._ask(part.resources)
            part.group, part.release = asked.group, asked.release
        assert part.group
        ready = asyncio.wrap_future(part.group.ready().future())
        ready.add_done_callback(lambda future: future.cancelled() or future.exception())
        racers: list[asyncio.Future[Any]] = [ready]
        if "CPU" in part.resources:
            racers.append(win := asyncio.ensure_future(holds.win_cpus(part.resources["CPU"], self._working)))
        try:
            await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            if "CPU" in part.resources and win.done() and not win.exception():
                racers.remove(win)
                part.release()
                part.release, part.group = win.result().release, None
            else:
                if racers[-1].done() and (error := racers[-1].exception()):
                    log.warning("The kernel's CPUs could not be won ahead of Ray's queue: %r", error)
                await asyncio.wait([ready])
        finally:
            for racer in racers[1:]:
                if not racer.cancel() and not racer.cancelled() and not racer.exception():
                    racer.result().release()
        part.chase = None
        self._on_granted()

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
        for resources in _kinds({name: amount for name, amount in again.items() if amount > 0}):
            self._parts.append(part := self._ask(resources))
            assert part.group
            if not await granted(part.group):
                part.chase = spawn(self._chase(part))

    def _drop(self, part: _Part) -> None:
        self._parts.remove(part)
        if part.chase:
            part.chase.cancel()
        with contextlib.suppress(RayError):
            part.release()

    def release(self) -> None:
        for part in list(self._parts):
            self._drop(part)
