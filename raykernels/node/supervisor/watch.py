"""Checks one kernel periodically: its memory, its owner, its age and its idleness."""

from __future__ import annotations

import asyncio
import functools
import os
import time

from ... import logs
from ...errors import RayKernelsError, StateLoss
from ...net.tasks import aligned
from ...policy import idle, reasons
from ...policy.idle import Step
from ...policy.lifecycle import SupervisorPhase as Phase
from ...units import format_duration, format_size
from ...wire.service import HibernateIdle, Pressure
from ..linux import cgroups
from .supervisor import Supervisor

SHORT_AT = float(os.environ.get("RAY_memory_usage_threshold", 0.95)) - 0.05  # noqa: SIM112
"""The share of a node's memory at which it is short. Ray's own monitor kills bystanders at five points more."""
LAUNCH_WITHIN = 120
RETRY_AFTER = 600
WORKING_TICK = 0.1
WRITERS_EXTRA = 100 * 2**20
"""How far a kernel and the writers of its checkpoints may together pass its limit. Its cgroup's margin is larger."""


@functools.lru_cache(1)
def _memory_of_node(moment: int) -> tuple[int, int]:
    """Return the node's used and total memory. Kernels that are checked at the same `moment` share one reading."""
    return cgroups.memory()


class Watch:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._began = self._measured_at = time.time()
        self._warned = False
        self._ignore_cpu_until = 0.0
        self._tried: dict[Step, tuple[float, float]] = {}
        self._resting: asyncio.Task[None] | None = None
        self._pressure: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(WORKING_TICK, self._tick)
        supervisor.cells.on_busy = self._hurry

    async def run(self) -> None:
        """Keep checking until this is cancelled. A timer does the work, since it costs less than a sleeping task."""
        try:
            await self._loop.create_future()
        finally:
            self._timer.cancel()

    def _hurry(self) -> None:
        if self._timer.when() > self._loop.time() + WORKING_TICK:
            self._timer.cancel()
            self._timer = self._loop.call_later(WORKING_TICK, self._tick)

    def _tick(self) -> None:
        supervisor, now = self._supervisor, time.time()
        config, idle_for = supervisor.assignment.config, now - (supervisor.idle_since or now)
        wait = WORKING_TICK if idle_for < 0.3 else aligned(0.5 if idle_for < 10 else 2)
        if (to_parking := config.park_after - idle_for) > 0:
            wait = min(wait, to_parking + 0.01)
        self._timer = self._loop.call_later(wait, self._tick)
        supervisor.clients.forget_absent(supervisor.assignment.owner)
        if supervisor.is_snapshotting:
            self._ignore_cpu_until = now + 3  # saving is our own work, and takes memory of its own
        elif reason := self._overdue(now) or self._measure(now):
            supervisor.begin_ending(reason)
        elif supervisor.serving and supervisor.idle_since and (self._resting is None or self._resting.done()):
            idle_for = now - supervisor.idle_since
            steps = idle.due(idle_for, supervisor.allocation.reservation.holding, supervisor.request, config)
            if steps := [step for step in steps if self._worth_trying(step, now)]:
                self._resting = supervisor.tasks.spawn(self._rest(steps[0], idle_for))

    def _overdue(self, now: float) -> str | None:
        supervisor = self._supervisor
        assignment, grace = supervisor.assignment, supervisor.request.grace
        if assignment.owner and supervisor.clients.silence(assignment.owner) > grace:
            supervisor.clients.forget(assignment.owner)
            return reasons.silent_owner(grace)
        if supervisor.phase == Phase.ASSIGNED and now > self._began + LAUNCH_WITHIN:
            return "the client that asked for it went away before it started"
        if assignment.config.max_lifetime and now > assignment.info.created + assignment.config.max_lifetime:
            return reasons.too_old(assignment.config.max_lifetime)
        return None

    def _measure(self, now: float) -> str | None:
        """Read what the kernel uses, and return why it must end, if it must."""
        supervisor, host = self._supervisor, self._supervisor.host
        if host.meter is None or supervisor.process is None or supervisor.phase == Phase.RESTARTING:
            return None
        usage, limit = host.meter.read(), host.confinement.memory_limit
        supervisor.cpu_seconds += host.meter.take_cpu_seconds()
        supervisor.byte_seconds += usage.memory * (now - self._measured_at)
        self._measured_at = now
        host.confinement.charge(usage.cpu)
        supervisor.process.follow_limits()
        if reason := host.confinement.excess(supervisor.process.ready, host.meter.pids):
            return reason
        # CPU use is an average, so a cell that has just ended still shows in it.
        is_explained = now <= self._ignore_cpu_until or supervisor.cells.has_worked_since(host.meter.since)
        of_ray = idle.noise_of_ray(host.confinement.cpus) if supervisor.process.has_ray else 0
        if usage.cpu > idle.NOISY + of_ray and not is_explained:
            supervisor.cells.note_background_work()
            if supervisor.allocation.lacking:
                supervisor.allocation.resume()
        if limit and usage.memory > idle.WARN_AT * limit:
            used = host.meter.exact_memory()
            figures = f"{format_size(used)} of memory, and its limit is {format_size(limit)}"
            if used > limit:
                reason = f"it used {figures}. Ask for more with memory=, or --memory"
                if not host.meter.has_writers:
                    return reason
                supervisor.process.killed_because = reason
                host.meter.kill_all_but_writers()  # They may finish the checkpoint of the cell before this one.
                return None
            if used > idle.WARN_AT * limit and not self._warned:
                self._warned = True
                supervisor.clients.notice(
                    f"This kernel uses {figures}. Free some, or raise it with `%raykernel resize --memory`.",
                    of_process=True,
                )
        elif limit and usage.memory < 0.75 * limit:
            self._warned = False
        if limit and host.meter.has_writers and host.meter.exceeds_with_writers(limit + WRITERS_EXTRA):
            self._end_writers()
        if not limit and (self._pressure is None or self._pressure.done()):
            used, total = _memory_of_node(int(now / WORKING_TICK))
            if used > SHORT_AT * total and host.meter.has_writers:
                self._end_writers()
            elif used > SHORT_AT * total:
                pressure = Pressure(supervisor.assignment.info.node_id or "", used, total)
                self._pressure = supervisor.tasks.spawn(supervisor.controller.call(pressure))
        return None

    def _end_writers(self) -> None:
        """End the processes that write checkpoints, which hold a copy of each page that the kernel has changed."""
        assert self._supervisor.host.meter
        self._supervisor.host.meter.kill_writers()
        self._supervisor.checkpoints.note_failure("The kernel had too little memory left for it.")

    def _worth_trying(self, step: Step, now: float) -> bool:
        """What failed is tried again once the user has done something, or after a long time."""
        active_at, tried_at = self._tried.get(step, (0, 0))
        return active_at != self._supervisor.cells.active_at or now > tried_at + RETRY_AFTER

    async def _rest(self, step: Step, idle_for: float) -> None:
        supervisor, cause = self._supervisor, f"it has been idle for {format_duration(idle_for)}"
        self._tried[step] = (supervisor.cells.active_at, time.time())
        if step == Step.PARK:
            await supervisor.park("CPU", cause=cause)
        elif step == Step.PARK_GPUS:
            if not await supervisor.gpu_used():
                await supervisor.park("CPU", "GPU", cause=f"{cause}, and has not opened its GPUs")
        else:
            with logs.ignoring(f"hibernate the idle kernel {supervisor.id}", RayKernelsError):
                try:
                    await supervisor.controller.call(HibernateIdle(supervisor.id))
                except StateLoss as error:
                    # If nothing would be lost, the error lists the doubts.
                    lost = reasons.variables(error.skipped, most=5)
                    harm = f"would lose {lost}" if error.skipped else f"may change {error}"
                    supervisor.stay_awake(
                        f"it stays awake, since hibernating {harm}", f"Did not hibernate, which {harm}."
                    )
