"""One channel's messages as a sequence of compressed pieces, and back.

A message is a 4-byte length, a header of that length, then its segments. The header holds how much was
dropped before the message and, for each segment, its length and two flags.
"""

from __future__ import annotations

import binascii
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence

from .calls import ProtocolError, decode, encode
from .journal import Part

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_MESSAGE = 512 * 2**20
MAX_PIECE = 256 * 1024
MAX_PARTS = 50_000
_MAX_HEADER = 2**20
_MAX_RUNS = 10_000
_WINDOW_LOG = 22
_LARGE = 2**_WINDOW_LOG // 2
"""A part this long is not compressed if a sample of it does not shrink. A shorter one may be a repeat."""
_SAMPLE = 2048
_PLAIN_FIRST = 3072
"""A channel's first bytes, up to this many, go uncompressed: a compressor costs a millisecond and a megabyte."""
_VIEW_FROM = 64 * 1024

_BASE64, _CONTINUES = 2, 1
_BASE64_RUN = re.compile(rb'[",]([A-Za-z0-9+/]{512,})')
_Header = tuple[int, list[int]]


def fits(parts: Sequence[Part]) -> bool:
    return len(parts) <= MAX_PARTS and sum(map(len, parts)) <= MAX_MESSAGE


def _segments(parts: Sequence[Part]) -> Iterator[tuple[Part, int]]:
    runs = 0
    for part in parts:
        done, flags = 0, 0
        if len(part) > 512 and part[:1] == b"{":
            for match in _BASE64_RUN.finditer(part):
                start, end = match.span(1)
                # Whole groups of four, without padding, always encode back to the same text.
                end -= (end - start) % 4
                # Hex, digits and repeated letters fit the alphabet, but compress better as they are.
                if runs < _MAX_RUNS and len(set(part[start : start + 512])) > 24:
                    yield part[done:start], flags
                    yield binascii.a2b_base64(part[start:end]), _BASE64 | _CONTINUES
                    done, flags, runs = end, _CONTINUES, runs + 1
        yield part[done:], flags


class Writer:
    def __init__(self) -> None:
        self.queued = 0
        self._queue: deque[tuple[Part, bool]] = deque()
        self._compressor: zstd.ZstdCompressor | None = None
        self._taken = 0

    def add(self, parts: Sequence[Part], dropped: int = 0) -> None:
        segments = list(_segments(parts))
        header = encode((dropped, [len(data) << 2 | flags for data, flags in segments]))
        for data in (len(header).to_bytes(4, "big") + header, *(data for data, _ in segments)):
            self._queue.append((data, len(data) >= _LARGE))
            self.queued += len(data)

    def take(self, limit: int) -> tuple[Part, bool, int]:
        """Return the next piece, whether it is compressed, and its plain size."""
        taken: list[Part] = []
        size, large = 0, False
        while self._queue and size < limit:
            data, large = self._queue.popleft()
            if len(data) > limit - size:
                view = memoryview(data)
                data = view[: limit - size]
                self._queue.appendleft((view[limit - size :], large))
            taken.append(data)
            size += len(data)
        self.queued -= size
        piece = taken[0] if len(taken) == 1 else b"".join(taken)
        self._taken += size
        if self._taken <= _PLAIN_FIRST:
            return piece, False, size
        if large and len(zstd.compress(piece[-_SAMPLE:], 1)) > 0.97 * _SAMPLE:
            return piece, False, size
        if self._compressor is None:
            parameter = zstd.CompressionParameter
            self._compressor = zstd.ZstdCompressor(
                options={parameter.compression_level: 3, parameter.window_log: _WINDOW_LOG}
            )
        return self._compressor.compress(piece, zstd.ZstdCompressor.FLUSH_BLOCK), True, size


class Reader:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._needed = 4
        self._decompressor: zstd.ZstdDecompressor | None = None

    def expand(self, piece: Part) -> bytes:
        if self._decompressor is None:
            options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _WINDOW_LOG}
            self._decompressor = zstd.ZstdDecompressor(options=options)
        try:
            plain: bytes = self._decompressor.decompress(piece, MAX_PIECE + 1)
        except (zstd.ZstdError, EOFError) as error:
            raise ProtocolError(f"a piece that does not decompress: {error}") from None
        return plain

    def feed(self, plain: Part) -> list[tuple[int, list[Part]]]:
        """Return the messages that `plain` completes, each with how much was dropped before it."""
        if len(plain) > MAX_PIECE:
            raise ProtocolError(f"a piece that holds more than {MAX_PIECE} bytes")
        self._buffer += plain
        if len(self._buffer) < self._needed:
            return []
        view = memoryview(self._buffer)
        messages = []
        while len(view) >= (needed := 4):
            body = 4 + int.from_bytes(view[:4], "big")
            if body > _MAX_HEADER:
                raise ProtocolError("an oversized message header")
            if len(view) < (needed := body):
                break
            header: _Header = decode(view[4:body], _Header)
            dropped, segments = header
            length = sum(segment >> 2 for segment in segments)
            if not segments or segments[0] & _CONTINUES or min(segments) < 0 or not 0 <= dropped < 2**60:
                raise ProtocolError("a message header that makes no sense")
            if length > MAX_MESSAGE:
                raise ProtocolError(f"a message of more than {MAX_MESSAGE} bytes")
            if len(view) < (needed := body + length):
                break
            messages.append((dropped, _assemble(view[body:needed], segments)))
            view = view[needed:]
        self._buffer = bytearray(view)
        self._needed = needed
        return messages


def _assemble(view: memoryview, segments: list[int]) -> list[Part]:
    groups: list[list[Part]] = []
    start = 0
    for segment in segments:
        end = start + (segment >> 2)
        data = binascii.b2a_base64(view[start:end], newline=False) if segment & _BASE64 else view[start:end]
        if segment & _CONTINUES:
            groups[-1].append(data)
        else:
            groups.append([data])
        start = end
    return [group[0] if len(group) == 1 and len(group[0]) >= _VIEW_FROM else b"".join(group) for group in groups]
