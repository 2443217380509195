"""Taking resources ahead of Ray's queue.

A raylet gives whatever is freed to its own queue at once, so a pending placement group never sees it. A hold is a
sleeping task, which waits in that queue. The raylet serves the kinds of task there in no particular order, so a hold
enters as many kinds, of which only one can be granted. Like a group, it goes when the actor that made it does.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...errors import RayKernelsError
from ...model import Resources
from ...policy.batch import HOLD
from ...policy.eviction import Step, lacking, total
from ...units import format_duration, format_resources

_ENTRIES = 128
"""Against one kind of queued task, a hold loses about one race in this many."""
_MOST_LOSSES = 3
_WORKING_FOR = 5

_tokens: set[str] = set()


def _definition() -> Any:
    def raykernels_hold() -> Iterator[list[str]]:
        yield [str(gpu) for gpu in ray.get_gpu_ids()]
        while True:
            time.sleep(86400)

    # Being local, it travels whole, and its worker need not import this package.
    return ray.remote(max_retries=0)(raykernels_hold)


_task = _definition()


class Placeholder:
    """Resources on the caller's node, from the moment `granted` returns True until `release`."""

    def __init__(self, resources: Resources, entries: int) -> None:
        self.resources = resources
        self.gpu_ids: list[str] = []
        # A raylet never forgets a kind of task, so tokens are used again.
        names = (f"{HOLD}{os.getpid()}-{number}" for number in itertools.count())
        self.token = next(name for name in names if name not in _tokens)
        _tokens.add(self.token)
        custom = dict(resources)
        options = {
            "enable_task_events": False,
            "num_cpus": custom.pop("CPU", 0),
            "num_gpus": custom.pop("GPU", 0),
            "memory": custom.pop("memory", None),
            "resources": {**custom, self.token: 1},
            # Unlike a label, this keeps the entries out of the demand that the autoscaler sees.
            "scheduling_strategy": NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
        }
        # Every node passes these selectors. They are there to differ.
        self._entries = [
            _task.options(label_selector={"raykernels/entry": f"!{number}"}, **options).remote()
            for number in range(entries)
        ]
        self._reports = {asyncio.ensure_future(entry.__anext__()): entry for entry in self._entries}

    async def granted(self, timeout: float | None = None) -> bool:
        if not self._reports:
            return bool(self._entries)
        done, _ = await asyncio.wait(self._reports, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            return False
        report = done.pop()
        try:
            self.gpu_ids = await report.result()
        except RayError as error:
            raise RayKernelsError(f"Ray could not hold {format_resources(self.resources)}: {error}") from None
        self._withdraw(keep=self._reports[report])
        return True

    def release(self) -> None:
        if self._entries:
            self._withdraw(keep=None)
            _tokens.discard(self.token)

    def _withdraw(self, keep: object) -> None:
        for report in self._reports:
            report.cancel()
        for entry in self._entries:
            if entry is not keep:
                ray.cancel(entry, force=True)
        self._reports, self._entries = {}, [entry for entry in self._entries if entry is keep]


async def win_cpus(cpus: float, working: Callable[[], bool] = lambda: True) -> Placeholder:
    """Hold CPUs as batch tasks finish with them, once the kernel has been `working` for some seconds on end.

    Until then borrowing is the better deal: batch work keeps whatever the kernel does not use.
    """
    seconds = 0
    while seconds < _WORKING_FOR:
        await asyncio.sleep(1)
        seconds = seconds + 1 if working() else 0
    # Once the entries ask for more CPUs than the node has, the raylet's fairness rule passes over kinds of task
    # that are already running, and so CPUs collect until there are enough.
    node_id = ray.get_runtime_context().get_node_id()
    nodes = await asyncio.to_thread(ray.nodes)
    size = next(node["Resources"].get("CPU", 0) for node in nodes if node["NodeID"] == node_id)
    patience = 8
    while True:
        hold = Placeholder({"CPU": cpus}, min(_ENTRIES, math.ceil(size / cpus) + 32))
        try:
            if await hold.granted(patience):
                return hold
        except BaseException:
            hold.release()
            raise
        # A kind of task that the raylet serves before all of ours always will be, so we enter as new kinds.
        hold.release()
        _tokens.add(hold.token)
        patience *= 2


async def evict(
    preemptor: ActorHandle | None, label: str, need: Resources, timeout: float
) -> tuple[list[Placeholder], list[str]]:
    """Holds that add up to `need`, taken from batch work on this node, and sentences about who made room."""
    if preemptor is None:
        raise RayKernelsError("Batch work could not be evicted: this node's preemptor is gone. Try again.")
    taken: list[Placeholder] = []
    story: list[str] = []

    async def take_all() -> None:
        losses = 0
        while missing := lacking(need, total(hold.resources for hold in taken)):
            step = await preemptor.plan.remote(missing)
            if isinstance(step, str):
                raise RayKernelsError(step)
            losses += not await _take(preemptor, label, step, taken, story)
            if losses == _MOST_LOSSES:
                raise RayKernelsError(f"Queued work took the {format_resources(missing)} that was freed. Try again.")

    try:
        await asyncio.wait_for(take_all(), timeout)
    except BaseException as error:
        for hold in taken:
            hold.release()
        if isinstance(error, asyncio.TimeoutError):
            raise RayKernelsError(
                f"Batch work did not give up {format_resources(need)} within {format_duration(timeout)}. Try again."
            ) from None
        if isinstance(error, RayError):
            raise RayKernelsError(f"Batch work could not be evicted: {error}") from None
        raise
    return taken, story


async def _take(preemptor: ActorHandle, label: str, step: Step, taken: list[Placeholder], story: list[str]) -> bool:
    """Add to `taken` those parts of a step that are won. False if any was not."""
    holds = [Placeholder(part, _ENTRIES) for part in step.parts]
    taken += holds
    story += await preemptor.evict.remote(step, label)
    lost = []
    for hold in holds:
        while not await hold.granted(0.5):
            if await preemptor.lost.remote(hold.token, hold.resources):
                lost.append(hold)
                break
    shares = [hold for hold in holds if "GPU" in hold.resources]
    if len({tuple(hold.gpu_ids) for hold in shares}) > 1:
        lost += shares  # they are of use only as one device
    for hold in shares[1:]:
        hold.gpu_ids = []
    for hold in set(lost):
        hold.release()
        taken.remove(hold)
        _tokens.add(hold.token)  # its entries would be served in the same order again
    return not lost
