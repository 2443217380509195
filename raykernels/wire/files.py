"""Calls that read and write files on a kernel's node.

A `root` is an absolute path there, in scratch or the kernel's working directory. Every other path is relative to
the root and written with `/`.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from .calls import Op

PIECE = 512 * 2**10
"""The most file content, or names, in one call."""


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    """What is at a path. It differs after any write. Links, devices and what cannot be seen are `other`."""

    kind: Literal["file", "folder", "other"]
    size: int = 0
    modified: int = 0
    changed: int = 0
    mode: int = 0


FOLDER = Stamp("folder")
OTHER = Stamp("other")


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How one file of a batch fared."""

    stamp: Stamp | None = None
    data: bytes = b""
    problem: str | None = None
    stale: bool = False
    """The problem is only that the file changed meanwhile."""


STALE = Outcome(problem="it changed while it was being copied", stale=True)


class Edit(Struct, frozen=True, tag="Edit"):
    path: str


class Write(Edit, frozen=True, tag="Write"):
    """Replace `expected` at once by a file with the time and mode of `source`."""

    expected: Stamp | None
    source: Stamp
    data: bytes


class Extend(Edit, frozen=True, tag="Extend"):
    """Write to a draft, which ends at `offset` or is cut back to it."""

    offset: int
    data: bytes
    mode: int


class Finish(Edit, frozen=True, tag="Finish"):
    """As `Write`, with the content of a draft in the same folder, which must still be as `written`."""

    expected: Stamp | None
    source: Stamp
    draft: str
    written: Stamp


class MakeFolder(Edit, frozen=True, tag="MakeFolder"):
    pass


class Remove(Edit, frozen=True, tag="Remove"):
    """A folder that is not empty stays, and the outcome has its stamp."""

    expected: Stamp


class Rename(Edit, frozen=True, tag="Rename"):
    target: str
    expected: Stamp | None = None
    """None for whatever is there."""


AnyEdit = Write | Extend | Finish | MakeFolder | Remove | Rename


class FilesLook(Op[list[Stamp | None]], frozen=True):
    wire_name = "FilesLook"
    root: str
    paths: list[str]


class FilesList(Op[dict[str, Stamp]], frozen=True):
    """One page of a folder's names, in order, after the name `after`. The last page is empty."""

    wire_name = "FilesList"
    root: str
    path: str
    after: str = ""


class FilesRead(Op[list[Outcome]], frozen=True):
    wire_name = "FilesRead"
    root: str
    ranges: list[tuple[str, int, int]]
    """Path, offset and length."""


class FilesDigest(Op[list[Outcome]], frozen=True):
    """The SHA-256 of the first so many bytes of each file."""

    wire_name = "FilesDigest"
    root: str
    lengths: list[tuple[str, int]]


class FilesEdit(Op[list[Outcome]], frozen=True):
    """Edits are made in the order of the calls."""

    wire_name = "FilesEdit"
    root: str
    edits: list[AnyEdit]


FolderOp = FilesLook | FilesList | FilesRead | FilesDigest | FilesEdit


class FilesLocate(Op[tuple[str, str]], frozen=True):
    """The root and the relative path for a path as a user wrote it."""

    wire_name = "FilesLocate"
    path: str


class Opened(Struct, frozen=True):
    root: str
    mirror: str | None = None
    """Tells this copy of the folder from those on other nodes. None if the node has the folder itself."""


class FilesOpen(Op[Opened], frozen=True):
    """Find the client's `folder` on the node, or else make its mirror, at the path `place` within scratch."""

    wire_name = "FilesOpen"
    folder: str
    """Empty to have a mirror in any case."""
    place: str
    probe: str | None
    """A file that the client has just put in the folder."""
    identity: tuple[int, int, int]
    """Device, inode and change time, for a folder that the client cannot write to."""


class FilesWatch(Op[None], frozen=True):
    """Start `watch` afresh: its first changes are all that the mirror holds."""

    wire_name = "FilesWatch"
    watch: str
    root: str
    rules: dict[str, str]
    limits: tuple[int, int, int]


class FilesWait(Op[None], frozen=True):
    """Returns once there are changes."""

    wire_name = "FilesWait"
    watch: str


class Changes(Struct):
    stamps: dict[str, Stamp | None] = {}
    left: dict[str, str] = {}
    """Paths that are newly left out, and why."""
    more: bool = False
    prompt: bool = True
    """False where changes are found by scanning, so that waiting for them may take a while."""


class FilesChanges(Op[Changes], frozen=True):
    wire_name = "FilesChanges"
    watch: str


class FilesUnwatch(Op[None], frozen=True):
    wire_name = "FilesUnwatch"
    watch: str
