"""The folders in a namespace's scratch that hold built environments, and how unused ones expire.

Each has a file called `in-use`. A process that needs the folder holds a shared lock on that file until it exits.
"""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from .. import logs
from ..errors import RayKernelsError
from ..sync.folder import Folder, Inside

log = logging.getLogger(__name__)

ENTRIES = ".packages/built"
KEEP = 14 * 86400
"""An entry that nothing has used for this many seconds is removed."""
LOOK_EVERY = 3600
_IN_USE = "in-use"


def hold(scratch: Path, name: str) -> Path:
    """Return the entry's folder, made if need be. It does not expire while this process, or what it execs, lives."""
    entry = scratch / ENTRIES / name
    while True:
        entry.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(entry / _IN_USE, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if (entry / _IN_USE).exists() and os.path.samestat(os.fstat(descriptor), (entry / _IN_USE).stat()):
            os.utime(descriptor)
            os.set_inheritable(descriptor, True)
            return entry
        os.close(descriptor)  # it expired while we waited for the lock


def fill_once(entry: Path, fill: Callable[[Path], None], on_wait: Callable[[], object]) -> Path:
    """Return the entry's prefix, which `fill` makes. Of the processes that ask at once, one fills and others wait."""
    prefix = entry / "prefix"
    if not is_filled(entry):
        with (entry / "filling").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_filled(entry):
                shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted build left
                fill(prefix)
                (entry / "filled").touch()
    return prefix


def is_filled(entry: Path) -> bool:
    return (entry / "filled").exists()


def expire(scratch_root: Path) -> None:
    """Remove the unused entries of every namespace on this node, unless that was done within the hour.

    This runs outside the sandboxes that made the entries, so it follows no link in them.
    """
    expired = scratch_root / ".expired"
    if expired.exists() and time.time() < expired.stat().st_mtime + LOOK_EVERY:
        return
    expired.mkdir(mode=0o700, exist_ok=True)
    expired.touch()
    for scratch in [*scratch_root.glob("[!.]*"), *scratch_root.glob(".sandboxed/*")]:
        if os.path.lexists(scratch / ENTRIES):
            ignoring = logs.ignoring(f"expire the packages in {scratch}", OSError, RayKernelsError)
            with ignoring, Folder(scratch, ENTRIES).enter() as entries:
                for name in entries.names():
                    with logs.ignoring(f"expire {name} in {scratch}", OSError):
                        _move_if_unused(entries, name, expired)
    for folder in expired.iterdir():
        shutil.rmtree(folder, ignore_errors=True)


def _move_if_unused(entries: Inside, name: str, expired: Path) -> None:
    entry = entries.child(name, create=False)
    try:
        with entry.open(_IN_USE, os.O_RDWR) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return os.utime(file.fileno())
            if time.time() > os.fstat(file.fileno()).st_mtime + KEEP:
                log.info("Removing the environment %s, which has not been used for %d days", name, KEEP // 86400)
                os.rename(name, tempfile.mkdtemp(dir=expired), src_dir_fd=entries.fd)
    finally:
        entry.close()
