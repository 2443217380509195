"""A kernel leaving its actor, and arriving at the next: how it hibernates, wakes and moves.

Three blobs go to the head, over the relay and not through Ray, since they may hold secrets: how it was
launched, its variables, and the link's state.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import tempfile
import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...errors import InvalidRequest, KernelDied, RayKernelsError, StateLoss
from ...model import Report
from ...net import blobs
from ...net.rpc import handler
from ...net.tasks import within
from ...policy import reasons
from ...wire.calls import decode, encode
from ...wire.history import History
from ...wire.ops import Cell, Launch
from ...wire.service import Freeze, HandOver, Restore, Retire, Status, TakeOver, Thaw
from .supervisor import Supervisor

CELL_WITHIN = 600
_IN_USE = "The kernel is in use again."


class _Beginning(Struct, frozen=True):
    launch: Launch
    scratch: str
    history: list[Cell]
    has_variables: bool
    version: int = 1


class Handover:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._step = asyncio.Lock()
        """A step outlives the controller that ordered it, and the next controller's must wait for it."""
        self._arriving = False

    def _blob(self, part: str) -> str:
        return f"snapshots/{self._supervisor.assignment.info.id}.{part}"

    @handler
    async def freeze(self, op: Freeze) -> Report:
        async with self._step:
            return await self._freeze(op)

    async def _freeze(self, op: Freeze) -> Report:
        supervisor = self._supervisor
        if op.if_idle and supervisor.idle_since is None:
            raise InvalidRequest(_IN_USE)
        try:
            supervisor.cells.serve(None)
            if not await within(CELL_WITHIN, supervisor.cells.idle):
                raise InvalidRequest("A cell is still running. Wait for it, or interrupt it.")
            async with supervisor.lock:
                if supervisor.process is None or supervisor.launch is None:
                    raise KernelDied(f"The kernel is not running: {supervisor.reason or 'it has yet to start'}.")
                supervisor.frozen = True
                supervisor.cells.serve(None)
                report = await self._save_variables(op.force)
                beginning = _Beginning(
                    supervisor.launch, str(supervisor.scratch), supervisor.cells.history.cells(), report.size > 0
                )
                await supervisor.clients.upload(self._blob("launch"), io.BytesIO(encode(beginning)))
                return report
        except BaseException:
            self._thaw()
            raise

    async def _save_variables(self, force: bool) -> Report:
        supervisor = self._supervisor
        assert supervisor.process
        if supervisor.request.kernel_name:
            answer = {
                "written": False,
                "skipped": {"everything": f"a {supervisor.request.kernel_name} kernel cannot save"},
            }
            if force:
                return msgspec.convert(answer, Report)
        else:
            path, most = (
                f"{supervisor.process.ready.folder}/variables",
                int(supervisor.assignment.config.hibernation.max_size),
            )
            answer = await self._ask({"op": "save", "path": path, "max_size": most, "force": force})
        report = msgspec.convert(answer, Report)
        if not answer["written"]:
            lost = reasons.variables(report.skipped)
            raise StateLoss(f"This would lose {lost}. Delete those, or go on with force=True.", report.skipped)
        # The kernel could have put a link or a pipe there.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            os.unlink(path)
            if os.fstat(file.fileno()).st_size > most + 2**20:
                raise InvalidRequest("The saved variables are larger than the cluster's hibernation.max_size.")
            await supervisor.clients.upload(self._blob("variables"), file)
        return report

    async def _ask(self, request: dict[str, object]) -> dict[str, object]:
        assert self._supervisor.process
        answer = await self._supervisor.process.ask("raykernels_request", request)
        if answer.get("status") != "ok":
            raise RayKernelsError(f"The kernel could not {request['op']} its variables: {answer.get('evalue')}")
        return answer

    @handler
    async def thaw(self, op: Thaw) -> None:
        self._thaw()

    def _thaw(self) -> None:
        supervisor = self._supervisor
        supervisor.frozen, supervisor.clients.open = False, True
        supervisor.cells.serve(supervisor.process)

    @handler
    async def hand_over(self, op: HandOver) -> list[str]:
        async with self._step:
            return await self._hand_over(op)

    async def _hand_over(self, op: HandOver) -> list[str]:
        supervisor, clients = self._supervisor, self._supervisor.clients
        await clients.drain(1)
        if supervisor.over.is_set() or (op.if_idle and supervisor.cells.waiting):
            raise InvalidRequest(_IN_USE)
        behind = sorted(
            {*clients.behind(), *(client for _, client, _ in supervisor.cells.held if supervisor.cells.waiting)}
        )
        clients.open = False
        clients.hang_up()
        with tempfile.TemporaryFile() as file:
            clients.save(file, supervisor.cells.held)
            file.seek(0)
            await clients.upload(self._blob("link"), file)
        await supervisor.store_history()
        return behind

    @handler
    async def retire(self, op: Retire) -> None:
        # Its exit handlers must not run: they would tidy away what the restored variables refer to.
        await self._supervisor.vacate(gently=False)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._supervisor.changed(), 2)

    @handler
    async def restore(self, op: Restore) -> dict[str, str]:
        supervisor = self._supervisor
        await blobs.download(supervisor.clients, self._blob("launch"), stored := io.BytesIO())
        beginning: _Beginning = decode(stored.getvalue(), _Beginning)
        launch = beginning.launch
        if launch.cwd and launch.cwd.startswith(beginning.scratch + os.sep):
            launch = replace(launch, cwd=str(supervisor.scratch / os.path.relpath(launch.cwd, beginning.scratch)))
        supervisor.cells.history = History(beginning.history)
        supervisor.frozen = self._arriving = True
        process = await supervisor.start_process(replace(launch, moved=True))
        if not beginning.has_variables:
            return {}
        path = f"{process.ready.folder}/variables"
        try:
            with open(path, "xb") as file:
                await blobs.download(supervisor.clients, self._blob("variables"), file)
            return msgspec.convert((await self._ask({"op": "restore", "path": path}))["skipped"], dict[str, str])
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)

    @handler
    async def take_over(self, op: TakeOver) -> Status:
        supervisor = self._supervisor
        async with self._step:
            if self._arriving:
                with tempfile.TemporaryFile() as file:
                    await blobs.download(supervisor.clients, self._blob("link"), file)
                    file.seek(0)
                    supervisor.cells.held = supervisor.clients.load(file, supervisor.assignment.config.journal)
                self._arriving = False
            if op.notice:
                supervisor.notice(op.notice)
            supervisor.cells.active_at = time.time()
            self._thaw()
        return supervisor.status()
