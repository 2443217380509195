"""The controller's answers to clients."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time

from msgspec.structs import replace
from ray.exceptions import RayError

from ...errors import AccessDenied, InvalidRequest, KernelNotFound, QuotaExceeded
from ...model import Grant, KernelInfo, Report, Request, State
from ...net.rpc import handler
from ...policy import admission, credentials
from ...policy.registry import Record
from ...units import parse_duration
from ...wire import ops as public
from ...wire.calls import decode
from ...wire.ops import Cell, Connect, Connected
from ...wire.service import End, HolderExited, Principal
from ...wire.users import Kind, Offer
from .. import environments
from .kernels import Kernels
from .moves import Moves

POLL = 3
"""How long `Connect` waits for news."""


def _check_durations(**given: float) -> None:
    """Our own clients have checked. One NaN from another would upset the timers of everybody's kernels."""
    for name, seconds in given.items():
        parse_duration(seconds, name)


class Requests:
    def __init__(self, kernels: Kernels, moves: Moves) -> None:
        self._kernels, self._moves = kernels, moves

    def _record(self, kernel: str, principal: Principal) -> Record:
        record = self._kernels.registry.records.get(kernel)
        if record is None or principal.namespace not in (None, record.info.namespace):
            raise KernelNotFound(f"The cluster knows no kernel {kernel[:64]!r}. It may have been restarted since.")
        return record

    @staticmethod
    def _check_namespace(namespace: str, principal: Principal) -> None:
        if principal.namespace not in (None, namespace):
            raise AccessDenied(f"This credential is for the namespace {principal.namespace!r}, not {namespace!r}.")

    @handler
    async def connect(self, op: Connect, principal: Principal) -> Connected:
        kernels = self._kernels
        known = self._record(op.id, principal) if op.id in kernels.registry.records else None
        if op.request and known and known.incarnation < op.incarnation:
            await kernels.refresh(known)  # its client may have heard of its death before we have
            known = kernels.registry.records.get(op.id)
        if op.request and (known is None or (known.state == State.dead and known.incarnation < op.incarnation)):
            self._create(op, op.request, known, principal)
        record = self._record(op.id, principal)
        if principal.grant:
            await self._let_in(record, principal.grant)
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

    async def _let_in(self, record: Record, grant: Grant) -> None:
        credentials.check_entry(record.request, grant, self._kernels.config)
        if record.request.grant is None:  # from now on a holder's code runs in it, and may ask about itself
            record.request = replace(record.request, grant=grant)
            self._kernels.changed(record)
            await self._kernels.update_actor(record)

    def _resolve(self, asked: Request, previous: Request | None, grant: Grant | None) -> Request:
        """A kernel that is revived comes back as it last was: resized, or detached."""
        config = self._kernels.config
        if grant is None:
            request = admission.resolve(replace(asked, grant=None), config)
            return previous or request
        if sum(space == asked.namespace for space, _ in self._kernels.registry.living) >= config.users.max_kernels:
            raise QuotaExceeded(
                f"The namespace {asked.namespace!r} may have {config.users.max_kernels} kernels, hibernated ones "
                "included, and has that many. See them with `raykernels ls`, and stop one."
            )
        if previous:  # a holder's is judged again, by today's config and credential
            resources = {**dict.fromkeys(credentials.resolve(asked, grant, config).resources, 0), **previous.resources}
            asked = replace(asked, name=previous.name, detached=previous.detached, resources=resources)
        return credentials.resolve(asked, grant, config)

    @handler
    async def wake(self, op: public.Wake, principal: Principal) -> None:
        await asyncio.wait([task := self._moves.wake(self._record(op.id, principal))])
        if not task.cancelled():
            task.result()

    def _create(self, op: Connect, asked: Request, previous: Record | None, principal: Principal) -> None:
        self._check_namespace(asked.namespace, principal)
        if not re.fullmatch(r"[0-9a-f]{12,32}", op.id):
            raise InvalidRequest("A kernel's id must be 12 to 32 hexadecimal digits.")
        if op.owner and len(op.owner.client) > 64:
            raise InvalidRequest("A client's name may hold 64 characters.")
        _check_durations(grace=asked.grace, timeout=asked.timeout, idle_timeout=asked.idle_timeout or 0)
        request = self._resolve(asked, previous.request if previous else None, principal.grant)
        assert request.isolation
        if request.runtime_env:
            environments.compose(request.runtime_env)
        owner = None if request.detached else op.owner
        info = KernelInfo(
            id=op.id,
            name=request.name,
            namespace=request.namespace,
            state=State.pending,
            resources=request.resources,
            profile=request.profile,
            isolation=request.isolation,
            owner=owner and owner.label[:200],  # type: ignore[arg-type]
            created=time.time(),
        )
        story = list(previous.story) if previous else []
        self._kernels.admit(
            Record(
                request=request,
                info=info,
                owner=owner.client if owner else None,
                incarnation=op.incarnation,
                story=story,
            )
        )

    @handler
    async def find(self, op: public.Find, principal: Principal) -> KernelInfo:
        self._check_namespace(op.namespace, principal)
        return await self._kernels.describe(self._kernels.registry.find(op.namespace, op.name))

    @handler
    async def list_kernels(self, op: public.ListKernels, principal: Principal) -> list[KernelInfo]:
        namespace = op.namespace or principal.namespace
        self._check_namespace(namespace or "", principal)
        records = self._kernels.registry.records.values() if op.dead else self._kernels.living()
        chosen = [record for record in records if namespace in (None, record.info.namespace)]
        infos = await asyncio.gather(*map(self._kernels.describe, chosen))
        return sorted((info for info in infos if op.dead or info.state != State.dead), key=lambda info: info.created)

    @handler
    async def profiles(self, op: public.ListProfiles, principal: Principal) -> dict[str, str]:
        return {kind.profile: kind.description for kind in await self.offer(Offer(), principal) if kind.profile}

    @handler
    async def offer(self, op: Offer, principal: Principal) -> list[Kind]:
        config, grant = self._kernels.config, principal.grant
        kinds = [] if grant and credentials.needs_profile(grant, config) else [Kind(None, resources={"CPU": 1})]
        for name in credentials.profiles(grant, config) if grant else config.profiles:
            profile = config.profiles[name]
            kinds.append(Kind(name, profile.description, {"CPU": 1, **profile.resources}, profile.kernel_name))
        return kinds

    @handler
    async def stop(self, op: public.StopKernel, principal: Principal) -> KernelInfo:
        record = self._record(op.id, principal)
        await self._kernels.end(record, End(op.reason[:200]))
        return record.info

    @handler
    async def owner_exited(self, op: public.OwnerExited, principal: Principal) -> None:
        record = self._record(op.id, principal)
        if record.owner == op.client:
            await self._kernels.end(record, End("its owner exited", after_cells=record.request.finish_cells))

    @handler
    async def holder_exited(self, op: HolderExited, principal: Principal) -> None:
        if not principal.service:
            raise AccessDenied("Only the relay may say that a credential's holder has exited.")
        await asyncio.gather(
            *(
                self._kernels.end(record, End("its owner's server stopped", after_cells=record.request.finish_cells))
                for record in self._kernels.living()
                if record.owner and record.request.grant and record.request.grant.credential == op.credential
            )
        )

    @handler
    async def detach(self, op: public.DetachKernel, principal: Principal) -> KernelInfo:
        record = self._record(op.id, principal)
        record.owner, record.request = None, replace(record.request, detached=True)
        record.update(owner=None)
        await self._kernels.update_actor(record)
        self._kernels.changed(record, "Detached.")
        return record.info

    @handler
    async def hibernate(self, op: public.HibernateKernel, principal: Principal) -> Report:
        return await self._moves.hibernate(self._record(op.id, principal), force=op.force)

    @handler
    async def resize(self, op: public.ResizeKernel, principal: Principal) -> Report:
        record = self._record(op.id, principal)
        _check_durations(timeout=op.timeout)
        old, config = record.request, self._kernels.config
        # Code in a holder's kernel asks through the kernel's actor, and gets no more than the holder would.
        if grant := principal.grant or (old.grant if principal.service else None):
            new = credentials.resized(old, op.resources, op.label_selector, grant, config)
            new = replace(new, grant=replace(grant, credential=(old.grant or grant).credential))  # the owner stays
        else:
            new = admission.resized(old, op.resources, op.label_selector, config)
        return await self._moves.resize(record, replace(new, timeout=op.timeout), force=op.force)

    @handler
    async def history(self, op: public.KernelHistory, principal: Principal) -> list[Cell]:
        record = self._record(op.id, principal)
        if actor := self._kernels.activity[record.id].actor:
            with contextlib.suppress(RayError):
                return await actor.call(public.History())
        file = self._kernels.store.blob(f"history/{record.id}")
        return decode(file.read_bytes(), list[Cell]) if file.exists() else []

    @handler
    async def explain(self, op: public.Explain, principal: Principal) -> list[tuple[float, str]]:
        return self._record(op.id, principal).story
