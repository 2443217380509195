"""Keeps an eye on one kernel: its memory, its owner, its age and its idleness."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

from ...errors import RayKernelsError, StateLoss
from ...net.rpc import spawn
from ...node.linux import cgroups
from ...policy import idle, reasons
from ...policy.idle import Step
from ...units import format_size
from ...wire.service import HibernateIdle, Pressure
from .supervisor import Supervisor

SHORT_AT = float(os.environ.get("RAY_memory_usage_threshold", 0.95)) - 0.05  # noqa: SIM112
"""Of the node's memory. Ray's own monitor, which kills bystanders, acts at five points more."""
LAUNCH_WITHIN = 120
RETRY_AFTER = 600
WORKING_TICK = 0.1


class Watch:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._began = time.time()
        self._warned = False
        self._deaf_until = 0.0
        self._tried: dict[Step, tuple[float, float]] = {}
        self._chore: asyncio.Task[None] | None = None
        self._pressure: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(WORKING_TICK, self._tick)
        supervisor.cells.on_busy = self._hurry

    def _hurry(self) -> None:
        if self._timer.when() > self._loop.time() + WORKING_TICK:
            self._timer.cancel()
            self._timer = self._loop.call_later(WORKING_TICK, self._tick)

    def _tick(self) -> None:
        supervisor, now = self._supervisor, time.time()
        if supervisor.over.is_set():
            return
        idle_for = now - (supervisor.idle_since or now)
        wait = WORKING_TICK if idle_for < 0.3 else 0.5 if idle_for < 10 else 2
        if (to_parking := supervisor.assignment.config.park_after - idle_for) > 0:
            wait = min(wait, to_parking + 0.01)
        self._timer = self._loop.call_later(wait, self._tick)
        supervisor.clients.forget_absent(supervisor.assignment.owner)
        if supervisor.frozen:
            self._deaf_until = now + 3  # saving is our own work, and takes memory of its own
        elif reason := self._overdue(now) or self._measure(now):
            spawn(supervisor.end(reason))
        elif supervisor.idle_since and (self._chore is None or self._chore.done()):
            steps = idle.due(
                now - supervisor.idle_since,
                supervisor.reservation.holding,
                supervisor.request,
                supervisor.assignment.config,
            )
            if steps := [step for step in steps if self._worth_trying(step, now)]:
                self._chore = spawn(self._rest(steps[0]))

    def _overdue(self, now: float) -> str | None:
        supervisor = self._supervisor
        assignment, grace = supervisor.assignment, supervisor.request.grace
        if assignment.owner and supervisor.clients.open and supervisor.clients.silence(assignment.owner) > grace:
            supervisor.clients.forget(assignment.owner)
            return reasons.silent_owner(grace)
        if supervisor.launch is None and supervisor.clients.open and now > self._began + LAUNCH_WITHIN:
            return "the client that asked for it went away before it started"
        if assignment.config.max_lifetime and now > assignment.info.created + assignment.config.max_lifetime:
            return reasons.too_old(assignment.config.max_lifetime)
        return None

    def _measure(self, now: float) -> str | None:
        supervisor = self._supervisor
        if supervisor.meter is None or supervisor.process is None:
            return None
        usage, limit = supervisor.meter.read(), supervisor.confinement.memory_limit
        supervisor.process.follow_limits()
        if reason := supervisor.confinement.excess(supervisor.process.ready):
            return reason
        # CPU use is an average, so a cell that has just ended still shows in it.
        if usage.cpu > idle.NOISY and now > self._deaf_until and supervisor.meter.since > supervisor.cells.active_at:
            supervisor.noisy_at = now
            if supervisor.lacking:
                supervisor.resume()
        if limit and usage.memory > idle.WARN_AT * limit:
            used = supervisor.meter.exact_memory()
            figures = f"{format_size(used)} of memory, and its limit is {format_size(limit)}"
            if used > limit:
                return f"it used {figures}. Ask for more with memory=, or --memory"
            if used > idle.WARN_AT * limit and not self._warned:
                self._warned = True
                supervisor.notice(
                    f"This kernel uses {figures}. Free some, or raise it with `%raykernel resize --memory`."
                )
        elif limit and usage.memory < 0.75 * limit:
            self._warned = False
        if not limit and (self._pressure is None or self._pressure.done()):
            used, total = cgroups.memory()
            if used > SHORT_AT * total:
                self._pressure = spawn(
                    supervisor.controller.call(Pressure(supervisor.assignment.info.node_id or "", used, total))
                )
        return None

    def _worth_trying(self, step: Step, now: float) -> bool:
        """What failed is tried again once the user has done something, or after a long time."""
        active_at, tried_at = self._tried.get(step, (0, 0))
        return active_at != self._supervisor.cells.active_at or now > tried_at + RETRY_AFTER

    async def _rest(self, step: Step) -> None:
        supervisor = self._supervisor
        self._tried[step] = (supervisor.cells.active_at, time.time())
        if step == Step.PARK:
            await supervisor.park("CPU")
        elif step == Step.PARK_GPUS:
            if not await supervisor.gpu_used():
                await supervisor.park("CPU", "GPU")
        else:
            with contextlib.suppress(RayKernelsError):
                try:
                    await supervisor.controller.call(HibernateIdle(supervisor.assignment.info.id))
                except StateLoss as error:
                    lost = reasons.variables(error.skipped, most=5)
                    supervisor.reason = f"it stays awake, since hibernating would lose {lost}"
                    supervisor.changed(f"Did not hibernate, which would lose {lost}.")
