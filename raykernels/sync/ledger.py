"""What a folder and one mirror of it last agreed on. Kernels that share the mirror share this, under a lock."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from .. import paths
from ..wire.files import MIRRORS, Stamp

VERSION = 1


class Agreed(msgspec.Struct, frozen=True, array_like=True, gc=False):
    here: Stamp
    there: Stamp
    digest: bytes = b""


class _Stored(msgspec.Struct):
    version: int
    entries: dict[str, Agreed]
    named: tuple[str, ...] = ()


def directory() -> Path:
    return paths.private_dir(paths.home() / "files")


def place_of(folder: Path) -> str:
    """Where a folder's mirror lies in scratch: the same on every node, and not that of another machine's folder."""
    name = directory() / "id"
    if not name.exists():
        with FileLock(name.with_suffix(".lock")):
            if not name.exists():
                paths.write_private(name, os.urandom(16).hex().encode())
    key = hashlib.sha256(name.read_bytes() + os.fsencode(folder)).hexdigest()[:12]
    return f"{MIRRORS}/{key}/{folder.name or 'root'}"


class Ledger:
    """The stamps that each path had on both sides when they last agreed.

    Losing the ledger loses no file: those that differ are then kept as if both sides had changed them.
    """

    def __init__(self, folder: Path, mirror: str) -> None:
        self.entries: dict[str, Agreed] = {}
        self.named: tuple[str, ...] = ()
        """The paths that cells have named. Later kernels keep them in sync too, so that none reads an old copy."""
        self.moved = 0.0
        """When another kernel, holding the lock, was last seen to get something done."""
        self._path = directory() / hashlib.sha256(mirror.encode() + os.fsencode(folder)).hexdigest()[:32]
        self._lock = FileLock(self._path.with_suffix(".lock"), thread_local=False)
        self._turn = asyncio.Lock()
        self._loaded: object = None

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        async with self._turn:
            await self._acquire()
            try:
                if (stored := self._stored()) != self._loaded:
                    loaded = await asyncio.to_thread(self._load)
                    self.entries, self.named = loaded.entries, loaded.named
                    self._loaded = stored
                before = _Stored(VERSION, dict(self.entries), self.named)
                try:
                    yield
                finally:
                    # Not in a thread: it must happen before the lock goes, also when this is cancelled.
                    if (after := _Stored(VERSION, self.entries, self.named)) != before:
                        paths.write_private(self._path, msgspec.msgpack.encode(after))
                        self._loaded = self._stored()
            finally:
                self._lock.release()

    async def _acquire(self) -> None:
        seen = self._stored()
        while True:
            with contextlib.suppress(Timeout):
                self._lock.acquire(blocking=False)
                return
            await asyncio.sleep(0.02)
            if seen != (seen := self._stored()):
                self.moved = time.monotonic()

    def _stored(self) -> object:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _load(self) -> _Stored:
        try:
            stored = msgspec.msgpack.decode(self._path.read_bytes(), type=_Stored)
        except (FileNotFoundError, msgspec.DecodeError):
            return _Stored(VERSION, {})
        return stored if stored.version == VERSION else _Stored(VERSION, {})
