"""Cutting a file into chunks by its content, so that two versions of it share most of their chunks.

A chunk ends after a run of bytes whose parities spell a fixed pattern. An insertion therefore moves only the cuts
near it. `bytes.translate` and `bytes.find` do the search, which a rolling hash in Python would do 100 times slower.
Both ends must cut alike to find anything in common, but a copy is correct even if they do not.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ..wire.files import PIECE, Chunk

_SHORTEST, _STEP, _LONGEST = 2**16, 2**15, 2**19
_PARITY = bytes(byte.bit_count() % 2 for byte in range(256))
_PATTERN = bytes(map(int, "110100100011101"))
_PAGE = 256 * 2**20
"""How much of a file one call cuts."""
LONGEST_REUSE = 32 * 2**20


class Span(NamedTuple):
    """Part of a new file. `found` is where the old file has the same bytes, or None if they must be sent."""

    offset: int
    length: int
    found: int | None


def cut(file: BinaryIO, offset: int) -> list[Chunk]:
    """Return the next page of chunks, from `offset`. At the end of the file it is empty."""
    chunks: list[Chunk] = []
    file.seek(offset)
    data, done = b"", 0
    while done < _PAGE and (data := data + file.read(_LONGEST - len(data))):
        length = _first_cut(data)
        chunks.append(Chunk(length, hashlib.sha256(memoryview(data)[:length]).digest()[:12]))
        data = data[length:]
        done += length
    return chunks


def _first_cut(data: bytes) -> int:
    for start in range(_SHORTEST, len(data), _STEP):
        at = data[start : start + _STEP + len(_PATTERN)].translate(_PARITY).find(_PATTERN)
        if at >= 0:
            return start + at
    return len(data)


def plan(new: list[Chunk], old: list[Chunk], start: int, end: int) -> Iterator[Span]:
    """Yield the spans that make up the new file from `start` to `end`. Each fits one call."""
    for run in _runs(new, old, end):
        step = PIECE if run.found is None else LONGEST_REUSE
        stop = min(run.offset + run.length, end)
        for offset in range(max(run.offset, start), stop, step):
            found = None if run.found is None else run.found + offset - run.offset
            yield Span(offset, min(step, stop - offset), found)


def _runs(new: list[Chunk], old: list[Chunk], end: int) -> list[Span]:
    """Return the longest spans that are either all new, or lie in one piece in the old file."""
    by_offset: dict[int, Chunk] = {}
    offset = 0
    for chunk in old:
        by_offset[offset] = chunk
        offset += chunk.length
    places = {chunk: offset for offset, chunk in by_offset.items()}
    runs = [Span(0, 0, None)]
    for chunk in new:
        last = runs[-1]
        continues = chunk not in places if last.found is None else by_offset.get(last.found + last.length) == chunk
        if continues:
            runs[-1] = last._replace(length=last.length + chunk.length)
        else:
            runs.append(Span(last.offset + last.length, chunk.length, places.get(chunk)))
    covered = runs[-1].offset + runs[-1].length
    return [*runs, Span(covered, end - covered, None)]
