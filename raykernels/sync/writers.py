"""Finding out whether any process has a file open, or mapped, for writing.

A file that is replaced or removed under its writer takes all later writes with it, so the mirror asks first.
Linux grants a read lease only on a file that nobody can write to, and holds up new writers while it lasts.
Where there are no leases, as on macOS and NFS, the processes' open files are listed. Windows itself refuses to
replace a file that is open.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .filesystems import is_remote


class BeingWritten(Exception):
    """A process has the file open for writing."""


class Lease:
    """A read lease on an open file. It ends when the file is closed."""

    def __init__(self, fd: int) -> None:
        import fcntl

        self._fd = fd
        # A writer that arrives sends this process a signal. The usual one, SIGIO, would end it.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)

    def broken(self) -> bool:
        """Return whether a writer is waiting to open the file."""
        import fcntl

        return fcntl.fcntl(self._fd, fcntl.F_GETLEASE) != fcntl.F_RDLCK


class Writers:
    """It lists the processes at most once, so each batch of files needs a new one."""

    def exclude(self, fd: int) -> Lease | None:
        """Raise `BeingWritten` if the file has a writer. Else return a lease that keeps writers out, if one is had."""
        if sys.platform == "linux":
            try:
                return Lease(fd)
            except OSError as error:
                # A network filesystem refuses in the same words when its server has not delegated the file.
                if isinstance(error, BlockingIOError) and not is_remote(Path(f"/proc/self/fd/{fd}")):
                    raise BeingWritten from None
        if sys.platform != "win32":
            status = os.fstat(fd)
            for path, sure in self._open_files.get((status.st_dev, status.st_ino), ()):
                if sure or _lsof_shows_a_writer(path):
                    raise BeingWritten
        return None

    @functools.cached_property
    def _open_files(self) -> dict[tuple[int, int], set[tuple[str, bool]]]:
        found: dict[tuple[int, int], set[tuple[str, bool]]] = {}
        for path, sure in set(_possibly_written()):
            with contextlib.suppress(OSError):  # it has been deleted
                status = os.stat(path)
                found.setdefault((status.st_dev, status.st_ino), set()).add((path, sure))
        return found


def _possibly_written() -> Iterator[tuple[str, bool]]:
    """Yield the paths that processes may write to, each with whether that is certain. Only Linux gives the mode."""
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):  # it has ended, or is another user's
            for file in process.open_files():
                if getattr(file, "mode", None) != "r":
                    yield file.path, hasattr(file, "mode")
            for line in Path(f"/proc/{process.pid}/maps").read_bytes().splitlines():
                if b" rw-s " in line:
                    yield os.fsdecode(line.split(maxsplit=5)[-1]), True


def _lsof_shows_a_writer(path: str) -> bool:
    listed = subprocess.run(["lsof", "-w", "-F", "a", "--", path], capture_output=True, text=True)
    return bool({"aw", "au"} & set(listed.stdout.splitlines()))
