"""One kernel on one actor: its process, its resources, and the changes between working and parked."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import time
from pathlib import Path

import msgspec
import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from ...errors import InvalidRequest, KernelDied, RayKernelsError
from ...model import KernelInfo, Request, Resources, State, Usage
from ...net.rpc import Dispatcher, Remote, spawn
from ...net.tasks import within
from ...node import environment
from ...node.linux.usage import Meter
from ...node.protocol import Claim, Limits
from ...node.supervisor.cells import Cells
from ...node.supervisor.clients import Clients
from ...node.supervisor.ports import PortService
from ...node.supervisor.process import PrewarmedSlot, Process, TemplateGone
from ...policy.capacity import shortfall
from ...sync.service import FileService
from ...units import format_resources
from ...wire.calls import encode
from ...wire.ops import Ended, Launch, Notice
from ...wire.service import Assignment, Changed, Resume, Room, Status, TemplateFor
from ..environments import variables_at_launch
from .confinement import Confinement
from .reservation import Reservation

LINGER = 600
"""How long a dead kernel's actor waits for absent clients to read its last output."""
_FOR_RAY_INIT = environment.matching(
    os.environ,
    [
        "RAY_AUTH_*",
        "RAY_USE_TLS",
        "RAY_TLS_*",
        "RAY_TMPDIR",
        "RAY_ENABLE_*",
        "RAY_USAGE_STATS_ENABLED",
        "RAYKERNELS_HOME",
    ],
)


