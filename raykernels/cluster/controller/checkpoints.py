"""The controller's catalog of the checkpoints in the cluster's store: their names, their quotas, and their collection.

A supervisor offers a checkpoint, uploads the chunks that the store lacks, and offers it again. It is kept only once a
listing shows all of its chunks. Listing and collecting hold the same lock, so no kept checkpoint lacks a chunk that was
collected beside its writer.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from typing import Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ... import logs
from ...checkpoints import chunks, retention
from ...checkpoints.stores import ChunkStore, open_store
from ...config import Config
from ...errors import AccessDenied, InvalidRequest, KernelDied, QuotaExceeded, RayKernelsError
from ...model import Checkpoint, Request, State
from ...net.rpc import ActorDied, handler
from ...net.tasks import limited
from ...policy.admission import profile_of
from ...policy.lifecycle import ControllerPhase as Phase
from ...policy.registry import Record, Registry
from ...units import format_size
from ...wire import checkpoints as ops
from ...wire.calls import Op, R
from ...wire.checkpoints import Entry, Missing, size_of
from ...wire.service import Principal
from ..store import Store
from . import entry as kernel_entry

log = logging.getLogger(__name__)

MOST_MISSING = 2000
"""How many missing chunks one answer names."""
TEND_EVERY = 60
LATE_UPLOADS = 600
"""For how many seconds an emptied catalog stays, so that chunks which were still on their way are deleted too."""


class Catalog(Struct):
    """The stored checkpoints of one kernel. It is the file `checkpoints/KERNEL.json` in `state_dir`."""

    kernel: str
    namespace: str
    is_confined: bool
    """Whether they were made in a sandbox that has no way to Ray. Only such a kernel may load them, and no others."""
    store: str | None
    entries: list[Entry] = []
    size: int = 0
    changed: float = 0
    version: int = 1


class Kernels(Protocol):
    """What the catalog needs of the controller's kernels."""

    config: Config
    store: Store
    registry: Registry
    entries: dict[str, kernel_entry.Entry]

    def living(self) -> list[kernel_entry.Entry]: ...
    def config_for(self, record: Record) -> Config: ...
    def remove_local_copy(self, record: Record) -> None: ...


