"""How much a sandbox has stored, measured from outside."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

MAX_DEPTH = 200
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_ENTRY = 512
"""The least bytes that a file counts as, so that millions of empty files reach the limit too."""
UNKNOWABLE = 2**50
"""The bytes that a folder counts as if it is nested too deep to measure."""


def used(*folders: Path) -> int:
    """Return the bytes that the folders take on disk. Links are not followed, and hard links count once."""
    linked: set[int] = set()
    return sum(_below(str(folder), None, linked, 0) for folder in folders)


def _below(name: str, parent: int | None, linked: set[int], depth: int) -> int:
    if depth > MAX_DEPTH:
        return UNKNOWABLE
    total = 0
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := _open(name, parent))
        for entry in os.listdir(folder):
            with contextlib.suppress(OSError):
                status = os.stat(entry, dir_fd=folder, follow_symlinks=False)
                total += _ENTRY if status.st_ino in linked else max(_ENTRY, status.st_blocks * 512)
                if stat.S_ISDIR(status.st_mode):
                    total += _below(entry, folder, linked, depth + 1)
                elif status.st_nlink > 1:
                    linked.add(status.st_ino)
    return total


def _open(name: str, parent: int | None) -> int:
    """Open a folder. If the sandbox has removed its owner's permissions to hide it, put them back first."""
    pinned = os.open(name, _DIRECTORY | os.O_PATH, dir_fd=parent)
    try:
        if (mode := os.fstat(pinned).st_mode) & 0o500 != 0o500:
            os.chmod(f"/proc/self/fd/{pinned}", stat.S_IMODE(mode) | 0o500)
        return os.open(".", _DIRECTORY, dir_fd=pinned)
    finally:
        os.close(pinned)
