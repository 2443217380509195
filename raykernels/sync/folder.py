"""Reading and writing within one folder, never through `..` or a link. Both ends of the link use it.

Every path is walked a descriptor at a time, so a link that appears halfway cannot redirect it. Windows has no
such descriptors; there each step is checked by name.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..errors import InvalidRequest, RayKernelsError
from ..wire import files as wire
from ..wire.files import FOLDER, OTHER, PIECE, STALE, Outcome, Stamp
from .rules import OURS

BY_DESCRIPTOR = os.open in os.supports_dir_fd
_SAFELY = sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_JUNCTION = 0xA0000003


class _Stale(Exception):
    pass


def split(path: str) -> list[str]:
    parts = path.split("/") if path else []
    forbidden = "\0" if BY_DESCRIPTOR else "\0\\:"
    if any(part in ("", ".", "..") for part in parts) or any(mark in path for mark in forbidden):
        raise OSError(errno.EINVAL, "not a plain path within the folder")
    return parts


def printable(name: str) -> str:
    """A name as it can be sent. Only one that is not UTF-8 changes."""
    return name if name.isascii() else name.encode(errors="replace").decode()


def stamp_of(status: os.stat_result) -> Stamp:
    if stat.S_ISREG(status.st_mode):
        return Stamp("file", status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode & 0o777)
    return FOLDER if stat.S_ISDIR(status.st_mode) and getattr(status, "st_reparse_tag", 0) != _JUNCTION else OTHER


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

    def open(self, name: str, flags: int = os.O_RDONLY, mode: int = 0o600) -> BinaryIO:
        if self.look(name) in (FOLDER, OTHER):
            raise OSError(errno.ELOOP, "not a plain file")
        fd = os.open(self.at(name), flags | _SAFELY, mode, dir_fd=self.fd)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.ELOOP, "not a plain file")
        return open(fd, "r+b") if flags & os.O_RDWR else open(fd, "rb")

    def child(self, name: str, create: bool) -> Inside:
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
    def _beside(self, path: str, create: bool = False) -> Iterator[tuple[Inside, str]]:
        *folders, name = split(path) or ["."]
        with self.enter("/".join(folders), create) as inside:
            yield inside, name

    def perform(self, op: wire.FolderOp) -> Any:
        match op:
            case wire.FilesLook():
                return [self.look(path) for path in op.paths]
            case wire.FilesList():
                return self._list(op.path, op.after)
            case wire.FilesRead():
                if sum(length for _, _, length in op.ranges) > 2 * PIECE or any(min(r[1:]) < 0 for r in op.ranges):
                    raise InvalidRequest(f"One call reads between 0 and {2 * PIECE} bytes.")
                return [_attempt(self._read, *each) for each in op.ranges]
            case wire.FilesDigest():
                return [_attempt(self._digest, *each) for each in op.lengths]
            case wire.FilesEdit():
                return [_attempt(self._edit, edit) for edit in op.edits]

    def look(self, path: str) -> Stamp | None:
        try:
            with self._beside(path) as (inside, name):
                return inside.look(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return OTHER

    def _list(self, path: str, after: str) -> dict[str, Stamp]:
        page, room = {}, PIECE
        try:
            with self.enter(path) as inside:
                for shown, name in sorted((printable(name), name) for name in inside.names()):
                    if shown > after and (stamp := inside.look(name)):
                        page[shown] = stamp if shown == name else OTHER
                        if (room := room - len(shown.encode()) - 40) < 0:
                            break
        except OSError as error:
            raise RayKernelsError(f"Cannot list {self.path / path}: {error.strerror}.") from None
        return page

    def _read(self, path: str, offset: int, length: int) -> Outcome:
        with self._beside(path) as (inside, name), inside.open(name) as file:
            stamp = _settled(file)
            file.seek(offset)
            return Outcome(stamp, file.read(length))

    def _digest(self, path: str, length: int) -> Outcome:
        with self._beside(path) as (inside, name), inside.open(name) as file:
            return Outcome(_settled(file), _digest(file, length))

    def _edit(self, edit: wire.AnyEdit) -> Outcome:
        if isinstance(edit, wire.MakeFolder):
            with self.enter(edit.path, create=True):
                return Outcome(FOLDER)
        with self._beside(edit.path, create=isinstance(edit, wire.Write | wire.Extend)) as (inside, name):
            match edit:
                case wire.Write():
                    draft = f"{OURS}-{os.urandom(8).hex()}"
                    try:
                        with inside.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, _mode(edit.source.mode)) as file:
                            file.write(edit.data)
                        return _install(inside, draft, name, edit.expected, edit.source)
                    finally:
                        inside.unlink(draft)
                case wire.Extend():
                    with inside.open(name, os.O_RDWR | os.O_CREAT, _mode(edit.mode)) as file:
                        if not 0 <= edit.offset <= os.fstat(file.fileno()).st_size:
                            raise _Stale
                        file.seek(edit.offset)
                        file.truncate()
                        file.write(edit.data)
                case wire.Finish():
                    if len(split(edit.draft)) != 1:
                        raise OSError(errno.EINVAL, "a draft lies beside its file")
                    with inside.open(edit.draft, os.O_RDWR) as file:
                        os.fsync(file.fileno())
                    _expect(inside, edit.draft, edit.written)
                    return _install(inside, edit.draft, name, edit.expected, edit.source)
                case wire.Remove():
                    _expect(inside, name, edit.expected)
                    _remove(inside, name, edit.expected)
                    return Outcome(inside.look(name))
                case wire.Rename():
                    with self._beside(edit.target, create=True) as (there, target):
                        _expect(there, target, None)
                        if edit.expected:
                            _expect(inside, name, edit.expected)
                        os.rename(inside.at(name), there.at(target), src_dir_fd=inside.fd, dst_dir_fd=there.fd)
        return Outcome()


def _attempt(work: Callable[..., Outcome], *arguments: object) -> Outcome:
    try:
        return work(*arguments)
    except (_Stale, FileNotFoundError):
        return STALE
    except (OSError, OverflowError) as error:
        problem = printable(getattr(error, "strerror", None) or str(error))
        return Outcome(problem=problem, stale=isinstance(error, NotADirectoryError))


def _mode(mode: int) -> int:
    return mode & 0o777 | 0o600


def _expect(inside: Inside, name: str, expected: Stamp | None) -> None:
    if inside.look(name) != expected:
        raise _Stale


def _settled(file: BinaryIO) -> Stamp:
    """The stamp, once the filesystem's clock has moved on: a write after that cannot leave it the same."""
    stamp = stamp_of(os.fstat(file.fileno()))
    tick = 0.01 if stamp.changed % 10**9 else 1
    if 0 <= (age := time.time() - stamp.changed / 1e9) < tick:
        time.sleep(tick - age)
    return stamp


