"""The controller's answers to clients."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time

from msgspec.structs import replace
from ray.exceptions import RayError

from ..errors import AccessDenied, InvalidRequest, IsolationUnavailable, KernelNotFound
from ..model import KernelInfo, Report, Request, State
from ..net.rpc import handler
from ..policy import admission
from ..policy.registry import Record
from ..wire import ops as public
from ..wire.calls import decode
from ..wire.ops import Cell, Connect, Connected
from . import environments
from .kernels import Kernels
from .moves import Moves
from .ops import Asker, End

POLL = 3
"""How long `Connect` waits for news."""


class Requests:
    def __init__(self, kernels: Kernels, moves: Moves) -> None:
        self._kernels, self._moves = kernels, moves

    def _record(self, kernel: str, asker: Asker) -> Record:
        record = self._kernels.registry.records.get(kernel)
        if record is None or asker.namespace not in (None, record.info.namespace):
            raise KernelNotFound(f"The cluster knows no kernel {kernel[:64]!r}. It may have been restarted since.")
        return record

    @staticmethod
    def _check_namespace(namespace: str, asker: Asker) -> None:
        if asker.namespace not in (None, namespace):
            raise AccessDenied(f"This credential is for the namespace {asker.namespace!r}, not {namespace!r}.")

    @handler
    async def connect(self, op: Connect, asker: Asker) -> Connected:
        kernels = self._kernels
        known = self._record(op.id, asker) if op.id in kernels.registry.records else None
        if op.request and (known is None or (known.state == State.dead and known.life < op.life)):
            self._create(op, op.request, known, asker)
        record = self._record(op.id, asker)
        activity, deadline = kernels.activity[record.id], time.monotonic() + POLL
        if record.owner == op.client:
            activity.heard = time.time()
            deadline = min(deadline, time.monotonic() + max(0.1, record.request.grace / 3))
        if record.state == State.hibernated and op.client in record.behind:
            self._moves.wake(record)
        while True:
            if op.request and record.state == State.dead and activity.error:
                raise activity.error
            news = record.actor or record.state == State.dead or (record.state, record.info.reason) != op.seen
            if news or not await kernels.wait_for_change(record, deadline - time.monotonic()):
                return Connected(record.info, record.actor)

    @handler
    async def wake(self, op: public.Wake, asker: Asker) -> None:
        await asyncio.wait([task := self._moves.wake(self._record(op.id, asker))])
        if not task.cancelled():
            task.result()

    def _create(self, op: Connect, asked: Request, previous: Record | None, asker: Asker) -> None:
        self._check_namespace(asked.namespace, asker)
        if not re.fullmatch(r"[0-9a-f]{12,32}", op.id):
            raise InvalidRequest("A kernel's id must be 12 to 32 hexadecimal digits.")
        request = admission.resolve(asked, self._kernels.config)
        if previous:  # it comes back as it last was: resized, or detached
            request = previous.request
        if request.isolation != "process":
            raise IsolationUnavailable(f"isolation={request.isolation!r} is not built yet. Use 'process'.")
        if request.runtime_env:
            environments.compose(request.runtime_env)
        owner = None if request.detached else op.owner
        info = KernelInfo(
            id=op.id,
            name=request.name,
            namespace=request.namespace,
            state=State.pending,
            resources=request.resources,
            isolation=request.isolation,
            owner=owner and owner.label[:200],  # type: ignore[arg-type]
            created=time.time(),
        )
        story = list(previous.story) if previous else []
        self._kernels.admit(Record(request=request, info=info, owner=owner and owner.client, life=op.life, story=story))  # type: ignore[arg-type]

    @handler
    async def find(self, op: public.Find, asker: Asker) -> KernelInfo:
        self._check_namespace(op.namespace, asker)
        return await self._kernels.describe(self._kernels.registry.find(op.namespace, op.name))

    @handler
    async def list_kernels(self, op: public.ListKernels, asker: Asker) -> list[KernelInfo]:
        namespace = op.namespace or asker.namespace
        self._check_namespace(namespace or "", asker)
        records = self._kernels.registry.records.values() if op.dead else self._kernels.living()
        chosen = [record for record in records if namespace in (None, record.info.namespace)]
        infos = await asyncio.gather(*map(self._kernels.describe, chosen))
        return sorted((info for info in infos if op.dead or info.state != State.dead), key=lambda info: info.created)

    @handler
    async def profiles(self, op: public.ListProfiles) -> dict[str, str]:
        return {name: profile.description for name, profile in self._kernels.config.profiles.items()}

    @handler
    async def stop(self, op: public.StopKernel, asker: Asker) -> KernelInfo:
        record = self._record(op.id, asker)
        await self._kernels.end(record, End(op.reason[:200]))
        return record.info

    @handler
    async def owner_exited(self, op: public.OwnerExited, asker: Asker) -> None:
        record = self._record(op.id, asker)
        if record.owner == op.client:
            await self._kernels.end(record, End("its owner exited", after_cells=record.request.finish_cells))

    @handler
    async def detach(self, op: public.DetachKernel, asker: Asker) -> KernelInfo:
        record = self._record(op.id, asker)
        record.owner, record.request = None, replace(record.request, detached=True)
        record.update(owner=None)
        await self._kernels.update_actor(record)
        self._kernels.changed(record, "Detached.")
        return record.info

    @handler
    async def hibernate(self, op: public.HibernateKernel, asker: Asker) -> Report:
        return await self._moves.hibernate(self._record(op.id, asker), force=op.force)

    @handler
    async def resize(self, op: public.ResizeKernel, asker: Asker) -> Report:
        record = self._record(op.id, asker)
        new = admission.resized(record.request, op.resources, op.label_selector, self._kernels.config)
        return await self._moves.resize(record, replace(new, timeout=op.timeout), force=op.force)

    @handler
    async def history(self, op: public.KernelHistory, asker: Asker) -> list[Cell]:
        record = self._record(op.id, asker)
        if actor := self._kernels.activity[record.id].actor:
            with contextlib.suppress(RayError):
                return await actor.call(public.History())
        file = self._kernels.store.blob(f"history/{record.id}")
        return decode(file.read_bytes(), list[Cell]) if file.exists() else []

    @handler
    async def explain(self, op: public.Explain, asker: Asker) -> list[tuple[float, str]]:
        return self._record(op.id, asker).story
