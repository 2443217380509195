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
BEING_WRITTEN = Outcome(problem="a program has it open for writing", stale=True)


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    length: int
    digest: bytes


class Edit(Struct, frozen=True, tag="Edit"):
    path: str


class Write(Edit, frozen=True, tag="Write"):
    """Replace `expected` at once by a file with the time and mode of `source`, unless it is open for writing."""

    expected: Stamp | None
    source: Stamp
    data: bytes
    digest: bytes = b""
    """If given, the SHA-256 that `expected` must have. A write through a memory map may leave a stamp as it was."""


class Extend(Edit, frozen=True, tag="Extend"):
    """Write to a draft, which ends at `offset` or is cut back to it."""

    offset: int
    data: bytes
    mode: int


class Reuse(Edit, frozen=True, tag="Reuse"):
    """As `Extend`, with `length` bytes from `start` of the file `basis`, which lies in the same folder."""

    offset: int
    basis: str
    start: int
    length: int
    mode: int


class Finish(Edit, frozen=True, tag="Finish"):
    """As `Write`, with the content of a draft in the same folder, which must still be as `written`."""

    expected: Stamp | None
    source: Stamp
    draft: str
    written: Stamp
    digest: bytes = b""


class MakeFolder(Edit, frozen=True, tag="MakeFolder"):
    pass


class Remove(Edit, frozen=True, tag="Remove"):
    """A folder that is not empty stays, and the outcome has its stamp. A file is checked as for `Write`."""

    expected: Stamp
    digest: bytes = b""


class Rename(Edit, frozen=True, tag="Rename"):
    target: str
    expected: Stamp | None = None
    """None for whatever is there."""


AnyEdit = Write | Extend | Reuse | Finish | MakeFolder | Remove | Rename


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


class FilesChunks(Op[list[Chunk]], frozen=True):
    """One page of a file's chunks, from `offset`. The last page is empty, as is that of a file that cannot be read."""

    wire_name = "FilesChunks"
    root: str
    path: str
    offset: int


class FilesWriters(Op[list[bool]], frozen=True):
    """Whether each path is a file that some process has open, or mapped, for writing."""

    wire_name = "FilesWriters"
    root: str
    paths: list[str]


class FilesEdit(Op[list[Outcome]], frozen=True):
    """Edits are made in the order of the calls."""

    wire_name = "FilesEdit"
    root: str
    edits: list[AnyEdit]


FolderOp = FilesLook | FilesList | FilesRead | FilesDigest | FilesChunks | FilesWriters | FilesEdit


class FilesLocate(Op[tuple[str, str]], frozen=True):
    """The root and the relative path for a path as a user wrote it."""

    wire_name = "FilesLocate"
    path: str


class Opened(Struct, frozen=True):
    root: str
    mirror: str | None = None
    """Tells this copy of the folder from those on other nodes. None if the node has the folder itself."""
    elsewhere: str = ""
    """The folder in which the kernel already works, if that is not within `root`."""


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
    workdir: str = ""
    named: tuple[str, ...] = ()
    """The paths that cells have named, newest first."""
    named_size: int = 1
    """The most that they may hold in all."""
    acknowledges: bool = False
    """The client sends `FilesAgreed`. Release 0.1 does not."""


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
    suspects: set[str] = set()
    """Files whose stamps are as before, but which may have been written through a memory map."""


class FilesChanges(Op[Changes], frozen=True):
    wire_name = "FilesChanges"
    watch: str
    thorough: bool = False
    """Scan afresh, and count every file that is open for writing among the suspects."""


class FilesAgreed(Op[None], frozen=True):
    """The user's folder has these versions of the mirror's files, so they need not move with the kernel."""

    wire_name = "FilesAgreed"
    stamps: dict[str, Stamp]


class FilesEnding(Op[None], frozen=True):
    """Returns once the kernel's process has ended for good. The node then serves files until `watch` is ended."""

    wire_name = "FilesEnding"
    watch: str


class FilesUnwatch(Op[None], frozen=True):
    wire_name = "FilesUnwatch"
    watch: str
