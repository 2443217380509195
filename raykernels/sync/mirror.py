"""The client's end of a mirror. It decides when a local folder and its copy on one node are reconciled.

A push sends local changes, and runs before each cell. A pull fetches the kernel's changes, and runs in the
background whenever the node reports some. "Here" is always the user's machine, and "there" is the node.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from .. import paths
from ..errors import KernelDied, RayKernelsError
from ..net.rpc import Remote
from ..net.tasks import TaskGroup, within
from ..units import format_duration, format_size
from ..wire import files as wire
from ..wire.files import FOLDER, Changes, Opened, Stamp
from . import rules as sync
from .folder import Folder
from .index import Index
from .ledger import Ledger
from .left_out import LeftOut, explain, why
from .mentions import named_paths
from .notices import LEFT_OUT, Notices
from .project import Project
from .puller import Puller
from .reconcile import Reconciler
from .rules import Limits, Rules, Scope
from .scan import Policy
from .transfer import Here, Side, on_a_newer_node

log = logging.getLogger(__name__)

STALL = 60.0
"""A cell waits for its files as long as they move, and this long once they do not."""
CLOSE_STALL, CLOSE_MOST = 5.0, 30.0
SHARE = 0.25
RETRY = 10.0
_SLOW = 2.0
_LISTED = 50


Report = Callable[[str], None]


class Status(Struct, frozen=True):
    """The first few paths that are on their way, and that are on one side only with the reason, and their numbers."""

    syncing: list[str]
    syncing_count: int
    left_out: dict[str, str]
    left_out_count: int


class Mirror:
    """Keeps a project and its copy on the node alike. `named` are the paths that this kernel's cells have named."""

    def __init__(
        self, remote: Remote, project: Project, opened: Opened, limits: Limits, notices: Notices, named: Iterable[str]
    ) -> None:
        assert opened.mirror
        self.root = opened.root
        self.complete = True
        """Nothing is left to fetch: the kernel has done nothing yet, or it has ended and its last files are here."""
        self._remote, self._project = remote, project
        self._limits, self._notices = limits, notices
        folder = Folder(project.root)
        policy = Policy(limits, SHARE, withheld=withheld_in(project.root))
        self._index = Index(folder, policy, Scope(project.within).naming(named))
        self._here, self._there = Side(Here(folder)), Side(remote, opened.root, timeout=2 * STALL)
        self._ledger = Ledger(project.root, opened.mirror)
        self._reconciler = Reconciler(self._here, self._there, self._ledger, opened.mirror, self._index, notices)
        self._rules: Rules | None = None
        """The ignore rules that the node watches by. It is None until the node watches, and after a failure."""
        self._outgoing: set[str] = set()
        self._on_node: set[str] = set()
        self._too_large: dict[str, str] = {}
        self._refused: set[str] = set()
        """The paths that cells named, and that there was no room for."""
        self._left = LeftOut({}, Scope())
        self._listing: bytes | None = None
        self._problem = ""
        self._retried = time.monotonic()
        self._pushing = asyncio.Lock()
        self._closing = self._died = self._ended = self._resting = self._has_old_names = False
        self._is_old_node = False
        self._tasks = TaskGroup()
        self._puller = Puller(self._there, self._index, self._ledger, self._reconciler, notices, self._tasks)
        self._pushes: set[asyncio.Task[None]] = set()
        self._following: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._start_push(notices.tell)

    @property
    def named(self) -> tuple[str, ...]:
        return self._index.scope.named

    async def before_cell(self, code: str, report: Report) -> None:
        """Send what has changed, and then what `code` names. Cancelling it gives up on the latter."""
        self.complete &= self._ended
        await self._send_changes(report)
        if not (code and self._left.any_on_request):
            return
        before = self._index.scope
        if not (names := named_paths(code, self._project.root, before.workdir, self._left)):
            return
        self._index.scope = before.naming(names)
        try:
            await self._send_changes(report)
        except asyncio.CancelledError:
            # A folder that was made for a draft must not pass for the kernel's output. Naming a path in it that is
            # never sent has the node report its files one by one instead.
            root = self._project.root
            folders = [path if (root / path).is_dir() else posixpath.dirname(path) for path in names]
            self._index.scope = before.naming(f"{folder}/{sync.OURS}" for folder in folders if folder)
            self._cancel_pushes()
            self._rules = None
            self._outgoing.clear()  # the next push lists both sides afresh
            raise

    def after_cell(self) -> None:
        if self._puller.is_behind or not self._puller.prompt or self._resting:
            self._puller.hurry.set()

    def status(self) -> Status:
        left = {path: why(reason, self._limits) for path, reason in self._left_out().items() if reason != sync.HIDDEN}
        syncing = sorted(self._outgoing | self._puller.incoming | self._reconciler.waiting)
        problems = {**self._reconciler.failed, **self._puller.staying, **dict(sorted(left.items()))}
        return Status(syncing[:_LISTED], len(syncing), dict(list(problems.items())[:_LISTED]), len(problems))

    def _left_out(self) -> dict[str, str]:
        return self._index.left | self._too_large | dict.fromkeys(self._refused, sync.NO_ROOM)

    def explain(self, error: Mapping[str, object]) -> str | None:
        return explain(error, self._project, self.root, self._left, self._limits)

    async def fetch(self) -> None:
        """Fetch all that the kernel has written so far, since it is about to be stopped."""
        if self._rules and not self._closing:
            # A node of release 0.1 serves no files once its kernel has ended, so there this is the last pull.
            pull = self._start_pull(insist=self._is_old_node, thorough=False)
            fetched = await self._while_moving(pull, CLOSE_STALL, CLOSE_MOST)
            if self._is_old_node and fetched and self._rules:
                self.complete = True
                self.stop()

    async def flush(self) -> str | None:
        """Make both sides agree, also on files that are open. Return why they do not, if they do not."""
        for thorough in (True, False):  # keeping both versions of a file makes another one to copy
            moved = await self._while_moving(self._start_push(self._notices.tell, thorough), STALL)
            if moved and self._rules and not self._closing:
                moved = await self._while_moving(self._start_pull(insist=True, thorough=thorough), STALL)
            if not moved:
                return f"files have not moved for {format_duration(STALL)}"
            if self._rules is None or self._closing:
                return self._problem or "the kernel has ended or moved"
        if self._reconciler.waiting:
            return f"{min(self._reconciler.waiting)} is open for writing on both sides"
        if self._reconciler.failed:
            path, reason = min(self._reconciler.failed.items())
            return f"{path} could not be copied ({reason})"
        return None

    async def close(self) -> None:
        """Fetch what is left, then stop."""
        self._begin_closing()
        try:
            if self._following:
                await self._while_moving(self._following, CLOSE_STALL, CLOSE_MOST)
        finally:
            self.stop()
            await self._tasks.close()

    def stop(self) -> None:
        self._closing = True
        self._index.close()
        self._tasks.cancel()

    def _begin_closing(self) -> None:
        self._closing = True
        self._puller.hurry.set()
        self._cancel_pushes()

    def _cancel_pushes(self) -> None:
        for task in self._pushes:
            task.cancel()

    def _start_push(self, report: Report, thorough: bool = False) -> asyncio.Task[None]:
        task = self._tasks.spawn(self._push(report, thorough))
        self._pushes.add(task)
        task.add_done_callback(self._pushes.discard)
        return task

    def _start_pull(self, *, insist: bool, thorough: bool) -> asyncio.Task[None]:
        async def pull() -> None:
            with self._surviving():
                await self._puller.pull(insist=insist, thorough=thorough)

        return self._tasks.spawn(pull())

    async def _send_changes(self, report: Report) -> None:
        if self._reconciler.failed and time.monotonic() - self._retried > RETRY:
            self._outgoing.update(self._reconciler.failed)
            self._retried = time.monotonic()
        self._outgoing |= self._reconciler.waiting
        if self._rules and not (self._outgoing or self._pushing.locked() or self._index.stirred()):
            return
        push = self._start_push(report)
        progress = self._tasks.spawn(self._show_progress(report))
        try:
            moved = await self._while_moving(push, STALL)
        finally:
            progress.cancel()
        if not moved:
            self._notices.tell(
                f"Files have not moved for {format_duration(STALL)}, so the cell runs without your latest changes. "
                "They go on being sent."
            )

    async def _show_progress(self, report: Report) -> None:
        pause = _SLOW
        while True:
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, 30)
            if total := self._size_of(self._outgoing):
                sent = min(self._reconciler.sent, total)
                state = f"Sent {format_size(sent)} of" if sent else "Finding what the node lacks of"
                report(f"{state} {format_size(total)}. The cell runs next; interrupt it to stop waiting.")

    def _size_of(self, paths: Iterable[str]) -> int:
        sizes = {path: stamp.size for path in paths if (stamp := self._index.stamps.get(path))}
        return sum(size for path, size in sizes.items() if size <= self._index.max_size(path))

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
            self._problem = str(error).rstrip(".")
            self._notices.out_of_sync(self._problem)

    async def _push(self, report: Report, thorough: bool) -> None:
        async with self._pushing:
            with self._surviving():
                watched = self._rules
                changes = await self._refresh(thorough)
                self._outgoing.update(path for path, stamp in changes.stamps.items() if self._differs(path, stamp))
                self._notices.note_edited(changes.stamps)
                self._outgoing |= changes.suspects | set(self._reconciler.failed if thorough else ())
                self._reconciler.suspects |= changes.suspects
                scope = self._index.rules.scope
                if watched is None or (watched.texts, watched.scope) != (self._index.rules.texts, scope):
                    await self._list_both()
                self._died = False
                if self._following is None or self._following.done():
                    self._following = self._tasks.spawn(self._follow())
                due = set(self._outgoing)
                if watched:
                    self._announce(scope.names - watched.scope.names, due, report)
                self._reconciler.sent = 0
                large = await self._reconciler.settle(due)
                self._outgoing -= due
                if not scope.names <= set(self._ledger.named):
                    async with self._ledger.held():
                        self._ledger.named = Scope(named=self._ledger.named).naming(scope.named).named
                if due or changes.left or self._listing is None or watched is not self._rules:
                    self._too_large = {path: why for path, why in self._too_large.items() if path not in due} | large
                    await self._report()
                self._notices.note_in_sync()

    def _announce(self, names: frozenset[str], due: set[str], report: Report) -> None:
        if names and (size := self._size_of(filter(Scope(named=tuple(names)).is_named, due))):
            report(self._notices.sending(sorted(names & self._index.stamps.keys()), size))

    async def _refresh(self, thorough: bool = False) -> Changes:
        """Refresh the index, and give up the named paths that it has no room for."""
        if not self._has_old_names:
            async with self._ledger.held():
                self._index.scope = Scope(self._project.within, self._ledger.named).naming(self.named)
            self._has_old_names = True
        wanted = self._index.scope
        changes = await asyncio.to_thread(self._index.refresh, thorough)
        scope = self._index.rules.scope
        if refused := [path for path in wanted.named if not scope.is_named(path)]:
            if self._index.scope is wanted:
                self._index.scope = scope
            self._refused.update(refused)
            changes.left.update(dict.fromkeys(refused, sync.NO_ROOM))
            async with self._ledger.held():
                self._ledger.named = tuple(path for path in self._ledger.named if path not in refused)
        return changes

    def _differs(self, path: str, stamp: Stamp | None) -> bool:
        agreed = self._ledger.entries.get(path)
        if stamp:
            return not agreed or stamp != agreed.here
        # Even with no agreement on record: another kernel may have made one since this one last read the ledger.
        return self._index.covers(path, bool(agreed and agreed.here == FOLDER))

    async def _list_both(self) -> None:
        watched, rules, stamps = self._rules, self._index.rules, self._index.stamps
        async with self._puller.hearing:
            # A cell may name a file that it is about to write, in a folder that the node lacks.
            new = [path for path in rules.scope.named if path not in stamps and rules.allows(path, False)]
            folders = {posixpath.dirname(path) for path in new if path not in self._index.left}
            folders = {folder for folder in folders if folder and (self._project.root / folder).is_dir()}
            await self._there.edit([wire.MakeFolder(folder) for folder in sorted(folders)])
            await self._puller.watch(rules, self._limits)
            self.complete = False
            if self._ending is None or self._ending.done():
                self._ending = self._tasks.spawn(self._await_the_end())
            found = await self._puller.changes()
            async with self._ledger.held():
                agreed = dict(self._ledger.entries)
            self._on_node = set(found.left)
            self._outgoing.update(path for path, stamp in stamps.items() if self._differs(path, stamp))
            for path, entry in agreed.items():
                if path in stamps or self._index.covers(path, entry.here == FOLDER):
                    changed = found.stamps.get(path) != entry.there
                    if changed and not (watched and watched.allows(path, entry.here == FOLDER)):
                        self._reconciler.unwitnessed.add(path)
                    if changed or path not in stamps:
                        self._outgoing.add(path)
            self._rules = rules
            self._puller.take_in(found)
            if self._puller.is_behind:
                self._puller.hurry.set()

    async def _await_the_end(self) -> None:
        with on_a_newer_node("wait for the kernel's end"):
            await self._remote.call(wire.FilesEnding(self._puller.name))
            self._ended = True
            self._begin_closing()
        self._is_old_node = not self._ended

    async def _report(self) -> None:
        scope = self._index.rules.scope
        self._refused -= scope.names
        left = self._left_out()
        self._left = LeftOut(self._index.passages | left, scope)
        self._notices.not_sent({path: why for path, why in left.items() if path not in self._on_node})
        if (listing := self._notices.listing(left)) != self._listing:
            [old] = await self._there.look([LEFT_OUT])
            source = Stamp("file", modified=time.time_ns(), mode=0o644)
            if listing or old:
                await self._there.edit([wire.Write(LEFT_OUT, old, source, listing)])
            self._listing = listing

    async def _follow(self) -> None:
        """Pull whenever the node has changes, until the mirror closes."""
        puller, rest = self._puller, 0.0
        while not self._died:
            if rest:
                self._resting = True
                await within(rest, puller.hurry)
                self._resting = False
            if self._rules is None and not self._closing:
                puller.hurry.clear()  # or a lasting failure would be retried without rest
            last, rest = self._closing, min(max(2 * rest, 1), 60)
            with self._surviving():
                if self._rules is None:
                    async with self._pushing:
                        await self._refresh()
                        await self._list_both()
                await puller.wait()
                last, ended = self._closing, self._ended
                began, hurried = time.monotonic(), puller.hurry.is_set()
                puller.hurry.clear()
                changed = await puller.pull(everything=hurried or last, insist=last)
                self.complete = ended
                # A kernel that writes without pause gets a quarter of the link's time.
                rest = min(max(1 if puller.is_behind else 0.1, 3 * (time.monotonic() - began)), 10) if changed else 0
            if last:
                return await puller.unwatch()
            if self._closing:
                puller.hurry.set()


def withheld_in(project: Path) -> str | None:
    """Return the path of our own folder, which holds keys, if it lies in the project. It is never synced."""
    home = paths.home().resolve()
    return home.relative_to(project).as_posix() if home.is_relative_to(project) else None
