"""A snapshot as chunks in a folder: writing those that are not there yet, and reading or mapping them."""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ...errors import RayKernelsError
from ...units import format_size
from ...wire.checkpoints import CHUNK_SIZE, Index, size_of

_MAP_FIXED = 0x10


class Buffer(bytearray):
    """Memory that a snapshot was read into. The next snapshot must not take it for a user's `bytearray`."""

    __slots__ = ()


class _Mapped(mmap.mmap):
    """Memory that chunks are mapped into. The next snapshot must not take it for a file that the user mapped."""

    __slots__ = ()


class Writer:
    """Writes one checkpoint's chunks to `folder`, and at most `room` new bytes."""

    def __init__(self, folder: Path, room: int) -> None:
        self.folder = folder
        self.size = 0
        """The size of the whole snapshot, once it is finished."""
        self._room = room
        self._written = 0
        self._buffers: list[list[str]] = []
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)

    def add_buffers(self, buffers: Iterable[memoryview]) -> list[list[str]]:
        """Write the large buffers, and return the chunks of each."""
        self._buffers = [
            [self._put(buffer[start : start + CHUNK_SIZE]) for start in range(0, len(buffer), CHUNK_SIZE)]
            for buffer in buffers
        ]
        return self._buffers

    def finish(self, pickles: BinaryIO) -> str:
        """Write the rest of the snapshot, which is in the file `pickles`. Returns the name of the index."""
        pickles.seek(0)
        first = [self._put(data) for data in iter(lambda: pickles.read(CHUNK_SIZE), b"")]
        rest = [chunk for chunks in self._buffers for chunk in chunks]
        self.size = sum(map(size_of, [*first, *rest]))
        index = msgspec.json.encode(Index(first, list(dict.fromkeys(rest))))
        if len(index) > CHUNK_SIZE:
            raise RayKernelsError(f"The kernel has {len(self._buffers):,} large arrays, which is too many to save.")
        return self._put(index)

    def _put(self, data: bytes | memoryview) -> str:
        from ...checkpoints.chunks import name_of  # A kernel of release 0.1 may run where xxhash is not installed.

        name = name_of(data)
        path = self.folder / name
        if path.exists() and path.stat().st_size == len(data):
            return name
        self._written += len(data)
        if self._written > self._room:
            raise RayKernelsError(
                f"The node has room for only {format_size(self._room)} more of this namespace's checkpoints. Delete "
                "variables, or ask the operator for more disk or a larger checkpoints.quota."
            )
        descriptor, draft = tempfile.mkstemp(dir=self.folder, prefix=".draft-")
        with open(descriptor, "wb") as file:
            file.write(data)
        os.chmod(draft, 0o400)  # A kernel may map it, and would see any later write.
        os.replace(draft, path)
        return name


def load_buffer(folder: Path, chunks: Sequence[str]) -> Any:
    """Return writable memory with the chunks' bytes. A large one is mapped privately, so only what is used is read."""
    size = sum(map(size_of, chunks))
    if size < CHUNK_SIZE:
        return Buffer((folder / chunks[0]).read_bytes())
    memory = _Mapped(-1, size, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.restype = ctypes.c_ssize_t
    map_at.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    rights = mmap.PROT_READ | mmap.PROT_WRITE
    for number, chunk in enumerate(chunks):
        address = start + number * CHUNK_SIZE
        with open(folder / chunk, "rb") as file:
            if map_at(address, size_of(chunk), rights, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), 0) == -1:
                raise OSError(ctypes.get_errno(), f"The chunk {chunk} could not be mapped")
    return memory


def open_pickles(folder: Path, index: str) -> BinaryIO:
    """Open the part of a snapshot that is no large buffer, as one file."""
    chunks = msgspec.json.decode((folder / index).read_bytes(), type=Index).pickles
    return io.BufferedReader(_MemoryFile(load_buffer(folder, chunks)))


class _MemoryFile(io.RawIOBase):
    """Reads from memory. `io.BytesIO` would first copy all of it."""

    def __init__(self, memory: Any) -> None:
        self._view = memoryview(memory)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._view[self._position : self._position + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
