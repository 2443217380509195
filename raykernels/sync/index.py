"""Finding what has changed in a folder: from inotify where there is one, else by scanning."""

from __future__ import annotations

import contextlib
import select
import sys
import threading
import time
from dataclasses import replace
from typing import Any

from .. import logs
from ..errors import RayKernelsError
from ..wire.files import FOLDER, Changes, FilesWriters, Stamp
from . import rules as sync
from .filesystems import is_remote
from .folder import Folder, Inside, printable
from .operations import perform
from .rules import Rules, Scope
from .scan import Found, Policy, Scan

_REMOTE_TRUST = 2.0
"""Inotify misses what other machines write, so on a network filesystem a scan is believed only for this long."""


class Index:
    """The stamps of a folder's files, and the reasons why others are left out.

    With no `texts` it reads the folder's own ignore files.
    """

    def __init__(
        self, folder: Folder, policy: Policy, scope: Scope | None = None, texts: dict[str, str] | None = None
    ) -> None:
        self.scope = scope or Scope()
        """What the next refresh is to cover. `rules.scope` is what the last one did."""
        self._folder, self._policy, self._texts = folder, policy, texts
        self._found = Found(rules=Rules(texts, Scope(self.scope.workdir)))
        self._scanned: float | None = None
        self._scanned_for: Scope | None = None
        self._remote = False
        self._inotify: Any = None
        self._spare_watches: set[int] = set()
        self._lock = threading.Lock()
        self._started = self._closed = False

    @property
    def stamps(self) -> dict[str, Stamp]:
        return self._found.stamps

    @property
    def left(self) -> dict[str, str]:
        return self._found.left

    @property
    def passages(self) -> dict[str, str]:
        return self._found.passages

    @property
    def rules(self) -> Rules:
        return self._found.rules

    @property
    def prompt(self) -> bool:
        """Whether `fileno` becomes readable at every change."""
        return self._inotify is not None and not self._remote

    def fileno(self) -> int | None:
        return self._inotify.fileno() if self._inotify else None

    def accepts(self, path: str, is_folder: bool) -> bool:
        """Return whether the rules let `path` into the folder."""
        withheld = self._policy.withheld
        if withheld and f"{path}/".lower().startswith(f"{withheld}/".lower()):
            return False
        return self.rules.allows(path, is_folder)

    def covers(self, path: str, is_folder: bool) -> bool:
        """Return whether `path` would be among the stamps if it existed."""
        return not self._is_crowded(path) and self.accepts(path, is_folder)

    def max_size(self, path: str) -> int:
        """Return the size past which the file at `path` is not copied."""
        limits = self._policy.limits
        return max(limits.named, limits.file) if self.rules.scope.is_named(path) else limits.file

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

    def refresh(self, thorough: bool = False) -> Changes:
        """Return what has changed since the last call. It blocks, so run it in a thread.

        A `thorough` refresh scans, and suspects every file that is open for writing: inotify does not report writes
        through a memory map, and they may leave the stamp as it was.
        """
        try:
            with self._lock:
                if self._closed:
                    return Changes()
                if not self._started:
                    self._start()
                changes = Changes()
                try:
                    if not self._follow_events(changes) or self._must_scan() or thorough:
                        self._rescan(changes)
                except BaseException:
                    self._scanned = None
                    raise
                if thorough:
                    files = [path for path, stamp in self.stamps.items() if stamp.kind == "file"]
                    writers = perform(self._folder, FilesWriters("", files))
                    changes.suspects.update(path for path, is_open in zip(files, writers, strict=True) if is_open)
                changes.suspects = {path for path in changes.suspects if path in self.stamps} - changes.stamps.keys()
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
            self._remote = is_remote(self._folder.path)

    def _stop_watching(self) -> None:
        inotify, self._inotify = self._inotify, None
        if inotify:
            inotify.close()

    def _must_scan(self) -> bool:
        if self._inotify is None or self._scanned is None or self.scope is not self._scanned_for:
            return True
        return self._remote and time.monotonic() - self._scanned > _REMOTE_TRUST

    def _is_crowded(self, path: str) -> bool:
        scope = self.rules.scope
        return scope.unit(path) in self._found.crowded and not scope.is_named(path)

    def _follow_events(self, changes: Changes) -> bool:
        """Take in the events about single files. Return False if it takes a scan to be sure."""
        if self._inotify is None:
            return False
        from inotify_simple import flags

        paths, enough = set(), True
        for event in self._inotify.read(timeout=0):
            if event.mask & flags.Q_OVERFLOW:
                enough = False
            if (prefix := self._found.watches.get(event.wd)) is None:
                continue
            paths.add(path := prefix + event.name)
            if event.mask & flags.CLOSE_WRITE:
                changes.suspects.add(path)
            if not event.name or event.name in (sync.OWN_RULES, sync.GIT_RULES, "pyvenv.cfg"):
                enough = False
            if path in self._found.ways or (event.mask & flags.ISDIR and path in self.stamps):
                enough = False  # perhaps it is another folder by the same name
        return enough and all(self._update(path, changes) for path in paths)

    def _update(self, path: str, changes: Changes) -> bool:
        """Look at one path again. Return False if it takes a scan to be sure."""
        found, policy = self._found, self._policy
        folder, _, name = path.rpartition("/")
        if name.startswith(sync.OURS):
            return True
        old, new = found.stamps.get(path), self._folder.look(path)
        if path in found.crowded or printable(path) != path:
            return new is not None and printable(path) in found.left
        named = found.rules.scope.is_named(path)
        reason = new and policy.reason(found.rules, path, new, named)
        if new and not named:
            reason = reason or found.passages.get(folder)
        new = None if reason else new
        if FOLDER in (old, new):
            return False
        if not named:
            found.size += policy.counted(new) - policy.counted(old)
            found.files += bool(new) - bool(old)
            if found.size > policy.limits.total or found.files > policy.limits.files:
                return False
        if not reason:
            found.left.pop(path, None)
        elif found.left.get(path) != reason:
            changes.left[path] = found.left[path] = reason
        if new != old:
            changes.stamps[path] = new
            if new:
                found.stamps[path] = new
            else:
                del found.stamps[path]
        return True

    def _rescan(self, changes: Changes) -> None:
        before, scope = self._found, self.scope
        self._spare_watches |= before.watches.keys()
        try:
            found = self._scan(before, scope)
            if found.crowded and self._scanned is not None and found.rules.texts != before.rules.texts:
                found = self._scan(replace(before, crowded=set()), scope)  # new rules may have made room
        except OSError as error:
            raise RayKernelsError(f"Cannot read the folder {self._folder.path}: {error.strerror}.") from None
        for watch in self._spare_watches - found.watches.keys() if self._inotify else ():
            with contextlib.suppress(OSError):  # a watch ends by itself with its folder
                self._inotify.rm_watch(watch)
        self._spare_watches.clear()
        self._found = found
        self._scanned, self._scanned_for = time.monotonic(), scope
        changes.stamps.update({path: new for path, new in found.stamps.items() if before.stamps.get(path) != new})
        changes.stamps.update(
            {path: None for path in before.stamps.keys() - found.stamps if not self._is_crowded(path)}
        )
        changes.left.update({path: why for path, why in found.left.items() if before.left.get(path) != why})

    def _scan(self, before: Found, scope: Scope) -> Found:
        return Scan(self._folder, self._policy, self._texts, before, self._watch).run(scope)

    def _watch(self, inside: Inside) -> int | None:
        if not self._inotify:
            return None
        from inotify_simple import flags, masks

        mask = flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE | flags.CREATE | flags.DELETE | masks.MOVE
        where = inside.path if inside.fd is None else f"/proc/self/fd/{inside.fd}"
        with logs.ignoring("watch another folder with inotify", OSError):
            watch: int = self._inotify.add_watch(where, mask | flags.DELETE_SELF | flags.MOVE_SELF | flags.EXCL_UNLINK)
            self._spare_watches.add(watch)
            return watch
        self._stop_watching()
        return None
