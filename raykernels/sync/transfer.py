"""Copying files between the user's machine and a node. The same code serves both directions."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import hashlib
import logging
import posixpath
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from .. import logs
from ..errors import ClusterUnreachable, InvalidRequest
from ..net.rpc import Remote
from ..net.tasks import limited
from ..units import format_duration
from ..wire import files as wire
from ..wire.calls import Op, R
from ..wire.files import PIECE, STALE, Chunk, Outcome, Stamp
from . import chunks
from .chunks import Span
from .folder import Folder
from .operations import perform
from .rules import OURS

T = TypeVar("T")
WINDOW = 8
"""Pieces in flight, so that a distant node is not waited for after each."""
_NAMES = 500


def on_a_newer_node(doing: str) -> contextlib.AbstractContextManager[None]:
    """Carry on if the node runs release 0.1, which refuses the calls that it does not know."""
    return logs.ignoring(doing, InvalidRequest, level=logging.DEBUG)


class Here:
    """A local folder, answering the calls that the node answers for one of its own."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._editing = asyncio.Lock()

    async def call(self, op: Any) -> Any:
        async with self._editing if isinstance(op, wire.FilesEdit) else contextlib.nullcontext():
            return await asyncio.to_thread(perform, self._folder, op)


class Side:
    """A folder on either machine. It splits long requests into calls that fit the link."""

    def __init__(self, remote: Remote, root: str = "", timeout: float | None = None) -> None:
        self.remote, self.root, self._timeout = remote, root, timeout
        self.answered = 0.0
        """The time of this side's last answer."""

    async def call(self, op: Op[R]) -> R:
        try:
            answer = await limited(self._timeout, self.remote.call(op))
        except asyncio.TimeoutError:
            raise ClusterUnreachable(f"The node did not answer in {format_duration(self._timeout or 0)}.") from None
        self.answered = time.monotonic()
        return answer

    async def look(self, paths: list[str]) -> list[Stamp | None]:
        return await self._in_groups(wire.FilesLook, paths, lambda path: len(path.encode()))

    async def digest(self, lengths: list[tuple[str, int]]) -> list[Outcome]:
        return await self._in_groups(wire.FilesDigest, lengths, lambda each: len(each[0].encode()))

    async def edit(self, edits: list[wire.AnyEdit]) -> list[Outcome]:
        return await self._in_groups(wire.FilesEdit, edits, lambda edit: 2 * len(edit.path.encode()))

    async def writers(self, paths: list[str]) -> list[bool]:
        with on_a_newer_node("ask which files are open"):
            return await self._in_groups(wire.FilesWriters, paths, lambda path: len(path.encode()))
        return [False] * len(paths)

    async def chunks(self, path: str, size: int) -> list[Chunk]:
        """Return the chunks that cover the first `size` bytes of a file, or fewer if it cannot be cut."""
        found: list[Chunk] = []
        offset = 0
        with on_a_newer_node("compare the parts of a file"):
            while offset < size and (page := await self.call(wire.FilesChunks(self.root, path, offset))):
                found += page
                offset += sum(max(chunk.length, 1) for chunk in page)
        return found

    async def acknowledge(self, stamps: dict[str, Stamp]) -> None:
        with on_a_newer_node("say which files have arrived"):
            for group in _groups(stamps, lambda path: len(path.encode()) + 40):
                await self.call(wire.FilesAgreed({path: stamps[path] for path in group}))

    async def _in_groups(self, op: Callable[..., Any], items: list[T], size: Callable[[T], int]) -> list[Any]:
        return [answer for group in _groups(items, size) for answer in await self.call(op(self.root, group))]


class Job(NamedTuple):
    """One file to copy: its path and stamp, the path of the copy, and the stamp of what the copy replaces."""

    source: str
    target: str
    stamp: Stamp
    replaces: Stamp | None
    digest: bytes = b""
    """If given, the file that is replaced must have this content."""


class Copied(NamedTuple):
    """The two files as they were when both had this digest."""

    source: Stamp
    target: Stamp
    digest: bytes


