"""Messages that were sent, or are still to be, kept until every reader has them.

A message is numbered by its position: the total size of all those before it. So one number is a reader's
cursor, and the distance between two says how much was dropped.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

Part = bytes | memoryview
BLOCK = 256 * 1024
KEPT_MESSAGE = 64 * 1024
KEPT_TOTAL = 4 * 2**20


def size_of(parts: Sequence[Part]) -> int:
    return sum(map(len, parts)) + len(parts)


class Entry(Struct, array_like=True, gc=False):
    start: int
    end: int
    parts: list[bytes]
    bulk: bool = False
    """Whether this is output that may wait for a batch, and that is dropped first."""
    after: int = 0
    """The position up to which iopub must have been sent before this message may be."""


class Spill(Protocol):
    """Stores the blocks of a journal that do not fit in its memory."""

    def save(self, key: int, entries: list[Entry]) -> bool: ...
    def load(self, key: int) -> list[Entry]: ...
    def discard(self, key: int) -> None: ...


@dataclass
class _Block:
    start: int
    end: int
    size: int = 0
    entries: list[Entry] = field(default_factory=list)
    spilled: bool = False
    thinned: bool = False


class Journal:
    """One channel's messages, in order. A journal that has no `spill` never drops one.

    With a `spill`, the oldest unread messages stay in memory and later ones go to disk. When the disk's limit is
    reached, the oldest messages on disk are dropped, except the small ones that end cells. So a reader that returns
    late gets the start and the end of the output.
    """

    def __init__(self, spill: Spill | None = None, memory: int = 0, disk: int = 0, start: int = 0) -> None:
        self.end = start
        self.urgent_end = start
        """The position at which the last message that is not `bulk` ends."""
        self.in_memory = self.on_disk = self._kept = 0
        self._spill = spill
        self._memory_cap = memory
        self._disk_cap = disk
        self._blocks: list[_Block] = []

    def append(self, parts: Sequence[Part], *, bulk: bool = False, after: int = 0) -> None:
        self.add(Entry(self.end, self.end + size_of(parts), parts, bulk, after))  # type: ignore[arg-type]

    def add(self, entry: Entry) -> None:
        if not self._blocks or self._blocks[-1].size >= BLOCK:
            self._seal()
            self._blocks.append(_Block(entry.start, entry.start))
        block = self._blocks[-1]
        size = entry.end - entry.start
        block.entries.append(entry)
        block.size += size
        self.in_memory += size
        self.end = block.end = entry.end
        if not entry.bulk:
            self.urgent_end = entry.end

    def read(self, position: int) -> list[Entry]:
        """Return some of the entries from `position` on. The list is empty only at the journal's end."""
        for index in range(bisect.bisect_right(self._blocks, position, key=lambda b: b.end), len(self._blocks)):
            entries = self._entries(self._blocks[index])
            if found := entries[bisect.bisect_left(entries, position, key=lambda entry: entry.start) :]:
                return found
        return []

    def blocks(self) -> Iterator[list[Entry]]:
        return map(self._entries, self._blocks)

    def trim(self, position: int) -> None:
        """Free the blocks before `position`, which every reader has received."""
        count = bisect.bisect_right(self._blocks, position, key=lambda block: block.end)
        for block in self._blocks[:count]:
            self._release(block)
        del self._blocks[:count]

    def _seal(self) -> None:
        if not self._spill or not self._blocks:
            return
        block = self._blocks[-1]
        # The cap is checked without this block, so that one large message is not copied through the disk.
        if self.in_memory - block.size < self._memory_cap:
            return
        while self.on_disk and self.on_disk + block.size > self._disk_cap:
            self._thin(next(old for old in self._blocks if old.spilled))
        if block.size <= self._disk_cap and self._spill.save(block.start, block.entries):
            self.in_memory -= block.size
            self.on_disk += block.size
            block.entries, block.spilled = [], True
        else:
            self._thin(block)

    def _thin(self, block: _Block) -> None:
        kept = [e for e in self._entries(block) if not e.bulk and e.end - e.start <= KEPT_MESSAGE]
        self._release(block)
        block.entries, block.spilled, block.thinned = kept, False, True
        block.size = sum(entry.end - entry.start for entry in kept)
        self._kept += block.size
        if not kept:
            self._blocks.remove(block)
        while self._kept > KEPT_TOTAL:
            oldest = next(old for old in self._blocks if old.thinned)
            self._release(oldest)
            self._blocks.remove(oldest)

    def _entries(self, block: _Block) -> list[Entry]:
        return self._spill.load(block.start) if block.spilled and self._spill else block.entries

    def _release(self, block: _Block) -> None:
        if block.spilled and self._spill:
            self._spill.discard(block.start)
            self.on_disk -= block.size
        elif block.thinned:
            self._kept -= block.size
        else:
            self.in_memory -= block.size
