"""Notices that outlast this process. The next kernel for the same folder shows those that this one could not."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from .. import logs, paths
from .ledger import directory


class _Stored(msgspec.Struct):
    mirror: str = ""
    unfetched: str = ""
    """What to say of the files in `mirror`. A kernel that uses the same mirror fetches them instead."""
    notices: list[str] = []
    version: int = 1


class Reminders:
    """They are written ahead, since this process may be killed. A lock shows others that it still runs."""

    def __init__(self, folder: Path) -> None:
        self._prefix = f"reminders-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}-"
        self._name = f"{self._prefix}{os.urandom(8).hex()}.json"
        self._lock: FileLock | None = None
        self._stored = _Stored()

    def collect(self, mirror: str | None) -> list[str]:
        """Return what earlier kernels for this folder have left to say, and forget it."""
        texts = []
        for path in sorted(directory().glob(f"{self._prefix}*.json")):
            lock = FileLock(path.with_suffix(".lock"))
            with logs.ignoring(f"read {path}", Timeout, FileNotFoundError, msgspec.DecodeError):
                with lock.acquire(blocking=False):
                    stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
                    path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
                texts += stored.notices
                if stored.unfetched and stored.mirror != mirror:
                    texts.append(stored.unfetched)
        return texts

    def set_unfetched(self, mirror: str = "", text: str = "") -> None:
        self._stored.mirror, self._stored.unfetched = mirror, text
        self._write()

    def close(self, notices: list[str]) -> None:
        """Add the `notices` that were never shown, and leave it all to the next kernel."""
        self._stored.notices += notices
        self._write()
        if self._lock:
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock = None
        self._stored = _Stored()

    def _write(self) -> None:
        with logs.ignoring("keep notices for the next kernel", OSError):
            path = directory() / self._name
            if not (self._stored.unfetched or self._stored.notices):
                return path.unlink(missing_ok=True)
            if self._lock is None:
                self._lock = FileLock(path.with_suffix(".lock"), thread_local=False)
                self._lock.acquire()
            paths.write_private(path, msgspec.json.encode(self._stored))
