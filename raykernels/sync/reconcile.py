"""Making given paths alike in a folder and its mirror, by the steps that `rules.decide` chooses."""

from __future__ import annotations

import asyncio
import collections
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..wire import files as wire
from ..wire.files import FOLDER, Outcome, Stamp
from . import rules as sync
from .index import Index
from .ledger import Agreed, Ledger
from .notices import Notices
from .rules import Step
from .transfer import Copied, Copier, Job, Side

TRASH = f"{sync.OURS}/trash"
OUTPUTS_IN_TRASH = 2**30
"""How much is kept of files that one kernel both wrote and deleted, such as rotated checkpoints."""
_ATTEMPTS = 4
# Between batches others get their turn: a cell's changes, or another kernel.
_BATCH_PATHS, _BATCH_BYTES = 2000, 32 * 2**20


@dataclass
class _Path:
    path: str
    here: Stamp | None
    there: Stamp | None
    step: Step = Step.NOTHING
    digest: bytes = b""
    head: str = ""
    """In a conflict: this path, or the database whose journal it is."""
    is_open: bool = False


@dataclass
class _Pass:
    insist: bool
    again: set[str] = field(default_factory=set)
    problems: dict[str, str] = field(default_factory=dict)
    not_sent: dict[str, str] = field(default_factory=dict)
    not_fetched: dict[str, str] = field(default_factory=dict)

    def failed(self, path: str, outcome: Outcome) -> bool:
        if outcome.problem:
            self.problems[path] = outcome.problem
            if outcome.stale:
                self.again.add(path)
        return bool(outcome.problem)


