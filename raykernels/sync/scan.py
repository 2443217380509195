"""One pass over a folder: which of its files belong in the mirror, and why each other one does not."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..errors import RayKernelsError
from ..wire.files import FOLDER, OTHER, Stamp
from . import rules as sync
from .folder import Folder, Inside, printable
from .names import UnusableName
from .rules import Limits, Rules, Scope, Weight, above

_MAX_RULES = 128 * 2**10
_MAX_DEPTH = 64
_MAX_NEIGHBOURS = 1000
"""How many of the other files in a passage are listed one by one."""


class _Full(Exception):
    """A part holds more than there is room for."""


@dataclass
class Part:
    """What a scan found at and under one path."""

    stamps: dict[str, Stamp] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    watches: dict[int, str] = field(default_factory=dict)
    size: int = 0

    def add(self, other: Part) -> None:
        self.stamps.update(other.stamps)
        self.left.update(other.left)
        self.watches.update(other.watches)


@dataclass
class Found(Part):
    """What a scan found in all. `size` and `files` count what no cell named."""

    rules: Rules = field(default_factory=Rules)
    """Its scope has only those named paths that there was room for."""
    files: int = 0
    crowded: set[str] = field(default_factory=set)
    """The files and folders that there was no room for."""
    ways: set[str] = field(default_factory=set)
    """The folders above the named paths, whether or not they exist."""
    passages: dict[str, str] = field(default_factory=dict)
    """Those of them that are left out but for what was named, with the reason."""


@dataclass(frozen=True)
class Policy:
    """`share` is that of `rules.admit`. `withheld` is a path that is left out whatever the rules say."""

    limits: Limits
    share: float = 1
    withheld: str | None = None

    def reason(self, rules: Rules, path: str, stamp: Stamp, named: bool) -> str | None:
        if path == self.withheld:
            return sync.HIDDEN
        return rules.reason(path, stamp is FOLDER, named) or (sync.SPECIAL if stamp is OTHER else None)

    def counted(self, stamp: Stamp | None) -> int:
        """Return what a file adds to the total. One that is too large to be sent adds nothing."""
        return stamp.size if stamp and stamp.size <= self.limits.file else 0


class Scan:
    """With no `texts` it reads the folder's own ignore files. `watch` is called for each folder before it is listed."""

    def __init__(
        self,
        folder: Folder,
        policy: Policy,
        texts: dict[str, str] | None,
        before: Found,
        watch: Callable[[Inside], int | None],
    ) -> None:
        self._folder, self._policy, self._before, self._watch = folder, policy, before, watch
        self._reads_rules = texts is None
        self._found = Found(rules=Rules(texts), crowded=set(before.crowded))
        self._listings: dict[str, list[str]] = {}
        self._same_rules = True

    def run(self, scope: Scope) -> Found:
        rules = self._found.rules
        rules.scope = Scope(scope.workdir)
        self._list("")
        self._scan_named(scope.named)
        self._same_rules &= rules.scope.names >= self._before.rules.scope.names
        with contextlib.ExitStack() as stack:
            self._scan_units(dict(self._units(stack)))
        self._note_passages()
        return self._found

    def _list(self, folder: str) -> list[str] | None:
        """Return the names in a folder on the way to the working directory or a named path. None if it has gone."""
        if folder not in self._listings:
            try:
                with self._folder.enter(folder) as inside:
                    self._listings[folder] = self._enter(inside, folder and f"{folder}/", self._found)
            except OSError:
                if not folder:
                    raise
                return None
        return self._listings[folder]

    def _scan_named(self, named: tuple[str, ...]) -> None:
        found, rules = self._found, self._found.rules
        room = Weight(sync.MAX_NAMED_FILES, self._policy.limits.named)
        for path in named:
            if rules.scope.is_named(path):
                continue
            part = Part()
            if obstacle := self._obstacle(path):
                if self._folder.look(path):
                    part.left[path] = obstacle
            else:
                try:
                    with self._folder.beside(path) as (inside, _):
                        self._visit(inside, path, part, room, named=True)
                except _Full:
                    continue
                except (FileNotFoundError, NotADirectoryError, UnusableName):
                    pass
            found.add(part)
            found.ways.update(above(path))
            room = Weight(room.files - len(part.stamps), room.size - part.size)
            rules.scope = Scope(rules.scope.workdir, (*rules.scope.named, path))

    def _obstacle(self, path: str) -> str | None:
        """Return why a folder above a named path cannot be entered, if one cannot."""
        for folder in above(path):
            if reason := self._policy.reason(self._found.rules, folder, FOLDER, True):
                return reason
            if self._list(folder) is None:
                return sync.UNREADABLE if self._folder.look(folder) is FOLDER else sync.SPECIAL
        return None

    def _units(self, stack: contextlib.ExitStack) -> Iterator[tuple[str, Inside]]:
        """Yield what lies in the working directory and in each folder above it, with the folder that it is in."""
        scope = self._found.rules.scope
        for folder in ["", *above(scope.workdir and f"{scope.workdir}/")]:
            if (names := self._list(folder)) is None:
                return
            inside = stack.enter_context(self._folder.enter(folder))
            if folder:
                self._found.stamps[folder] = FOLDER
            for name in names:
                path = f"{folder}/{name}" if folder else name
                if not (scope.leads_to_workdir(path) or path in scope.names):
                    yield path, inside

    def _scan_units(self, units: dict[str, Inside]) -> None:
        found, known = self._found, self._before.stamps
        limits, share = self._policy.limits, self._policy.share
        loose: dict[str, Part] = {}
        folders: dict[str, Part] = {}
        files = size = effort = 0
        found.crowded &= units.keys()
        for path in sorted(units, key=lambda path: (path not in known, -path.count("/"), path[-3:] != ".py", path)):
            if path in found.crowded:
                continue
            # However large the folder, the work is bounded: past the limits only small things can still get in.
            past = path not in known and (files > limits.files or size > limits.total)
            room = limits.files if not past else 100 if effort > 3 * limits.files else int(limits.files * share)
            part = Part()
            try:
                if effort > 6 * limits.files and past:
                    raise _Full
                self._visit(units[path], path, part, Weight(room, limits.total), named=False)
            except _Full:
                found.crowded.add(path)
                files += limits.files + 1
            else:
                files += len(part.stamps)
                size += part.size
                if part.stamps:
                    (folders if part.stamps[path] == FOLDER else loose)[path] = part
                else:
                    found.add(part)
            effort += len(part.stamps) + len(part.left)

        def weights(parts: dict[str, Part]) -> dict[str, Weight]:
            return {path: Weight(len(part.stamps), part.size) for path, part in parts.items()}

        too_large = dict.fromkeys(found.crowded, Weight(limits.files + 1, 0))
        admitted = sync.admit(weights(loose), weights(folders) | too_large, known, limits, share)
        for path, part in (loose | folders).items():
            if path in admitted:
                found.add(part)
                found.files += len(part.stamps)
                found.size += part.size
            else:
                found.crowded.add(path)
        found.left.update(dict.fromkeys(map(printable, found.crowded), sync.CROWDED))

    def _note_passages(self) -> None:
        """Of a folder that is left out but for a named path, list the rest in its place."""
        found = self._found
        for folder in sorted(found.ways & self._listings.keys()):
            if not (reason := found.left.get(folder) or found.passages.get(folder.rpartition("/")[0])):
                continue
            found.passages[folder] = reason
            if len(self._listings[folder]) > _MAX_NEIGHBOURS:
                continue
            found.left.pop(folder, None)
            for path in (f"{folder}/{printable(name)}" for name in self._listings[folder]):
                if path not in found.stamps:
                    found.left.setdefault(path, found.rules.reason(path, False, named=True) or reason)

    def _enter(self, inside: Inside, prefix: str, part: Part) -> list[str]:
        """Watch a folder, then list it: in that order no change is missed."""
        if (watch := self._watch(inside)) is not None:
            part.watches[watch] = prefix
        names, texts = inside.names(), self._found.rules.texts
        for name in (sync.OWN_RULES, sync.GIT_RULES):
            if self._reads_rules and name in names:
                try:
                    with inside.open(name) as file:
                        texts[prefix + name] = file.read(_MAX_RULES).decode("utf-8-sig", "replace")
                except OSError as error:
                    # Sending what an unreadable file was meant to hold back would be worse than not sending.
                    if error.errno not in (errno.ENOENT, errno.ELOOP):
                        raise
                if name == sync.OWN_RULES and "\0" in texts.get(prefix + name, ""):
                    raise RayKernelsError(f"{prefix}{name} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
            self._same_rules &= texts.get(prefix + name) == self._before.rules.texts.get(prefix + name)
        return names

    def _visit(self, inside: Inside, path: str, part: Part, room: Weight, named: bool) -> None:
        name = path.rpartition("/")[2]
        if path in self._found.rules.scope.names:
            return  # it has been scanned, with limits of its own
        if not name.isascii() and printable(name) != name:
            part.left[printable(path)] = sync.MISNAMED
            return
        try:
            if (stamp := inside.look(name)) is None:
                return
            if reason := self._reason(path, stamp, named):
                part.left[path] = reason
            elif stamp is not FOLDER:
                part.stamps[path] = stamp
                part.size += stamp.size if named else self._policy.counted(stamp)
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
                        self._visit(child, f"{path}/{each}", part, room, named)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            part.left[path] = sync.UNREADABLE
        if len(part.stamps) > room.files or len(part.left) > 10 * max(room.files, 1) or part.size > room.size:
            raise _Full

    def _reason(self, path: str, stamp: Stamp, named: bool) -> str | None:
        if self._same_rules and (known := self._before.stamps.get(path)) and known.kind == stamp.kind:
            return None  # matching patterns would be most of a scan's time
        return self._policy.reason(self._found.rules, path, stamp, named)
