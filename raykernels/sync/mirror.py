"""The client's end of a mirror. It decides when a local folder and its copy on one node are reconciled.

A push sends local changes, and runs before each cell. A pull fetches the kernel's changes, and runs in the
background whenever the node reports some. "Here" is always the user's machine, and "there" is the node.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from .. import logs, paths
from ..errors import KernelDied, RayKernelsError
from ..net.rpc import Remote
from ..net.tasks import TaskGroup, within
from ..units import format_duration, format_size
from ..wire import files as wire
from ..wire.files import FOLDER, PIECE, Changes, Stamp
from . import rules as sync
from .folder import Folder
from .index import Index
from .ledger import Ledger
from .notices import LEFT_OUT, Notices
from .reconcile import Reconciler
from .rules import Limits, Rules
from .transfer import Here, Side

log = logging.getLogger(__name__)

STALL = 60.0
"""A cell waits for its files as long as they move, and this long once they do not."""
CLOSE_STALL, CLOSE_MOST = 5.0, 30.0
SHARE = 0.25
RETRY = 10.0
_SLOW = 3.0
_STILL_WRITING = 30.0


class Mirror:
    """Keeps `folder` and its copy at `root` on the node alike. `name` tells that copy from those on other nodes."""

    def __init__(self, remote: Remote, folder: Path, root: str, name: str, limits: Limits, notices: Notices) -> None:
        self._remote, self._limits, self._notices = remote, limits, notices
        self._watch = os.urandom(8).hex()
        self._index = Index(Folder(folder), limits, share=SHARE, withheld=_within(paths.home(), folder))
        self._here, self._there = Side(Here(Folder(folder))), Side(remote, root, timeout=2 * STALL)
        self._ledger = Ledger(folder, name)
        self._reconciler = Reconciler(self._here, self._there, self._ledger, name, limits, notices)
        self._rules: Rules | None = None
        """The ignore rules that the node watches by. It is None until the node watches, and after a failure."""
        self._outgoing: set[str] = set()
        self._incoming: dict[str, float] = {}
        """The paths that the kernel has changed, each with the time at which the node first reported it."""
        self._on_node: set[str] = set()
        self._too_large: dict[str, str] = {}
        self._listing: bytes | None = None
        self._prompt = True
        self._retried = time.monotonic()
        self._pushing, self._pulling, self._hearing = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._hurry = asyncio.Event()
        self._closing = self._died = self._resting = False
        self._tasks = TaskGroup()
        self._waiting: asyncio.Task[None] | None = None
        self._pushes: set[asyncio.Task[None]] = set()
        self._following: asyncio.Task[None] | None = None
        self._start_push()

    async def before_cell(self) -> None:
        if self._reconciler.failed and time.monotonic() - self._retried > RETRY:
            self._outgoing |= self._reconciler.failed
            self._retried = time.monotonic()
        if self._rules and not (self._outgoing or self._pushing.locked() or self._index.stirred()):
            return
        push = self._start_push()
        if not (await asyncio.wait([push], timeout=_SLOW))[0] and self._outgoing:
            stamps = [stamp for path in self._outgoing if (stamp := self._index.stamps.get(path))]
            size = sum(stamp.size for stamp in stamps if stamp.size <= self._limits.file)
            self._notices.once("slow", f"Sending {len(stamps):,} files ({format_size(size)}) before the cell runs.")
        if not await self._while_moving(push, STALL):
            self._notices.tell(
                f"Files have not moved for {format_duration(STALL)}, so the cell runs without your latest changes. "
                "They go on being sent."
            )

    def after_cell(self) -> None:
        if self._incoming or not self._prompt or self._resting:
            self._hurry.set()

    async def flush(self) -> None:
        async def pull() -> None:
            with self._surviving():
                await self._pull(True)

        await self.before_cell()
        if self._rules and not self._closing:
            await self._while_moving(self._tasks.spawn(pull()), STALL)

    async def close(self) -> None:
        """Fetch what is left, then stop."""
        self._closing = True
        self._hurry.set()
        try:
            for task in self._pushes:
                task.cancel()
            if self._following and not await self._while_moving(self._following, CLOSE_STALL, CLOSE_MOST):
                self._notices.tell(
                    f"Not all that the kernel wrote has come back. It stays on the node, in {self._there.root}, "
                    "and the next kernel there for this folder fetches it."
                )
        finally:
            self.stop()
            await self._tasks.close()

    def stop(self) -> None:
        self._closing = True
        self._index.close()
        self._tasks.cancel()

    def _start_push(self) -> asyncio.Task[None]:
        task = self._tasks.spawn(self._push())
        self._pushes.add(task)
        task.add_done_callback(self._pushes.discard)
        return task

    async def _while_moving(self, task: asyncio.Task[None], stall: float, most: float = float("inf")) -> bool:
        began = time.monotonic()
        while not task.done():
            moved = max(began, self._here.answered, self._there.answered, self._ledger.moved)
            if (left := min(moved + stall, began + most) - time.monotonic()) <= 0:
                return False
            await asyncio.wait([task], timeout=left)
        return True

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """Turn a failure into a notice. Both sides are then listed afresh, so nothing that was due is forgotten."""
        try:
            yield
        except KernelDied:
            self._rules, self._died = None, True
        except Exception as error:
            self._rules = None
            if not isinstance(error, RayKernelsError | OSError):
                log.exception("Syncing files failed")
            text = f"Files are not in sync with the kernel: {str(error).rstrip('.')}. The next cell tries again."
            self._notices.once(text, text)

    async def _push(self) -> None:
        async with self._pushing:
            with self._surviving():
                changes = await asyncio.to_thread(self._index.refresh)
                self._outgoing.update(path for path, stamp in changes.stamps.items() if self._differs(path, stamp))
                if self._rules is None or self._rules.texts != self._index.rules.texts:
                    await self._list_both()
                self._died = False
                if self._following is None or self._following.done():
                    self._following = self._tasks.spawn(self._follow())
                due = set(self._outgoing)
                large = await self._reconciler.settle(due)
                self._outgoing -= due
                if due or changes.left or self._listing is None:
                    self._too_large = {p: why for p, why in self._too_large.items() if p not in due} | large
                    await self._report()

    def _differs(self, path: str, stamp: Stamp | None) -> bool:
        agreed = self._ledger.entries.get(path)
        if stamp:
            return not agreed or stamp != agreed.here
        # Even with no agreement on record: another kernel may have made one since this one last read the ledger.
        return self._index.covers(path, bool(agreed and agreed.here == FOLDER))

    async def _list_both(self) -> None:
        rules, stamps = Rules(self._index.rules.texts), self._index.stamps
        async with self._hearing:
            await self._there.call(wire.FilesWatch(self._watch, self._there.root, _fitting(rules), self._limits))
            found = await self._changes()
            async with self._ledger.held():
                agreed = dict(self._ledger.entries)
            self._on_node = set(found.left)
            self._outgoing.update(path for path, stamp in stamps.items() if self._differs(path, stamp))
            for path, entry in agreed.items():
                if path in stamps or self._index.covers(path, entry.here == FOLDER):
                    if found.stamps.get(path) != entry.there:
                        self._reconciler.unwitnessed.add(path)
                    if found.stamps.get(path) != entry.there or path not in stamps:
                        self._outgoing.add(path)
            self._rules = rules
            # Large and ignored outputs of earlier kernels were named then.
            self._heard(Changes({p: s for p, s in found.stamps.items() if s and s.size <= self._limits.file}))
            crowded = {path: why for path, why in found.left.items() if why == sync.CROWDED}
            self._notices.not_fetched(crowded, self._there.root)
            if self._incoming:
                self._hurry.set()

    async def _report(self) -> None:
        left = self._index.left | self._too_large
        self._notices.not_sent({path: why for path, why in left.items() if path not in self._on_node})
        if (listing := self._notices.listing(left)) != self._listing:
            [old] = await self._there.look([LEFT_OUT])
            source = Stamp("file", modified=time.time_ns(), mode=0o644)
            if listing or old:
                await self._there.edit([wire.Write(LEFT_OUT, old, source, listing)])
            self._listing = listing

    async def _changes(self) -> Changes:
        changes = Changes(more=True)
        while changes.more:
            page = await self._there.call(wire.FilesChanges(self._watch))
            changes.stamps.update(page.stamps)
            changes.left.update(page.left)
            changes.more, self._prompt = page.more, page.prompt
        return changes

    def _heard(self, changes: Changes) -> None:
        # The node applies the rules too, but what a kernel's node says is not what keeps .git/hooks safe.
        for path, stamp in changes.stamps.items():
            agreed = self._ledger.entries.get(path)
            if agreed and stamp == agreed.there:
                continue
            if self._index.accepts(path, (stamp or (agreed and agreed.there)) == FOLDER):
                self._incoming.setdefault(path, time.monotonic())
        self._notices.not_fetched(changes.left, self._there.root)

    async def _follow(self) -> None:
        rest = 0.0
        while not self._died:
            if rest:
                self._resting = True
                await within(rest, self._hurry)
                self._resting = False
            if self._rules is None and not self._closing:
                self._hurry.clear()  # or a lasting failure would be retried without rest
            last, rest = self._closing, min(max(2 * rest, 1), 60)
            with self._surviving():
                if self._rules is None:
                    async with self._pushing:
                        await asyncio.to_thread(self._index.refresh)
                        await self._list_both()
                if not self._incoming:
                    await self._wait()
                last, began, hurried = self._closing, time.monotonic(), self._hurry.is_set()
                self._hurry.clear()
                if await self._pull(hurried):
                    # A kernel that writes without pause gets a quarter of the link's time.
                    rest = min(max(1 if self._incoming else 0.1, 3 * (time.monotonic() - began)), 10)
                else:
                    rest = 0
            if last:
                with logs.ignoring("end the watch on the node", RayKernelsError):
                    await self._there.call(wire.FilesUnwatch(self._watch))
                return
            if self._closing:
                self._hurry.set()

    async def _wait(self) -> None:
        """Wait until the node has changes, or there is reason to ask it. One call stays open, so nothing polls."""
        if self._hurry.is_set():
            return
        if self._waiting is None:
            self._waiting = self._tasks.spawn(self._remote.call(wire.FilesWait(self._watch)))
        hurried = self._tasks.spawn(self._hurry.wait())
        await asyncio.wait([self._waiting, hurried], return_when=asyncio.FIRST_COMPLETED)
        hurried.cancel()
        if self._waiting.done():
            waiting, self._waiting = self._waiting, None
            waiting.result()

    async def _pull(self, everything: bool) -> bool:
        """Fetch the kernel's changes, and return whether there were any."""
        async with self._pulling:
            async with self._hearing:
                self._heard(changes := await self._changes())
            # A large file that is still being written would come back in part, again and again.
            growing = {path for path, stamp in changes.stamps.items() if stamp and stamp.size > PIECE}
            patient = time.monotonic() - (0 if everything else _STILL_WRITING)
            due = [path for path, since in self._incoming.items() if path not in growing or since <= patient]
            for path in due:
                del self._incoming[path]
            await self._reconciler.settle(due)
            return bool(due or self._incoming)


def _within(inner: Path, folder: Path) -> str | None:
    inner = inner.resolve()
    return inner.relative_to(folder).as_posix() if inner.is_relative_to(folder) else None


def _fitting(rules: Rules) -> dict[str, str]:
    """Return as many ignore files as one call holds, the outermost first."""
    texts, room = {}, PIECE
    for path in sorted(rules.texts, key=lambda path: path.count("/")):
        if (room := room - len(path) - len(rules.texts[path])) >= 0:
            texts[path] = rules.texts[path]
    return texts
