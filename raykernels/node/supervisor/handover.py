"""A kernel leaving its actor, and arriving at the next: how it hibernates, wakes and moves.

Its variables go into a checkpoint. Its snapshot has the rest: how it was launched, the files that it made, and the
state of its clients' links. Those go to the head over the relay and not through Ray, since they may hold secrets.
"""

from __future__ import annotations

import asyncio
import functools
import io
import logging
import os
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ... import logs
from ...errors import ExecutionTimeout, InvalidRequest, KernelDied, StateLoss
from ...model import Report
from ...net import blobs
from ...net.rpc import handler
from ...net.tasks import R, outcome
from ...policy import reasons
from ...policy.lifecycle import SupervisorPhase as Phase
from ...wire.calls import ProtocolError, decode, encode_lossy
from ...wire.checkpoints import Entry
from ...wire.history import History
from ...wire.ops import BlobSize, Cell, Launch, Notice
from ...wire.packages import Frozen
from ...wire.service import Draining, Freeze, HandOver, LeaveNow, Load, Restore, Retire, Status, TakeOver, Thaw
from . import saving
from .clients import saved_without_clients
from .restoring import Restorer
from .supervisor import OVER, Supervisor

log = logging.getLogger(__name__)

CELL_WITHIN = 600
INTERRUPTS = 10
"""For how many seconds a kernel that must leave is interrupted, once a second, until its cells have stopped."""
_IN_USE = "The kernel is in use again."


class _LaunchPart(Struct, frozen=True):
    launch: Launch
    scratch: str
    history: list[Cell]
    has_variables: bool
    """Whether the snapshot has a part with the variables, as one of release 0.1 does."""
    version: int = 2
    has_files: bool = False
    packages: Frozen | None = None
    checkpoint: Entry | None = None


def snapshot_of(entry: Entry, launch: bytes, scratch: str) -> dict[str, bytes]:
    """Return the parts of a snapshot from which a kernel that was lost wakes with this checkpoint."""
    part = _LaunchPart(decode(launch, Launch), scratch, [], False, checkpoint=entry)
    return {"launch": encode_lossy(part), "link": saved_without_clients()}