class Checkpoints:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._folder = kernels.store.folder / "checkpoints"
        self._catalogs: dict[str, Catalog] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._offered: dict[str, Entry] = {}
        """Each kernel's checkpoint that is being uploaded."""
        self._chunks: dict[str, dict[str, set[str]]] = {}
        """For each kernel that is running, the chunks of its checkpoints by their index, as far as they were read."""
        self._problems: dict[str, str] = {}
        """What is wrong with the store or with a catalog, for the doctor."""

    def load(self) -> None:
        for file in self._folder.glob("*.json"):
            try:
                self._catalogs[file.stem] = msgspec.json.decode(file.read_bytes(), type=Catalog)
            except (OSError, ValueError) as error:
                self._problems[file.stem] = f"The list of checkpoints {file} is damaged ({error})."
                log.warning("%s", self._problems[file.stem])

    def _is_confined(self, record: Record) -> bool:
        request, config = record.request, self._kernels.config_for(record)
        has_ray = request.profile in config.profiles and profile_of(request, config).holds_token
        return request.isolation in ("sandbox", "node") and not has_ray

    def _of_namespace(self, namespace: str) -> list[Catalog]:
        return [catalog for catalog in self._catalogs.values() if catalog.namespace == namespace]

    def size_of(self, namespace: str | None) -> int:
        """The bytes that one namespace has stored, or that all have."""
        return sum(catalog.size for catalog in self._catalogs.values() if namespace in (None, catalog.namespace))

    def count_of(self, namespace: str) -> int:
        return sum(len(catalog.entries) for catalog in self._of_namespace(namespace))

    def newest(self, record: Record) -> Entry | None:
        """The stored checkpoint that a recovery of this kernel would use."""
        entries = self._catalogs[record.id].entries if record.id in self._catalogs else []
        return next((entry for entry in retention.newest_first(entries) if entry.lineage == record.lineage), None)

    def _store(self, catalog: Catalog) -> ChunkStore:
        return open_store(catalog.store or str(self._folder))

    async def _save(self, catalog: Catalog) -> None:
        catalog.changed = time.time()
        files = {f"checkpoints/{catalog.kernel}.json": msgspec.json.encode(catalog)}
        for failure in (await asyncio.to_thread(self._kernels.store.replace, files)).values():
            raise InvalidRequest(failure)
        self._catalogs[catalog.kernel] = catalog

    async def _chunks_of(self, catalog: Catalog, entries: list[Entry]) -> set[str]:
        known = self._chunks.setdefault(catalog.kernel, {})

        def read(name: str) -> None:
            if index := chunks.read_index(name, self._store(catalog).get(catalog.kernel, name)):
                known[name] = chunks.names_in(name, index)

        for entry in entries:
            if entry.index not in known:
                await asyncio.to_thread(read, entry.index)
        return set().union(*(known.get(entry.index, {entry.index}) for entry in entries))

    # What supervisors ask.

    async def offer(self, op: ops.OfferCheckpoint) -> Missing:
        entry, failure = op.entry, op.failure
        record = self._kernels.entries[entry.kernel].record
        async with self._locks[entry.kernel]:
            if record.is_closed:
                raise KernelDied("The kernel has been closed.")
            if (catalog := self._catalogs.get(entry.kernel)) is None:
                place = self._kernels.config.checkpoints.store
                catalog = Catalog(entry.kernel, record.info.namespace, self._is_confined(record), place)
                await self._save(catalog)
            try:
                missing = await self._take(catalog, replace(entry, store=catalog.store), record.request)
                if missing and catalog.store is None and not op.is_awaited:
                    self._check_disk(sum(map(size_of, missing)))
            except RayKernelsError as error:
                if not isinstance(error, QuotaExceeded):
                    self._problems["store"] = str(error)
                raise
            if not missing:
                self._problems.pop("store", None)
            elif failure:
                self._problems["store"] = failure
        if not missing and (name := entry.checkpoint.name):
            for other in self._of_namespace(catalog.namespace):
                if other.kernel != entry.kernel and any(one.checkpoint.name == name for one in other.entries):
                    await self._drop(other.kernel, {one.id for one in other.entries if one.checkpoint.name == name})
        return Missing(catalog.store, missing)

    async def _take(self, catalog: Catalog, entry: Entry, request: Request) -> list[str]:
        """Keep the checkpoint if the store has all of it, or else return some of the chunks that it lacks."""
        config, name = self._kernels.config, entry.checkpoint.name
        self._offered[catalog.kernel] = entry
        stored = await asyncio.to_thread(lambda: self._store(catalog).sizes(catalog.kernel))
        if any(one.id == entry.id and not one.is_automatic for one in catalog.entries):
            entry = next(one for one in catalog.entries if one.id == entry.id) if entry.is_automatic else entry
        others = [one for one in catalog.entries if one.id != entry.id and (not name or one.checkpoint.name != name)]
        kept = retention.kept([*others, entry], config.checkpoints.keep)
        neighbours = [one for one in self._of_namespace(catalog.namespace) if one.kernel != catalog.kernel]
        named = {one.checkpoint.name for each in [*neighbours, catalog] for one in each.entries} - {None}
        if name and name not in named and len(named) >= retention.MOST_NAMED:
            raise QuotaExceeded(
                f"The namespace {catalog.namespace!r} may have {retention.MOST_NAMED} named checkpoints, and has that "
                "many. Delete one with `raykernels checkpoint rm`."
            )
        quota = retention.quota(request, config)
        room = quota - sum(one.size for one in neighbours)
        while (size := sum(map(size_of, await self._chunks_of(catalog, kept)))) > room:
            if not (spare := [one for one in kept if one.is_automatic and one is not entry]):
                del self._offered[catalog.kernel]
                raise QuotaExceeded(
                    f"The namespace {catalog.namespace!r} may store {format_size(quota)} of checkpoints. Its other "
                    f"kernels have {format_size(quota - room)}, and this one needs {format_size(size)}. Delete "
                    "variables, stop a kernel, or see `raykernels checkpoint ls` and delete one."
                )
            kept.remove(spare[-1])
        needed = await self._chunks_of(catalog, [entry])
        if missing := sorted(chunk for chunk in needed if stored.get(chunk) != size_of(chunk)):
            return missing[:MOST_MISSING]
        if entry.index not in self._chunks[catalog.kernel]:  # It is there, but damaged.
            return [entry.index]
        del self._offered[catalog.kernel]
        await self._save(replace(catalog, entries=kept, size=size))
        with logs.ignoring(f"collect the chunks of the kernel {catalog.kernel}", RayKernelsError):
            await self._collect(self._catalogs[catalog.kernel], stored)
        return []

    def _check_disk(self, size: int) -> None:
        """Automatic checkpoints must not fill `state_dir`, which also has the kernels' records and packages."""
        with logs.ignoring(f"measure the disk of {self._folder}", OSError):
            if size > (room := retention.room_on_disk(self._folder)):
                raise RayKernelsError(
                    f"The head's state_dir has room for {format_size(room)} of checkpoints, and this one needs "
                    f"{format_size(size)}. Give it a larger disk, or set checkpoints.store."
                )

    async def _collect(self, catalog: Catalog, stored: dict[str, int]) -> None:
        entries = [*catalog.entries, *filter(None, [self._offered.get(catalog.kernel)])]
        needed = await self._chunks_of(catalog, entries)
        known = self._chunks[catalog.kernel]
        self._chunks[catalog.kernel] = {one.index: known[one.index] for one in entries if one.index in known}
        if unneeded := stored.keys() - needed:
            await asyncio.to_thread(lambda: self._store(catalog).delete(catalog.kernel, unneeded))

    async def stored(self, kernel: str, name: str | None) -> list[Entry]:
        if name is None:
            return self._catalogs[kernel].entries if kernel in self._catalogs else []
        record = self._kernels.entries[kernel].record
        namespace = record.info.namespace
        if self._find(namespace, name) is None:  # It may be an automatic one that is still only on its node.
            for other in self._kernels.living():
                if other.record.info.namespace == namespace and name.startswith(f"{other.id[:6]}-"):
                    await self._ask_actor(other.id, ops.PublishCheckpoint(name), record.request.timeout)
        catalog, entry = self._require(namespace, name)
        if catalog.is_confined != self._is_confined(record):
            made, other_side = ("in", "without") if catalog.is_confined else ("outside", "with")
            raise AccessDenied(
                f"The checkpoint {name!r} was made {made} a sandbox, and a kernel {other_side} one cannot load it. "
                "Start the kernel with the same isolation and profile."
            )
        return [entry]

    def _find(self, namespace: str, name: str) -> tuple[Catalog, Entry] | None:
        pairs = ((catalog, entry) for catalog in self._of_namespace(namespace) for entry in catalog.entries)
        return next((pair for pair in pairs if name in (pair[1].checkpoint.name, pair[1].id)), None)

    def _require(self, namespace: str, name: str) -> tuple[Catalog, Entry]:
        if found := self._find(namespace, name):
            return found
        names = [checkpoint.name or "" for checkpoint in self._named(namespace)]
        there = f"It has: {', '.join(names[:20])}." if names else "It has no named one."
        raise InvalidRequest(f"There is no checkpoint {name[:80]!r} in the namespace {namespace!r}. {there}")

    def _named(self, namespace: str) -> list[Checkpoint]:
        entries = (entry for catalog in self._of_namespace(namespace) for entry in catalog.entries)
        return [entry.checkpoint for entry in retention.newest_first(entries) if entry.checkpoint.name]

    async def _ask_actor(self, kernel: str, op: Op[R], timeout: float) -> R | None:
        if (entry := self._kernels.entries.get(kernel)) and entry.actor:
            doing = f"ask the actor of the kernel {kernel} for {op.wire_name}"
            with logs.ignoring(doing, ActorDied, RayKernelsError, asyncio.TimeoutError):
                return await limited(timeout, entry.actor.call(op))
        return None

    # What clients ask.

    @handler
    async def list_checkpoints(self, op: ops.ListCheckpoints, principal: Principal) -> list[Checkpoint]:
        principal.check_namespace(op.namespace)
        if op.kernel is None:
            return self._named(op.namespace)
        entry = self._kernels.entries.get(op.kernel)
        if entry is None or entry.record.info.namespace != op.namespace:
            return []
        on_node = None if entry.record.is_closed else await self._ask_actor(op.kernel, ops.LocalCheckpoints(), 5)
        stored = [one.checkpoint for one in await self.stored(op.kernel, None)]
        by_id = {checkpoint.id: checkpoint for checkpoint in [*(on_node or ()), *stored]}
        return sorted(by_id.values(), key=lambda checkpoint: checkpoint.created, reverse=True)

    @handler
    async def remove(self, op: ops.RemoveCheckpoint, principal: Principal) -> Checkpoint:
        principal.check_namespace(op.namespace)
        catalog, entry = self._require(op.namespace, op.name)
        if entry.is_automatic:
            raise InvalidRequest("That checkpoint is an automatic one. Those go when their kernel is closed.")
        await self._drop(catalog.kernel, {entry.id})
        return entry.checkpoint

    async def damage(self) -> list[str]:
        """Say what is wrong with the store, and with the checkpoint of each hibernated kernel. It reads only sizes."""
        found = list(self._problems.values())
        for record in list(self._kernels.registry.living.values()):
            if record.state == State.hibernated and (catalog := self._catalogs.get(record.id)):
                try:
                    async with self._locks[record.id]:
                        lacking = await self._lacking(catalog)
                except RayKernelsError as error:
                    return [*found, str(error)]
                if lacking:
                    name = f"{record.info.namespace}/{record.info.name}"
                    found.append(f"The stored variables of the kernel {name} are damaged: {'; '.join(lacking[:3])}.")
        return found

    async def _lacking(self, catalog: Catalog) -> list[str]:
        stored = await asyncio.to_thread(lambda: self._store(catalog).sizes(catalog.kernel))
        return [
            f"{catalog.store or self._folder}/{catalog.kernel}/{chunk} has {stored.get(chunk, 0)} of its bytes"
            for chunk in sorted(await self._chunks_of(catalog, catalog.entries[:1]))
            if stored.get(chunk) != size_of(chunk)
        ]

    # Their end.

    async def delete_all_of(self, namespace: str) -> None:
        """Delete the checkpoints of a namespace whose kernels have ended, and how those were launched."""
        for kernel in [catalog.kernel for catalog in self._of_namespace(namespace)]:
            self._offered.pop(kernel, None)
            if catalog := self._catalogs.get(kernel):
                await self._drop(kernel, {entry.id for entry in catalog.entries})
            for failure in self._kernels.store.replace({f"checkpoints/{kernel}.launch": None}).values():
                raise InvalidRequest(failure)

    async def _drop(self, kernel: str, ids: set[str]) -> None:
        async with self._locks[kernel]:
            if catalog := self._catalogs.get(kernel):
                await self._keep_only(catalog, [entry for entry in catalog.entries if entry.id not in ids])

    async def _keep_only(self, catalog: Catalog, kept: list[Entry]) -> None:
        log.info("The kernel %s keeps %d of its %d checkpoints.", catalog.kernel, len(kept), len(catalog.entries))
        size = sum(map(size_of, await self._chunks_of(catalog, kept)))
        await self._save(catalog := replace(catalog, entries=kept, size=size))
        await self._collect(catalog, await asyncio.to_thread(lambda: self._store(catalog).sizes(catalog.kernel)))

    def _is_over(self, catalog: Catalog, now: float) -> bool:
        """Whether the kernel can no longer be revived from its checkpoints."""
        record = self._kernels.registry.records.get(catalog.kernel)
        if record and record.state != State.dead:
            return False
        died = record.since if record else catalog.changed
        return bool(record and record.is_closed) or now > died + self._kernels.config.checkpoints.keep_dead

    def _still_wanted(self, catalog: Catalog, now: float) -> list[Entry]:
        config, kernel = self._kernels.config, self._kernels.entries.get(catalog.kernel)
        is_over = self._is_over(catalog, now)
        is_off = kernel and kernel.phase == Phase.RUNNING and not retention.is_automatic(kernel.record.request, config)

        def is_wanted(entry: Entry) -> bool:
            if entry.checkpoint.name:
                return now < entry.checkpoint.created + config.checkpoints.keep_named
            return not is_over and not (is_off and entry.is_automatic)

        return list(filter(is_wanted, catalog.entries))

    def has_unwanted(self, kernel: str) -> bool:
        catalog = self._catalogs.get(kernel)
        return catalog is not None and self._still_wanted(catalog, time.time()) != catalog.entries

    async def tend(self, kernel: str) -> None:
        """Delete those of a kernel's checkpoints that have expired, or are no longer of use."""
        if kernel not in self._catalogs:
            return
        async with self._locks[kernel]:
            with logs.ignoring(f"delete checkpoints of the kernel {kernel}", RayKernelsError, level=logging.WARNING):
                if catalog := self._catalogs.get(kernel):
                    await self._tend(catalog, time.time())

    async def _tend(self, catalog: Catalog, now: float) -> None:
        kernel, files = catalog.kernel, self._kernels.store
        is_over = self._is_over(catalog, now)
        was_uploading = is_over and kernel in self._offered
        if was_uploading:
            del self._offered[kernel]
        is_stale = is_over and not catalog.entries and now > catalog.changed + LATE_UPLOADS
        if (wanted := self._still_wanted(catalog, now)) != catalog.entries or was_uploading or is_stale:
            await self._keep_only(catalog, wanted)
        if is_over:
            self._chunks.pop(kernel, None)
            if (record := self._kernels.registry.records.get(kernel)) and not record.is_closed:
                self._kernels.remove_local_copy(record)
            if files.size(launch := f"checkpoints/{kernel}.launch") is not None:
                await asyncio.to_thread(files.replace, {launch: None})
        if is_stale and not await asyncio.to_thread(files.replace, {f"checkpoints/{kernel}.json": None}):
            del self._catalogs[kernel], self._locks[kernel]

    async def keep_tending(self) -> None:
        while True:
            await asyncio.sleep(min(TEND_EVERY, max(1, self._kernels.config.checkpoints.keep_dead)))
            for kernel in list(self._catalogs):
                await self.tend(kernel)
