"""A kernel's checkpoints on its node. They serve a crash at once, and the cluster's store is filled from them.

The kernel's process writes the chunks, so it can write anything in this folder. Nothing here follows a link, and
every chunk is checked as it is read. All of these methods block.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from .. import logs
from ..errors import RayKernelsError
from ..sync.folder import Folder, Inside
from ..wire.checkpoints import CHUNK_SIZE, Entry, Index, size_of
from . import chunks

FOLDER = ".checkpoints"
"""The folder in a namespace's scratch that holds one folder for each kernel and node."""
_ENTRIES = "entries-1.json"


class LocalCopy:
    def __init__(self, scratch: Path, kernel: str, node_id: str) -> None:
        self._scratch = Folder(scratch)
        self._name = f"{kernel}-{node_id[:8]}"  # Several nodes may have the same scratch.
        self.path = scratch / FOLDER / self._name

    @contextlib.contextmanager
    def _enter(self, *, create: bool = False) -> Iterator[Inside]:
        with self._scratch.enter(f"{FOLDER}/{self._name}", create) as inside:
            yield inside

    def _read(self, name: str) -> bytes | None:
        try:
            with self._enter() as inside, inside.open(name) as file:
                return file.read(min(os.fstat(file.fileno()).st_size, CHUNK_SIZE))
        except (OSError, RayKernelsError):
            return None

    def write(self, name: str, data: bytes) -> None:
        draft = f".supervisor-{uuid.uuid4().hex}"
        try:
            with self._enter(create=True) as inside:
                try:
                    with inside.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o400) as file:
                        file.write(data)
                    os.replace(draft, name, src_dir_fd=inside.fd, dst_dir_fd=inside.fd)
                finally:
                    inside.unlink(draft)
        except OSError as error:
            raise RayKernelsError(f"The node could not write to {self.path}: {error.strerror}.") from None

    def read(self, chunk: str) -> bytes | None:
        """Return a chunk if it is here and whole. A damaged one is deleted, or later checkpoints would rely on it."""
        data = self._read(chunk)
        if data is None or chunks.is_whole(chunk, data):
            return data
        with logs.ignoring(f"delete the damaged chunk {self.path / chunk}", OSError), self._enter() as inside:
            inside.unlink(chunk)
        return None

    def lacking(self, wanted: Iterable[str]) -> list[str]:
        """Return those of the chunks that are not here, or not whole."""
        buffer = memoryview(bytearray(CHUNK_SIZE))  # Reading into new memory each time would take twice as long.

        def is_here(chunk: str) -> bool:
            with contextlib.suppress(OSError), self._enter() as inside, inside.open(chunk) as file:
                if os.fstat(file.fileno()).st_size == size_of(chunk):
                    return chunks.is_whole(chunk, buffer[: file.readinto(buffer)])  # type: ignore[attr-defined]
            return False

        return [chunk for chunk in wanted if not is_here(chunk) and self.read(chunk) is None]

    def share_from(self, kernel: str, wanted: Iterable[str]) -> None:
        """Link to those of the chunks that another kernel has on this node, so that both map the same pages."""
        theirs = f"{FOLDER}/{kernel}-{self._name.rpartition('-')[2]}"
        with contextlib.suppress(OSError), self._scratch.enter(theirs) as source, self._enter(create=True) as inside:
            for chunk in wanted:
                with contextlib.suppress(OSError):
                    os.link(chunk, chunk, src_dir_fd=source.fd, dst_dir_fd=inside.fd, follow_symlinks=False)

    def index(self, name: str) -> Index | None:
        return chunks.read_index(name, self.read(name))

    def entries(self) -> list[Entry]:
        with logs.ignoring(f"read {self.path / _ENTRIES}", ValueError, RecursionError):
            return msgspec.json.decode(self._read(_ENTRIES) or b"[]", type=list[Entry])
        return []

    def note(self, entries: list[Entry]) -> None:
        """Store the list of checkpoints, for the actor that takes over after a crash."""
        self.write(_ENTRIES, msgspec.json.encode(entries))

    def collect(self, kept: Iterable[Entry]) -> None:
        """Delete all chunks but those of `kept`. The kernel must not be writing a checkpoint."""
        needed = {_ENTRIES}.union(*(chunks.names_in(entry.index, self.index(entry.index)) for entry in kept))
        with logs.ignoring(f"collect the chunks in {self.path}", OSError), self._enter() as inside:
            for name in set(inside.names()) - needed:
                if not name.startswith(".supervisor-"):
                    inside.unlink(name)

    def remove(self) -> None:
        self._remove(self._name)

    def remove_abandoned(self, seconds: float) -> None:
        """Delete the namespace's other folders that have not been written to for this long."""
        with contextlib.suppress(OSError), self._scratch.enter(FOLDER) as inside:
            for name in set(inside.names()) - {self._name}:
                if os.stat(name, dir_fd=inside.fd, follow_symlinks=False).st_mtime < time.time() - seconds:
                    self._remove(name)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError, RayKernelsError), self._scratch.enter(FOLDER) as inside:
            # The path leads through our own descriptor, so a link that the kernel makes cannot redirect it.
            parent = f"/proc/self/fd/{inside.fd}" if os.path.isdir("/proc/self/fd") else self.path.parent
            shutil.rmtree(os.path.join(parent, name), ignore_errors=True)
