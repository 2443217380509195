"""Moving the files that a kernel made along with it: those in its mirror, in scratch and in its TMPDIR.

No system call says which process wrote a file. So a kernel has made what changed in those places while it ran, less
what the user's folder has too. This runs outside a kernel's sandbox, so it copies links and follows none.

An archive is the files' contents, one after another, then a manifest, then the manifest's length in 8 bytes.
"""

from __future__ import annotations

import itertools
import logging
import os
import shutil
import socket
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .. import logs
from ..errors import RayKernelsError, StateLoss
from ..units import format_size
from ..wire.files import MIRRORS, Mode, Size, Stamp
from .filesystems import is_shared
from .folder import Folder, Inside, file_time_now, printable, stamp_of
from .project import mirror_holding
from .rules import OURS, beside, is_clutter

if TYPE_CHECKING:  # A client imports this module, and Windows cannot import that one.
    from .service import FileService

log = logging.getLogger(__name__)

VERSION = 1
MAX_FILES = 50_000
_MAX_NAMED = 20
"""How many files `skipped` names one by one."""
_NOT_THE_KERNELS = (MIRRORS, ".packages", ".checkpoints", ".cache/pip", ".cache/uv")
"""Other mirrors, packages and checkpoints, which follow a kernel in their own way. Scratch is a sandbox's HOME."""

FORK_PREFIX = "fork-"
"""A fork's folder lies among the mirrors, and its name begins with this."""
_NOT_COPIED = (".git", ".venv", "venv", "node_modules")

Area = Literal["scratch", "tmp"]


class Entry(Struct, frozen=True, array_like=True):
    area: Area
    raw_path: bytes
    kind: Literal["file", "folder", "link"]
    size: Size
    modified: int
    mode: Mode
    target: bytes = b""

    @property
    def path(self) -> str:
        return os.fsdecode(self.raw_path)

    @property
    def is_readable(self) -> bool:
        return bool(self.mode & stat.S_IRUSR)


class _Manifest(Struct):
    packed: list[Entry]
    shared: list[Entry]
    """What was not packed because scratch seems to be storage that all nodes have."""
    history: list[Entry]
    """Every version of a file in scratch that has moved with this kernel, or was too large to."""
    scratch: str
    """Tells the scratch folder that the kernel left from those on other nodes."""
    homes: list[str]
    """The folders that have held the kernel's TMPDIR."""
    tmp: str
    version: int = VERSION


class Selection(NamedTuple):
    packed: list[Entry]
    shared: list[Entry]
    left: list[Entry]
    skipped: dict[str, str]
    """`left`, as the user is told of it."""


class Arrival(NamedTuple):
    skipped: dict[str, str]
    notices: list[str]