class Reconciler:
    """Makes paths alike on both sides. It looks before it acts, so it may be given paths that have not changed."""

    def __init__(self, here: Side, there: Side, ledger: Ledger, tag: str, index: Index, notices: Notices) -> None:
        self.suspects: set[str] = set()
        """Files that may have changed although their stamps have not."""
        self.waiting: set[str] = set()
        """Paths that differ, and cannot be changed while their writer has them open."""
        self.sent = 0
        """The bytes of files that have been copied to the node."""
        self.unwitnessed: set[str] = set()
        """Paths that changed in the mirror while no kernel of ours was there."""
        self.failed: dict[str, str] = {}
        """Paths that could not be made alike, with the reason."""
        self._here, self._there = here, there
        self._ledger, self._index, self._notices = ledger, index, notices
        self._sender, self._fetcher = Copier(here, there, tag, self._count_sent), Copier(there, here, tag)
        self._kernel_first: set[str] = set()
        """Files that changed here while the kernel was writing them. If it writes more, it keeps the name."""
        self._outputs: set[str] = set()
        self._trashed_outputs: collections.deque[tuple[str, int]] = collections.deque()

    def _count_sent(self, size: int) -> None:
        self.sent += size

    async def settle(self, paths: Iterable[str], *, insist: bool = False) -> dict[str, str]:
        """Reconcile `paths`, and return the local files that are too large to send, with the reason.

        To `insist` is to keep both versions of a file, rather than wait for its writer to close it.
        """
        run = _Pass(insist, again=set(paths))
        self.failed = {path: reason for path, reason in self.failed.items() if path not in run.again}
        for _ in range(_ATTEMPTS):
            # Taken from the end, what is in a folder comes before the folder.
            queue, run.again = sorted(run.again), set()
            while queue:
                batch, queue[-_BATCH_PATHS:] = queue[-_BATCH_PATHS:][::-1], []
                async with self._ledger.held():
                    queue += reversed(await self._batch(batch, run))
            self.suspects |= run.again
        self.failed |= dict.fromkeys(run.again, "it keeps changing") | run.problems
        self._notices.note_unsettled(self.failed, self.waiting)
        self._notices.failed(run.problems)
        self._notices.not_fetched(run.not_fetched, self._there.root)
        return run.not_sent

    async def _batch(self, paths: list[str], run: _Pass) -> list[str]:
        """Reconcile as many of `paths` as fit in one batch, and return the rest."""
        names = self._families(paths)
        flat = [path for family in names for path in family]
        here, there = await asyncio.gather(self._here.look(flat), self._there.look(flat))
        looked = {item.path: item for item in map(_Path, flat, here, there)}
        await self._verify(list(looked.values()))
        families: list[list[_Path]] = []
        room = _BATCH_BYTES
        for family in ([looked[path] for path in family] for family in names):
            families.append(family)
            for item in family:
                run.problems.pop(item.path, None)
                if self._decide(item) in (Step.SEND, Step.FETCH, Step.COMPARE):
                    room -= max(stamp.size for stamp in (item.here, item.there) if stamp)
            if room < 0:
                break
        items = [item for family in families for item in family]
        await self._compare([item for item in items if item.step is Step.COMPARE], run)
        await self._mind_writers(families, run)

        steps: dict[Step, list[_Path]] = collections.defaultdict(list)
        for item in items:
            steps[item.step].append(item)
        for item in steps[Step.FORGET]:
            self._ledger.entries.pop(item.path, None)
        for item in steps[Step.AGREE]:
            assert item.here and item.there
            self._ledger.entries[item.path] = Agreed(item.here, item.there, item.digest)
        for item in steps[Step.HOLD]:
            self._explain(item, run)
        await self._remove_there(steps[Step.REMOVE_THERE], run)
        await self._trash_here(steps[Step.TRASH_HERE], run)
        await self._keep_both(steps[Step.KEEP_BOTH], run, kernel_first=False)
        await self._keep_both(steps[Step.KEEP_BOTH_KERNEL_FIRST], run, kernel_first=True)
        await self._copy(steps[Step.SEND], run, outward=True)
        await self._copy(steps[Step.FETCH], run, outward=False)
        done = {item.path for item in items}
        self.waiting = self.waiting - done | {item.path for item in steps[Step.WAIT]}
        self.unwitnessed -= done - run.problems.keys() - self.waiting
        return [path for path in paths if path not in done]

    def _families(self, paths: list[str]) -> list[list[str]]:
        """Group each database with those of its journals that are due or on record. Other paths stand alone."""
        due = set(paths)
        families = []
        for head in dict.fromkeys(map(sync.database_of, paths)):
            members = [head, *(head + suffix for suffix in sync.JOURNALS)]
            known = [path for path in members if path in due or path in self._ledger.entries]
            if head in self._index.stamps or head in self._ledger.entries or head in due:
                families.append(list(dict.fromkeys([head, *known])))
            else:
                families += [[path] for path in known if path in due]
        return families

    async def _verify(self, items: list[_Path]) -> None:
        """Compare suspects with the ledger's digest, and spoil its stamp of any that has changed unseen."""
        entries = self._ledger.entries
        suspects = [item for item in items if item.path in self.suspects and item.path in entries]
        self.suspects -= {item.path for item in items}
        for name, side in (("here", self._here), ("there", self._there)):
            stamps = {item.path: getattr(item, name) for item in suspects}
            same = {
                path: stamp
                for path, stamp in stamps.items()
                if stamp == getattr(entries[path], name) and stamp.kind == "file"
            }
            outcomes = await side.digest([(path, stamp.size) for path, stamp in same.items()])
            for (path, stamp), outcome in zip(same.items(), outcomes, strict=True):
                if outcome.stamp and outcome.data != entries[path].digest:
                    entries[path] = replace(entries[path], **{name: replace(stamp, changed=0)})

    async def _mind_writers(self, families: list[list[_Path]], run: _Pass) -> None:
        """Override the steps that would replace a file under its writer, or part a database from its journal."""
        changing = sync.OUTWARD | sync.INWARD | {Step.KEEP_BOTH}
        families = [family for family in families if any(item.step in changing for item in family)]
        open_here, open_there = await self._writers(families, sync.INWARD, sync.OUTWARD)
        # What to do about a file that is open on one side depends on the other side too.
        busy = [family for family in families if any(item.path in open_here | open_there for item in family)]
        more_here, more_there = await self._writers(busy, sync.OUTWARD, sync.INWARD)
        for family in families:
            head, paths = family[0], {item.path for item in family}
            here, there = bool(paths & (open_here | more_here)), bool(paths & (open_there | more_there))
            step = sync.mind_writers(
                {item.step for item in family},
                open_here=here,
                open_there=there,
                kernel_first=head.path in self._kernel_first or self._is_newer_output(head),
                insist=run.insist,
                database=len(family) > 1,
            )
            self._kernel_first.discard(head.path)
            if step is Step.WAIT:
                self._notices.waiting(head.path, open_here=here, open_there=there)
                if there:
                    self._kernel_first.add(head.path)
            for item in family if step else ():
                item.step, item.head, item.is_open = step or item.step, head.path, here or there

    async def _writers(
        self, families: list[list[_Path]], here_for: frozenset[Step], there_for: frozenset[Step]
    ) -> tuple[set[str], set[str]]:
        """Return the files that are open for writing on each side, of the families that have one of the given steps."""

        async def ask(side: Side, steps: frozenset[Step], stamp: Callable[[_Path], Stamp | None]) -> set[str]:
            asked = [family for family in families if any(item.step in steps | {Step.KEEP_BOTH} for item in family)]
            paths = [item.path for family in asked for item in family if stamp(item) not in (None, FOLDER)]
            return {path for path, is_open in zip(paths, await side.writers(paths), strict=True) if is_open}

        return await asyncio.gather(
            ask(self._here, here_for, lambda item: item.here), ask(self._there, there_for, lambda item: item.there)
        )

    def _is_newer_output(self, item: _Path) -> bool:
        """Return whether a cell has just named a file of which the kernel had made its own, later version."""
        if item.path in self._ledger.entries or not self._index.rules.scope.is_named(item.path):
            return False
        return bool(item.here and item.there and item.there.modified > item.here.modified)

    def _decide(self, item: _Path, digests: tuple[bytes, bytes] | None = None) -> Step:
        item.step = sync.decide(
            self._ledger.entries.get(item.path),
            item.here,
            item.there,
            self._index.max_size(item.path),
            witnessed=item.path not in self.unwitnessed,
            output=item.path in self._outputs,
            digests=digests,
        )
        return item.step

    async def _compare(self, items: list[_Path], run: _Pass) -> None:
        ours, theirs = await asyncio.gather(
            self._here.digest([(item.path, item.here.size) for item in items if item.here]),
            self._there.digest([(item.path, item.there.size) for item in items if item.there]),
        )
        for item, here, there in zip(items, ours, theirs, strict=True):
            if not (run.failed(item.path, here) or run.failed(item.path, there)):
                item.digest = here.data
                self._decide(item, (here.data, there.data))

    def _explain(self, item: _Path, run: _Pass) -> None:
        here, there, limit = item.here, item.there, self._index.max_size(item.path)
        if here and there and here.kind == "file" and (here.size, here.modified) == (there.size, there.modified):
            return  # `cp` has brought it across
        if here and here.size > limit and not (there and there.modified > here.modified):
            run.not_sent[item.path] = self._notices.too_large(here.size, limit)
        elif there and there.size > limit:
            run.not_fetched[item.path] = self._notices.too_large(there.size, limit)
        elif here and there and here.kind != there.kind:
            where = "on the node" if there.kind == "other" else "here"
            run.problems[item.path] = f"{where} it is, or lies under, a link or something unreadable"
        elif there and there.kind != "other":
            run.not_fetched[item.path] = "a larger file here has its name"

    async def _remove_there(self, items: list[_Path], run: _Pass) -> None:
        edits = [wire.Remove(item.path, item.there, self._agreed_digest(item)) for item in items if item.there]
        outcomes = await self._there.edit([*edits])
        for item, outcome in zip(items, outcomes, strict=True):
            self._removed(item.path, outcome, item.here, run)

    async def _trash_here(self, items: list[_Path], run: _Pass) -> None:
        if not items:
            return
        bin_ = f"{TRASH}/{time.strftime('%Y-%m-%d-%H%M%S')}-{os.urandom(2).hex()}"
        edits: list[wire.AnyEdit] = [
            wire.Remove(item.path, FOLDER)
            if item.here == FOLDER
            else wire.Rename(item.path, f"{bin_}/{item.path}", item.here)
            for item in items
        ]
        outcomes = await self._here.edit(edits)
        for item, outcome in zip(items, outcomes, strict=True):
            if self._removed(item.path, outcome, item.there, run) and item.here and item.here != FOLDER:
                if item.path in self._outputs:
                    self._trashed_outputs.append((f"{bin_}/{item.path}", item.here.size))
                else:
                    self._notices.trashed(item.path, TRASH)
                self._outputs.discard(item.path)
        if any(item.here != FOLDER for item in items):
            await self._tidy_trash()

    async def _tidy_trash(self) -> None:
        source = Stamp("file", modified=time.time_ns(), mode=0o644)
        await self._here.edit([wire.Write(f"{sync.OURS}/{sync.GIT_RULES}", None, source, b"*\n")])
        size = sum(size for _, size in self._trashed_outputs)
        while size > OUTPUTS_IN_TRASH:
            path, freed = self._trashed_outputs.popleft()
            size -= freed
            if stamp := (await self._here.look([path]))[0]:
                await self._here.edit([wire.Remove(path, stamp)])

    def _removed(self, path: str, outcome: Outcome, successor: Stamp | None, run: _Pass) -> bool:
        # A folder that stays, for the ignored files in it, stays agreed: else it would come back as a new one.
        if run.failed(path, outcome) or (outcome.stamp == FOLDER and not successor):
            return False
        self._ledger.entries.pop(path, None)
        if successor:
            run.again.add(path)
        return True

    async def _keep_both(self, items: list[_Path], run: _Pass, *, kernel_first: bool) -> None:
        """Give one side's version another name. Each side then has a file that the other lacks."""
        side, whose = (self._here, "local") if kernel_first else (self._there, "kernel")
        copies = {item.head: sync.beside(item.head, os.urandom(3).hex(), whose) for item in items}
        told = set()
        for item in items:
            if item.here if kernel_first else item.there:
                copy = copies[item.head] + item.path.removeprefix(item.head)
                [outcome] = await side.edit([wire.Rename(item.path, copy)])
                if run.failed(item.path, outcome):
                    continue
                if not kernel_first:
                    run.again.add(copy)
                if item.head not in told:
                    told.add(item.head)
                    self._notices.conflict(item.path, copy, kernel_first=kernel_first, was_open=item.is_open)
            self._ledger.entries.pop(item.path, None)
            self._outputs.discard(item.path)
            run.again.add(item.path)

    def _agreed_digest(self, item: _Path) -> bytes:
        agreed = self._ledger.entries.get(item.path)
        return agreed.digest if agreed else b""

    async def _copy(self, items: list[_Path], run: _Pass, outward: bool) -> None:
        target, copier = (self._there, self._sender) if outward else (self._here, self._fetcher)
        folders: list[wire.AnyEdit] = []
        jobs, failures = [], []
        for item in items:
            stamp, replaces = (item.here, item.there) if outward else (item.there, item.here)
            if stamp == FOLDER:
                folders.append(wire.MakeFolder(item.path))
            elif stamp:
                jobs.append(Job(item.path, item.path, stamp, replaces, self._agreed_digest(item)))

        def done(job: Job, result: Copied | Outcome) -> None:
            if isinstance(result, Outcome):
                run.failed(job.source, result)
                failures.append(job)
            elif outward:
                self._ledger.entries[job.source] = Agreed(result.source, result.target, result.digest)
                self._outputs.discard(job.source)
            else:
                self._ledger.entries[job.source] = Agreed(result.target, result.source, result.digest)
                if job.replaces is None:
                    self._outputs.add(job.source)

        for edit, outcome in zip(folders, await target.edit(folders), strict=True):
            if not run.failed(edit.path, outcome):
                self._ledger.entries[edit.path] = Agreed(FOLDER, FOLDER)
        await copier.copy(jobs, done)
        for job in failures:
            await copier.discard(job)
