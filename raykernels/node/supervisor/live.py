"""A supervisor's answers to a front end that shows its kernel."""

from __future__ import annotations

import asyncio

from msgspec.structs import replace

from ...model import Usage
from ...net.rpc import handler
from ...wire.live import AwaitLive, FollowCells, Followed, Live
from ..linux import gpus
from .supervisor import Supervisor

USE_EVERY = 2
"""A change of state is told at once, and a change of use after this many seconds."""
LONGEST_WAIT = 60


class ForFrontEnds:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def _without_use(self) -> Live:
        supervisor = self._supervisor
        info, waiting = supervisor.info(), supervisor.cells.explanation
        return Live(
            info.state, info.resources, info.profile, info.host, info.reason, waiting, supervisor.resizing.last_wait
        )

    @handler
    async def await_live(self, op: AwaitLive) -> Live:
        supervisor, seen = self._supervisor, op.seen
        before = seen and replace(seen, usage=Usage(), gpus=())
        for _ in range(LONGEST_WAIT // USE_EVERY):
            has_changed = await supervisor.changes.until(lambda: self._without_use() != before, USE_EVERY)
            if has_changed and seen:  # Asking the GPUs is slow, and the new state is not to wait for that.
                of_gpus = seen.gpus
            else:
                devices = supervisor.allocation.reservation.devices.get("GPU", [])
                of_gpus = await asyncio.to_thread(gpus.use, devices) if devices else ()
            if supervisor.process and supervisor.host.meter and not supervisor.host.meter.usage.memory:
                supervisor.host.meter.read()  # The process has just started.
            used = supervisor.info().usage
            usage = Usage(round(used.cpu * 20) / 20, used.memory - used.memory % 2**20)
            live = replace(self._without_use(), usage=usage, gpus=of_gpus)
            if live != seen:
                break
        return live

    @handler
    async def follow_cells(self, op: FollowCells) -> Followed:
        self._supervisor.cells.mark(op.mark[:64])
        return self._supervisor.cells.followed()