class Carrier:
    """One kernel's files on one node. `home` is the folder of the kernel's process, and holds its `tmp`.

    The methods that read or write files block, so run them in a thread.
    """

    def __init__(self, scratch: Path, files: FileService, folder: Folder | None = None) -> None:
        self._scratch, self._files = scratch, files
        self._folder = folder or Folder(scratch)
        self._since = file_time_now()
        self._history: list[Entry] = []
        self._homes: list[str] = []

    def select(
        self, tmp: Path, max_size: int, held: Collection[str] = (), *, only_temporary: bool = False
    ) -> Selection:
        """Choose what moves: the smallest files first, up to `max_size` in all.

        The files that the kernel has open are `held`. Those in the mirror move even if the user's folder has them,
        since the kernel opens them again before its client can send them.
        """
        made = [] if only_temporary else self._made_in_scratch(held)
        entries = sorted([*made, *walk(Folder(tmp), "tmp", "")], key=lambda entry: entry.size)
        packed: list[Entry] = []
        shared: list[Entry] = []
        left: list[Entry] = []
        on_shared_storage, room = is_shared(self._scratch), max_size
        for entry in entries:
            if on_shared_storage and entry.area == "scratch":
                shared.append(entry)
            elif entry.is_readable and entry.size <= room and len(packed) < MAX_FILES:
                packed.append(entry)
                room -= entry.size
            else:
                left.append(entry)

        def why(entry: Entry) -> str:
            fate = f"it stays on {socket.gethostname()}" if entry.area == "scratch" else "it is deleted with TMPDIR"
            if not entry.is_readable:
                return f"its permissions let nobody read it, so {fate}"
            return (
                f"it is {format_size(entry.size)}, and the files that move with a kernel may hold "
                f"{format_size(max_size)} and number {MAX_FILES:,} in all, so {fate}"
            )

        return Selection(packed, shared, left, self._describe(left[::-1], tmp, why))

    def pack(self, selection: Selection, home: Path, tmp: Path, archive: IO[bytes]) -> None:
        packed = []
        for entry in selection.packed:
            if entry.kind != "file":
                packed.append(entry)
                continue
            with (
                logs.ignoring(f"pack {entry.path}", FileNotFoundError),  # it was another kernel's, and has gone
                self._area(entry, tmp).beside(entry.path) as (inside, name),
                inside.open(name) as file,
            ):
                packed.append(replace(entry, size=_copy(file, archive, entry.size)))
        moved = [entry for entry in [*packed, *selection.shared, *selection.left] if entry.area == "scratch"]
        history = list(dict.fromkeys([*self._history, *moved]))[-4 * MAX_FILES :]
        homes = [*self._homes, str(home)]
        manifest = msgspec.msgpack.encode(
            _Manifest(packed, selection.shared, history, self._identity(), homes, str(tmp))
        )
        archive.write(manifest + len(manifest).to_bytes(8, "big"))

    def unpack(self, archive: IO[bytes], tmp: Path, *, is_copy: bool = False) -> Arrival:
        """Put the files in place. One that is in the way, and is not this kernel's, gets another name."""
        manifest = _manifest_of(archive)
        self._history, self._homes = manifest.history, manifest.homes
        ours = {(entry.path, *_version(entry)) for entry in manifest.history}
        came_back = manifest.scratch == self._identity()
        notices: list[str] = []
        problems: dict[Entry, str] = {}
        offset = 0
        for entry in manifest.packed:
            archive.seek(offset)
            offset += entry.size
            try:
                with self._area(entry, tmp).beside(entry.path, create=True) as (inside, name):
                    found = inside.look(name)
                    version = found and (found.kind, found.size, found.modified)
                    if version and (came_back or (entry.kind != "link" and version == _version(entry))):
                        continue
                    if version and (version[0] != _version(entry)[0] or (entry.path, *version) not in ours):
                        aside = beside(name, os.urandom(3).hex(), "earlier")
                        os.rename(name, aside, src_dir_fd=inside.fd, dst_dir_fd=inside.fd)
                        notices.append(
                            f"This node had another {self._shown(entry, tmp)}. It is now {printable(aside)}."
                        )
                    may_link = entry.area == "tmp" and not is_copy
                    if not (may_link and _link_original(Path(manifest.tmp), entry, inside, name)):
                        _write(inside, name, entry, archive)
            except OSError as error:
                problems[entry] = f"it could not be written on the new node: {error.strerror}"
        for entry in manifest.shared:
            if Folder(self._scratch).look(entry.path) is None:
                problems[entry] = "it stayed in the old node's scratch, which this node does not share"
        log.info("Unpacked %d of the kernel's files and folders; %d failed.", len(manifest.packed), len(problems))
        if rest := notices[_MAX_NAMED:]:
            notices[_MAX_NAMED:] = [f"This node had {len(rest):,} more such files. Each now has .earlier- in its name."]
        return Arrival(self._describe(list(problems), tmp, problems.__getitem__), notices)

    def pack_copy(self, root: Path, tmp: Path, max_size: int, archive: IO[bytes]) -> None:
        """Pack the folder `root` for a fork. Of scratch itself, which kernels share, that is what this one has made."""
        made, skipped = (self._newness(), _NOT_THE_KERNELS) if root == self._scratch else (_always, _NOT_COPIED)
        if root.is_relative_to(self._scratch) and root != self._scratch:  # a sandbox could make it a link
            folder = Folder(self._scratch, str(root.relative_to(self._scratch)))
        else:
            folder = Folder(root)
        both = itertools.chain(walk(folder, "scratch", "", made, skipped), walk(Folder(tmp), "tmp", ""))
        entries = list(itertools.islice(both, MAX_FILES + 1))
        if len(entries) > MAX_FILES or sum(entry.size for entry in entries) > max_size:
            limit = f"a fork's copy may hold {format_size(max_size)} and {MAX_FILES:,} files"
            raise StateLoss("", {f"the files in {root}": f"they are too many or too large: {limit}"})
        if unreadable := [entry for entry in entries if not entry.is_readable]:
            raise StateLoss("", self._describe(unreadable, tmp, lambda entry: "its permissions let nobody read it"))
        Carrier(root, self._files, folder).pack(Selection(entries, [], [], {}), tmp, tmp, archive)

    def unpack_copy(self, archive: IO[bytes], root: Path, tmp: Path) -> dict[str, str]:
        """Unpack a parent's files as this kernel's own, and return those that failed. None is shared with it."""
        (folder := Folder(self._scratch, str(root.relative_to(self._scratch)))).make()
        skipped = Carrier(root, self._files, folder).unpack(archive, tmp, is_copy=True).skipped
        for entry in walk(folder, "scratch", ""):  # so that only what the fork writes is kept when it ends
            if stamp := folder.look(entry.path):
                self._files.agreed[entry.path] = stamp
        return skipped

    def remove_copy(self) -> None:
        """Delete the folder of a fork that has been closed."""
        if (mirror := self._mirror()) and (name := mirror.parent.name).startswith(FORK_PREFIX):
            with logs.ignoring(f"delete {mirror}", OSError), Folder(self._scratch).enter(MIRRORS) as inside:
                # The path leads through our own descriptor, so a link that a kernel makes cannot redirect it.
                parent = f"/proc/self/fd/{inside.fd}" if os.path.isdir("/proc/self/fd") else mirror.parents[1]
                shutil.rmtree(os.path.join(parent, name))

    def link_homes(self, home: Path, *, displace: bool) -> None:
        """Make the paths into the kernel's earlier TMPDIRs, which its variables may hold, lead to the present one.

        In a move within one machine the old process still has its folder. `displace` it once the move is certain.
        """
        for old in self._homes:
            with logs.ignoring(f"link {old} to the kernel's TMPDIR", OSError):
                if displace and os.path.islink(old):
                    os.unlink(old)
                elif displace and os.path.lexists(old):
                    os.rename(old, f"{old}.old")
                    shutil.rmtree(f"{old}.old", ignore_errors=True)
                if not os.path.lexists(old):
                    os.symlink(home, old)

    def unlink_homes(self, home: Path) -> None:
        for old in self._homes:
            with logs.ignoring(f"remove the link {old}", OSError, level=logging.DEBUG):
                if os.readlink(old) == str(home):
                    os.unlink(old)

    def unfetched_mirror(self) -> Path | None:
        """Return the kernel's mirror, if it holds files that the kernel made and the user's folder may lack."""
        mirror = self._mirror()
        made = self._made_in_mirror(mirror, everything=False) if mirror else ()
        return mirror if any(entry.kind == "file" for entry in made) else None

    def _mirror(self) -> Path | None:
        return self._files.cwd and mirror_holding(self._files.cwd, self._scratch)

    def _made_in_scratch(self, held: Collection[str]) -> Iterator[Entry]:
        is_new = self._newness()
        yield from walk(Folder(self._scratch), "scratch", "", is_new, without=_NOT_THE_KERNELS)
        if mirror := self._mirror():
            # With no client to send the project to the next node, all of it has to move.
            yield from self._made_in_mirror(mirror, everything=not self._files.watched, held=held)

    def _made_in_mirror(self, mirror: Path, everything: bool, held: Collection[str] = ()) -> Iterator[Entry]:
        root, is_new = mirror.relative_to(self._scratch), self._newness()
        prefix, agreed = f"{root}/", self._files.agreed
        real_scratch = self._scratch.resolve()

        def is_made(path: str, stamp: Stamp, changed: int) -> bool:
            if everything or f"{real_scratch}/{path}" in held:
                return True
            return is_new(path, stamp, changed) and agreed.get(path.removeprefix(prefix)) != stamp

        # The folder above the mirror has what the kernel wrote to `../`.
        return walk(Folder(self._scratch), "scratch", str(root.parent), is_made)

    def _newness(self) -> Callable[[str, Stamp, int], bool]:
        moved = {entry.path for entry in self._history}
        return lambda path, stamp, changed: changed >= self._since or path in moved

    def _area(self, entry: Entry, tmp: Path) -> Folder:
        return Folder(tmp) if entry.area == "tmp" else self._folder

    def _identity(self) -> str:
        status = self._scratch.stat()
        return f"{socket.gethostname()} {status.st_dev} {status.st_ino}"

    def _shown(self, entry: Entry, tmp: Path) -> str:
        path, cwd = self._area(entry, tmp).path / entry.path, self._files.cwd
        return printable(str(path.relative_to(cwd) if cwd and path.is_relative_to(cwd) else path))

    def _describe(self, entries: list[Entry], tmp: Path, why: Callable[[Entry], str]) -> dict[str, str]:
        skipped = {f"file {self._shown(entry, tmp)}": why(entry) for entry in entries[:_MAX_NAMED]}
        if rest := entries[_MAX_NAMED:]:
            skipped[f"{len(rest):,} more files"] = f"such as {self._shown(rest[0], tmp)}: {why(rest[0])}"
        return skipped


