"""The controller's answers to clients."""

from __future__ import annotations

import asyncio
import re
import time

from msgspec.structs import replace

from ... import logs
from ...config import Config
from ...errors import AccessDenied, InvalidRequest, KernelDied, KernelNotFound, QuotaExceeded, RayKernelsError
from ...model import Grant, KernelInfo, Report, Request, Resources, State
from ...net.rpc import ActorDied, handler
from ...policy import admission, credentials
from ...policy.lifecycle import ControllerPhase as Phase
from ...policy.registry import Record
from ...units import format_names, parse_duration
from ...wire import ops as public
from ...wire.calls import ProtocolError, decode
from ...wire.history import shortened
from ...wire.ops import Cell, Connect, Connected
from ...wire.runs import blob_of
from ...wire.service import End, HolderExited, Principal
from ...wire.users import Kind, Offer
from .entry import Entry
from .kernels import ANSWER_WITHIN, Kernels
from .moves import Moves

MAX_STOPPED = 1000
POLL, POLL_WHILE_HIBERNATED = 3, 60


def poll_of(entry: Entry) -> float:
    """How long `Connect` waits for news. It returns as soon as there is any, and is also how an owner is heard."""
    is_asleep = entry.phase == Phase.HIBERNATED and not entry.record.behind
    longest = POLL_WHILE_HIBERNATED if is_asleep else POLL
    return min(longest, max(0.1, entry.record.request.grace / 3)) if entry.record.owner else longest


def _check_durations(**given: float) -> None:
    """Our own clients check these too, but one NaN from another client would upset the timers of every kernel."""
    for name, seconds in given.items():
        parse_duration(seconds, name)


def resized(
    old: Request, resources: Resources, selector: dict[str, str] | None, grant: Grant | None, config: Config
) -> Request:
    """The request after a resize, by the administrator or by a user who has `grant`."""
    if grant is None:
        return admission.resized(old, resources, selector, config)
    new = credentials.resized(old, resources, selector, grant, config)
    return replace(new, grant=replace(grant, credential=(old.grant or grant).credential))  # the owner stays


