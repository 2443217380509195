"""A journal's blocks on disk."""

from __future__ import annotations

import tempfile
from typing import IO

from ...wire.calls import decode, encode
from ...wire.journal import Entry

_FILE = 16 * 2**20


class DiskSpill:
    """Keeps a journal's blocks in temporary files. Those have no names, so the system frees them however we end."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[IO[bytes], int, int]] = {}
        self._users: dict[IO[bytes], int] = {}
        self._file: IO[bytes] | None = None

    def save(self, key: int, entries: list[Entry]) -> bool:
        data = encode(entries)
        try:
            if self._file is None or self._file.seek(0, 2) >= _FILE:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            start = self._file.tell()
            if self._file.write(data) != len(data):
                return False
        except OSError:
            return False
        self._places[key] = (self._file, start, len(data))
        self._users[self._file] = self._users.get(self._file, 0) + 1
        return True

    def load(self, key: int) -> list[Entry]:
        file, start, size = self._places[key]
        file.seek(start)
        return decode(file.read(size), list[Entry])

    def discard(self, key: int) -> None:
        file = self._places.pop(key)[0]
        self._users[file] -= 1
        if not self._users[file]:
            del self._users[file]
            file.close()
            if file is self._file:
                self._file = None
