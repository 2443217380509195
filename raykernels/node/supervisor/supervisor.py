"""One kernel on one actor: its phase, its process, and how it ends."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

from msgspec.structs import replace

from ...errors import KernelDied, RayKernelsError
from ...model import KernelInfo, Request, Resources, State, Usage
from ...net.retry import Backoff
from ...net.rpc import Dispatcher, Remote
from ...net.tasks import R, TaskGroup, outcome
from ...policy import advice
from ...policy.lifecycle import Lifecycle
from ...policy.lifecycle import SupervisorPhase as Phase
from ...units import format_resources
from ...wire.calls import encode_lossy
from ...wire.checkpoints import RestoreCheckpoint
from ...wire.ops import Ended, Launch
from ...wire.runs import blob_of
from ...wire.service import Assignment, Claim, Status, Totals
from ...wire.slots import actor_of
from .allocation import Allocation, Reporter, Reservation
from .cells import Cells
from .checkpoints import Checkpoints
from .clients import Clients
from .host import Host
from .process import Process
from .resizing import OwnResize
from .unattended import Unattended

log = logging.getLogger(__name__)

LINGER = 600
"""For how many seconds a dead kernel's supervisor waits for absent clients to read its last output."""
OVER = (Phase.ENDING, Phase.ENDED, Phase.RETIRED)
_SNAPSHOTTING = (Phase.SAVING, Phase.HANDED_OVER, Phase.RESTORING)
_Restore = Callable[[Launch, RestoreCheckpoint], Awaitable[str]]


