"""Taking resources ahead of Ray's queue.

A raylet gives whatever is freed to its own queue at once, so a pending placement group never sees it. A placeholder
is a task that does nothing, and waits in that queue. The raylet serves the kinds of task there in no particular
order, so a placeholder enters the queue as many kinds, of which only one can be granted.

The task runs for as long as the actor that made it keeps a pipe open. It does not depend on `ray.cancel`, which can
miss a task that is just being started.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import logs
from ..errors import RayKernelsError
from ..model import Devices, Resources
from ..net.rpc import ActorDied
from ..net.tasks import limited
from ..policy.batch import PLACEHOLDER
from ..policy.eviction import Step, lacking, total
from ..units import format_duration, format_resources
from .handles import Handle
from .preemption_ops import Evict, PlanEviction, WasOutrun

log = logging.getLogger(__name__)

_ENTRIES = 128
"""How many kinds of task a placeholder enters as. One kind of batch task is served before them all that rarely."""
_MOST_LOSSES = 3
_WORKING_FOR = 5

_tokens: set[str] = set()


def _definition() -> Any:
    def raykernels_hold(path: str, pipe: str) -> Iterator[dict[str, list[str]]]:
        # If the actor has closed the pipe, its descriptor is gone or belongs to another file.
        if os.readlink(path) == pipe:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                if os.readlink(f"/proc/self/fd/{descriptor}") == pipe:
                    yield ray.get_runtime_context().get_accelerator_ids()
                    os.read(descriptor, 1)
            finally:
                os.close(descriptor)

    # Being local, it travels whole, and its worker need not import this package.
    return ray.remote(max_retries=0)(raykernels_hold)


_task = _definition()


class Placeholder:
    """Holds resources on the caller's node, from the moment `granted` returns True until `release`."""

    def __init__(self, resources: Resources, entries: int) -> None:
        self.resources = resources
        self.devices: Devices = {}
        # A raylet never forgets a kind of task, so tokens are used again.
        names = (f"{PLACEHOLDER}{os.getpid()}-{number}" for number in itertools.count())
        self.token = next(name for name in names if name not in _tokens)
        _tokens.add(self.token)
        reading, self._pipe = os.pipe()
        os.close(reading)
        path = f"/proc/{os.getpid()}/fd/{self._pipe}"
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
            _task.options(label_selector={"raykernels/entry": f"!{number}"}, **options).remote(path, os.readlink(path))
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
            self.devices = await report.result()
        except (RayError, StopAsyncIteration) as error:
            raise RayKernelsError(f"Ray could not hold {format_resources(self.resources)}: {error}") from None
        self._withdraw(keep=self._reports[report])
        return True

    async def killed(self) -> None:
        """Once it is granted, wait until its task has ended."""
        with logs.ignoring(
            f"keep the placeholder for {format_resources(self.resources)}", RayError, StopAsyncIteration
        ):
            await (await self._entries[0].__anext__())

    def release(self) -> None:
        if self._entries:
            os.close(self._pipe)
            self._withdraw(keep=None)
            _tokens.discard(self.token)

    def _withdraw(self, keep: object) -> None:
        for report in self._reports:
            report.cancel()
        for entry in self._reports.values():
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
    timeout = 8
    while True:
        placeholder = Placeholder({"CPU": cpus}, min(_ENTRIES, math.ceil(size / cpus) + 32))
        try:
            if await placeholder.granted(timeout):
                return placeholder
        except BaseException:
            placeholder.release()
            raise
        log.info("Batch work kept the CPUs for %s, so the placeholder enters the queue anew.", format_duration(timeout))
        # A kind of task that the raylet serves before all of ours always will be, so we enter as new kinds.
        placeholder.release()
        _tokens.add(placeholder.token)
        timeout *= 2


async def evict(
    preemptor: Handle | None, label: str, need: Resources, timeout: float
) -> tuple[list[Placeholder], list[str]]:
    """Evict batch work on this node. Returns placeholders that add up to `need`, and sentences about who made room."""
    if preemptor is None:
        raise RayKernelsError("Batch work could not be evicted: this node's preemptor is gone. Try again.")
    taken: list[Placeholder] = []
    story: list[str] = []

    async def take_all() -> None:
        losses = 0
        while missing := lacking(need, total(placeholder.resources for placeholder in taken)):
            step = await preemptor.call(PlanEviction(missing))
            losses += not await _take(preemptor, label, step, taken, story)
            if losses == _MOST_LOSSES:
                raise RayKernelsError(f"Queued work took the {format_resources(missing)} that was freed. Try again.")

    try:
        await limited(timeout, take_all())
    except BaseException as error:
        for placeholder in taken:
            placeholder.release()
        if isinstance(error, asyncio.TimeoutError):
            raise RayKernelsError(
                f"Batch work did not give up {format_resources(need)} within {format_duration(timeout)}. Try again."
            ) from None
        if isinstance(error, ActorDied):
            raise RayKernelsError(f"Batch work could not be evicted: the preemptor died: {error.reason}.") from None
        raise
    return taken, story


async def _take(preemptor: Handle, label: str, step: Step, taken: list[Placeholder], story: list[str]) -> bool:
    """Add to `taken` those parts of a step that are won. False if any was not."""
    asked = [Placeholder(part, _ENTRIES) for part in step.parts]
    taken += asked
    story += await preemptor.call(Evict(step, label))
    lost = []
    for placeholder in asked:
        while not await placeholder.granted(0.5):
            if await preemptor.call(WasOutrun(placeholder.token, placeholder.resources)):
                lost.append(placeholder)
                break
    shares = [placeholder for placeholder in asked if "GPU" in placeholder.resources]
    if len({tuple(placeholder.devices.get("GPU", ())) for placeholder in shares}) > 1:
        lost += shares  # they are of use only as one device
    for placeholder in set(lost):
        placeholder.release()
        taken.remove(placeholder)
        _tokens.add(placeholder.token)  # its entries would be served in the same order again
    return not lost
