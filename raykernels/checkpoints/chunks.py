"""Naming and checking chunks. The hash is fast and not cryptographic, since no two kernels share a chunk."""

from __future__ import annotations

import msgspec
import xxhash

from ..wire.checkpoints import Index, size_of


def name_of(data: bytes | memoryview) -> str:
    return f"{xxhash.xxh3_128_hexdigest(data)}-{len(data)}"


def is_whole(name: str, data: bytes | memoryview | None) -> bool:
    return data is not None and len(data) == size_of(name) and name_of(data) == name


def read_index(name: str, data: bytes | None) -> Index | None:
    """Return the index in the chunk called `name`, or None if that is missing, damaged or no index."""
    try:
        return msgspec.json.decode(data, type=Index) if data and is_whole(name, data) else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def names_in(name: str, index: Index | None) -> set[str]:
    """Return all chunks of the checkpoint whose index is called `name`, as far as they are known."""
    return {name, *index.pickles, *index.buffers} if index else {name}
