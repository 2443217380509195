"""The files that an unattended notebook has written: packing them on its node, and putting them in the project."""

from __future__ import annotations

import hashlib
import os
import shutil
import tarfile
from typing import IO, NamedTuple

from ..errors import RayKernelsError
from ..units import format_size
from .carry import MAX_FILES, walk
from .folder import Folder, Inside, printable
from .rules import OURS, Rules, beside
from .writers import BeingWritten, Writers

_MAX_NAMED = 50


def stamps(mirror: Folder) -> dict[str, tuple[int, int]]:
    return {
        printable(one.path): (one.size, one.modified) for one in walk(mirror, "scratch", "") if one.kind != "folder"
    }


def pack(mirror: Folder, before: dict[str, tuple[int, int]], most: int, archive: IO[bytes]) -> dict[str, str]:
    """Write a tar archive of what has changed since `before`, the smallest first. Returns why others are left out."""
    entries = [entry for entry in walk(mirror, "scratch", "") if entry.kind != "folder"]
    changed = [entry for entry in entries if before.get(printable(entry.path)) != (entry.size, entry.modified)]
    left: dict[str, str] = {}
    room = most
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for number, entry in enumerate(sorted(changed, key=lambda entry: entry.size)):
            if entry.kind == "link" or not Rules().allows(entry.path, False):
                left[printable(entry.path)] = "it is a link" if entry.kind == "link" else "it is hidden"
            elif entry.size > room or number >= MAX_FILES:
                left[printable(entry.path)] = f"a run's files may hold {format_size(most)} and number {MAX_FILES:,}"
            else:
                try:
                    room -= _add(tar, mirror, entry.path, entry.size, entry.mode)
                except _Unreadable as error:
                    left[printable(entry.path)] = str(error)
    named = dict(list(left.items())[:_MAX_NAMED])
    return named | ({f"{len(left) - _MAX_NAMED:,} more": "for such reasons"} if len(left) > _MAX_NAMED else {})


class _Unreadable(Exception):
    pass


class _Padded:
    """Reads zeros past the end of a file that a running kernel has shortened, since its size is already written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = 0) -> bytes:
        return self._file.read(size).ljust(size, b"\0")


def _add(tar: tarfile.TarFile, mirror: Folder, path: str, size: int, mode: int) -> int:
    try:
        with mirror.beside(path) as (inside, name):
            file = inside.open(name)
    except OSError as error:
        raise _Unreadable(f"it could not be read: {error.strerror}") from None
    member = tarfile.TarInfo(path)
    member.size = size
    member.mode = mode
    with file:
        tar.addfile(member, _Padded(file))
    return size


class Unpacked(NamedTuple):
    written: list[str]
    beside: dict[str, str]
    """For each file that has changed here meanwhile, the name that the run's version has got."""
    failed: dict[str, str]


def unpack(archive: IO[bytes], project: Folder, since: int, ours: dict[str, int], withheld: str | None) -> Unpacked:
    """Put a run's files in place. One that has changed here after `since` stays, unless an earlier call wrote it.

    `ours` has the time of change of each file that such a call wrote, and is kept up to date.
    """
    unpacked = Unpacked([], {}, {})
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for member in tar:
                path = member.name
                is_withheld = withheld is not None and f"{path}/".lower().startswith(f"{withheld}/".lower())
                # What a node sends is not what keeps .git/hooks safe.
                if not member.isfile() or member.issparse() or is_withheld or not Rules().allows(path, False):
                    unpacked.failed[printable(path)] = "it is not allowed in your folder"
                    continue
                content = tar.extractfile(member)
                assert content
                try:
                    placed = place(project, path, content, member.mode, since, ours)
                except OSError as error:
                    unpacked.failed[printable(path)] = error.strerror or str(error)
                else:
                    if placed == path:
                        unpacked.written.append(printable(path))
                    elif placed:
                        unpacked.beside[printable(path)] = printable(placed)
    except tarfile.TarError as error:
        raise RayKernelsError(f"The stored copy of the run's files is damaged: {error}.") from None
    return unpacked


def place(project: Folder, path: str, content: IO[bytes], mode: int, since: int, ours: dict[str, int]) -> str | None:
    """Write one file as `unpack` does, and return the path that it has got, or None if it was already there."""
    draft = f"{OURS}-{os.urandom(8).hex()}"
    with project.beside(path, create=True) as (inside, name):
        inside.check_spelling(name)
        try:
            with inside.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666 | mode & 0o111) as file:
                shutil.copyfileobj(content, file)
            digest = _digest(inside, draft)
            found = inside.look(name)
            if found and found.kind == "file" and _digest(inside, name) == digest:
                return None
            is_changed = found and found.changed >= since and ours.get(path) != found.changed
            if found and (found.kind != "file" or is_changed or _is_being_written(inside, name)):
                path = beside(path, digest[:6])
                name = path.rpartition("/")[2]
            os.replace(inside.at(draft), inside.at(name), src_dir_fd=inside.fd, dst_dir_fd=inside.fd)
        finally:
            inside.unlink(draft)
        if stamp := inside.look(name):
            ours[path] = stamp.changed
    return path


def _is_being_written(inside: Inside, name: str) -> bool:
    """A program that has the file open would go on writing to the replaced one, and lose that."""
    with inside.open(name) as file:
        try:
            Writers().exclude(file.fileno())
        except BeingWritten:
            return True
    return False


def _digest(inside: Inside, name: str) -> str:
    digest = hashlib.sha256()
    with inside.open(name) as file:
        while data := file.read(2**20):
            digest.update(data)
    return digest.hexdigest()
