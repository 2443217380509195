"""Making given paths alike in a folder and its mirror, by the steps that `rules.decide` chooses."""

from __future__ import annotations

import asyncio
import collections
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..wire import files as wire
from ..wire.files import FOLDER, Outcome, Stamp
from . import rules as sync
from .ledger import Agreed, Ledger
from .notices import Notices
from .rules import Limits, Step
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


@dataclass
class _Pass:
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

    def __init__(self, here: Side, there: Side, ledger: Ledger, tag: str, limits: Limits, notices: Notices) -> None:
        self.unwitnessed: set[str] = set()
        """Paths that changed in the mirror while no kernel of ours was there."""
        self.failed: set[str] = set()
        self._here, self._there, self._ledger, self._limits, self._notices = here, there, ledger, limits, notices
        self._sender, self._fetcher = Copier(here, there, tag), Copier(there, here, tag)
        self._outputs: set[str] = set()
        self._trashed_outputs: collections.deque[tuple[str, int]] = collections.deque()

    async def settle(self, paths: Iterable[str]) -> dict[str, str]:
        """Reconcile `paths`, and return the local files that are too large to send, with the reason."""
        run = _Pass(again=set(paths))
        self.failed -= run.again
        for _ in range(_ATTEMPTS):
            # Taken from the end, what is in a folder comes before the folder.
            queue, run.again = sorted(run.again), set()
            while queue:
                batch, queue[-_BATCH_PATHS:] = queue[-_BATCH_PATHS:][::-1], []
                async with self._ledger.held():
                    queue += reversed(await self._batch(batch, run))
        self.failed |= run.problems.keys() | run.again
        self._notices.failed(run.problems)
        self._notices.not_fetched(run.not_fetched, self._there.root)
        return run.not_sent

    async def _batch(self, paths: list[str], run: _Pass) -> list[str]:
        """Reconcile as many of `paths` as fit in one batch, and return the rest."""
        for path in paths:
            run.problems.pop(path, None)
        here, there = await asyncio.gather(self._here.look(paths), self._there.look(paths))
        items, room = [], _BATCH_BYTES
        for item in map(_Path, paths, here, there):
            items.append(item)
            if self._decide(item) in (Step.SEND, Step.FETCH, Step.COMPARE):
                room -= max(stamp.size for stamp in (item.here, item.there) if stamp)
                if room < 0:
                    break
        await self._compare([item for item in items if item.step is Step.COMPARE], run)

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
        await self._keep_both(steps[Step.KEEP_BOTH], run)
        await self._copy(steps[Step.SEND], run, outward=True)
        await self._copy(steps[Step.FETCH], run, outward=False)
        self.unwitnessed -= {item.path for item in items if item.path not in run.problems}
        return paths[len(items) :]

    def _decide(self, item: _Path, digests: tuple[bytes, bytes] | None = None) -> Step:
        item.step = sync.decide(
            self._ledger.entries.get(item.path),
            item.here,
            item.there,
            self._limits.file,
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
        here, there = item.here, item.there
        if here and there and here.kind == "file" and (here.size, here.modified) == (there.size, there.modified):
            return  # `cp` has brought it across
        if here and here.size > self._limits.file and not (there and there.modified > here.modified):
            run.not_sent[item.path] = self._notices.too_large(here.size)
        elif there and there.size > self._limits.file:
            run.not_fetched[item.path] = self._notices.too_large(there.size)
        elif here and there and here.kind != there.kind:
            where = "on the node" if there.kind == "other" else "here"
            run.problems[item.path] = f"{where} it is, or lies under, a link or something unreadable"
        elif there and there.kind != "other":
            run.not_fetched[item.path] = "a larger file here has its name"

    async def _remove_there(self, items: list[_Path], run: _Pass) -> None:
        outcomes = await self._there.edit([wire.Remove(item.path, item.there) for item in items if item.there])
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

    async def _keep_both(self, items: list[_Path], run: _Pass) -> None:
        renames = [wire.Rename(item.path, sync.beside(item.path, os.urandom(3).hex())) for item in items]
        for rename, outcome in zip(renames, await self._there.edit([*renames]), strict=True):
            if not run.failed(rename.path, outcome):
                self._ledger.entries.pop(rename.path, None)
                self._outputs.discard(rename.path)
                self._notices.conflict(rename.path, rename.target)
                run.again |= {rename.path, rename.target}

    async def _copy(self, items: list[_Path], run: _Pass, outward: bool) -> None:
        target, copier = (self._there, self._sender) if outward else (self._here, self._fetcher)
        folders: list[wire.AnyEdit] = []
        jobs, failures = [], []
        for item in items:
            stamp, replaces = (item.here, item.there) if outward else (item.there, item.here)
            if stamp == FOLDER:
                folders.append(wire.MakeFolder(item.path))
            elif stamp:
                jobs.append(Job(item.path, item.path, stamp, replaces))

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
