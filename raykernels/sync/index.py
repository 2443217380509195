"""Finding what has changed in a folder: from inotify where there is one, else by scanning."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import logs
from ..errors import RayKernelsError
from ..node.linux import mounts
from ..wire.files import FOLDER, OTHER, Changes, Stamp
from . import rules as sync
from .folder import Folder, Inside, printable
from .rules import Limits, Rules, Weight

_MAX_RULES = 128 * 2**10
_MAX_DEPTH = 64
_REMOTE = ("nfs", "cifs", "smb", "9p", "fuse", "virtiofs", "lustre", "ceph", "gpfs", "beegfs", "vboxsf", "fakeowner")
_REMOTE_TRUST = 2.0
"""Inotify misses what other machines write, so on a network filesystem a scan is believed only for this long."""


class _Full(Exception):
    pass


@dataclass
class _Part:
    """What a scan found under one top-level name."""

    stamps: dict[str, Stamp] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    watches: dict[int, str] = field(default_factory=dict)
    size: int = 0


class Index:
    """The stamps of a folder's files, and the reasons why others are left out.

    With no `rules` it reads the folder's own ignore files.
    `share` is that of `rules.admit`. `withheld` is a path that is left out whatever the rules say.
    """

    def __init__(
        self, folder: Folder, limits: Limits, rules: Rules | None = None, share: float = 1, withheld: str | None = None
    ) -> None:
        self._withheld = withheld
        self.rules = self._reading = rules or Rules()  # other threads must not see rules half read
        self.stamps: dict[str, Stamp] = {}
        self.left: dict[str, str] = {}
        self._folder, self._limits, self._share, self._reads_rules = folder, limits, share, rules is None
        self._crowded: set[str] = set()
        self._size = 0
        self._scanned: float | None = None
        self._remote = self._same_rules = False
        self._inotify: Any = None
        self._watches: dict[int, str] = {}
        self._spare_watches: set[int] = set()
        self._lock = threading.Lock()
        self._started = self._closed = False

    @property
    def prompt(self) -> bool:
        """Whether `fileno` becomes readable at every change."""
        return self._inotify is not None and not self._remote

    def fileno(self) -> int | None:
        return self._inotify.fileno() if self._inotify else None

    def accepts(self, path: str, is_folder: bool) -> bool:
        """Whether the rules let `path` into the folder."""
        withheld = self._withheld and f"{path}/".lower().startswith(f"{self._withheld}/".lower())
        return not withheld and self.rules.allows(path, is_folder)

    def covers(self, path: str, is_folder: bool) -> bool:
        """Whether `path` would be among the stamps if it existed."""
        return path.partition("/")[0] not in self._crowded and self.accepts(path, is_folder)

    def stirred(self) -> bool:
        """Return False only if `refresh` would find nothing. It never waits."""
        if not self._lock.acquire(blocking=False):
            return True
        try:
            if self._must_scan():
                return True
            poller = select.poll()
            poller.register(self._inotify, select.POLLIN)
            return bool(poller.poll(0))
        finally:
            self._lock.release()

    def refresh(self) -> Changes:
        """Return what has changed since the last call. It blocks, so run it in a thread."""
        try:
            with self._lock:
                if self._closed:
                    return Changes()
                if not self._started:
                    self._start()
                changes = Changes()
                try:
                    if not self._follow_events(changes) or self._must_scan():
                        self._rescan(changes)
                except BaseException:
                    self._scanned = None
                    raise
                return changes
        finally:
            if self._closed:
                self.close()

    def close(self) -> None:
        self._closed = True
        if self._lock.acquire(blocking=False):  # else the refresh that is under way does it
            self._stop_watching()
            self._lock.release()

    def _start(self) -> None:
        self._started = True
        if sys.platform == "linux":
            import inotify_simple

            with logs.ignoring("use inotify", OSError):  # each user has only so many instances
                self._inotify = inotify_simple.INotify()
            mount = mounts.holding(Path(os.path.realpath(self._folder.path)))
            self._remote = mount is not None and mount.filesystem.startswith(_REMOTE)

    def _stop_watching(self) -> None:
        inotify, self._inotify = self._inotify, None
        if inotify:
            inotify.close()

    def _must_scan(self) -> bool:
        if self._inotify is None or self._scanned is None:
            return True
        return self._remote and time.monotonic() - self._scanned > _REMOTE_TRUST

    def _follow_events(self, changes: Changes) -> bool:
        """Take in events about single files. False if it takes a scan to be sure."""
        if self._inotify is None:
            return False
        from inotify_simple import flags

        paths = set()
        for event in self._inotify.read(timeout=0):
            if event.mask & flags.Q_OVERFLOW:
                return False
            if (prefix := self._watches.get(event.wd)) is None:
                continue
            if not event.name or event.name in (sync.OWN_RULES, sync.GIT_RULES, "pyvenv.cfg"):
                return False
            if event.mask & flags.ISDIR and prefix + event.name in self.stamps:
                return False  # perhaps another folder by the same name
            paths.add(prefix + event.name)
        for path in paths:
            if path.rpartition("/")[2].startswith(sync.OURS):
                continue
            old, new = self.stamps.get(path), self._folder.look(path)
            if path in self._crowded or printable(path) != path:
                if new is None or printable(path) not in self.left:
                    return False
                continue
            reason = new and (self._reason(path, new))
            new = None if reason else new
            size = self._size + self._counted(new) - self._counted(old)
            full = size > self._limits.total or (new and not old and len(self.stamps) >= self._limits.files)
            if FOLDER in (old, new) or full:
                return False
            self._size = size
            if not reason:
                self.left.pop(path, None)
            elif self.left.get(path) != reason:
                changes.left[path] = self.left[path] = reason
            if new != old:
                changes.stamps[path] = new
                if new:
                    self.stamps[path] = new
                else:
                    del self.stamps[path]
        return True

    def _reason(self, path: str, stamp: Stamp) -> str | None:
        if self._same_rules and (known := self.stamps.get(path)) and known.kind == stamp.kind:
            return None  # matching patterns would be most of a scan's time
        if path == self._withheld:
            return sync.HIDDEN
        return self._reading.reason(path, stamp is FOLDER) or (sync.SPECIAL if stamp is OTHER else None)

    def _counted(self, stamp: Stamp | None) -> int:
        return stamp.size if stamp and stamp.size <= self._limits.file else 0

    def _rescan(self, changes: Changes) -> None:
        self._spare_watches |= self._watches.keys()
        try:
            found = self._scan()
            if self._crowded and self._scanned is not None and self._reading.texts != self.rules.texts:
                self._crowded = set()  # new rules may have made room
                found = self._scan()
        except OSError as error:
            raise RayKernelsError(f"Cannot read the folder {self._folder.path}: {error.strerror}.") from None
        for watch in self._spare_watches - found.watches.keys() if self._inotify else ():
            with contextlib.suppress(OSError):
                self._inotify.rm_watch(watch)
        self._spare_watches.clear()
        changes.stamps.update({path: new for path, new in found.stamps.items() if self.stamps.get(path) != new})
        for path in self.stamps.keys() - found.stamps.keys():
            if path.partition("/")[0] not in self._crowded:
                changes.stamps[path] = None
        changes.left.update({path: why for path, why in found.left.items() if self.left.get(path) != why})
        self.stamps, self.left, self._watches, self._size = found.stamps, found.left, found.watches, found.size
        self.rules, self._scanned = self._reading, time.monotonic()

    def _scan(self) -> _Part:
        limits, whole, self._same_rules = self._limits, _Part(), True
        if self._reads_rules:
            self._reading = Rules()
        loose: dict[str, _Part] = {}
        folders: dict[str, _Part] = {}
        files = size = effort = 0
        with self._folder.enter() as root:
            names = self._enter(root, "", whole)
            self._crowded &= set(names)
            for name in sorted(names, key=lambda name: (name not in self.stamps, not name.endswith(".py"), name)):
                if name in self._crowded:
                    continue
                # However large the folder, the work is bounded: past the limits only small things can still get in.
                past = name not in self.stamps and (files > limits.files or size > limits.total)
                room = limits.files if not past else 100 if effort > 3 * limits.files else limits.files * self._share
                part = _Part()
                try:
                    if effort > 6 * limits.files and past:
                        raise _Full
                    self._visit(root, "", name, part, room)
                except _Full:
                    self._crowded.add(name)
                    files += limits.files + 1
                else:
                    files, size = files + len(part.stamps), size + part.size
                    if part.stamps:
                        (folders if part.stamps[name] == FOLDER else loose)[name] = part
                    else:
                        whole.left.update(part.left)
                effort += len(part.stamps) + len(part.left)

        def weights(parts: dict[str, _Part]) -> dict[str, Weight]:
            return {name: Weight(len(part.stamps), part.size) for name, part in parts.items()}

        too_large = dict.fromkeys(self._crowded, Weight(limits.files + 1, 0))
        admitted = sync.admit(weights(loose), weights(folders) | too_large, self.stamps, limits, self._share)
        for name, part in (loose | folders).items():
            if name in admitted:
                whole.stamps.update(part.stamps)
                whole.left.update(part.left)
                whole.watches.update(part.watches)
                whole.size += part.size
            else:
                self._crowded.add(name)
        whole.left.update(dict.fromkeys(map(printable, self._crowded), sync.CROWDED))
        return whole

    def _enter(self, inside: Inside, prefix: str, part: _Part) -> list[str]:
        """Watch a folder, then list it: in that order no change is missed."""
        if self._inotify:
            from inotify_simple import flags, masks

            mask = flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE | flags.CREATE | flags.DELETE | masks.MOVE
            try:
                where = inside.path if inside.fd is None else f"/proc/self/fd/{inside.fd}"
                watch = self._inotify.add_watch(where, mask | flags.DELETE_SELF | flags.MOVE_SELF | flags.EXCL_UNLINK)
                part.watches[watch] = prefix
                self._spare_watches.add(watch)
            except OSError:  # out of watches
                self._stop_watching()
        names = inside.names()
        for name in (sync.OWN_RULES, sync.GIT_RULES):
            if self._reads_rules and name in names:
                try:
                    with inside.open(name) as file:
                        self._reading.texts[prefix + name] = file.read(_MAX_RULES).decode("utf-8-sig", "replace")
                except OSError as error:
                    # Sending what an unreadable file was meant to hold back would be worse than not sending.
                    if error.errno not in (errno.ENOENT, errno.ELOOP):
                        raise
            self._same_rules &= self._reading.texts.get(prefix + name) == self.rules.texts.get(prefix + name)
        return names

    def _visit(self, inside: Inside, prefix: str, name: str, part: _Part, room: float) -> None:
        path = prefix + name
        if not name.isascii() and printable(name) != name:
            part.left[printable(path)] = sync.MISNAMED
            return
        try:
            if (stamp := inside.look(name)) is None:
                return
            if reason := self._reason(path, stamp):
                part.left[path] = reason
            elif stamp is not FOLDER:
                part.stamps[path] = stamp
                part.size += self._counted(stamp)
            elif path.count("/") >= _MAX_DEPTH:
                part.left[path] = sync.CROWDED
            else:
                with contextlib.closing(inside.child(name, False)) as child:
                    if child.look("pyvenv.cfg") or child.look("conda-meta"):
                        part.left[path] = sync.ENVIRONMENT
                        return
                    names = self._enter(child, path + "/", part)
                    part.stamps[path] = FOLDER
                    for each in names:
                        self._visit(child, path + "/", each, part, room)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            part.left[path] = sync.UNREADABLE
        if len(part.stamps) > room or len(part.left) > 10 * room or part.size > self._limits.total:
            raise _Full