class Supervisor:
    """The owner of a kernel's phase and process. `on_closed` is called when nothing of the kernel is left here."""

    def __init__(
        self,
        actor: str,
        claim: Claim,
        controller: Remote,
        clients: Clients,
        reservation: Reservation,
        make_host: Callable[[Callable[[], Assignment]], Host],
        on_closed: Callable[[], object],
    ) -> None:
        self._actor, self._assignment, self._on_closed = actor, claim.assignment, on_closed
        self.controller, self.clients = controller, clients
        info = claim.assignment.info
        self.id = info.id
        self.tasks = TaskGroup(self._on_bug)
        """The work of a living kernel, which is cancelled when the kernel ends."""
        self._lasting_tasks = TaskGroup()
        """Reporting and ending, which go on until the supervisor closes."""
        self.cells = Cells(clients, self)
        self.changes = self.cells.changes
        self._lifecycle = Lifecycle(info.id, Phase.RESTORING if claim.restoring else Phase.ASSIGNED, self._on_phase)
        self._reporter = Reporter(actor, controller, reservation, self.status)
        self._reporter.on_report = self.changes.notify
        self.report = self._reporter.report
        size = claim.assignment.request.resources
        self.allocation = Allocation(info, size, reservation, controller, self._reporter, self.cells, self.tasks)
        self.resizing = OwnResize(info.id, controller, self.cells, clients, self.tasks)
        self.host = make_host(lambda: self.assignment)
        self.host.packages.notice = clients.notice
        self.checkpoints = Checkpoints(lambda: self.assignment, self.host.checkpoints, controller, clients, self.cells)
        self.unattended = Unattended(info.id, self.cells, clients, self.host.files, lambda: self.assignment.config)
        self.unattended.on_progress = self.report
        self.unattended.on_end = self._end_with_run
        self.holds = 0
        """How many checkpoints are to be saved or restored before the next cell runs."""
        self._between_cells = asyncio.Lock()
        self._handling_snapshot = self._may_crash = self.is_closed = False
        self.is_actor_named = False
        """Whether a caller has been told the name of its actor."""
        self.inside = Dispatcher(self.checkpoints)
        """Answers the calls of code that runs in the kernel."""
        self.process: Process | None = None
        self.launch: Launch | None = None
        self._grant_variables: dict[str, str] = {}
        """The variables by which the process was last told its CPUs and GPUs."""
        self._reason: str | None = None
        """Why it stays awake, or has ended."""
        self.cpu_seconds = self.byte_seconds = 0.0
        self.must_leave: str | None = None
        """Why the present or the next save is to interrupt the running cells, and go on whatever that loses."""
        self._linger = True
        self._is_copy = claim.restoring
        """Whether the kernel is arriving, and still belongs to another actor or to its snapshot."""
        reservation.on_granted = lambda: self.report("Its CPUs are now reserved.")
        reservation.on_lost = self._on_lost
        reservation.working = lambda: self.idle_since is None

    def begin(self) -> None:
        """Begin to serve, once the kernel's resources are held."""
        self.clients.reword = lambda text: advice.for_user(text) if self.request.grant else text
        self._lasting_tasks.spawn(self._reporter.run())
        self.tasks.spawn(self.checkpoints.keep_publishing())
        self.tasks.spawn(self.unattended.keep_storing())
        if self.phase == Phase.ASSIGNED:
            self.clients.begin(self.assignment.config.journal)
        self._on_phase()

    # What is derived from its phase.

    @property
    def phase(self) -> Phase:
        return self._lifecycle.phase

    def enter(self, phase: Phase, cause: str) -> None:
        self._lifecycle.enter(phase, cause)

    def _on_phase(self) -> None:
        self._is_copy &= self.phase != Phase.RUNNING
        self.clients.accept(self.phase not in (Phase.HANDED_OVER, Phase.RESTORING, Phase.RETIRED))
        self.cells.release()
        self.changes.notify()

    @property
    def assignment(self) -> Assignment:
        if self._assignment.request.resources != (size := self.allocation.size):
            self._assignment = replace(self._assignment, request=replace(self._assignment.request, resources=size))
        return self._assignment

    def update(self, assignment: Assignment) -> None:
        """Take a new owner or config from the controller. The kernel's size changes only through its allocation."""
        self._assignment = assignment
        self.changes.notify()

    @property
    def request(self) -> Request:
        return self.assignment.request

    @property
    def idle_since(self) -> float | None:
        starting = self.process is None or self.phase == Phase.RESTARTING
        working = starting or self.cells.busy or self.cells.waiting or self.resizing.pending or self.holds
        return None if working else self.cells.idle_since

    def info(self) -> KernelInfo:
        process, lacking = self.process, self.allocation.lacking
        if self.phase in OVER:
            state, process = State.dead, None
        elif process is None or self.phase == Phase.RESTARTING:
            state, process = State.starting, None
        else:
            state = State.busy if self.cells.busy else State.parked if lacking else State.idle
        return replace(
            self.assignment.info,
            state=state,
            resources=self.allocation.size,
            profile=self.request.profile,
            run=self.unattended.progress or self.assignment.info.run,
            reserved=self.allocation.is_reserved,
            pid=process.ready.pid if process else None,
            sandbox=process.ready.sandbox if process else None,
            actor_name=None if state == State.dead else actor_of(self._actor),
            scratch=str(self.host.scratch),
            workdir=self.host.files.workdir,
            files_left=self.host.files.left,
            usage=self.host.meter.usage if self.host.meter and process else Usage(),
            reason=self._reason,
            idle_since=self.idle_since if process else None,
            packages=self.host.packages.label if self.launch else self.assignment.info.packages,
            python=process.python if process else None,
            checkpoints=self.checkpoints.are_automatic,
            notebook=self.launch.env.get("JPY_SESSION_NAME", "")[-500:] or None if self.launch else None,
        )

    def status(self, *, whole: bool = False) -> Status:
        ours = whole and self.phase not in (Phase.RESTORING, Phase.RETIRED)
        handed_over = self.phase == Phase.HANDED_OVER
        assignment = self.assignment if ours else None
        lineage = self.checkpoints.lineage
        totals = Totals(self.cpu_seconds, self.byte_seconds, self.cells.busy_seconds)
        return Status(self.info(), self.allocation.counted, assignment, handed_over, lineage, self.is_closed, totals)

    def stay_awake(self, reason: str, story: str | None = None) -> None:
        if reason != self._reason or story:
            self._reason = reason
            self.report(story or reason)

    def died(self) -> KernelDied:
        return KernelDied(f"The kernel is not running here: {self._reason or 'it has moved or hibernated'}.")

    async def run(self, work: Coroutine[Any, Any, R]) -> R:
        """Run `work` as one of the kernel's tasks. If the kernel ends first, this raises `KernelDied`."""
        return await outcome(self.tasks.spawn(work), self.died)

    def _on_bug(self, error: BaseException) -> None:
        self.cells.fail_pending("RayKernelsError", f"The cell did not run, because raykernels failed: {error!r}")

    # What `Cells` asks.

    @property
    def serving(self) -> bool:
        return self.phase == Phase.RUNNING

    def admit_cell(self) -> bool:
        """Whether a cell may run now. If the kernel is parked, this sets about taking its resources back."""
        if self.resizing.pending or self.holds:
            return False
        if self.allocation.lacking:
            self.allocation.resume()
            return False
        self.apply_grant()
        return True

    def on_interrupt(self) -> None:
        self.resizing.cancel()

    # Its resources.

    def apply_grant(self) -> None:
        """Tell the process if its CPUs or GPUs have changed. It learns that before any cell that is sent later."""
        if self.process and self.launch and not self.request.kernel_name:
            variables = self.host.grant_variables(self.launch, self.allocation.reservation.devices)
            if variables != self._grant_variables:
                self._grant_variables = variables
                self.process.tell("raykernels_setenv_request", variables)

    async def gpu_used(self, *, or_counted: bool = False) -> bool:
        """Whether the kernel has opened a GPU. With `or_counted`, also whether a library may have looked for them."""
        if self.process is None or self.request.kernel_name or self.host.fixes_gpus:
            return True
        op = "gpu_counted" if or_counted else "gpu_used"
        return bool((await self.process.ask("raykernels_request", {"op": op})).get("used", True))

    async def park(self, *kinds: str, cause: str) -> None:
        await self.allocation.park(kinds, lambda: self.serving and self.idle_since is not None, cause)
        self.apply_grant()  # a thread that still runs must not open a GPU that is now another's

    def _on_lost(self, lost: Resources) -> None:
        """Somebody has killed the placeholder task that held these for the kernel, so it takes them again."""

        had = self._grant_variables

        async def take_again() -> None:
            await self._reporter.delivered(5)
            await self.allocation.resume()
            devices = self.allocation.reservation.devices
            if "GPU" in lost and self.launch and self.host.grant_variables(self.launch, devices) != had:
                gpus = devices.get("GPU")
                now = f"It now has GPU {', '.join(gpus)}" if gpus else "Its next cell waits for one"
                self.clients.notice(
                    "This kernel's GPU was released, since the task that held it was killed, and other work may be "
                    f"using it. {now}. If the kernel has already used a GPU, restart it."
                )

        self.report(f"Lost {format_resources(lost)}: the placeholder task that held it was killed.")
        self.tasks.spawn(take_again())

    # Its process.

    async def start_process(self, launch: Launch) -> Process:
        """Start the process. Messages reach it once the phase is RUNNING."""
        devices = self.allocation.reservation.devices
        self.launch = self.checkpoints.launch = launch
        self._grant_variables = self.host.grant_variables(launch, devices)
        process = self.process = await self.host.start(
            launch, devices, self.cells.from_kernel, self.inside, lambda: self.is_snapshotting
        )
        self.cells.note_activity()

        def on_exit(exited: asyncio.Future[str]) -> None:
            if process is self.process and self.phase != Phase.RESTARTING and not self._may_crash:
                self.begin_ending(exited.result())

        process.exited.add_done_callback(on_exit)
        return process

    async def start(self, launch: Launch, restore: _Restore) -> KernelInfo:
        """Launch the kernel, unless that has been done. `restore` starts the process if that is from a checkpoint."""
        if self.phase == Phase.ASSIGNED:
            self.enter(Phase.STARTING, "its client has launched it")
            op = launch.restore
            restoring = functools.partial(restore, replace(launch, restore=None), op) if op else None
            return await self.run(self._serve(launch, "Started.", restoring))
        await self.changes.until(lambda: self.phase not in (Phase.STARTING, Phase.RESTARTING))
        return self.info()

    async def _serve(
        self, launch: Launch, story: str, restore: Callable[[], Awaitable[str]] | None = None
    ) -> KernelInfo:
        if restore:
            story = await self._begin_serving(restore())
        else:
            self.checkpoints.begin_lineage()
            await self._begin_serving(self.start_process(launch))
        self.report(story)
        return self.info()

    async def _begin_serving(self, starting: Awaitable[R]) -> R:
        """Pass messages to the process that `starting` starts, or end the kernel if that fails."""
        try:
            result = await starting
        except Exception as error:
            self.begin_ending(str(error).rstrip(".") or repr(error), expected=True)
            raise
        self.enter(Phase.RUNNING, "its process answers")
        if self.process and self.process.exited.done():
            self.begin_ending(self.process.exited.result())
        return result

    async def restart(self, launch: Launch | None = None) -> KernelInfo:
        """Replace the process. If the kernel is starting or being saved, this first waits for the outcome."""
        await self.changes.until(lambda: self.phase in (Phase.RUNNING, Phase.FINISHING, *OVER))
        if self.phase in OVER:
            raise self.died()
        self.enter(Phase.RESTARTING, "a client asked")
        self.resizing.cancel()
        self.unattended.note_restart()
        if launch and (old := self.launch):
            self.launch = replace(old, env=launch.env, packages=launch.packages or old.packages)
        return await self.run(self._restart(self.cells.draw_line()))

    async def _restart(self, line: dict[str, int]) -> KernelInfo:
        assert self.launch
        self.host.prewarm()
        await self.stop_process(gently=True)
        event = Ended("it was restarted", restarted=True, expected=True, lineage=self.checkpoints.lineage)
        self.cells.ended(event, line)
        self._reason = None
        return await self._serve(self.launch, "Restarted.")

    async def replace_process(self, start: Callable[[Launch], Awaitable[R]]) -> R:
        """End an idle kernel's process, and have `start` start the next. Unlike a restart, this keeps waiting cells."""
        await self.changes.until(lambda: self.phase in (Phase.RUNNING, Phase.FINISHING))
        assert self.launch
        self.enter(Phase.RESTARTING, "it goes back to a checkpoint")
        self.host.prewarm()
        await self.stop_process(gently=False)  # exit handlers would tidy away what the saved variables refer to
        self.cells.forget_process()
        return await self._begin_serving(start(self.launch))

    def between_cells(self, work: Callable[[], Awaitable[R]]) -> asyncio.Task[R]:
        """Hold new cells from now on, and do `work` once the running ones have finished."""

        async def run() -> R:
            async with self._between_cells:
                await self.changes.until(lambda: self.phase in (Phase.RUNNING, Phase.FINISHING) and not self.cells.busy)
                return await work()

        def release(task: asyncio.Task[R]) -> None:
            self.holds -= 1
            self.cells.note_activity()
            self.cells.release()
            self.changes.notify()

        self.holds += 1
        task = self.tasks.spawn(run())
        task.add_done_callback(release)
        return task

    @property
    def is_snapshotting(self) -> bool:
        """Whether the process is saving or loading its variables, which takes CPU time and memory of its own."""
        return self._handling_snapshot or self.phase in _SNAPSHOTTING

    @contextlib.contextmanager
    def handling_snapshot(self, *, may_crash: bool = False) -> Iterator[None]:
        """Note a save or a load outside of a hibernation. With `may_crash`, the kernel outlives its process's exit."""
        self._handling_snapshot = True
        self._may_crash = may_crash
        try:
            yield
        finally:
            self._handling_snapshot = self._may_crash = False

    async def stop_process(self, *, gently: bool) -> None:
        if self.process:
            await self.process.stop(busy=self.cells.busy, gently=gently)
            self.process = None

    # Its end.

    def begin_ending(self, reason: str, *, expected: bool = False) -> None:
        """End the kernel. If that is `expected`, its exit handlers run, and absent clients are not waited for."""
        self._linger &= not expected  # also if it has just died
        if self.phase not in OVER:
            reason = self._reason = self.clients.reword(reason).rstrip(".")
            self.enter(Phase.ENDING, reason)
            self.tasks.cancel()
            self._lasting_tasks.spawn(self._end(Ended(reason, expected=expected)))
        self.changes.notify()

    def _end_with_run(self, reason: str) -> None:
        self.is_closed = True
        self.begin_ending(reason, expected=True)

    async def end(self, reason: str, *, expected: bool = False) -> None:
        """Returns once the processes and the resources are gone."""
        self.begin_ending(reason, expected=expected)
        await self.changes.until(lambda: self.phase != Phase.ENDING)

    async def _free(self, *, gently: bool) -> None:
        await self.tasks.close()
        self.host.stop()
        await self.stop_process(gently=gently)
        self.host.files.stop()
        self.allocation.reservation.close()
        if self.phase == Phase.ENDING:
            if self.unattended.progress:
                self.report()  # so that others can have its resources meanwhile
                await self.unattended.finish(self._reason or "", LINGER)
            await self.host.files.finish(is_closed=self.is_closed)
        self.report()

    async def _end(self, event: Ended) -> None:
        try:
            await self._free(gently=event.expected)
            self.cells.close_history()
            if self.is_closed and self.checkpoints.local.path.exists():
                await asyncio.to_thread(self.checkpoints.local.remove)
            published = self._lasting_tasks.spawn(self._publish_last_checkpoint())
            # Clients hear last, since they may ask at once for the name again.
            stored = self._lasting_tasks.spawn(self.store_history())
            deadline = time.monotonic() + 3
            await self._reporter.delivered(3)
            await asyncio.wait([stored], timeout=deadline - time.monotonic())
            self.cells.ended(event)
            self.enter(Phase.ENDED, "nothing of it runs any more")
            await self._reporter.delivered()  # a controller that is starting anew has yet to hear why
            await self.clients.drain(1)
            read = self._lasting_tasks.spawn(self.clients.drain(LINGER, absent_too=True))
            read.add_done_callback(lambda _: self.changes.notify())
            await self.changes.until(lambda: read.done() or not self._linger)
            published.add_done_callback(lambda _: self.changes.notify())
            await self.changes.until(lambda: published.done() or self.is_closed, LINGER)
        finally:
            self.close()

    async def _publish_last_checkpoint(self) -> None:
        if not self.is_closed and self.launch and not self._is_copy:
            backoff = Backoff(f"store the last checkpoint of the kernel {self.id}", 1, 60, timeout=LINGER)
            await backoff.retry(self.checkpoints.publish_newest, RayKernelsError)

    async def retire(self) -> None:
        """Free everything without a word to the clients, since the kernel lives on in its snapshot or elsewhere."""
        if self.phase == Phase.HANDED_OVER:
            self.enter(Phase.RETIRED, "the controller has recorded its next place")
            await self._free(gently=False)  # exit handlers would tidy away what the saved variables refer to
            await self._reporter.delivered(2)

    def close(self) -> None:
        self.tasks.cancel()
        self._lasting_tasks.cancel()
        if self.process:
            self.process.kill()
        self.allocation.reservation.close()
        self.host.stop()
        self.host.close()
        self._on_closed()

    async def store_history(self) -> None:
        try:
            if cells := self.cells.history.cells():
                await self.clients.upload(blob_of(self.id, "history"), io.BytesIO(encode_lossy(cells)))
        except RayKernelsError as error:
            log.warning("The outputs of the kernel %s could not be stored: %s", self.id, error)
