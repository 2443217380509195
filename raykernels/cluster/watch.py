"""Keeps an eye on one kernel: its memory, its owner, its age and its idleness."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

from ..errors import RayKernelsError, StateLoss
from ..net.rpc import spawn
from ..node import cgroups
from ..policy import idle
from ..policy.idle import Step
from ..units import format_size
from . import reasons
from .ops import HibernateIdle, Pressure
from .tenant import Tenant

SHORT_AT = float(os.environ.get("RAY_memory_usage_threshold", 0.95)) - 0.05  # noqa: SIM112
"""Of the node's memory. Ray's own monitor, which kills bystanders, acts at five points more."""
LAUNCH_WITHIN = 120
RETRY_AFTER = 600
WORKING_TICK = 0.1


class Watch:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._began = time.time()
        self._warned = False
        self._deaf_until = 0.0
        self._tried: dict[Step, tuple[float, float]] = {}
        self._chore: asyncio.Task[None] | None = None
        self._pressure: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(WORKING_TICK, self._tick)
        tenant.cells.on_busy = self._hurry

    def _hurry(self) -> None:
        if self._timer.when() > self._loop.time() + WORKING_TICK:
            self._timer.cancel()
            self._timer = self._loop.call_later(WORKING_TICK, self._tick)

    def _tick(self) -> None:
        tenant, now = self._tenant, time.time()
        if tenant.over.is_set():
            return
        idle_for = now - (tenant.idle_since or now)
        wait = WORKING_TICK if idle_for < 0.3 else 0.5 if idle_for < 10 else 2
        if (to_parking := tenant.seat.config.park_after - idle_for) > 0:
            wait = min(wait, to_parking + 0.01)
        self._timer = self._loop.call_later(wait, self._tick)
        tenant.clients.forget_absent(tenant.seat.owner)
        if tenant.frozen:
            self._deaf_until = now + 3  # saving is our own work, and takes memory of its own
        elif reason := self._overdue(now) or self._measure(now):
            spawn(tenant.end(reason))
        elif tenant.idle_since and (self._chore is None or self._chore.done()):
            steps = idle.due(now - tenant.idle_since, tenant.reservation.holding, tenant.request, tenant.seat.config)
            if steps := [step for step in steps if self._worth_trying(step, now)]:
                self._chore = spawn(self._rest(steps[0]))

    def _overdue(self, now: float) -> str | None:
        tenant = self._tenant
        seat, grace = tenant.seat, tenant.request.grace
        if seat.owner and tenant.clients.open and tenant.clients.silence(seat.owner) > grace:
            tenant.clients.forget(seat.owner)
            return reasons.silent_owner(grace)
        if tenant.launch is None and tenant.clients.open and now > self._began + LAUNCH_WITHIN:
            return "the client that asked for it went away before it started"
        if seat.config.max_lifetime and now > seat.info.created + seat.config.max_lifetime:
            return reasons.too_old(seat.config.max_lifetime)
        return None

    def _measure(self, now: float) -> str | None:
        tenant = self._tenant
        if tenant.meter is None or tenant.process is None:
            return None
        usage, limit = tenant.meter.read(), tenant.confinement.memory_limit
        tenant.process.follow_limits()
        if reason := tenant.confinement.excess(tenant.process.ready):
            return reason
        # CPU use is an average, so a cell that has just ended still shows in it.
        if usage.cpu > idle.NOISY and now > self._deaf_until and tenant.meter.since > tenant.cells.active_at:
            tenant.noisy_at = now
            if tenant.lacking:
                tenant.resume()
        if limit and usage.memory > idle.WARN_AT * limit:
            used = tenant.meter.exact_memory()
            figures = f"{format_size(used)} of memory, and its limit is {format_size(limit)}"
            if used > limit:
                return f"it used {figures}. Ask for more with memory=, or --memory"
            if used > idle.WARN_AT * limit and not self._warned:
                self._warned = True
                tenant.notice(f"This kernel uses {figures}. Free some, or raise it with `%raykernel resize --memory`.")
        elif limit and usage.memory < 0.75 * limit:
            self._warned = False
        if not limit and (self._pressure is None or self._pressure.done()):
            used, total = cgroups.memory()
            if used > SHORT_AT * total:
                self._pressure = spawn(tenant.controller.call(Pressure(tenant.seat.info.node_id or "", used, total)))
        return None

    def _worth_trying(self, step: Step, now: float) -> bool:
        """What failed is tried again once the user has done something, or after a long time."""
        active_at, tried_at = self._tried.get(step, (0, 0))
        return active_at != self._tenant.cells.active_at or now > tried_at + RETRY_AFTER

    async def _rest(self, step: Step) -> None:
        tenant = self._tenant
        self._tried[step] = (tenant.cells.active_at, time.time())
        if step == Step.PARK:
            await tenant.park("CPU")
        elif step == Step.PARK_GPUS:
            if not await tenant.gpu_used():
                await tenant.park("CPU", "GPU")
        else:
            with contextlib.suppress(RayKernelsError):
                try:
                    await tenant.controller.call(HibernateIdle(tenant.seat.info.id))
                except StateLoss as error:
                    lost = reasons.variables(error.skipped, most=5)
                    tenant.reason = f"it stays awake, since hibernating would lose {lost}"
                    tenant.changed(f"Did not hibernate, which would lose {lost}.")
