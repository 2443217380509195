"""Telling the user of writes that leave the mirror, and so will never reach their machine.

An audit hook notes what Python code writes. Native code and subprocesses raise no such events, so after each cell this
also looks in the two folders above the mirror, where `../` leads, and at the paths that the cell's text or its
variables hold.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

from ...sync.folder import file_time_now
from ...sync.project import mirror_holding
from ...sync.rules import OURS
from ...units import format_names
from .notices import warn

_MOST = 1000
_KEY = re.compile(r"[0-9a-f]{12}")
_NUMBERING = re.compile(r"[0-9a-f]{8,}|\d+")
_NOT_FILES = ("/dev", "/proc", "/sys")
_HOUSEKEEPING = re.compile(r"/\.|/__pycache__|/site-packages/|/session_(latest|\d{4}-)|\.lock$")
"""What libraries write for themselves: hidden caches, bytecode, Ray's logs and locks."""
_WRITTEN_ARGUMENT = {"open": 0, "os.mkdir": 0, "os.rename": 1, "sqlite3.connect": 0}
"""The audit events that write, each with the position of the path among its arguments."""


def install(shell: Any) -> None:
    """Watch the cells of a kernel that works in a mirror."""
    workdir, scratch = os.environ.get("RAYKERNELS_WORKDIR"), os.environ.get("RAYKERNELS_SCRATCH")
    if not (workdir and scratch and (mirror := mirror_holding(Path(workdir), Path(scratch)))):
        return
    writes = OutsideWrites(mirror, shell.user_ns)
    shell.events.register("pre_run_cell", writes.before_cell)
    shell.events.register("post_run_cell", writes.after_cell)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:  # Python calls a function sooner than a method
        if event in _WRITTEN_ARGUMENT:
            writes.note(event, arguments)

    sys.addaudithook(audit)


class OutsideWrites:
    def __init__(self, mirror: Path, variables: Mapping[str, object]) -> None:
        self._mirror = mirror
        self._variables = variables
        self._above = str(mirror.parent), str(mirror.parent.parent)
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._accounted_for = _as_prefixes([self._above[1], *_NOT_FILES])
        # Writing to TMPDIR or scratch is a way to keep a file on the node. In a sandbox, though, scratch is the home.
        on_purpose = [os.environ.get("TMPDIR", "/tmp"), str(mirror.parents[2])]
        self._on_purpose = _as_prefixes(folder for folder in on_purpose if os.path.realpath(folder) != self._home)
        self._first_cell_began = self._cell_began = 0
        self._listings: dict[str, tuple[int, list[str]]] = {}
        """For each folder above: the time of its last change, and what it held then that is no mirror."""
        self._noted: dict[str, None] = {}
        self._told: set[str] = set()

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Take in an audit event. An error here would fail the user's own call."""
        with contextlib.suppress(OSError, TypeError, LookupError):  # a descriptor may stand in for the path
            if len(self._noted) < _MOST and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                path = os.path.abspath(os.fsdecode(arguments[_WRITTEN_ARGUMENT[event]]))
                if self._may_be_a_result(path):
                    self._noted[path] = None

    def before_cell(self, info: object) -> None:
        self._cell_began = file_time_now()
        self._first_cell_began = self._first_cell_began or self._cell_began
        self._noted = {}

    def after_cell(self, result: Any) -> None:
        if not self._cell_began:  # IPython announces no empty cell, but reports its end
            return
        code = (result and result.info and result.info.raw_cell) or ""
        with contextlib.suppress(OSError):
            if paths := [*self._strays(), *self._written([*self._spelled_out(code), *self._computed(code)])]:
                warn(
                    f"{format_names(paths, 5)} {'were' if paths[1:] else 'was'} written outside the folder that is "
                    "mirrored. What is written there stays on the node, and will not reach your machine. Write within "
                    "the project, or start the kernel with a `project` that holds the path."
                )

    def _strays(self) -> Iterator[str]:
        for folder in self._above:
            for path in self._listing(folder):
                if path not in self._told and (written := next(_written_under(path, self._first_cell_began), None)):
                    self._told.add(path)
                    yield os.path.relpath(written)

    def _listing(self, folder: str) -> list[str]:
        changed = os.stat(folder).st_mtime_ns
        known, paths = self._listings.get(folder, (0, []))
        if changed != known:
            names = [name for name in os.listdir(folder) if not (name.startswith(OURS) or _KEY.fullmatch(name))]
            paths = [path for name in names if (path := os.path.join(folder, name)) != str(self._mirror)]
            # A second change within the clock's tick would leave the time as it is.
            self._listings[folder] = changed if changed < file_time_now() else 0, paths
        return paths

    def _spelled_out(self, code: str) -> Iterator[str]:
        if "/" in code or ".." in code:
            from ...sync.mentions import mentions

            yield from _paths_among(itertools.chain.from_iterable(mentions(code)))

    def _computed(self, code: str) -> Iterator[str]:
        """Yield the paths that Python wrote to, and those in the variables that the cell uses."""
        values = map(self._variables.get, set(re.findall(r"\w+", code[: 100 * _MOST])))
        held = _paths_among(str(value) for value in values if type(value) in (str, PosixPath))
        # A path into an earlier TMPDIR leads through a link to the present one.
        return (path for path in [*self._noted, *held] if self._may_be_a_result(os.path.realpath(path)))

    def _may_be_a_result(self, path: str) -> bool:
        if f"{path}/".startswith(self._accounted_for + self._on_purpose):
            return False
        return not _HOUSEKEEPING.search(path.removeprefix(self._home))

    def _written(self, paths: list[str]) -> Iterator[str]:
        """Yield the files that this cell wrote at or under each path. Of a numbered series only the first is named."""
        for path in paths:
            if f"{path}/".startswith(self._accounted_for) or self._mirror.is_relative_to(path):
                continue
            with contextlib.suppress(OSError):
                if _NUMBERING.sub("", path) in self._told or os.stat(path).st_ctime_ns < self._cell_began:
                    continue
                for file in _written_under(path, self._cell_began):
                    if (series := _NUMBERING.sub("", file)) not in self._told:
                        self._told.add(series)
                        yield file


def _as_prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{spelling}/" for folder in folders for spelling in {folder, os.path.realpath(folder)})


def _paths_among(texts: Iterable[str]) -> Iterator[str]:
    """Yield, as absolute paths, the texts that may lead out of the working directory."""
    for text in itertools.islice(texts, _MOST):
        if text.startswith(("/", "~/", "../")) and len(text) < _MOST and text.isprintable():
            yield os.path.abspath(os.path.expanduser(text))


def _written_under(path: str, since: int) -> Iterator[str]:
    """Yield the files at or under `path` that have been written since then, but no housekeeping below it."""
    nested = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in itertools.islice(nested, _MOST) if os.path.isdir(path) else [path]:
        if not _HOUSEKEEPING.search(file, len(path)) and os.lstat(file).st_ctime_ns >= since:
            yield file