def _digest(file: BinaryIO, length: int) -> bytes:
    digest = hashlib.sha256()
    while length > 0 and (data := file.read(min(length, 2**20))):
        digest.update(data)
        length -= len(data)
    return digest.digest()


def _install(inside: Inside, draft: str, name: str, expected: Stamp | None, source: Stamp) -> Outcome:
    modified = source.modified
    with inside.open(draft) as file:
        handle = file.fileno() if inside.fd is not None else inside.at(draft)
        if expected and expected.kind == "file":
            # %autoreload and make look for a later time, and the two machines' clocks may disagree.
            modified = max(modified, expected.modified + 10**6)
            runnable = (expected.mode & 0o444) >> 2 if source.mode & 0o100 else 0
            with contextlib.suppress(PermissionError):  # not every filesystem has modes
                os.chmod(handle, expected.mode & 0o666 | runnable)
        with contextlib.suppress(PermissionError):
            os.utime(handle, ns=(time.time_ns(), modified))
    written = inside.look(draft)
    _expect(inside, name, expected)
    os.replace(inside.at(draft), inside.at(name), src_dir_fd=inside.fd, dst_dir_fd=inside.fd)
    if expected and name.endswith(".py"):
        # Python trusts its bytecode after an edit that keeps the size and the second.
        _drop_bytecode(inside, name[:-2])
    # Renaming alters the stamp. A write that followed at once must not pass for ours.
    now = inside.look(name)
    untouched = now and written and (now.size, now.modified) == (written.size, written.modified)
    return Outcome(now if untouched else written)


def _drop_bytecode(inside: Inside, prefix: str) -> None:
    with contextlib.suppress(OSError), contextlib.closing(inside.child("__pycache__", False)) as cache:
        for name in cache.names():
            if name.startswith(prefix) and name.endswith(".pyc"):
                cache.unlink(name)


def _remove(inside: Inside, name: str, stamp: Stamp) -> None:
    if stamp != FOLDER:
        inside.unlink(name)
        return
    # A package's folder that stayed for its bytecode alone would still import.
    with contextlib.suppress(OSError), contextlib.closing(inside.child(name, False)) as folder:
        if folder.names() == ["__pycache__"]:
            _drop_bytecode(folder, "")
            os.rmdir(folder.at("__pycache__"), dir_fd=folder.fd)
    try:
        os.rmdir(inside.at(name), dir_fd=inside.fd)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