class Copier:
    """Copies files in one direction. A large file is written to a draft beside its target, and then renamed.
    The parts that its old version already has are taken from there, and do not cross the link.

    `tag` keeps the drafts of this copier apart from those of others that write to the same place.
    """

    def __init__(self, source: Side, target: Side, tag: str, progress: Callable[[int], None] | None = None) -> None:
        self._source, self._target, self._tag = source, target, tag
        self._progress = progress or (lambda size: None)

    async def copy(self, jobs: list[Job], done: Callable[[Job, Copied | Outcome], None]) -> None:
        small = _groups([job for job in jobs if job.stamp.size <= PIECE], _size)
        await _overlapped(self._copy_small(group, done) for group in small)
        for job in jobs:
            if job.stamp.size > PIECE:
                done(job, await self._copy_large(job))

    async def discard(self, job: Job) -> None:
        """Remove what a failed copy left to resume from."""
        if job.stamp.size > PIECE and (stamp := (await self._target.look([draft := self._draft(job)]))[0]):
            await self._target.edit([wire.Remove(draft, stamp)])

    async def _copy_small(self, jobs: list[Job], done: Callable[[Job, Copied | Outcome], None]) -> None:
        growth = PIECE // 2 // len(jobs)  # a log may be longer by now
        ranges = [(job.source, 0, job.stamp.size + growth) for job in jobs]
        writes: list[tuple[Job, wire.Write]] = []
        for job, read in zip(jobs, await self._source.call(wire.FilesRead(self._source.root, ranges)), strict=True):
            if read.stamp and len(read.data) >= read.stamp.size:
                writes.append((job, wire.Write(job.target, job.replaces, read.stamp, read.data, job.digest)))
            else:
                done(job, read if read.problem else STALE)
        for (job, write), outcome in zip(writes, await self._target.edit([w for _, w in writes]), strict=True):
            self._progress(job.stamp.size)
            digest = hashlib.sha256(write.data).digest()
            done(job, Copied(write.source, outcome.stamp, digest) if outcome.stamp else outcome)

    async def _copy_large(self, job: Job) -> Copied | Outcome:
        draft, size, start = self._draft(job), job.stamp.size, 0
        if (found := (await self._target.look([draft]))[0]) and 0 < found.size <= size:
            had, has = await self._digests(job, found.size)
            start = found.size if has.stamp and had.data == has.data else 0
        self._progress(start)
        if failure := await self._stream(job, await self._spans(job, start)):
            return failure
        # Comparing afterwards also shows whether the source was rewritten on the way.
        source, copy = await self._digests(job, size)
        if not (source.stamp and copy.stamp and copy.stamp.size == size and source.data == copy.data):
            return source if source.problem else copy if copy.problem else STALE
        finish = wire.Finish(job.target, job.replaces, job.stamp, posixpath.basename(draft), copy.stamp, job.digest)
        [outcome] = await self._target.edit([finish])
        return Copied(job.stamp, outcome.stamp, copy.data) if outcome.stamp else outcome

    async def _spans(self, job: Job, start: int) -> Iterator[Span]:
        new: list[Chunk] = []
        old: list[Chunk] = []
        if job.replaces and job.replaces.size > PIECE // 2:
            new, old = await asyncio.gather(
                self._source.chunks(job.source, job.stamp.size), self._target.chunks(job.target, job.replaces.size)
            )
        return chunks.plan(new, old, start, job.stamp.size)

    async def _stream(self, job: Job, spans: Iterable[Span]) -> Outcome | None:
        """Write the draft, and return the first failure if there is one."""
        failures: list[Outcome] = []
        draft, mode = self._draft(job), job.stamp.mode

        async def piece(span: Span, previous: asyncio.Event, sent: asyncio.Event) -> None:
            edit: wire.AnyEdit
            if span.found is None:
                ranges = [(job.source, span.offset, span.length)]
                [read] = await self._source.call(wire.FilesRead(self._source.root, ranges))
                edit = wire.Extend(draft, span.offset, read.data, mode)
                if len(read.data) < span.length:
                    failures.append(read if read.problem else STALE)
            else:
                edit = wire.Reuse(draft, span.offset, posixpath.basename(job.target), span.found, span.length, mode)
            await previous.wait()  # a draft has no gaps, so that its size says where to resume
            sent.set()
            if not failures:
                [written] = await self._target.edit([edit])
                if written.problem:
                    failures.append(written)
                else:
                    self._progress(span.length)

        def pieces() -> Iterator[Awaitable[None]]:
            previous = asyncio.Event()
            previous.set()
            for span in spans:
                if failures:
                    return
                yield piece(span, previous, previous := asyncio.Event())

        await _overlapped(pieces())
        return failures[0] if failures else None

    async def _digests(self, job: Job, length: int) -> tuple[Outcome, Outcome]:
        [source], [copy] = await asyncio.gather(
            self._source.digest([(job.source, length)]), self._target.digest([(self._draft(job), length)])
        )
        return source, copy

    def _draft(self, job: Job) -> str:
        folder, name = posixpath.split(job.target)
        return posixpath.join(folder, f"{OURS}-{hashlib.sha256(f'{self._tag}/{name}'.encode()).hexdigest()[:16]}.part")


def _size(job: Job) -> int:
    return job.stamp.size + len(job.target.encode()) + 100


def _groups(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    group: list[T] = []
    room = PIECE
    for item in items:
        if group and (size(item) > room or len(group) == _NAMES):
            yield group
            group, room = [], PIECE
        group.append(item)
        room -= size(item)
    if group:
        yield group


async def _overlapped(work: Iterable[Awaitable[None]]) -> None:
    running: collections.deque[asyncio.Future[None]] = collections.deque()
    try:
        for each in work:
            running.append(asyncio.ensure_future(each))
            if len(running) == WINDOW:
                await running.popleft()
        while running:
            await running.popleft()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
