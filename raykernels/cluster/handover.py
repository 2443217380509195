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

from ..errors import InvalidRequest, KernelDied, RayKernelsError, StateLoss
from ..model import Report
from ..net import blobs
from ..net.rpc import handler, within
from ..wire.calls import decode, encode
from ..wire.history import History
from ..wire.ops import Cell, Launch
from . import reasons
from .ops import Freeze, HandOver, Restore, Retire, Status, TakeOver, Thaw
from .tenant import Tenant

CELL_WITHIN = 600
_IN_USE = "The kernel is in use again."


class _Beginning(Struct, frozen=True):
    launch: Launch
    scratch: str
    history: list[Cell]
    has_variables: bool
    version: int = 1


class Handover:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._step = asyncio.Lock()
        """A step outlives the controller that ordered it, and the next controller's must wait for it."""
        self._arriving = False

    def _blob(self, part: str) -> str:
        return f"snapshots/{self._tenant.seat.info.id}.{part}"

    @handler
    async def freeze(self, op: Freeze) -> Report:
        async with self._step:
            return await self._freeze(op)

    async def _freeze(self, op: Freeze) -> Report:
        tenant = self._tenant
        if op.if_idle and tenant.idle_since is None:
            raise InvalidRequest(_IN_USE)
        try:
            tenant.cells.serve(None)
            if not await within(CELL_WITHIN, tenant.cells.idle):
                raise InvalidRequest("A cell is still running. Wait for it, or interrupt it.")
            async with tenant.lock:
                if tenant.process is None or tenant.launch is None:
                    raise KernelDied(f"The kernel is not running: {tenant.reason or 'it has yet to start'}.")
                tenant.frozen = True
                tenant.cells.serve(None)
                report = await self._save_variables(op.force)
                beginning = _Beginning(
                    tenant.launch, str(tenant.scratch), tenant.cells.history.cells(), report.size > 0
                )
                await tenant.clients.upload(self._blob("launch"), io.BytesIO(encode(beginning)))
                return report
        except BaseException:
            self._thaw()
            raise

    async def _save_variables(self, force: bool) -> Report:
        tenant = self._tenant
        assert tenant.process
        if tenant.request.kernel_name:
            answer = {"written": False, "skipped": {"everything": f"a {tenant.request.kernel_name} kernel cannot save"}}
            if force:
                return msgspec.convert(answer, Report)
        else:
            path, most = f"{tenant.process.ready.folder}/variables", int(tenant.seat.config.hibernation.max_size)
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
            await tenant.clients.upload(self._blob("variables"), file)
        return report

    async def _ask(self, request: dict[str, object]) -> dict[str, object]:
        assert self._tenant.process
        answer = await self._tenant.process.ask("raykernels_request", request)
        if answer.get("status") != "ok":
            raise RayKernelsError(f"The kernel could not {request['op']} its variables: {answer.get('evalue')}")
        return answer

    @handler
    async def thaw(self, op: Thaw) -> None:
        self._thaw()

    def _thaw(self) -> None:
        tenant = self._tenant
        tenant.frozen, tenant.clients.open = False, True
        tenant.cells.serve(tenant.process)

    @handler
    async def hand_over(self, op: HandOver) -> list[str]:
        async with self._step:
            return await self._hand_over(op)

    async def _hand_over(self, op: HandOver) -> list[str]:
        tenant, clients = self._tenant, self._tenant.clients
        await clients.drain(1)
        if tenant.over.is_set() or (op.if_idle and tenant.cells.waiting):
            raise InvalidRequest(_IN_USE)
        behind = sorted({*clients.behind(), *(client for _, client, _ in tenant.cells.held if tenant.cells.waiting)})
        clients.open = False
        clients.hang_up()
        with tempfile.TemporaryFile() as file:
            clients.save(file, tenant.cells.held)
            file.seek(0)
            await clients.upload(self._blob("link"), file)
        await tenant.store_history()
        return behind

    @handler
    async def retire(self, op: Retire) -> None:
        # Its exit handlers must not run: they would tidy away what the restored variables refer to.
        await self._tenant.vacate(gently=False)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._tenant.changed(), 2)

    @handler
    async def restore(self, op: Restore) -> dict[str, str]:
        tenant = self._tenant
        await blobs.download(tenant.clients, self._blob("launch"), stored := io.BytesIO())
        beginning: _Beginning = decode(stored.getvalue(), _Beginning)
        launch = beginning.launch
        if launch.cwd and launch.cwd.startswith(beginning.scratch + os.sep):
            launch = replace(launch, cwd=str(tenant.scratch / os.path.relpath(launch.cwd, beginning.scratch)))
        tenant.cells.history = History(beginning.history)
        tenant.frozen = self._arriving = True
        process = await tenant.start_process(replace(launch, moved=True))
        if not beginning.has_variables:
            return {}
        path = f"{process.ready.folder}/variables"
        try:
            with open(path, "xb") as file:
                await blobs.download(tenant.clients, self._blob("variables"), file)
            return msgspec.convert((await self._ask({"op": "restore", "path": path}))["skipped"], dict[str, str])
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)

    @handler
    async def take_over(self, op: TakeOver) -> Status:
        tenant = self._tenant
        async with self._step:
            if self._arriving:
                with tempfile.TemporaryFile() as file:
                    await blobs.download(tenant.clients, self._blob("link"), file)
                    file.seek(0)
                    tenant.cells.held = tenant.clients.load(file, tenant.seat.config.journal)
                self._arriving = False
            if op.notice:
                tenant.notice(op.notice)
            tenant.cells.active_at = time.time()
            self._thaw()
        return tenant.status()
