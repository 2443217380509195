"""Follows one notebook's kernel for the browsers that show it. All of this runs on the client's event loop."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..client.bridge.link import Moved
from ..client.bridge.recovery import Death
from ..errors import InvalidRequest, KernelDied, RayKernelsError
from ..jupyter.session import Session
from ..model import Report, Resources, State, Usage
from ..net.tasks import TaskGroup, outcome
from ..policy.lifecycle import BridgePhase as Phase
from ..wire import ops
from ..wire.live import AwaitLive, GpuUse, Live

log = logging.getLogger(__name__)

PAUSE = 0.25
"""The least time between two questions to the kernel's actor, so that Run All does not cause one for each cell."""
Send = Callable[[dict[str, Any]], None]


class Status(Struct, frozen=True):
    name: str
    state: str
    reason: str | None
    resources: Resources
    profile: str | None
    host: str | None
    usage: Usage | None
    gpus: tuple[GpuUse, ...]
    is_pending: bool
    """Whether it has yet to start, and so has no variables to lose."""
    is_detached: bool
    shared_with: str | None
    resizing: str | None
    """While a resize from a browser is under way: what it waits for, or an empty text."""
    death: tuple[str, bool, str | None] | None
    """The last death, until a user has seen it: its cause, whether that was memory, and what came back."""
    lost_processes: int


class Watcher:
    def __init__(self, session: Session) -> None:
        self.session, self.bridge = session, session.bridge
        self._live: Live | None = None
        self._resize: tuple[str, asyncio.Task[Report]] | None = None
        self._seen_death: Death | None = None
        self._tasks = TaskGroup()
        self._asking: asyncio.Task[None] | None = None

    def status(self) -> Status:
        bridge, death = self.bridge, self.bridge.recovery.death
        info, (state, reason) = bridge.info, bridge.activity
        live = self._live if state == "running" else None
        if live:
            state, reason = ("waiting", live.waiting) if live.waiting else (str(live.state), live.reason)
        elif state == "running":
            state = "idle" if info.state == State.idle else "starting"
        known = live or info
        token, waits_for = (live and live.resize) or ("", "")
        return Status(
            info.name,
            state,
            reason,
            known.resources,
            known.profile,
            known.host,
            live.usage if live else None,
            live.gpus if live else (),
            bridge.phase == Phase.STARTING and not bridge.launches.restore,
            not bridge.owned,
            self.session.shared_with,
            (waits_for if token == self._resize[0] else "") if self._resize else None,
            (death.cause, death.is_of_memory, death.outcome) if death and death is not self._seen_death else None,
            bridge.lost_processes,
        )

    async def report(self, send: Callable[[Status], None]) -> None:
        """Send the status whenever it changes, until this is cancelled or Jupyter has let go of the kernel."""
        self.session.watchers += 1
        self._asking = self._asking or self._tasks.spawn(self._keep_asking())
        try:
            while not self.bridge.closed:
                send(sent := self.status())
                await self.bridge.changes.until(lambda: self.status() != sent or self.bridge.closed)
        finally:
            self.session.watchers -= 1
            if not self.session.watchers and self._asking:
                self._asking.cancel()
                self._asking = self._live = None

    async def _keep_asking(self) -> None:
        bridge = self.bridge
        while await bridge.changes.until(lambda: bridge.activity[0] == "running"):
            try:
                self._live = await bridge.link.call(AwaitLive(self._live))
                bridge.info = replace(bridge.info, resources=self._live.resources, profile=self._live.profile)
            except KernelDied:
                self._live = None
            except InvalidRequest:  # An actor of release 0.1 cannot say, and the kernel's next one can.
                actor = bridge.link.actor
                await bridge.changes.until(lambda: bridge.link.actor != actor)  # noqa: B023
            bridge.changes.notify()
            await asyncio.sleep(PAUSE)

    async def resize(self, resources: Resources, profile: str | None, force: bool) -> Report:
        """It goes on if its browser leaves, and any browser can cancel it."""

        def done(_: object) -> None:
            self._resize = None
            self.bridge.changes.notify()

        if self._resize:
            raise InvalidRequest("The kernel is already being resized. Wait for that, or cancel it.")
        op = ops.ResizeKernel(self.bridge.info.id, resources, force=force, token=uuid.uuid4().hex, profile=profile)
        task = self._tasks.spawn(self._change(op))
        task.add_done_callback(done)
        self._resize = op.token, task
        self.bridge.changes.notify()
        return await outcome(task, lambda: InvalidRequest("The resize was cancelled."))

    async def _change(self, op: ops.ResizeKernel) -> Report:
        report = await self.bridge.change(op)
        if self.bridge.error:  # A dead kernel is not asked again, and has this size when it comes back.
            resources = {name: amount for name, amount in (self.bridge.info.resources | op.resources).items() if amount}
            self.bridge.info = replace(self.bridge.info, resources=resources)
        return report

    async def cancel_resize(self) -> None:
        """The controller decides whether it is too late, and the resize's own outcome then says so."""
        if self._resize:
            await self.bridge.link.ask(ops.CancelResize(self.bridge.info.id, self._resize[0]))

    def note_death_seen(self) -> None:
        self._seen_death = self.bridge.recovery.death
        self.bridge.changes.notify()

    async def follow_cells(self, send: Send) -> None:
        """Send the kernel's history, and then the messages of each cell in it that has yet to end."""
        messages: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        while True:
            try:
                followed, unsubscribe = await self.bridge.follow_cells(messages.put_nowait)
                break
            except RayKernelsError as error:
                if not isinstance(error, Moved):
                    return log.info("The kernel's history could not be read: %s", error)
        try:
            skew = time.time() - followed.now
            cells = [replace(cell, ended=cell.ended and cell.ended + skew) for cell in followed.cells]
            send({"type": "cells", "cells": cells, "queued": followed.queued, "messages": followed.messages})
            open_cells = {*followed.messages, *(cell.id for cell in followed.queued)}
            while open_cells:
                message = await messages.get()
                if (cell := message["parent_header"].get("msg_id")) in open_cells:
                    send({"type": "message", "id": cell, "message": (message["msg_type"], message["content"])})
                    if message["content"].get("execution_state") == "idle":
                        open_cells.remove(cell)
        finally:
            unsubscribe()
