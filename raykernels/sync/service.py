"""The node's end of file sync and `cp`. It runs outside a kernel's sandbox, so it follows no link in scratch."""

from __future__ import annotations

import asyncio
import fcntl
import os
import posixpath
from pathlib import Path
from typing import Any

from .. import logs
from ..errors import InvalidRequest, RayKernelsError
from ..net.rpc import handler
from ..net.tasks import limited, within
from ..wire import files as wire
from ..wire.files import PIECE, Changes, Opened, Outcome, Stamp
from .folder import Folder, identity
from .index import Index
from .rules import HIDDEN, OURS, Limits, Rules

MAX_WATCHES = 4
_MAX_LIMITS = Limits(10**6, 2**62, 2**62)


class FileService:
    """Answers a client's calls about the files of one kernel."""

    def __init__(self, scratch: Path) -> None:
        self.cwd: Path | None = None
        """The folder in which the kernel started. The calls reach nothing but this folder and scratch."""
        self.may_share = True
        """False for a sandboxed kernel: a path that its owner names is then never opened."""
        self._scratch = scratch
        self._editing = asyncio.Lock()
        self._watches: dict[str, _Watch] = {}

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].close()

    @handler
    async def open(self, op: wire.FilesOpen) -> Opened:
        if self.may_share:
            # The path may lead to a network mount that no longer answers.
            with logs.ignoring(f"look for {op.folder} on this node", asyncio.TimeoutError):
                if await limited(5, asyncio.to_thread(_is_shared, op)):
                    return Opened(op.folder)
        return await asyncio.to_thread(self._open_mirror, op.place)

    @handler
    async def locate(self, op: wire.FilesLocate) -> tuple[str, str]:
        cwd = self.cwd or self._scratch
        path = Path(posixpath.normpath(posixpath.join(cwd, op.path)))
        for root in (self._scratch, cwd):
            if path.is_relative_to(root):
                return str(root), "/".join(path.relative_to(root).parts)
        raise InvalidRequest(
            f"{op.path!r} is outside the kernel's working directory ({cwd}) and its scratch ({self._scratch}). "
            "Name a path in one of them."
        )

    @handler
    async def look(self, op: wire.FilesLook) -> list[Stamp | None]:
        return await self._perform(op)

    @handler
    async def list_folder(self, op: wire.FilesList) -> dict[str, Stamp]:
        return await self._perform(op)

    @handler
    async def read(self, op: wire.FilesRead) -> list[Outcome]:
        return await self._perform(op)

    @handler
    async def digest(self, op: wire.FilesDigest) -> list[Outcome]:
        return await self._perform(op)

    @handler
    async def edit(self, op: wire.FilesEdit) -> list[Outcome]:
        async with self._editing:
            return await self._perform(op)

    @handler
    async def watch(self, op: wire.FilesWatch) -> None:
        folder = self._folder(op.root)
        if min(op.limits) < 1:
            raise InvalidRequest(f"The limits of a sync must be 1 or more, not {op.limits}.")
        try:
            await asyncio.to_thread(folder.make)
        except OSError as error:
            raise RayKernelsError(f"Cannot make {op.root} on the node: {error.strerror}.") from None
        if old := self._watches.pop(op.watch, None):
            old.close()
        if len(self._watches) >= MAX_WATCHES:  # those of clients that went without a word
            self._watches.pop(next(iter(self._watches))).close()
        self._watches[op.watch] = _Watch(Index(folder, Limits(*map(min, op.limits, _MAX_LIMITS)), Rules(op.rules)))

    @handler
    async def wait(self, op: wire.FilesWait) -> None:
        await self._watch(op.watch).wait()

    @handler
    async def changes(self, op: wire.FilesChanges) -> Changes:
        return await self._watch(op.watch).take()

    @handler
    async def unwatch(self, op: wire.FilesUnwatch) -> None:
        if watch := self._watches.pop(op.watch, None):
            watch.close()

    def _watch(self, name: str) -> _Watch:
        if name not in self._watches:
            raise RayKernelsError("The node has stopped watching the folder.")
        return self._watches[name]

    async def _perform(self, op: wire.FolderOp) -> Any:
        return await asyncio.to_thread(self._folder(op.root).perform, op)

    def _folder(self, root: str) -> Folder:
        path = Path(root)
        if path.is_relative_to(self._scratch) and ".." not in path.parts:
            return Folder(self._scratch, "/".join(path.relative_to(self._scratch).parts))
        if path == self.cwd:
            return Folder(path)
        raise InvalidRequest(f"{root!r} is neither in the kernel's scratch nor its working directory.")

    def _open_mirror(self, place: str) -> Opened:
        mirror = Folder(self._scratch, place)
        try:
            mirror.make()
            with (
                Folder(self._scratch).enter(posixpath.dirname(place)) as holder,
                holder.open(f"{OURS}-id", os.O_RDWR | os.O_CREAT) as file,
            ):
                fcntl.flock(file, fcntl.LOCK_EX)  # two kernels may start at once
                if not (name := file.read(16)):
                    file.write(name := os.urandom(16))
        except OSError as error:
            raise RayKernelsError(
                f"Cannot make {mirror.path} on the node: {error.strerror}. Check its scratch with `raykernels doctor`."
            ) from None
        return Opened(str(mirror.path), name.hex())


def _is_shared(op: wire.FilesOpen) -> bool:
    try:
        if not os.path.isabs(op.folder):
            return False
        if op.probe is None:
            return identity(op.folder) == op.identity and os.access(op.folder, os.R_OK | os.X_OK)
        return os.path.isfile(os.path.join(op.folder, op.probe)) and os.access(op.folder, os.R_OK | os.W_OK | os.X_OK)
    except (OSError, ValueError):
        return False


class _Watch:
    """The changes to a mirror that one client has yet to hear of."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._unheard = Changes()
        self._loop = asyncio.get_running_loop()
        self._stirred = asyncio.Event()
        self._refreshing = asyncio.Lock()
        self._reading: int | None = None
        self._closed = False

    async def wait(self) -> None:
        gather, scan = 0.02, 0.25
        while not (self._unheard.stamps or self._unheard.left or self._closed):
            async with self._refreshing:
                self._stirred.clear()
                if self._reading is None and not self._closed and (fd := self._index.fileno()) is not None:
                    self._reading = fd
                    self._loop.add_reader(fd, self._stir)
            await within(None if self._index.prompt else scan, self._stirred)
            # Writes come in bursts, and those to an ignored log may never stop.
            await asyncio.sleep(gather)
            await self._refresh()
            gather, scan = min(gather * 2, 0.3), min(scan * 1.5, 30)

    async def take(self) -> Changes:
        await self._refresh()
        page, room = Changes(prompt=self._index.prompt), PIECE
        for unheard, heard in ((self._unheard.stamps, page.stamps), (self._unheard.left, page.left)):
            while unheard and room > 0:
                path, heard[path] = unheard.popitem()  # type: ignore[assignment]
                room -= len(path.encode()) + 40
        page.more = bool(self._unheard.stamps or self._unheard.left)
        return page

    def close(self) -> None:
        self._closed = True
        self._stir()
        self._index.close()

    def _stir(self) -> None:
        if self._reading is not None:
            self._loop.remove_reader(self._reading)
            self._reading = None
        self._stirred.set()

    async def _refresh(self) -> None:
        async with self._refreshing:
            if self._index.stirred():
                self._stir()  # a refresh may close the descriptor
                found = await asyncio.to_thread(self._index.refresh)
                self._unheard.stamps.update(found.stamps)
                self._unheard.left.update({path: why for path, why in found.left.items() if why != HIDDEN})