class Supervisor:
    def __init__(
        self,
        actor_name: str,
        assignment: Assignment,
        template: str,
        ahead: PrewarmedSlot,
        clients: Clients,
        controller: Remote,
    ) -> None:
        self.actor_name, self.assignment, self.clients, self._template = actor_name, assignment, clients, template
        self.controller, self._ahead = controller, ahead
        self.reservation = Reservation(
            actor_name,
            assignment.info.node_id or "",
            lambda: self.changed("Its CPUs are now reserved."),
            lambda: not self.idle_since,
        )
        self.cells = Cells(clients, self.resume)
        self.inside = Dispatcher()
        self.process: Process | None = None
        self.meter: Meter | None = None
        self.launch: Launch | None = None
        self.reason: str | None = None
        self.noisy_at = 0.0
        self.frozen = False
        self.lock = asyncio.Lock()
        """Held while the process or the resources change."""
        self.over = asyncio.Event()
        self._stopped = asyncio.Event()
        self._reporting = asyncio.Lock()
        self._story: list[str] = []
        self._promised: Resources | None = None
        self._loan: tuple[int, float] | None = None
        self._resuming: asyncio.Task[None] | None = None
        try:
            self.confinement = Confinement(lambda: self.assignment)
        except OSError as error:
            raise InvalidRequest(
                f"The node cannot use {error.filename}: {error.strerror}. Check scratch_dir."
            ) from None
        self.scratch = self.confinement.scratch
        self.files = FileService(self.scratch)
        self.files.may_share = not self.confinement.sandboxed
        self.ports = PortService(self._owner_of_ports, lambda: self.process.ready.dialer if self.process else "")

    def _owner_of_ports(self) -> int | None:
        """The nanny adopts servers that were put in the background, but is outside a sandbox's own network."""
        if self.process is None:
            return None
        ready = self.process.ready
        return ready.pid if ready.dialer else ready.nanny

    @property
    def request(self) -> Request:
        return self.assignment.request

    @property
    def label(self) -> str:
        return f"{self.assignment.info.namespace}/{self.assignment.info.name}"

    @property
    def lacking(self) -> Resources:
        return shortfall(self.request.resources, self.reservation.holding)

    @property
    def idle_since(self) -> float | None:
        working = self.process is None or self.cells.busy or self.cells.waiting
        return None if working else max(self.cells.active_at, self.noisy_at)

    def info(self) -> KernelInfo:
        if self.over.is_set():
            state = State.dead
        elif self.process is None:
            state = State.starting
        else:
            state = State.busy if self.cells.busy else State.parked if self.lacking else State.idle
        return replace(
            self.assignment.info,
            state=state,
            resources=self.request.resources,
            reserved=not self.lacking and not self.reservation.borrowed,
            pid=self.process.ready.pid if self.process else None,
            sandbox=self.process.ready.sandbox if self.process else None,
            actor_name=None if state == State.dead else self.actor_name,
            scratch=str(self.scratch),
            usage=self.meter.usage if self.meter and self.process else Usage(),
            reason=self.reason,
            idle_since=self.idle_since,
        )

    def status(self) -> Status:
        return Status(self.info(), self._promised or self.reservation.holding)

    def changed(self, *story: str) -> asyncio.Task[None]:
        self._story += story
        return spawn(self._report())

    async def _report(self) -> None:
        async with self._reporting:
            await self._settle_loan()
            story, self._story, self.reservation.story = [*self.reservation.story, *self._story], [], []
            await self.controller.call(Changed(self.actor_name, self.status(), story))

    async def _settle_loan(self) -> None:
        """Tell the node's preemptor when the kernel starts or stops running on CPUs that batch work holds."""
        borrowed = self.reservation.borrowed
        loan = (self.process.ready.pid, borrowed) if self.process and borrowed else None
        if loan != self._loan and (preemptor := await asyncio.to_thread(self.reservation.preemptor)):
            with contextlib.suppress(RayError):
                if loan:
                    await preemptor.borrow.remote(self.assignment.info.id, self.label, *loan)
                else:
                    self._story[:0] = await preemptor.release.remote(self.assignment.info.id)
                self._loan = loan
                if loan:
                    spawn(self._renew_loan(loan, preemptor))

    async def _renew_loan(self, loan: tuple[int, float], preemptor: object) -> None:
        """A preemptor's successor knows nothing of it."""
        while not await within(3, self.over) and self._loan is loan:
            if await asyncio.to_thread(self.reservation.preemptor) not in (None, preemptor):
                self._loan = None
                self.changed()

    def notice(self, text: str) -> None:
        self.clients.tell(Notice(text), after_output=False)

    def grant_variables(self) -> dict[str, str]:
        threads = environment.thread_variables(self.request.resources.get("CPU", 0))
        theirs = {**self.request.runtime_env.get("env_vars", {}), **(self.launch.env if self.launch else {})}
        variables = {
            **{name: count for name, count in threads.items() if name not in theirs},
            "CUDA_VISIBLE_DEVICES": ",".join(self.reservation.gpu_ids),
        }
        return self.confinement.grant(variables, self.reservation.gpu_ids)

    def _claim(self, launch: Launch) -> Claim:
        info, runtime_env = self.assignment.info, self.request.runtime_env
        ours = {
            **self.grant_variables(),
            **_FOR_RAY_INIT,
            "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
            "RAYKERNELS_NAMESPACE": info.namespace,
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would skip the hook
            "RAY_RUNTIME_ENV_HOOK": "raykernels.node.inkernel.ray_hook.hook",
            "RAYKERNELS_SCRATCH": str(self.scratch),
            **({"RAYKERNELS_WORKDIR": launch.cwd} if launch.cwd else {}),
            **({"RAYKERNELS_RUNTIME_ENV": msgspec.json.encode(runtime_env).decode()} if runtime_env else {}),
        }
        plain = {name: os.path.expandvars(value) for name, value in variables_at_launch(self.request).items()}
        theirs = {name: value for name, value in {**plain, **launch.env}.items() if name != "CUDA_VISIBLE_DEVICES"}
        claim = Claim(str(self.scratch), launch.cwd or "", ours, theirs, self.request.kernel_name, launch.moved)
        return self.confinement.restrict(claim)

    @property
    def _prewarmed_from(self) -> str | None:
        return None if self.confinement.sandboxed or self.request.kernel_name else self._template

    def look_ahead(self) -> None:
        """Have a prewarmed kernel greeted for the next `start_process`, while something else is waited for."""
        self._ahead.greet(self._prewarmed_from)

    async def _started(self, launch: Launch) -> Process:
        def limits() -> Limits:
            return self.confinement.limits(saving=self.frozen)

        for last_try in (False, True):
            claim, sandbox_spec = self._claim(launch), self.confinement.sandbox_spec(self.reservation.gpu_ids)
            process = self._ahead.take(self._prewarmed_from) or Process(self._template)
            try:
                await process.start(claim, sandbox_spec, self.cells.from_kernel, self.inside, limits)
                return process
            except TemplateGone:
                if not last_try:
                    info = self.assignment.info
                    self._template = await self.controller.call(TemplateFor(info.id, info.node_id or ""))
        raise KernelDied("The kernel did not start: its template keeps crashing.")

    async def start_process(self, launch: Launch) -> Process:
        """Messages are held until `cells.serve` is called."""
        self.launch = launch
        process = await self._started(launch)
        if self.over.is_set():
            process.kill()
            raise KernelDied(f"The kernel ended as it started: {self.reason}.")
        self.process = self.cells.running = process
        self.meter = Meter(process.ready.nanny)
        self.files.cwd = self.confinement.served(Path(process.ready.cwd))
        self.cells.active_at = time.time()
        process.exited.add_done_callback(lambda exited: process is self.process and spawn(self.end(exited.result())))
        return process

    async def stop_process(self, *, gently: bool = True) -> None:
        process, self.process, self.cells.running = self.process, None, None
        self.cells.serve(None)
        if process:
            await process.stop(busy=self.cells.busy, gently=gently)

    async def end(self, reason: str, *, expected: bool = False) -> None:
        """Returns once the processes and the resources are gone, and the controller knows."""
        if expected:
            self._stopped.set()  # also if it has just died
        if self.over.is_set():
            return
        self.reason = reason
        await self.vacate(gently=expected)
        self.cells.close_history()
        # Clients hear last, since they may ask at once for the name again.
        await asyncio.wait([reported := self.changed(), spawn(self.store_history())], timeout=3)
        self.cells.ended(Ended(reason, expected=expected))
        spawn(self._linger(reported))

    async def vacate(self, *, gently: bool) -> None:
        self.over.set()
        self._promised = None
        if self._resuming:
            self._resuming.cancel()
        self._ahead.greet(None)
        await self.stop_process(gently=gently)
        self.reservation.release()
        self.ports.close()

    async def _linger(self, reported: asyncio.Task[None]) -> None:
        await asyncio.wait([reported])  # a controller that is starting anew has yet to hear why
        await self.clients.drain(1)
        ends = [spawn(self.clients.drain(LINGER, absent_too=True)), spawn(self._stopped.wait())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        self.leave()

    def leave(self) -> None:
        self.files.close()
        ray.kill(ray.get_runtime_context().current_actor)

    async def store_history(self) -> None:
        if cells := self.cells.history.cells():
            await self.clients.upload(f"history/{self.assignment.info.id}", io.BytesIO(encode(cells)))

    async def park(self, *kinds: str) -> None:
        async with self.lock:
            holding = self.reservation.holding
            keep = {name: amount for name, amount in holding.items() if name not in kinds}
            if self.idle_since is None or self.frozen or keep == holding or not self.reservation.can_shrink(keep):
                return
            self.cells.resources = False
            await self.reservation.shrink(keep)
            self.changed(f"Parked: gave back {format_resources(shortfall(holding, keep))}.")

    def resume(self) -> None:
        if not self.over.is_set() and (self._resuming is None or self._resuming.done()):
            self._resuming = spawn(self._resume())

    async def _resume(self) -> None:
        began, said, refused = time.monotonic(), "", False
        while not (room := await self._try_resume(refused)).granted:
            refused = not room.reason and not refused
            if refused:
                continue
            if not self.cells.waiting:
                return
            if room.reason != said and time.monotonic() > began + 0.5:
                said = room.reason
                self.cells.say_to_waiting(f"{said} Interrupt the cell to stop waiting.")
            await within(0.2, self.over)
        self.cells.resources = True
        self.cells.release()

    async def _try_resume(self, refused: bool) -> Room:
        async with self.lock:
            if not (want := self.lacking):
                return Room(True)
            async with self._reporting:
                try:
                    room = await asyncio.wait_for(self.controller.call(Resume(self.assignment.info.id, refused)), 5)
                except (asyncio.TimeoutError, RayKernelsError):
                    room = Room(True)  # without a controller, take what Ray has free
                if not room.granted:
                    return room
                self._promised = self.request.resources
            try:
                taken = await self.reservation.take(want, self.label, from_batch=room.from_batch)
            finally:
                self._promised = None
            if taken and "GPU" in want:
                await self.apply_grant()
            how = "borrowed from batch work" if self.reservation.borrowed else "reserved again"
            self.changed(*([f"Resumed: {format_resources(want)} {how}."] if taken else []))
            return Room(taken)

    async def apply_grant(self) -> None:
        if self.process and not self.request.kernel_name:
            await self.process.ask("raykernels_setenv_request", self.grant_variables())

    async def gpu_used(self) -> bool:
        # A sandbox keeps the devices that it was built with, whatever its kernel says.
        if self.process is None or self.request.kernel_name or self.confinement.sandboxed:
            return True
        return bool((await self.process.ask("raykernels_request", {"op": "gpu_used"})).get("used", True))
