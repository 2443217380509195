"""A kernel's checkpoints, as its supervisor keeps them: on the node, and from there in the cluster's store.

The kernel's process writes the chunks. This module lists them, collects those that are no longer needed, and copies
them to and from the store. It never unpickles them.
"""

from __future__ import annotations

import asyncio
import io
import itertools
import logging
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping

from msgspec.structs import replace

from ... import logs
from ...checkpoints import chunks, retention
from ...checkpoints.local import LocalCopy
from ...checkpoints.stores import open_store
from ...errors import InvalidRequest, KernelDied, RayKernelsError
from ...model import Checkpoint
from ...net import blobs
from ...net.retry import Backoff
from ...net.rpc import Remote, handler
from ...net.tasks import Changes
from ...wire import checkpoints as ops
from ...wire.calls import encode_lossy
from ...wire.checkpoints import Entry
from ...wire.ops import BlobSize, Launch
from ...wire.service import Assignment
from ..sandbox import disk
from .cells import Cells
from .clients import Clients

log = logging.getLogger(__name__)

AT_ONCE = 4
"""How many chunks are on their way to or from the store at a time."""
QUIET_FOR = 0.1
"""An upload that nobody waits for pauses between chunks until the user has done nothing for this long."""
_MOST_REASONS = 100


