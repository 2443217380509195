"""The node's end of file sync and `cp`. It runs outside a kernel's sandbox, so it follows no link in scratch."""

from __future__ import annotations

import asyncio
import fcntl
import os
import posixpath
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .. import logs
from ..errors import InvalidRequest, RayKernelsError
from ..net.rpc import handler
from ..net.tasks import Changes as Condition
from ..net.tasks import limited, within
from ..wire import files as wire
from ..wire.files import PIECE, Changes, Chunk, Opened, Outcome, Stamp
from .folder import Folder, identity, printable
from .index import Index
from .operations import perform
from .rules import OURS, Limits, Scope, is_clutter
from .scan import Policy

MAX_WATCHES = 4
DRAIN_STALL, DRAIN_MOST = 3.0, 10.0
"""An ended kernel's files are served until no client has asked for the first time, and at most for the second."""
_MAX_LIMITS = Limits(10**6, 2**62, 2**62, 2**62)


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
        self._shared: Path | None = None
        """The user's project, if this node has the folder itself."""
        self.agreed: dict[str, Stamp] = {}
        """The versions of the mirror's files that the user's folder has too."""
        self._ended = False
        self._followers: set[str] = set()
        """The watches whose clients want to fetch the last files once the kernel has ended."""
        self._calls = self._unanswered = 0
        self._state = Condition()

    @property
    def watched(self) -> bool:
        """Whether a client keeps the mirror in sync. It may be out of reach for now."""
        return bool(self._watches)

    async def drain(self) -> bool:
        """Let clients fetch what the kernel wrote last, and return whether one did. Its process must have ended."""
        followers = set(self._followers)
        self._ended = True
        self._state.notify()
        deadline = time.monotonic() + DRAIN_MOST
        while self._followers and (left := deadline - time.monotonic()) > 0:
            calls = self._calls
            await self._state.until(lambda: not self._followers, min(DRAIN_STALL, left))
            if calls == self._calls and not self._unanswered:
                break
        return bool(followers - self._followers)

    def close(self) -> None:
        while self._watches:
            self._forget(next(iter(self._watches)))

    @handler
    async def open(self, op: wire.FilesOpen) -> Opened:
        opened = await self._open(op)
        if self.cwd and not self.cwd.is_relative_to(opened.root):
            return replace(opened, elsewhere=printable(str(self.cwd)))
        return opened

    async def _open(self, op: wire.FilesOpen) -> Opened:
        # A kernel that has moved here from a mirror goes on in one, even if this node has the folder itself.
        if self.may_share and not (self.cwd and self.cwd.is_relative_to(self._scratch / op.place)):
            # The path may lead to a network mount that no longer answers.
            with logs.ignoring(f"look for {op.folder} on this node", asyncio.TimeoutError):
                if await limited(5, asyncio.to_thread(_is_shared, op)):
                    self._shared = Path(op.folder)
                    return Opened(op.folder)
        return await asyncio.to_thread(self._open_mirror, op.place)

    @handler
    async def locate(self, op: wire.FilesLocate) -> tuple[str, str]:
        cwd = self.cwd or self._scratch
        path = Path(posixpath.normpath(posixpath.join(cwd, op.path)))
        for root in (self._scratch, self._shared, cwd):
            if root and path.is_relative_to(root):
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
    async def chunks(self, op: wire.FilesChunks) -> list[Chunk]:
        return await self._perform(op)

    @handler
    async def writers(self, op: wire.FilesWriters) -> list[bool]:
        return await self._perform(op)

    @handler
    async def edit(self, op: wire.FilesEdit) -> list[Outcome]:
        async with self._editing:
            outcomes: list[Outcome] = await self._perform(op)
        for watch in self._watches.values():
            watch.expect(edit.path for edit, outcome in zip(op.edits, outcomes, strict=True) if outcome.stamp)
        return outcomes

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
            self._forget(next(iter(self._watches)))
        limits = Limits(*map(min, (*op.limits, op.named_size), _MAX_LIMITS))
        index = Index(folder, Policy(limits), Scope(op.workdir).naming(op.named), op.rules)
        self._watches[op.watch] = _Watch(index, op.acknowledges)

    @handler
    async def wait(self, op: wire.FilesWait) -> None:
        await self._watch(op.watch).wait()

    @handler
    async def changes(self, op: wire.FilesChanges) -> Changes:
        self._calls += 1
        watch = self._watch(op.watch)
        changes = await watch.take(op.thorough)
        for path, stamp in changes.stamps.items():
            if stamp is None:
                self.agreed.pop(path, None)
            elif watch.is_assumed_agreed(path, stamp):
                self.agreed[path] = stamp
        for path in changes.suspects:
            self.agreed.pop(path, None)
        return changes

    @handler
    async def note_agreed(self, op: wire.FilesAgreed) -> None:
        if len(self.agreed) < _MAX_LIMITS.files:
            self.agreed.update(op.stamps)

    @handler
    async def ending(self, op: wire.FilesEnding) -> None:
        self._watch(op.watch)
        self._followers.add(op.watch)
        await self._state.until(lambda: self._ended or op.watch not in self._followers)

    @handler
    async def unwatch(self, op: wire.FilesUnwatch) -> None:
        self._forget(op.watch)

    def _forget(self, name: str) -> None:
        if watch := self._watches.pop(name, None):
            watch.close()
        self._followers.discard(name)
        self._state.notify()

    def _watch(self, name: str) -> _Watch:
        if name not in self._watches:
            raise RayKernelsError("The node has stopped watching the folder.")
        return self._watches[name]

    async def _perform(self, op: wire.FolderOp) -> Any:
        self._unanswered += 1
        try:
            return await asyncio.to_thread(perform, self._folder(op.root), op)
        finally:
            self._unanswered -= 1
            self._calls += 1

    def _folder(self, root: str) -> Folder:
        path = Path(root)
        if path.is_relative_to(self._scratch) and ".." not in path.parts:
            return Folder(self._scratch, "/".join(path.relative_to(self._scratch).parts))
        if path in (self.cwd, self._shared):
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

    def __init__(self, index: Index, acknowledges: bool) -> None:
        self._index, self._acknowledges = index, acknowledges
        self._unheard = Changes()
        self._expected: set[str] = set()
        self._loop = asyncio.get_running_loop()
        self._stirred = asyncio.Event()
        self._refreshing = asyncio.Lock()
        self._reading: int | None = None
        self._closed = False

    def expect(self, paths: Iterable[str]) -> None:
        """Note what a client has written. If the kernel deletes it before the next refresh, that is a change too."""
        self._expected.update(path for path in paths if not is_clutter(path))

    def is_assumed_agreed(self, path: str, stamp: Stamp) -> bool:
        """A client of release 0.1 does not say what it has fetched. It fetches what it hears of, if that fits."""
        return not self._acknowledges and stamp.size <= self._index.max_size(path)

    async def wait(self) -> None:
        gather, scan = 0.02, 0.25
        while not (self._unheard.stamps or self._unheard.left or self._unheard.suspects or self._closed):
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

    async def take(self, thorough: bool) -> Changes:
        await self._refresh(thorough)
        page, room = Changes(prompt=self._index.prompt), PIECE
        for unheard, heard in ((self._unheard.stamps, page.stamps), (self._unheard.left, page.left)):
            while unheard and room > 0:
                path, heard[path] = unheard.popitem()  # type: ignore[assignment]
                room -= len(path.encode()) + 40
        while self._unheard.suspects and room > 0:
            page.suspects.add(path := self._unheard.suspects.pop())
            room -= len(path.encode()) + 5
        page.more = bool(self._unheard.stamps or self._unheard.left or self._unheard.suspects)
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

    async def _refresh(self, thorough: bool = False) -> None:
        async with self._refreshing:
            if thorough or self._expected or self._index.stirred():
                expected, self._expected = self._expected, set()
                self._stir()  # a refresh may close the descriptor
                found = await asyncio.to_thread(self._index.refresh, thorough)
                self._unheard.stamps.update(found.stamps | dict.fromkeys(expected - self._index.stamps.keys()))
                self._unheard.left.update({path: why for path, why in found.left.items() if not is_clutter(path)})
                self._unheard.suspects |= found.suspects
