"""Calls that read and write files on a kernel's node.

A `root` is an absolute path there, in scratch or the kernel's working directory. Every other path is relative to
the root and written with `/`.
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .calls import Op

MIRRORS = "workdirs"
"""The folder in scratch that holds the mirrors, each as KEY/NAME."""
PIECE = 512 * 2**10
"""The most bytes of file content, or of names, that one call may carry."""

Size = Annotated[int, Meta(ge=0, le=2**62)]
"""A length or an offset, in the range that system calls take."""
Mode = Annotated[int, Meta(ge=0, le=0o777)]


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    """The kind, size and times of what is at a path. Any write changes a file's stamp.

    Links, devices and what cannot be seen have the kind `other`.
    """

    kind: Literal["file", "folder", "other"]
    size: Size = 0
    modified: int = 0
    changed: int = 0
    mode: Mode = 0


FOLDER = Stamp("folder")
OTHER = Stamp("other")


class Outcome(Struct, frozen=True, omit_defaults=True):
    """The result of one edit in a `FilesEdit` call."""

    stamp: Stamp | None = None
    data: bytes = b""
    problem: str | None = None
    stale: bool = False
    """Whether the edit failed only because the file had changed meanwhile."""


STALE = Outcome(problem="it changed while it was being copied", stale=True)
BEING_WRITTEN = Outcome(problem="a program has it open for writing", stale=True)


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    length: int
    digest: bytes


class Edit(Struct, frozen=True, tag="Edit"):
    path: str


class Write(Edit, frozen=True, tag="Write"):
    """Atomically replace the file with `data`, and give it the time and mode of `source`.

    The edit fails if the file no longer has the stamp `expected`, or is open for writing.
    """

    expected: Stamp | None
    source: Stamp
    data: bytes
    digest: bytes = b""
    """If given, the SHA-256 that `expected` must have. A write through a memory map may leave a stamp as it was."""


class Extend(Edit, frozen=True, tag="Extend"):
    """Append to a draft, the temporary file that collects a large file. It is first cut back to `offset`."""

    offset: Size
    data: bytes
    mode: Mode


class Reuse(Edit, frozen=True, tag="Reuse"):
    """Append to a draft `length` bytes from `start` of the file `basis`, which lies in the same folder."""

    offset: Size
    basis: str
    start: Size
    length: Size
    mode: Mode


class Finish(Edit, frozen=True, tag="Finish"):
    """Replace the file as `Write` does, with a draft from the same folder that still has the stamp `written`."""

    expected: Stamp | None
    source: Stamp
    draft: str
    written: Stamp
    digest: bytes = b""


class MakeFolder(Edit, frozen=True, tag="MakeFolder"):
    pass


class Remove(Edit, frozen=True, tag="Remove"):
    """Remove a file, with the checks of `Write`, or an empty folder. If a folder stays, the outcome has its stamp."""

    expected: Stamp
    digest: bytes = b""


class Rename(Edit, frozen=True, tag="Rename"):
    target: str
    expected: Stamp | None = None
    """The stamp that the file must have, or None to rename whatever is there."""


AnyEdit = Write | Extend | Reuse | Finish | MakeFolder | Remove | Rename


class FilesLook(Op[list[Stamp | None]], frozen=True):
    wire_name = "FilesLook"
    root: str
    paths: list[str]


class FilesList(Op[dict[str, Stamp]], frozen=True):
    """Returns one page of a folder's names, in order, after the name `after`. The last page is empty."""

    wire_name = "FilesList"
    root: str
    path: str
    after: str = ""


class FilesRead(Op[list[Outcome]], frozen=True):
    wire_name = "FilesRead"
    root: str
    ranges: list[tuple[str, Size, Size]]
    """The path, the offset and the length of each range to read."""


class FilesDigest(Op[list[Outcome]], frozen=True):
    """Returns the SHA-256 of the start of each file, up to the length that is given with its path."""

    wire_name = "FilesDigest"
    root: str
    lengths: list[tuple[str, Size]]


class FilesChunks(Op[list[Chunk]], frozen=True):
    """Returns one page of a file's chunks, from `offset`. It is empty at the end, or if the file cannot be read."""

    wire_name = "FilesChunks"
    root: str
    path: str
    offset: Size


class FilesWriters(Op[list[bool]], frozen=True):
    """Returns whether each path is a file that some process has open, or mapped, for writing."""

    wire_name = "FilesWriters"
    root: str
    paths: list[str]


class FilesEdit(Op[list[Outcome]], frozen=True):
    """Makes the edits, and returns an outcome for each. Calls are served in the order in which they were made."""

    wire_name = "FilesEdit"
    root: str
    edits: list[AnyEdit]


FolderOp = FilesLook | FilesList | FilesRead | FilesDigest | FilesChunks | FilesWriters | FilesEdit


class FilesLocate(Op[tuple[str, str]], frozen=True):
    """Splits a path, as a user wrote it, into a root and a path relative to that."""

    wire_name = "FilesLocate"
    path: str


class Opened(Struct, frozen=True):
    root: str
    mirror: str | None = None
    """An id that differs between mirrors on different nodes. It is None if the node has the folder itself."""
    elsewhere: str = ""
    """The folder in which the kernel already works, if that is not within `root`."""


class FilesOpen(Op[Opened], frozen=True):
    """Find the client's `folder` on the node, or else make its mirror, at the path `place` within scratch."""

    wire_name = "FilesOpen"
    folder: str
    """The folder's path on the client. If this is empty, the node makes a mirror without looking for the folder."""
    place: str
    probe: str | None
    """A file that the client has just put in the folder."""
    identity: tuple[int, int, int]
    """Device, inode and change time, for a folder that the client cannot write to."""


class FilesWatch(Op[None], frozen=True):
    """Starts the watch named `watch` anew. The first changes that it reports are all the files in the mirror."""

    wire_name = "FilesWatch"
    watch: str
    root: str
    rules: dict[str, str]
    limits: tuple[int, int, int]
    workdir: str = ""
    named: tuple[str, ...] = ()
    """The paths that cells have named, newest first."""
    named_size: int = 1
    """The most bytes that the files in `named` may hold together."""
    acknowledges: bool = False
    """Whether the client sends `FilesAgreed`. Release 0.1 does not."""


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
    """Whether the node notices a change at once. It does not where it has to find changes by scanning."""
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
