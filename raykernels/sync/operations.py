"""The calls that read and edit the files of a folder. Both ends of the link answer them with this code."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from ..errors import InvalidRequest, RayKernelsError
from ..wire import files as wire
from ..wire.files import BEING_WRITTEN, FOLDER, OTHER, PIECE, STALE, Chunk, Outcome, Stamp
from . import chunks
from .folder import Folder, Inside, printable, split, stamp_of
from .rules import OURS
from .writers import BeingWritten, Writers

_AS_IT_IS = {"follow_symlinks": False} if os.link in os.supports_follow_symlinks else {}


class _Stale(Exception):
    """The file is no longer as the caller saw it."""


def perform(folder: Folder, op: wire.FolderOp) -> Any:
    match op:
        case wire.FilesLook():
            return [folder.look(path) for path in op.paths]
        case wire.FilesList():
            return _list(folder, op.path, op.after)
        case wire.FilesRead():
            if sum(length for _, _, length in op.ranges) > 2 * PIECE or any(min(r[1:]) < 0 for r in op.ranges):
                raise InvalidRequest(f"One call reads between 0 and {2 * PIECE} bytes.")
            return [_attempt(_read, folder, *each) for each in op.ranges]
        case wire.FilesDigest():
            return [_attempt(_digest_of, folder, *each) for each in op.lengths]
        case wire.FilesChunks():
            return _chunks(folder, op.path, op.offset)
        case wire.FilesWriters():
            writers = Writers()
            return [_attempt(_check_writers, folder, path, writers) is BEING_WRITTEN for path in op.paths]
        case wire.FilesEdit():
            writers = Writers()
            return [_attempt(_edit, folder, edit, writers) for edit in op.edits]


def _list(folder: Folder, path: str, after: str) -> dict[str, Stamp]:
    page, room = {}, PIECE
    try:
        with folder.enter(path) as inside:
            for shown, name in sorted((printable(name), name) for name in inside.names()):
                if shown > after and (stamp := inside.look(name)):
                    page[shown] = stamp if shown == name else OTHER
                    if (room := room - len(shown.encode()) - 40) < 0:
                        break
    except OSError as error:
        raise RayKernelsError(f"Cannot list {folder.path / path}: {error.strerror}.") from None
    return page


def _read(folder: Folder, path: str, offset: int, length: int) -> Outcome:
    with folder.beside(path) as (inside, name), inside.open(name) as file:
        stamp = _settled(file)
        file.seek(offset)
        return Outcome(stamp, file.read(length))


def _digest_of(folder: Folder, path: str, length: int) -> Outcome:
    with folder.beside(path) as (inside, name), inside.open(name) as file:
        return Outcome(_settled(file), _digest(file, length))


def _chunks(folder: Folder, path: str, offset: int) -> list[Chunk]:
    try:
        with folder.beside(path) as (inside, name), inside.open(name) as file:
            return chunks.cut(file, offset)
    except (OSError, ValueError):  # the file is then copied whole, and that reports the problem
        return []


def _check_writers(folder: Folder, path: str, writers: Writers) -> Outcome:
    with folder.beside(path) as (inside, name), inside.open(name) as file:
        writers.exclude(file.fileno())
    return Outcome()


def _edit(folder: Folder, edit: wire.AnyEdit, writers: Writers) -> Outcome:
    if isinstance(edit, wire.MakeFolder):
        with folder.enter(edit.path, create=True):
            return Outcome(FOLDER)
    with folder.beside(edit.path, create=isinstance(edit, wire.Write | wire.Extend)) as (inside, name):
        match edit:
            case wire.Write():
                draft = f"{OURS}-{os.urandom(8).hex()}"
                try:
                    with inside.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, _mode(edit.source.mode)) as file:
                        file.write(edit.data)
                    return _install(inside, draft, name, edit, writers)
                finally:
                    inside.unlink(draft)
            case wire.Extend():
                _extend(inside, name, edit, edit.data)
            case wire.Reuse():
                with inside.open(_single(edit.basis)) as basis:
                    basis.seek(edit.start)
                    _extend(inside, name, edit, basis.read(min(max(edit.length, 0), chunks.LONGEST_REUSE)))
            case wire.Finish():
                with inside.open(_single(edit.draft), os.O_RDWR) as file:
                    os.fsync(file.fileno())
                _expect(inside, edit.draft, edit.written)
                return _install(inside, edit.draft, name, edit, writers)
            case wire.Remove():
                with _giving_up(inside, name, edit, writers):
                    _remove(inside, name, edit.expected)
                return Outcome(inside.look(name))
            case wire.Rename():
                with folder.beside(edit.target, create=True) as (there, target):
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
    except BeingWritten:
        return BEING_WRITTEN
    except (OSError, OverflowError) as error:
        problem = printable(getattr(error, "strerror", None) or str(error))
        return Outcome(problem=problem, stale=isinstance(error, NotADirectoryError))


def _mode(mode: int) -> int:
    return mode & 0o777 | 0o600


def _single(name: str) -> str:
    if len(split(name)) != 1:
        raise OSError(errno.EINVAL, "a draft lies beside its file")
    return name


def _extend(inside: Inside, name: str, edit: wire.Extend | wire.Reuse, data: bytes) -> None:
    with inside.open(name, os.O_RDWR | os.O_CREAT, _mode(edit.mode)) as file:
        if not 0 <= edit.offset <= os.fstat(file.fileno()).st_size:
            raise _Stale
        file.seek(edit.offset)
        file.truncate()
        file.write(data)


@contextlib.contextmanager
def _giving_up(
    inside: Inside, name: str, edit: wire.Write | wire.Finish | wire.Remove, writers: Writers
) -> Iterator[None]:
    """Guard the block that replaces or removes `name`: the file must be as expected, and have no writer."""
    if not edit.expected or edit.expected.kind != "file":
        _expect(inside, name, edit.expected)
        yield
        return
    with inside.open(name) as file:
        lease = writers.exclude(file.fileno())
        if edit.digest and _digest(file, edit.expected.size) != edit.digest:
            raise _Stale
        _expect(inside, name, edit.expected)
        if lease is None:
            file.close()  # Windows does not replace an open file
            yield
            return
        # A writer that arrives from now on waits for the lease, and then gets the old file. It must have its name back.
        spare = f"{OURS}-{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):  # not every filesystem has links
            os.link(name, spare, src_dir_fd=inside.fd, dst_dir_fd=inside.fd, **_AS_IT_IS)
        try:
            yield
            if lease.broken():
                os.replace(spare, name, src_dir_fd=inside.fd, dst_dir_fd=inside.fd)
                raise BeingWritten
        finally:
            inside.unlink(spare)


def _expect(inside: Inside, name: str, expected: Stamp | None) -> None:
    inside.check_spelling(name)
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


def _install(inside: Inside, draft: str, name: str, edit: wire.Write | wire.Finish, writers: Writers) -> Outcome:
    expected, source = edit.expected, edit.source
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
    with _giving_up(inside, name, edit, writers):
        _rename_draft(inside, draft, name, replacing=expected is not None)
    if expected and name.endswith(".py"):
        # Python trusts its bytecode after an edit that keeps the size and the second.
        _drop_bytecode(inside, name[:-2])
    # Renaming alters the stamp. A write that followed at once must not pass for ours.
    now = inside.look(name)
    untouched = now and written and (now.size, now.modified) == (written.size, written.modified)
    return Outcome(now if untouched else written)


def _rename_draft(inside: Inside, draft: str, name: str, replacing: bool) -> None:
    if not replacing:
        # A link, unlike a rename, fails if a writer has made the file in the meantime.
        try:
            os.link(inside.at(draft), inside.at(name), src_dir_fd=inside.fd, dst_dir_fd=inside.fd, **_AS_IT_IS)
        except FileExistsError:
            raise _Stale from None
        except OSError:  # not every filesystem has links
            pass
        else:
            return inside.unlink(draft)
    os.replace(inside.at(draft), inside.at(name), src_dir_fd=inside.fd, dst_dir_fd=inside.fd)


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
