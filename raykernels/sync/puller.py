"""Hearing what has changed in the mirror on the node, and fetching it."""

from __future__ import annotations

import asyncio
import os
import time

from .. import logs
from ..errors import RayKernelsError
from ..net.tasks import TaskGroup
from ..wire import files as wire
from ..wire.files import FOLDER, PIECE, Changes
from .index import Index
from .ledger import Ledger
from .notices import Notices
from .reconcile import Reconciler
from .rules import Limits, Rules, is_clutter
from .transfer import Side

_STILL_WRITING = 30.0
"""How long a large file may keep changing before it is fetched all the same."""
_ASK_WRITERS = 2.0
"""How often a file that waits for its writer is looked at."""


class Puller:
    """The client's end of one watch on the node. Its tasks belong to the `Mirror` that made it."""

    def __init__(
        self, there: Side, index: Index, ledger: Ledger, reconciler: Reconciler, notices: Notices, tasks: TaskGroup
    ) -> None:
        self.name = os.urandom(8).hex()
        self.hurry = asyncio.Event()
        """Set to have the node asked at once, and everything fetched."""
        self.hearing = asyncio.Lock()
        """Held from asking for the node's changes until they have been taken in."""
        self.prompt = True
        """Whether the node learns of a change at once, rather than by scanning."""
        self._there, self._index, self._ledger = there, index, ledger
        self._reconciler, self._notices, self._tasks = reconciler, notices, tasks
        self._incoming: dict[str, float] = {}
        """The paths that the kernel has changed, each with the time at which the node first reported it."""
        self.staying: dict[str, str] = {}
        """Why each of some files that the kernel has made stays on its node."""
        self._unacknowledged: set[str] = set()
        self._pulling = asyncio.Lock()
        self._waiting: asyncio.Task[None] | None = None

    @property
    def incoming(self) -> set[str]:
        return set(self._incoming)

    @property
    def is_behind(self) -> bool:
        """Whether the node has reported changes that are yet to be dealt with."""
        return bool(self._incoming or self._unacknowledged or self._pulling.locked())

    async def watch(self, rules: Rules, limits: Limits) -> None:
        """Have the node watch afresh. Its next changes are all that the mirror holds."""
        watch = wire.FilesWatch(
            self.name,
            self._there.root,
            _fitting(rules),
            limits[:3],
            rules.scope.workdir,
            rules.scope.named,
            limits.named,
            acknowledges=True,
        )
        await self._there.call(watch)

    async def unwatch(self) -> None:
        with logs.ignoring("end the watch on the node", RayKernelsError):
            await self._there.call(wire.FilesUnwatch(self.name))

    async def changes(self, thorough: bool = False) -> Changes:
        changes = Changes(more=True)
        while changes.more:
            page = await self._there.call(wire.FilesChanges(self.name, thorough))
            thorough = False
            changes.stamps.update(page.stamps)
            changes.left.update(page.left)
            changes.suspects |= page.suspects
            changes.more, self.prompt = page.more, page.prompt
        return changes

    def take_in(self, changes: Changes) -> None:
        # The node applies the rules too, but what a kernel's node says is not what keeps .git/hooks safe.
        left = dict(changes.left)
        for path, stamp in changes.stamps.items():
            agreed = self._ledger.entries.get(path)
            if agreed and stamp == agreed.there:
                self._unacknowledged.add(path)
            elif self._index.accepts(path, (stamp or (agreed and agreed.there)) == FOLDER):
                self._incoming.setdefault(path, time.monotonic())
            elif stamp and not is_clutter(path):
                left[path] = "not allowed in your folder"
        for path in changes.suspects:
            if self._index.accepts(path, False):
                self._reconciler.suspects.add(path)
                self._incoming.setdefault(path, time.monotonic())
        for path in self.staying.keys() & changes.stamps.keys():
            del self.staying[path]
        self.staying |= {path: f"stays on the node: {why}" for path, why in list(left.items())[:1000]}
        self._notices.not_fetched(left, self._there.root)

    async def wait(self) -> None:
        """Wait until the node has changes, or there is reason to ask it. One call stays open, so nothing polls."""
        if self._incoming or self.hurry.is_set():
            return
        if self._waiting is None:
            self._waiting = self._tasks.spawn(self._there.remote.call(wire.FilesWait(self.name)))
        hurried = self._tasks.spawn(self.hurry.wait())
        timeout = _ASK_WRITERS if self._reconciler.waiting else None
        await asyncio.wait([self._waiting, hurried], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        hurried.cancel()
        if self._waiting.done():
            waiting, self._waiting = self._waiting, None
            waiting.result()

    async def pull(self, *, everything: bool = True, insist: bool = False, thorough: bool = False) -> bool:
        """Fetch the kernel's changes, and return whether there were any."""
        async with self._pulling:
            async with self.hearing:
                changes = await self.changes(thorough)
                self.take_in(changes)
            # A large file that is still being written would come back in part, again and again.
            growing = {path for path, stamp in changes.stamps.items() if stamp and stamp.size > PIECE}
            patient = time.monotonic() - (0 if everything else _STILL_WRITING)
            due = {path for path, since in self._incoming.items() if path not in growing or since <= patient}
            for path in due:
                del self._incoming[path]
            retries = self._reconciler.waiting | set(self._reconciler.failed if insist else ())
            await self._reconciler.settle(due | retries, insist=insist)
            heard, self._unacknowledged = self._unacknowledged | due | retries, set()
            entries = self._ledger.entries
            await self._there.acknowledge({path: entries[path].there for path in heard if path in entries})
            return bool(due or self._incoming)


def _fitting(rules: Rules) -> dict[str, str]:
    """Return as many ignore files as one call holds, the outermost first."""
    texts, room = {}, PIECE
    for path in sorted(rules.texts, key=lambda path: path.count("/")):
        if (room := room - len(path) - len(rules.texts[path])) >= 0:
            texts[path] = rules.texts[path]
    return texts
