"""A supervisor's answers: to the controller, to clients over the link, and to code that runs in the kernel."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable

from ...errors import AccessDenied, InvalidRequest, RayKernelsError
from ...model import Checkpoint, KernelInfo, Report
from ...net.rpc import handler
from ...net.tasks import outcome
from ...policy import reasons
from ...policy.admission import resized
from ...units import format_resources
from ...wire import checkpoints, ops
from ...wire.health import Diagnose, Diagnosis, ProbeShm, ShmReport
from ...wire.ops import Cell, Describe, History, Launch, Restart
from ...wire.packages import Installed
from ...wire.service import CanResizeHere, CheckResize, End, Park, ResizeHere, Status, Update, Waiting
from . import forks, saving
from .restoring import Restorer
from .supervisor import Supervisor


class _Handlers:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._restorer = Restorer(supervisor)

    @handler
    async def describe(self, op: Describe) -> KernelInfo:
        self._supervisor.is_actor_named = True
        if self._supervisor.host.meter and self._supervisor.process:
            self._supervisor.host.meter.read()
        return self._supervisor.info()


class ForController(_Handlers):
    @handler
    async def update(self, op: Update) -> None:
        self._supervisor.update(op.assignment)

    @handler
    async def history(self, op: History) -> list[Cell]:
        return self._supervisor.cells.recent()

    @handler
    async def park(self, op: Park) -> Status:
        await self._supervisor.run(self._supervisor.park("CPU", cause="another kernel needs its CPUs"))
        return self._supervisor.status()

    @handler
    async def can_resize(self, op: CanResizeHere) -> bool:
        supervisor, new = self._supervisor, op.request.resources
        if any(
            supervisor.request.resources.get(kind) != new.get(kind) for kind in supervisor.host.accelerators - {"GPU"}
        ):
            return False  # there is no telling whether a library has read their variables
        had, has = supervisor.request.resources.get("GPU", 0), new.get("GPU", 0)
        if had != has:
            # Two fractions may lie on two GPUs, and a process that has counted its GPUs never sees others.
            fractions = had and has and (had % 1 or has % 1)
            if fractions or supervisor.cells.busy or await supervisor.gpu_used(or_counted=has > had):
                return False
        return supervisor.allocation.reservation.can_shrink(new)

    @handler
    async def resize(self, op: ResizeHere) -> bool:
        supervisor = self._supervisor
        done = await supervisor.run(supervisor.allocation.resize(op.request.resources, from_batch=op.from_batch))
        if done:
            supervisor.apply_grant()
        return done

    @handler
    async def local_checkpoints(self, op: checkpoints.LocalCheckpoints) -> list[Checkpoint]:
        return self._supervisor.checkpoints.on_node()

    @handler
    async def publish_checkpoint(self, op: checkpoints.PublishCheckpoint) -> None:
        ours = self._supervisor.checkpoints
        await (ours.publish(ours.local_entry(op.id)) if op.id else ours.publish_newest())

    @handler
    async def waiting(self, op: Waiting) -> None:
        self._supervisor.resizing.explain(op.token, op.reason)

    @handler
    async def end(self, op: End) -> None:
        supervisor, cells = self._supervisor, self._supervisor.cells

        async def end_after_cells() -> None:
            await supervisor.changes.until(lambda: not cells.busy and not cells.waiting)
            supervisor.begin_ending(op.reason, expected=True)

        supervisor.is_closed |= op.closes
        if supervisor.assignment.owner and op.after_cells:
            supervisor.clients.forget(supervisor.assignment.owner)
        if op.after_cells and (cells.busy or cells.waiting) and supervisor.process:
            supervisor.tasks.spawn(end_after_cells())
        else:
            await supervisor.end(op.reason, expected=op.expected)


class ForClients(_Handlers):
    def __init__(self, supervisor: Supervisor, warning: Callable[[], str | None]) -> None:
        """`warning` gives what a user should know of this node, if anything."""
        super().__init__(supervisor)
        self._warning = warning

    @handler
    async def launch(self, op: Launch) -> KernelInfo:
        if self._supervisor.launch is None and (warning := self._warning()):
            self._supervisor.clients.notice(warning)
        as_fork = functools.partial(forks.start_as_fork, self._supervisor, self._restorer)
        return await self._supervisor.start(op, as_fork if op.fork else self._restorer.launch)

    @handler
    async def history(self, op: ops.MarkedHistory, client: str) -> list[Cell]:
        self._supervisor.cells.mark(client)
        return self._supervisor.cells.recent()

    @handler
    async def restart(self, op: Restart) -> KernelInfo:
        return await self._supervisor.restart(op.launch)

    @handler
    async def save_checkpoint(self, op: checkpoints.SaveCheckpoint) -> Checkpoint:
        return await outcome(saving.begin_checkpoint(self._supervisor, op), self._supervisor.died)

    @handler
    async def restore_checkpoint(self, op: checkpoints.RestoreCheckpoint) -> Report:
        supervisor = self._supervisor
        saving.check_has_variables(supervisor)

        async def restore() -> Report:
            if op.checkpoint is None and supervisor.process:
                await saving.ask(supervisor.process, "finish its checkpoints", {"op": "wait_for_checkpoints"})
            return (await self._restorer.go_back(await self._restorer.candidates(op.checkpoint)))[1]

        return await outcome(supervisor.between_cells(restore), supervisor.died)

    @handler
    async def undo(self, op: checkpoints.UndoCell) -> str:
        supervisor = self._supervisor
        saving.check_has_variables(supervisor)

        async def undo() -> str:
            assert supervisor.process
            answer = await saving.ask(supervisor.process, "finish its checkpoints", {"op": "wait_for_checkpoints"})
            entries = await self._restorer.plan_undo(tuple(answer["cells"]), force=op.force)
            entry, report = await self._restorer.go_back(entries)
            return reasons.went_back(entry.checkpoint if entry else None, report)

        return await outcome(supervisor.between_cells(undo), supervisor.died)

    @handler
    async def last_restore(self, op: checkpoints.LastRestore) -> Report:
        return self._restorer.report

    @handler
    async def list_packages(self, op: ops.ListPackages) -> Installed:
        supervisor = self._supervisor
        if supervisor.process is None or supervisor.request.kernel_name:
            raise InvalidRequest("Only a running IPython kernel can list its packages.")
        return await supervisor.host.packages.list(supervisor.process)


class ForKernel(_Handlers):
    """Code in a kernel may ask about that kernel alone, and for no more than its owner could."""

    def _check_may_examine(self) -> None:
        if self._supervisor.request.grant:
            raise AccessDenied("A user's credential does not allow examining the cluster. Ask its operator.")

    @handler
    async def history(self, op: History) -> list[Cell]:
        return self._supervisor.cells.recent()

    @handler
    async def detach(self, op: ops.Detach) -> None:
        await self._supervisor.controller.call(ops.DetachKernel(self._supervisor.id))
        self._supervisor.clients.tell(ops.Notice("The kernel is detached.", good=True, detached=True))

    @handler
    async def probe(self, op: ProbeShm) -> ShmReport:
        self._check_may_examine()
        return await self._supervisor.controller.call(op)

    @handler
    async def diagnose(self, op: Diagnose) -> Diagnosis:
        self._check_may_examine()
        return await self._supervisor.controller.call(op)

    @handler
    async def restart(self, op: Restart) -> KernelInfo:
        self._after_cell(self._supervisor.restart)
        return self._supervisor.info()

    @handler
    async def stop(self, op: ops.Stop) -> None:
        self._supervisor.is_closed = True
        self._after_cell(functools.partial(self._supervisor.end, "it stopped itself", expected=True))

    @handler
    async def hibernate(self, op: ops.Hibernate) -> None:
        supervisor = self._supervisor

        async def hibernate() -> None:
            try:
                await supervisor.controller.call(ops.HibernateKernel(supervisor.id, op.force))
            except RayKernelsError as error:
                supervisor.clients.notice(
                    f"The kernel did not hibernate. {str(error).replace('force=True', '--force')}"
                )

        self._after_cell(hibernate)

    @handler
    async def list_checkpoints(self, op: checkpoints.ListCheckpoints) -> list[Checkpoint]:
        supervisor = self._supervisor
        return await supervisor.controller.call(
            checkpoints.ListCheckpoints(supervisor.request.namespace, supervisor.id)
        )

    @handler
    async def checkpoint_after_cell(self, op: checkpoints.AfterCell) -> list[str]:
        supervisor, restorer = self._supervisor, self._restorer

        async def saved(task: asyncio.Task[Checkpoint]) -> None:
            try:
                checkpoint = await task
            except RayKernelsError as error:
                return supervisor.clients.notice(f"No checkpoint was saved. {reasons.as_flags(str(error))}")
            lost = reasons.shortfalls(checkpoint.skipped, checkpoint.doubts)
            supervisor.clients.notice(f"Saved the checkpoint {checkpoint.name or checkpoint.id}.{lost}", good=not lost)

        async def go_back() -> None:
            try:
                entry, report = await restorer.go_back(entries)
            except RayKernelsError as error:
                if not supervisor.cells.refuse_next(("NotRestored", f"{error} This cell did not run.")):
                    supervisor.clients.notice(str(error))
            else:
                text = reasons.went_back(entry.checkpoint if entry else None, report)
                supervisor.clients.notice(text, good=not report.skipped and not report.doubts)

        if op.save:
            supervisor.tasks.spawn(saved(saving.begin_checkpoint(supervisor, op.save)))
        else:
            if op.restore:
                entries = await restorer.candidates(op.restore.checkpoint)
            else:
                entries = await restorer.plan_undo(op.undo or (), force=op.force)
            supervisor.between_cells(go_back)
        return supervisor.cells.recall()

    def _after_cell(self, then: Callable[[], Awaitable[object]]) -> None:
        async def wait_and_act() -> None:
            await self._supervisor.changes.until(lambda: not self._supervisor.cells.busy, 2)
            await then()

        self._supervisor.tasks.spawn(wait_and_act())

    @handler
    async def resize(self, op: ops.Resize) -> list[str]:
        supervisor = self._supervisor
        op = supervisor.resizing.merged(op)
        wanted = resized(supervisor.request, op.resources, op.label_selector, supervisor.assignment.config).resources
        await supervisor.controller.call(CheckResize(supervisor.id, op.resources, op.label_selector))
        supervisor.resizing.begin(supervisor.resizing.merged(op), format_resources(wanted))
        return supervisor.cells.recall()
