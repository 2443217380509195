"""Reading and writing within one folder, never through `..` or a link. Both ends of the link use it.

Every path is walked a descriptor at a time, so a link that appears halfway cannot redirect it. Windows has no
such descriptors; there each step is checked by name.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..errors import RayKernelsError
from ..wire.files import FOLDER, OTHER, Stamp
from . import names

BY_DESCRIPTOR = os.open in os.supports_dir_fd
_SAFELY = sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_JUNCTION = 0xA0000003


def split(path: str) -> list[str]:
    parts = path.split("/") if path else []
    if any(part in ("", ".", "..") for part in parts) or "\0" in path:
        raise OSError(errno.EINVAL, "not a plain path within the folder")
    if sys.platform == "win32":
        names.check_for_windows(parts)
    return parts


def printable(name: str) -> str:
    """A name as it can be sent. Only one that is not UTF-8 changes."""
    return name if name.isascii() else name.encode(errors="replace").decode()


def stamp_of(status: os.stat_result) -> Stamp:
    if stat.S_ISREG(status.st_mode) and sys.platform == "win32":
        # Here stat and fstat disagree: on the meaning of ctime, and on whether a name makes a file executable.
        changed = max(getattr(status, "st_birthtime_ns", status.st_ctime_ns), status.st_mtime_ns)
        return Stamp("file", status.st_size, status.st_mtime_ns, changed, status.st_mode & 0o644)
    if stat.S_ISREG(status.st_mode):
        return Stamp("file", status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode & 0o777)
    return FOLDER if stat.S_ISDIR(status.st_mode) and getattr(status, "st_reparse_tag", 0) != _JUNCTION else OTHER


def file_time_now() -> int:
    """Return a time that no file written from now on is stamped before. The filesystem's clock may lag by 20 ms."""
    return time.time_ns() - 20 * 10**6


def identity(path: str | os.PathLike[str]) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino % 2**63, status.st_ctime_ns


class Inside(NamedTuple):
    """An open directory: its descriptor, or failing that its path."""

    fd: int | None
    path: str = ""

    def at(self, name: str) -> str:
        return name if self.fd is not None else os.path.join(self.path, name)

    def names(self) -> list[str]:
        return os.listdir(self.path if self.fd is None else self.fd)

    def look(self, name: str) -> Stamp | None:
        try:
            return stamp_of(os.stat(self.at(name), dir_fd=self.fd, follow_symlinks=False))
        except FileNotFoundError:
            return None

    def check_spelling(self, name: str) -> None:
        """Raise `UnusableName` if this disk takes `name` for an entry that is spelt in another case."""
        names.check_spelling(self.at(name), self.fd)

    def open(self, name: str, flags: int = os.O_RDONLY, mode: int = 0o600) -> BinaryIO:
        if self.look(name) in (FOLDER, OTHER):
            raise OSError(errno.ELOOP, "not a plain file")
        fd = os.open(self.at(name), flags | _SAFELY, mode, dir_fd=self.fd)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.ELOOP, "not a plain file")
        return open(fd, "r+b") if flags & os.O_RDWR else open(fd, "rb")

    def child(self, name: str, create: bool) -> Inside:
        self.check_spelling(name)
        if (found := self.look(name)) is None and create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.at(name), dir_fd=self.fd)
            found = self.look(name)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if found.kind == "file":
            raise NotADirectoryError(errno.ENOTDIR, f"{name!r} is a file, not a folder")
        if found.kind == "other":
            raise OSError(errno.ELOOP, f"{name!r} is a link, and links are not followed")
        if self.fd is None:
            return Inside(None, self.at(name))
        return Inside(os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.fd))

    def unlink(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.at(name), dir_fd=self.fd)

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)


class Folder:
    """The folder at `within` under `base`. Only `base` is trusted to be where it says."""

    def __init__(self, base: Path, within: str = "") -> None:
        self._base, self._within = base, within
        self.path = base / within

    def make(self) -> None:
        self._base.mkdir(mode=0o700, parents=True, exist_ok=True)
        with Folder(self._base).enter(self._within, create=True):
            pass

    @contextlib.contextmanager
    def enter(self, path: str = "", create: bool = False) -> Iterator[Inside]:
        parts = split(path)
        inside = Inside(None, str(self._base))
        try:
            try:
                if BY_DESCRIPTOR:
                    inside = Inside(os.open(self._base, os.O_RDONLY | os.O_DIRECTORY))
                else:
                    os.stat(self._base)
                for part in split(self._within):
                    with contextlib.closing(inside) as outer:
                        inside = Inside(None)
                        inside = outer.child(part, False)
            except OSError as error:
                # Not an OSError: a folder that has gone must never read as one whose files were all deleted.
                raise RayKernelsError(f"Cannot open the folder {self.path}: {error.strerror}.") from None
            for part in parts:
                with contextlib.closing(inside) as outer:
                    inside = Inside(None)
                    inside = outer.child(part, create)
            yield inside
        finally:
            inside.close()

    @contextlib.contextmanager
    def beside(self, path: str, create: bool = False) -> Iterator[tuple[Inside, str]]:
        *folders, name = split(path) or ["."]
        with self.enter("/".join(folders), create) as inside:
            yield inside, name

    def look(self, path: str) -> Stamp | None:
        try:
            with self.beside(path) as (inside, name):
                inside.check_spelling(name)
                return inside.look(name)
        except (FileNotFoundError, NotADirectoryError, names.UnusableName):
            return None
        except OSError:
            return OTHER