def _always(path: str, stamp: Stamp, changed: int) -> bool:
    return True


def walk(
    folder: Folder,
    area: Area,
    top: str,
    wanted: Callable[[str, Stamp, int], bool] = _always,
    without: tuple[str, ...] = (),
) -> Iterator[Entry]:
    """Yield what is `wanted` under `top`, given its path, stamp and time of change. Sockets and pipes are not."""
    folders = [top]
    while folders:
        parent = folders.pop()
        with logs.ignoring(f"list {folder.path / parent}", OSError, RayKernelsError), folder.enter(parent) as inside:
            for name in inside.names():
                path = f"{parent}/{name}" if parent else name
                if path in without or is_clutter(path):
                    continue
                with logs.ignoring(f"look at {path}", FileNotFoundError):
                    status = os.stat(name, dir_fd=inside.fd, follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(path)
                    if wanted(path, stamp_of(status), status.st_ctime_ns):
                        yield from _entry(inside, area, path, status)


def _entry(inside: Inside, area: Area, path: str, status: os.stat_result) -> Iterator[Entry]:
    raw, mode = os.fsencode(path), status.st_mode & 0o777
    if stat.S_ISREG(status.st_mode):
        yield Entry(area, raw, "file", status.st_size, status.st_mtime_ns, mode)
    elif stat.S_ISDIR(status.st_mode):
        yield Entry(area, raw, "folder", 0, 0, mode)
    elif stat.S_ISLNK(status.st_mode):
        yield Entry(area, raw, "link", 0, 0, mode, os.readlink(raw.rpartition(b"/")[2], dir_fd=inside.fd))


def _manifest_of(archive: IO[bytes]) -> _Manifest:
    try:
        end = archive.seek(-8, os.SEEK_END)
        length = min(end, int.from_bytes(archive.read(8), "big"))
        archive.seek(end - length)
        manifest = msgspec.msgpack.decode(archive.read(length), type=_Manifest)
        if sum(entry.size for entry in manifest.packed) > end - length:
            raise ValueError("it lists more bytes than it holds")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StateLoss("", {"the files that it made": f"the stored copy is damaged: {error}"}) from None
    if manifest.version != VERSION:
        raise RayKernelsError("The kernel's files were saved by a newer raykernels. Run `raykernels up` with that one.")
    return manifest


def _version(entry: Entry) -> tuple[str, int, int]:
    """Return the kind, size and time that the entry's stamp has once it is in place."""
    return "other" if entry.kind == "link" else entry.kind, entry.size, entry.modified


def _link_original(old_tmp: Path, entry: Entry, inside: Inside, name: str) -> bool:
    """If the old TMPDIR is still on this machine, share its file: the kernel may open that again by its old path."""
    if entry.kind != "file" or not old_tmp.is_dir():
        return False
    with (
        logs.ignoring(f"link to {old_tmp / entry.path}", OSError, RayKernelsError),
        Folder(old_tmp).beside(entry.path) as (old, _),
    ):
        os.link(name, name, src_dir_fd=old.fd, dst_dir_fd=inside.fd, follow_symlinks=False)
        return True
    return False


def _write(inside: Inside, name: str, entry: Entry, archive: IO[bytes]) -> None:
    if entry.kind == "folder":
        return os.mkdir(name, entry.mode | 0o700, dir_fd=inside.fd)
    draft = f"{OURS}-{os.urandom(8).hex()}"
    try:
        if entry.kind == "link":
            os.symlink(entry.target, draft, dir_fd=inside.fd)
        else:
            with inside.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL) as file:
                _copy(archive, file, entry.size)
                file.flush()
                os.chmod(file.fileno(), entry.mode)
                os.utime(file.fileno(), ns=(entry.modified, entry.modified))
        os.replace(draft, name, src_dir_fd=inside.fd, dst_dir_fd=inside.fd)
    finally:
        inside.unlink(draft)


def _copy(source: IO[bytes], target: IO[bytes], most: int) -> int:
    """Copy up to `most` bytes, and return how many there were."""
    copied = 0
    while data := source.read(min(most - copied, 2**20)):
        copied += target.write(data)
    return copied