class Checkpoints:
    def __init__(
        self, assignment: Callable[[], Assignment], local: LocalCopy, controller: Remote, clients: Clients, cells: Cells
    ) -> None:
        self._assignment, self.local, self._controller = assignment, local, controller
        self._clients, self._cells = clients, cells
        self._kernel = assignment().info.id
        self.lineage = assignment().lineage
        self.launch: Launch | None = None
        """How the kernel was launched. It is stored too, so that any client can revive the kernel."""
        self._stored_launch: Launch | None = None
        self._entries: list[Entry] = []
        """The checkpoints on this node, newest first."""
        self._published: str | None = None
        """The id of the newest checkpoint that the store is known to have."""
        self._uploading: list[Entry] = []
        self._fetched: list[Entry] = []
        """The chunks of these two lists must not be collected."""
        self._publishing = asyncio.Lock()
        self._awaited = 0
        self._failure = ""
        self._changes = Changes()
        self._told: set[str] = set()

    @property
    def are_automatic(self) -> bool:
        return retention.is_automatic(self._assignment().request, self._assignment().config)

    def begin_lineage(self) -> None:
        """Note that the kernel starts empty, so that no recovery goes back to a checkpoint from before."""
        self.lineage = uuid.uuid4().hex[:12]

    def _tell_once(self, topic: str, text: str) -> None:
        log.warning("Kernel %s: %s", self._kernel, text)
        if topic not in self._told:
            self._told.add(topic)
            self._clients.notice(text)

    # What the kernel's process asks.

    @handler
    async def room(self, op: ops.CheckpointRoom) -> int | None:
        return await self.measure_room(is_automatic=True) if self.are_automatic else None

    async def measure_room(self, *, is_automatic: bool = False) -> int:
        """Return how many more bytes of checkpoints this namespace may put on this node."""
        quota = retention.quota(self._assignment().request, self._assignment().config)
        folder = self.local.path.parent

        def measure() -> int:
            free = retention.room_on_disk(folder.parent) if is_automatic else shutil.disk_usage(folder.parent).free
            return max(0, min(quota - disk.used(folder), free))

        return await asyncio.to_thread(measure)

    @handler
    async def written(self, op: ops.CheckpointWritten) -> str:
        report = op.report
        checkpoint = Checkpoint("", None, op.created, op.execution_count, report.size)
        checkpoint = replace(checkpoint, skipped=_shortened(report.skipped), doubts=_shortened(report.doubts))
        node = self._assignment().info.node_id or ""
        entry = self._as_new(Entry(checkpoint, op.index, "", "", op.cells, node, op.had_temporary_files))
        self._told.discard("write")
        await self._keep([entry, *self._entries])
        return entry.id

    @handler
    async def not_written(self, op: ops.CheckpointNotWritten) -> None:
        if op.reason:
            self.note_failure(op.reason[:500])
        if op.has_turn:
            await self._keep(self._entries[: 1 if op.reason else None])  # The others may be what fills the disk.

    def note_failure(self, reason: str) -> None:
        newest = next((entry.checkpoint for entry in self._entries if entry.lineage == self.lineage), None)
        cost = f"go back to cell {newest.execution_count}" if newest else "lose every variable"
        self._tell_once("write", f"A checkpoint was not written. Until one is, a crash would {cost}. {reason}")

    def _as_new(self, entry: Entry) -> Entry:
        """Return the entry as an automatic one of this kernel and lineage, with an id of its own."""
        checkpoint = replace(entry.checkpoint, id=f"{self._kernel[:6]}-{uuid.uuid4().hex[:6]}", name=None)
        return replace(entry, checkpoint=checkpoint, kernel=self._kernel, lineage=self.lineage, is_automatic=True)

    async def _keep(self, entries: list[Entry]) -> None:
        """Keep the newest of these, and collect the other chunks. The process must not be writing a checkpoint."""
        count = self._assignment().config.checkpoints.keep if self.are_automatic else 1
        self._entries = retention.kept(entries, count)
        self._changes.notify()
        with logs.ignoring(f"list the checkpoints in {self.local.path}", RayKernelsError):
            await asyncio.to_thread(self.local.note, self._entries)
        await asyncio.to_thread(self.local.collect, [*self._entries, *self._uploading, *self._fetched])

    # Finding them.

    def on_node(self) -> list[Checkpoint]:
        return [entry.checkpoint for entry in self._entries if self.are_automatic]

    def local_entry(self, id: str) -> Entry:
        if entry := next((entry for entry in self._entries if entry.id == id), None):
            return entry
        raise InvalidRequest(f"The checkpoint {id[:64]!r} is no longer kept. `%raykernel checkpoints` lists them.")

    async def take_stock(self) -> None:
        """Learn of the checkpoints that the kernel left on this node under an earlier actor."""
        found = await asyncio.to_thread(self.local.entries)
        # A sandbox can write that list, so it is not believed about whose they are and where they are stored.
        found = [replace(entry, kernel=self._kernel, store=None, is_automatic=True) for entry in found]
        self._entries = retention.newest_first([*found, *self._entries])

    async def known(self) -> list[Entry]:
        """Return all of the kernel's checkpoints, newest first."""
        stored = await self._controller.call(ops.StoredCheckpoints(self._kernel))
        store = stored[0].store if stored else None
        return retention.newest_first([*(replace(entry, store=store) for entry in self._entries), *stored])

    async def find(self, name: str) -> Entry:
        """Return the checkpoint of this kernel or of its namespace that has this name or id."""
        if entry := next((entry for entry in await self.known() if entry.id == name), None):
            return entry
        return (await self._controller.call(ops.StoredCheckpoints(self._kernel, name)))[0]

    async def adopt(self, loaded: Entry, known: list[Entry]) -> None:
        """Note that the kernel now has the state of `loaded`, which so becomes its newest checkpoint."""
        if not self.are_automatic:
            self._entries = []
            return await asyncio.to_thread(self.local.remove)
        if known and known[0].id == loaded.id and loaded.lineage == self.lineage:
            entry = replace(loaded, checkpoint=replace(loaded.checkpoint, name=None), is_automatic=True)
            entry = entry if loaded.is_automatic else self._as_new(entry)
        else:
            entry = self._as_new(loaded)
            entry = replace(entry, checkpoint=replace(entry.checkpoint, created=time.time()))
        await self._keep([*self._entries, entry])

    # Copying them to the store.

    async def keep_publishing(self) -> None:
        """Copy the newest checkpoint to the store whenever there is one, for at most half of the time."""
        backoff = Backoff(f"store a checkpoint of the kernel {self._kernel}", 1, 60)
        while await self._changes.until(lambda: self._unpublished):
            began = time.monotonic()
            try:
                await self._publish(self._entries[0])
            except KernelDied:  # The controller knows that it has been closed, and its supervisor is about to.
                return
            except RayKernelsError as error:
                self._tell_once(
                    "store",
                    f"This kernel's checkpoints are only on its node, and would be lost with that node. {error}",
                )
                await backoff.wait(error)
            else:
                self._told.discard("store")
                backoff.reset()
                await asyncio.sleep(time.monotonic() - began)

    @property
    def _unpublished(self) -> bool:
        return bool(self._entries) and self._entries[0].id != self._published and self.are_automatic

    async def publish_newest(self) -> None:
        if self._unpublished:
            await self.publish(self._entries[0])

    async def publish(self, entry: Entry) -> Entry:
        """Copy a checkpoint to the store at full speed, and return it as the store has it."""
        self._awaited += 1
        self._changes.notify()
        try:
            return await self._publish(entry)
        finally:
            self._awaited -= 1

    async def _publish(self, entry: Entry) -> Entry:
        async def upload(chunk: str) -> None:
            if time.time() < self._cells.active_at + QUIET_FOR:
                await self._changes.until(lambda: self._awaited, QUIET_FOR)
            if (data := await asyncio.to_thread(self.local.read, chunk)) is None:
                await self._keep_only([one for one in self._entries if one.id != entry.id])
                raise RayKernelsError(f"The checkpoint in {self.local.path} is damaged, or has been deleted.")
            try:
                await self._put(missing.store, chunk, data)
                self._failure = ""
            except RayKernelsError as error:
                self._failure = str(error)
                raise

        self._uploading.append(entry)
        try:
            async with self._publishing:
                asked: list[str] = []
                while (missing := await self._offer(entry)).chunks:
                    if missing.chunks == asked:
                        raise RayKernelsError(
                            f"The head does not see what this node has put in {missing.store}. The config's "
                            "checkpoints.store must be the same folder or bucket on every node."
                        )
                    await _each(upload, asked := missing.chunks)
                if self.launch and (launch := self.launch) != self._stored_launch:
                    await self._clients.upload(launch_blob(self._kernel), io.BytesIO(encode_lossy(launch)))
                    self._stored_launch = launch
        finally:
            self._uploading.remove(entry)
        if self._entries and self._entries[0].id == entry.id:
            self._published = entry.id
        return replace(entry, store=missing.store)

    async def _offer(self, entry: Entry) -> ops.Missing:
        return await self._controller.call(ops.OfferCheckpoint(entry, self._failure, bool(self._awaited)))

    async def _keep_only(self, entries: list[Entry]) -> None:
        self._entries = entries
        with logs.ignoring(f"list the checkpoints in {self.local.path}", RayKernelsError):
            await asyncio.to_thread(self.local.note, entries)

    async def _put(self, store: str | None, chunk: str, data: bytes, kernel: str = "") -> None:
        kernel = kernel or self._kernel
        if store:
            await asyncio.to_thread(lambda: open_store(store).put(kernel, chunk, data))
        else:
            await self._clients.upload(f"checkpoints/{kernel}/{chunk}", io.BytesIO(data))

    # Copying them from the store.

    async def fetch(self, entry: Entry) -> list[str] | None:
        """Have a checkpoint's chunks whole on this node, and keep them until `release`.

        Returns the chunks of large buffers that are damaged or missing, or None if any other chunk is.
        """
        damaged: list[str] = []

        async def download(chunk: str) -> None:
            data = await self._get(entry, chunk)
            is_whole = await asyncio.to_thread(chunks.is_whole, chunk, data)
            if data and is_whole:
                return await asyncio.to_thread(self.local.write, chunk, data)
            damaged.append(chunk)
            if data and len(data) == ops.size_of(chunk):  # Once it is empty, later checkpoints do not rely on it.
                log.warning("The stored chunk %s of the kernel %s is damaged.", chunk, entry.kernel)
                with logs.ignoring(f"empty the damaged chunk {chunk}", RayKernelsError):
                    await self._put(entry.store, chunk, b"", entry.kernel)

        async def ensure(wanted: list[str]) -> None:
            for chunk in await asyncio.to_thread(self.local.lacking, wanted):
                lacking.append(chunk)

        async def share(wanted: list[str]) -> None:
            if entry.kernel != self._kernel:
                await asyncio.to_thread(self.local.share_from, entry.kernel, wanted)

        self._fetched.append(entry)
        await share([entry.index])
        if await asyncio.to_thread(self.local.lacking, [entry.index]):
            await download(entry.index)
        if (index := await asyncio.to_thread(self.local.index, entry.index)) is None:
            return None
        lacking: list[str] = []
        needed = list(dict.fromkeys([*index.pickles, *index.buffers]))
        await share(needed)
        await asyncio.gather(*(ensure(needed[start::AT_ONCE]) for start in range(min(AT_ONCE, len(needed)))))
        await _each(download, lacking)
        return damaged if set(damaged).isdisjoint(index.pickles) else None

    def release(self) -> None:
        self._fetched.clear()

    async def _get(self, entry: Entry, chunk: str) -> bytes | None:
        if store := entry.store:
            return await asyncio.to_thread(lambda: open_store(store).get(entry.kernel, chunk))
        name = f"checkpoints/{entry.kernel}/{chunk}"
        size = await self._clients.call(BlobSize(name))
        return await blobs.read(self._clients, name, size) if size == ops.size_of(chunk) else None


def launch_blob(kernel: str) -> str:
    return f"checkpoints/{kernel}.launch"


def _shortened(reasons: Mapping[str, str]) -> dict[str, str]:
    """Limit what the kernel's process has said, since the controller keeps it in memory."""
    kept = {name[:200]: why[:400] for name, why in itertools.islice(reasons.items(), _MOST_REASONS)}
    more = len(reasons) - _MOST_REASONS
    return kept | ({f"{more} more": "they are too many to list"} if more > 0 else {})


async def _each(copy: Callable[[str], Awaitable[None]], names: list[str]) -> None:
    """Copy the chunks, a few at a time. The first failure ends all."""
    waiting = iter(names)

    async def work() -> None:
        for name in waiting:
            await copy(name)

    workers = [asyncio.ensure_future(work()) for _ in range(min(AT_ONCE, len(names)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