class Requests:
    def __init__(self, kernels: Kernels, moves: Moves) -> None:
        self._kernels, self._moves = kernels, moves
        self._stopped: dict[tuple[str | None, str], int] = {}
        """The incarnation of each kernel that was stopped before the request to create it had arrived."""

    def entry(self, kernel: str, principal: Principal) -> Entry:
        entry = self._kernels.entries.get(kernel)
        if entry is None and (damage := self._kernels.records.damaged.get(kernel)):
            raise KernelDied(f"The cluster has lost track of the kernel. {damage} Start another.")
        if entry is None or principal.namespace not in (None, entry.record.info.namespace):
            if entry:
                self.audit("refused", entry, principal, message="The kernel is in another namespace.")
            raise KernelNotFound(f"The cluster knows no kernel {kernel[:64]!r}. It may have been restarted since.")
        return entry

    def audit(self, event: str, entry: Entry, principal: Principal, **details: object) -> None:
        info = entry.record.info
        self._kernels.audit.record(event, principal, info.namespace, kernel=info.name, id=info.id, **details)

    @handler
    async def connect(self, op: Connect, principal: Principal) -> Connected:
        if op.request:
            await self._create_unless_known(op, op.request, principal)
        entry = self.entry(op.id, principal)
        record = entry.record
        if principal.grant:
            await self._let_in(entry, principal.grant)
        if op.client[:64] not in entry.visitors:
            entry.visitors.append(op.client[:64])
            if op.client != record.owner:
                self.audit("kernel.entered", entry, principal)
        if record.owner == op.client:
            entry.owner_heard_at = time.time()
        if entry.phase == Phase.HIBERNATED and op.client in record.behind:
            self._moves.begin_waking(entry)

        def has_news() -> bool:
            changed = record.actor or entry.phase == Phase.DEAD or (record.state, record.info.reason) != op.seen
            return bool(changed) and entry.phase != Phase.HANDING_OVER

        await entry.changes.until(has_news, poll_of(entry))
        if op.request and entry.start_error:
            raise entry.start_error
        actor = None if entry.phase == Phase.HANDING_OVER else record.actor
        return Connected(record.info, actor, incarnation=record.incarnation)

    async def _create_unless_known(self, op: Connect, request: Request, principal: Principal) -> None:
        entries = self._kernels.entries
        known = self.entry(op.id, principal) if op.id in entries else None
        # A client that revives a kernel may have heard of its death before we have.
        if (
            known
            and known.actor
            and known.record.incarnation < op.incarnation
            and not await self._kernels.refresh(known)
        ):
            await known.changes.until(lambda: known.phase == Phase.DEAD, ANSWER_WITHIN)
        if op.incarnation <= self._stopped.get((principal.namespace, op.id), -1):
            raise KernelDied("The kernel was closed before it had started.")
        last = entries.get(op.id)
        if last is None or (last.phase == Phase.DEAD and last.record.incarnation < op.incarnation):
            self._create(op, request, last.record if last else None, principal)
            entries[op.id].visitors.append(op.client[:64])
            self.audit("kernel.started", entries[op.id], principal, profile=entries[op.id].record.info.profile)

    async def _let_in(self, entry: Entry, grant: Grant) -> None:
        if not (entry.record.profile and entry.record.request.grant):  # a removed profile is nobody's any more
            credentials.check_entry(entry.record.request, grant, self._kernels.config_for(entry.record))
        if entry.record.request.grant is None:  # from now on that user's code runs in it, and may ask about itself
            await self._kernels.amend(entry, grant=grant)

    def _resolve(self, asked: Request, previous: Request | None, grant: Grant | None) -> Request:
        """Complete and check a request. A kernel that is revived comes back as it last was: resized, or detached."""
        config = self._kernels.config
        if grant is None:
            request = admission.resolve(replace(asked, grant=None), config)
            return replace(previous, detached=previous.detached or asked.detached) if previous else request
        registry = self._kernels.registry
        unfetched = [record.info.name for record in registry.unfetched() if record.info.namespace == asked.namespace]
        if sum(space == asked.namespace for space, _ in registry.living) + len(unfetched) >= config.users.max_kernels:
            fetch = f", or fetch the result of {format_names(unfetched, 3)}, which count too" if unfetched else ""
            raise QuotaExceeded(
                f"The namespace {asked.namespace!r} may have {config.users.max_kernels} kernels, hibernated ones "
                f"included, and has that many. See them with `raykernels ls`, and stop one{fetch}."
            )
        if previous:  # a credential user's is judged again, by today's config and credential
            resources = {**dict.fromkeys(credentials.resolve(asked, grant, config).resources, 0), **previous.resources}
            detached = previous.detached or asked.detached
            asked = replace(asked, name=previous.name, detached=detached, resources=resources)
            asked = replace(asked, checkpoints=previous.checkpoints, profile=previous.profile)
        return credentials.resolve(asked, grant, config)

    @handler
    async def wake(self, op: public.Wake, principal: Principal) -> None:
        entry = self.entry(op.id, principal)
        try:
            await self._moves.wake(entry)
        except RayKernelsError:
            if entry.phase != Phase.DEAD:  # the client hears of a death from its link
                raise

    def _create(self, op: Connect, asked: Request, previous: Record | None, principal: Principal) -> None:
        principal.check_namespace(asked.namespace)
        if not principal.service:
            asked = replace(asked, worker_of=None)
        if not re.fullmatch(r"[0-9a-f]{12,32}", op.id):
            raise InvalidRequest("A kernel's id must be 12 to 32 hexadecimal digits.")
        if op.owner and len(op.owner.client) > 64:
            raise InvalidRequest("A client's name may hold 64 characters.")
        _check_durations(grace=asked.grace, timeout=asked.timeout, idle_timeout=asked.idle_timeout or 0)
        request = self._resolve(asked, previous.request if previous else None, principal.grant)
        assert request.isolation
        if request.runtime_env:
            self._kernels.backend.compose(request.runtime_env)
        of_profile = admission.profile_of(request, self._kernels.config).packages
        owner = None if request.detached else op.owner
        label = owner.label[:200] if owner else None
        if head := self._kernels.entries.get(request.worker_of or ""):
            label = f"the kernel {head.record.info.name}"
        info = KernelInfo(
            id=op.id,
            name=request.name,
            namespace=request.namespace,
            state=State.pending,
            resources=request.resources,
            profile=request.profile,
            isolation=request.isolation,
            owner=label,
            created=time.time(),
            packages=of_profile if isinstance(of_profile, str) else None,  # the client is to read that file
        )
        story = list(previous.story) if previous else []
        self._kernels.admit(
            Record(
                request=request,
                info=info,
                owner=owner.client if owner else None,
                incarnation=op.incarnation,
                story=story,
                lineage=previous.lineage if previous else "",
                local_copy=previous.local_copy if previous else None,
            )
        )

    @handler
    async def find(self, op: public.Find, principal: Principal) -> KernelInfo:
        principal.check_namespace(op.namespace)
        return await self._kernels.describe(
            self._kernels.entries[self._kernels.registry.find(op.namespace, op.name).id]
        )

    @handler
    async def list_kernels(self, op: public.ListKernels, principal: Principal) -> list[KernelInfo]:
        namespace = op.namespace or principal.namespace
        principal.check_namespace(namespace or "")
        entries = self._kernels.entries.values() if op.dead else self._kernels.living()
        chosen = [entry for entry in entries if namespace in (None, entry.record.info.namespace)]
        infos = await self._kernels.describe_all(chosen)
        return sorted((info for info in infos if op.dead or info.state != State.dead), key=lambda info: info.created)

    @handler
    async def profiles(self, op: public.ListProfiles, principal: Principal) -> dict[str, str]:
        return {kind.profile: kind.description for kind in await self.list_kinds(Offer(), principal) if kind.profile}

    @handler
    async def list_kinds(self, op: Offer, principal: Principal) -> list[Kind]:
        config, grant = self._kernels.config, principal.grant
        kinds = [] if grant and credentials.needs_profile(grant, config) else [Kind(None, resources={"CPU": 1})]
        for name in credentials.profiles(grant, config) if grant else config.profiles:
            profile = config.profiles[name]
            kinds.append(Kind(name, profile.description, {"CPU": 1, **profile.resources}, profile.kernel_name))
        return kinds

    @handler
    async def stop(self, op: public.StopKernel, principal: Principal) -> KernelInfo:
        if op.incarnation:
            self._stopped[principal.namespace, op.id[:32]] = op.incarnation
            if len(self._stopped) > MAX_STOPPED:
                del self._stopped[next(iter(self._stopped))]
        entry = self.entry(op.id, principal)
        if entry.phase != Phase.DEAD:
            self.audit("kernel.stopped", entry, principal, owner=entry.record.info.owner)
        await self._kernels.end(entry, End(op.reason[:200], closes=not op.keeps_checkpoints))
        return entry.record.info

    @handler
    async def owner_exited(self, op: public.OwnerExited, principal: Principal) -> None:
        entry = self.entry(op.id, principal)
        if entry.record.owner == op.client:
            await self._end_ownerless(entry, "its owner exited")

    async def _end_ownerless(self, entry: Entry, reason: str) -> None:
        await self._kernels.end(entry, End(reason, after_cells=entry.record.request.finish_cells, closes=True))

    @handler
    async def holder_exited(self, op: HolderExited, principal: Principal) -> None:
        if not principal.service:
            raise AccessDenied("Only the relay may say that a credential's user has exited.")
        owned = [
            entry
            for entry in self._kernels.living()
            if entry.record.owner and (grant := entry.record.request.grant) and grant.credential == op.credential
        ]
        await asyncio.gather(*(self._end_ownerless(entry, "its owner's server stopped") for entry in owned))

    @handler
    async def detach(self, op: public.DetachKernel, principal: Principal) -> KernelInfo:
        entry = self.entry(op.id, principal)
        await self._kernels.amend(entry, "Detached.", detached=True)
        if entry.actor is None:  # nothing but its record would tell a new controller
            await self._kernels.records.flush(entry.id)
        return entry.record.info

    @handler
    async def hibernate(self, op: public.HibernateKernel, principal: Principal) -> Report:
        entry = self.entry(op.id, principal)
        report = await self._moves.hibernate(entry, force=op.force)
        self.audit("kernel.hibernated", entry, principal, lost=len(report.skipped) or None)
        return report

    @handler
    async def resize(self, op: public.ResizeKernel, principal: Principal) -> Report:
        _check_durations(timeout=op.timeout)

        def resize(old: Request) -> Request:
            # Code in a user's kernel asks through the kernel's actor, and gets no more than that user would.
            grant = old.grant if principal.service else principal.grant
            config = self._kernels.config_for(entry.record)
            if op.profile is not None and (op.profile or None) != old.profile:
                if entry.record.profile:
                    raise InvalidRequest("This kernel's profile has been removed, so it cannot change. Start another.")
                old = admission.with_profile(old, op.profile or None, config)
            return resized(old, op.resources, op.label_selector, grant, config)

        entry = self.entry(op.id, principal)
        if entry.phase == Phase.DEAD and not entry.record.is_closed:
            return await self._moves.resize_dead(entry, resize(entry.record.request))
        return await self._moves.resize(entry, op, resize)

    @handler
    async def cancel_resize(self, op: public.CancelResize, principal: Principal) -> None:
        entry = self.entry(op.id, principal)
        if op.token:
            entry.cancelled_resizes.append(op.token[:64])
            entry.changes.notify()

    @handler
    async def history(self, op: public.KernelHistory, principal: Principal) -> list[Cell]:
        entry = self.entry(op.id, principal)
        self.audit("kernel.read", entry, principal)
        if entry.actor:
            with logs.ignoring(f"ask the actor of the kernel {entry.id} for its history", ActorDied):
                return await entry.actor.call(public.History())
        file = self._kernels.store.blob(blob_of(entry.id, "history"))
        try:
            return await asyncio.to_thread(
                lambda: shortened(decode(file.read_bytes(), list[Cell])) if file.exists() else []
            )
        except (OSError, ProtocolError) as error:
            raise RayKernelsError(f"The kernel's stored outputs, {file}, are damaged: {error}.") from None

    @handler
    async def explain(self, op: public.Explain, principal: Principal) -> list[tuple[float, str]]:
        story = self.entry(op.id, principal).record.story
        in_full = None if principal.grant else self._kernels.placer.shortage_in_full(op.id)
        return [*story, (time.time(), in_full)] if in_full else story