class Handover:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._step: asyncio.Task[Any] | None = None
        """The last step that a controller ordered. It outlives that controller, so the next one's orders end it."""
        self._is_draining = False

    def _blob(self, part: str) -> str:
        return f"snapshots/{self._supervisor.id}.{part}"

    async def _run(self, step: Callable[[], Awaitable[R]]) -> R:
        async def after(earlier: asyncio.Task[Any] | None) -> R:
            if earlier and earlier.cancel():
                await asyncio.wait([earlier])
            return await step()

        self._step = task = self._supervisor.tasks.spawn(after(self._step))
        return await outcome(task, self._supervisor.died)

    @handler
    async def draining(self, op: Draining) -> None:
        supervisor, warning = self._supervisor, op.warning
        self._is_draining = True
        if op.stays:
            if "GPU" in supervisor.allocation.run_unreserved():
                warning += " It has given back its GPUs, and has none until it has moved."
            supervisor.stay_awake(warning)
        if op.stays or supervisor.cells.busy:
            supervisor.clients.warn(warning)

    @handler
    async def leave_now(self, op: LeaveNow) -> None:
        self._supervisor.must_leave = op.cause
        self._supervisor.changes.notify()

    @handler
    async def freeze(self, op: Freeze) -> Report:
        return await self._run(lambda: self._freeze(op))

    async def _finish_cells(self, op: Freeze) -> bool:
        """Hold new cells, and return once none runs. Returns whether one had to be interrupted."""
        supervisor, cells = self._supervisor, self._supervisor.cells

        def is_over() -> bool:
            return not (cells.busy or supervisor.holds) or supervisor.phase != Phase.FINISHING

        was_interrupted = False
        while supervisor.phase != Phase.FINISHING or not is_over():  # a restart takes it back to RUNNING
            await supervisor.changes.until(lambda: supervisor.phase not in (Phase.STARTING, Phase.RESTARTING))
            if supervisor.phase != Phase.RUNNING:
                raise InvalidRequest(f"The kernel cannot be saved now: {supervisor.phase.value}. Try again.")
            supervisor.enter(Phase.FINISHING, "it is to hibernate or move")
            limit = None if op.for_operator else CELL_WITHIN
            if not await cells.changes.until(lambda: is_over() or supervisor.must_leave, limit):
                raise InvalidRequest("A cell is still running. Wait for it, or interrupt it.")
            if cells.busy and supervisor.phase == Phase.FINISHING:
                was_interrupted = True
                supervisor.clients.notice(f"The kernel is interrupted, since {supervisor.must_leave}.")
                for _ in range(INTERRUPTS):
                    if cells.busy and supervisor.phase == Phase.FINISHING:
                        cells.interrupt()
                        await cells.changes.until(is_over, 1)
                if cells.busy and not is_over():
                    raise ExecutionTimeout("Its cell did not stop when it was interrupted.")
            await cells.changes.until(is_over)
        return was_interrupted

    async def _freeze(self, op: Freeze) -> Report:
        supervisor, cells = self._supervisor, self._supervisor.cells
        try:
            if op.if_idle and supervisor.idle_since is None and not supervisor.must_leave:
                raise InvalidRequest(_IN_USE)
            was_interrupted = await self._finish_cells(op)
        finally:
            cause, supervisor.must_leave = supervisor.must_leave, None
        if (resize := supervisor.resizing.pending) and resize.token != op.resize:
            if cause:
                supervisor.resizing.cancel()
            raise InvalidRequest("The kernel is resizing itself. Try again when it has done so.")
        supervisor.enter(Phase.SAVING, "no cell is running")
        report, entry = await self._save(op.force or bool(cause), op.if_idle and not op.for_operator)
        if was_interrupted:
            report = replace(report, doubts={"the last cell": f"it was interrupted, since {cause}", **report.doubts})
        assert supervisor.launch
        scratch = str(supervisor.host.scratch)
        part = _LaunchPart(supervisor.launch, scratch, cells.history.cells(), False, has_files=True, checkpoint=entry)
        if supervisor.process and not supervisor.request.kernel_name:
            upload = functools.partial(supervisor.clients.upload, self._blob("wheels"))
            part = replace(part, packages=await supervisor.host.packages.freeze(supervisor.process, upload))
        await supervisor.clients.upload(self._blob("launch"), io.BytesIO(encode_lossy(part)))
        return report

    async def _save(self, force: bool, is_unasked: bool) -> tuple[Report, Entry | None]:
        """Store the variables, and then the files: saving a variable may flush its file."""
        supervisor, files = self._supervisor, self._supervisor.host.files
        max_size = int(supervisor.assignment.config.hibernation.max_files_size)
        try:
            report, entry = await self._save_variables(force)
        except StateLoss as error:
            raise saving.refusal(error.skipped | await files.select(max_size)) from None
        if (left := await files.select(max_size)) and not force:
            raise saving.refusal(left)
        if report.doubts and is_unasked and not force:
            raise StateLoss(reasons.variables(report.doubts, most=5))
        entry = entry and await supervisor.checkpoints.publish(entry)
        await files.save(functools.partial(supervisor.clients.upload, self._blob("files")))
        supervisor.report()  # which says whether files are left that no client has
        return replace(report, skipped=report.skipped | left), entry

    async def _save_variables(self, force: bool) -> tuple[Report, Entry | None]:
        if not (kind := self._supervisor.request.kernel_name):
            return await saving.write(self._supervisor, force)
        report = Report(
            skipped={"everything": f"the variables of the kernel {kind!r} cannot be saved, since it is not IPython"}
        )
        if not force:
            raise saving.refusal(report.skipped)
        return report, None

    @handler
    async def hand_over(self, op: HandOver) -> list[str]:
        return await self._run(lambda: self._hand_over(op))

    async def _hand_over(self, op: HandOver) -> list[str]:
        supervisor, clients, cells = self._supervisor, self._supervisor.clients, self._supervisor.cells
        await clients.drain(1)
        if op.if_idle and cells.waiting:
            raise InvalidRequest(_IN_USE)
        behind = {*clients.behind(), *(client for _, client, _ in cells.pending if cells.waiting)}
        supervisor.enter(Phase.HANDED_OVER, "its variables are stored")
        with tempfile.TemporaryFile() as file:
            clients.save(file, cells.pending)
            file.seek(0)
            await clients.upload(self._blob("link"), file)
        await supervisor.store_history()
        await supervisor.unattended.store()
        return sorted(behind)

    @handler
    async def retire(self, op: Retire) -> None:
        await self._supervisor.retire()
        if (
            self._is_draining and self._supervisor.phase == Phase.RETIRED
        ):  # nothing will run here that could do it later
            await asyncio.to_thread(self._supervisor.checkpoints.local.remove)

    @handler
    async def restore(self, op: Restore) -> dict[str, str]:
        return (await self._run(lambda: self._restore(Load()))).skipped

    @handler
    async def load(self, op: Load) -> Report:
        return await self._run(lambda: self._restore(op))

    async def _restore(self, op: Load) -> Report:
        supervisor, skipped = self._supervisor, {}
        try:
            await self._download("launch", stored := io.BytesIO())
            part: _LaunchPart = decode(stored.getvalue(), _LaunchPart)
        except ProtocolError as error:
            skipped["its `env`, its working folder and its recent outputs"] = f"the stored copy is damaged: {error}"
            has_variables = bool(await supervisor.clients.call(BlobSize(self._blob("variables"))))
            newest = next(iter(await supervisor.checkpoints.known()), None)
            part = _LaunchPart(Launch(), "", [], has_variables, checkpoint=None if has_variables else newest)
        launch = part.launch
        if launch.cwd and launch.cwd.startswith(part.scratch + os.sep):
            launch = replace(launch, cwd=str(supervisor.host.scratch / os.path.relpath(launch.cwd, part.scratch)))
        supervisor.cells.history = History(part.history)
        supervisor.host.packages.expect(part.packages, functools.partial(self._download, "wheels"))
        process = await supervisor.start_process(await supervisor.host.files.adapt(replace(launch, moved=True)))
        skipped |= supervisor.host.packages.missing(process)
        if part.has_files:
            skipped |= await supervisor.host.files.load(functools.partial(self._download, "files"))
        if part.checkpoint:
            report = await Restorer(supervisor).arrive(part.checkpoint, may_be_older=op.is_waking)
            return replace(report, skipped=skipped | report.skipped)
        supervisor.checkpoints.begin_lineage()
        if not part.has_variables:
            return Report(skipped=skipped)
        path = f"{process.ready.folder}/variables"
        try:
            with open(path, "xb") as file:
                await blobs.download(supervisor.clients, self._blob("variables"), file)
            answer = await saving.ask(process, "restore its variables", {"op": "restore", "path": path})
            report = msgspec.convert(answer, Report)
            return replace(report, skipped=skipped | report.skipped)
        finally:
            with logs.ignoring(f"delete {path}", OSError):
                os.unlink(path)

    async def _download(self, part: str, file: Any) -> None:
        """Fetch a part. One that is missing leaves `file` empty, and so reads as damaged."""
        if await self._supervisor.clients.call(BlobSize(self._blob(part))):
            await blobs.download(self._supervisor.clients, self._blob(part), file)

    @handler
    async def thaw(self, op: Thaw) -> None:
        with logs.ignoring("thaw the kernel", KernelDied):
            await self._run(lambda: self._take_over(None))

    @handler
    async def take_over(self, op: TakeOver) -> Status:
        if self._supervisor.phase not in OVER:
            with logs.ignoring("take the kernel over", KernelDied):
                await self._run(lambda: self._take_over(Notice(op.notice, op.good) if op.notice else None))
        return self._supervisor.status()

    async def _take_over(self, notice: Notice | None) -> None:
        supervisor, clients = self._supervisor, self._supervisor.clients
        of_files = await supervisor.host.files.take_over()
        if supervisor.phase == Phase.RESTORING:
            notices = [*([notice] if notice else []), *map(Notice, of_files)]
            if supervisor.assignment.info.run:
                await supervisor.unattended.load()
            with tempfile.TemporaryFile() as file:
                await self._download("link", file)
                file.seek(0)
                try:
                    supervisor.cells.adopt(clients.load(file, supervisor.assignment.config.journal))
                except ProtocolError as error:
                    log.warning("The stored link of the kernel %s is damaged: %s", supervisor.id, error)
                    clients.begin(supervisor.assignment.config.journal)
                    text = (
                        "The part of this kernel's snapshot that holds unread output and waiting cells was damaged. "
                        "If there were any, they are lost. Its variables are not affected."
                    )
                    notices.append(Notice(text))
            clients.announce(notices)
            supervisor.cells.note_activity()
        if supervisor.phase in (Phase.FINISHING, Phase.SAVING, Phase.HANDED_OVER, Phase.RESTORING):
            supervisor.enter(Phase.RUNNING, "the controller says that it stays on this actor")
            supervisor.unattended.check_cell_has_come()
