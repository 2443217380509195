"""Telling the user of writes that leave the mirror, and so will never reach their machine.

After each cell it looks in the two folders above the mirror, where `../` leads, and at the paths that the cell's text
names. An audit hook would slow the user's code, and miss what native code and subprocesses write.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...sync.project import mirror_holding
from ...sync.rules import OURS

_CLOCK_LAG = 20 * 10**6
"""Files get their times from a clock that may be this many nanoseconds behind."""
_MOST = 1000
_KEY = re.compile(r"[0-9a-f]{12}")
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


def install(shell: Any) -> None:
    """Watch the cells of a kernel that works in a mirror."""
    workdir, scratch = os.environ.get("RAYKERNELS_WORKDIR"), os.environ.get("RAYKERNELS_SCRATCH")
    if workdir and scratch and (mirror := mirror_holding(Path(workdir), Path(scratch))):
        writes = OutsideWrites(mirror)
        shell.events.register("pre_run_cell", writes.before_cell)
        shell.events.register("post_run_cell", writes.after_cell)


class OutsideWrites:
    def __init__(self, mirror: Path) -> None:
        self._mirror = mirror
        self._above = str(mirror.parent), str(mirror.parent.parent)
        self._since = self._cell_began = time.time_ns() - _CLOCK_LAG
        self._listings: dict[str, tuple[int, list[str]]] = {}
        """For each folder above: the time of its last change, and what it held then that is no mirror."""
        self._told: set[str] = set()

    def before_cell(self, info: object) -> None:
        self._cell_began = time.time_ns() - _CLOCK_LAG

    def after_cell(self, result: Any) -> None:
        code = (result and result.info and result.info.raw_cell) or ""
        with contextlib.suppress(OSError):
            if paths := [*self._strays(), *self._named(code)]:
                print(
                    f"[raykernels] {', '.join(paths[:5])} was written outside the folder that is mirrored, so it stays "
                    "on the node and will not reach your machine. Write within the project, or start the kernel with "
                    "a `project` that holds the path. `raykernels cp` fetches what lies in scratch.",
                    file=sys.stderr,
                )

    def _strays(self) -> Iterator[str]:
        for folder in self._above:
            for path in self._listing(folder):
                if path not in self._told and (written := _written_under(path, self._since)):
                    self._told.add(path)
                    yield os.path.relpath(written)

    def _listing(self, folder: str) -> list[str]:
        changed = os.stat(folder).st_mtime_ns
        known, paths = self._listings.get(folder, (0, []))
        if changed != known:
            names = [name for name in os.listdir(folder) if not (name.startswith(OURS) or _KEY.fullmatch(name))]
            paths = [path for name in names if (path := os.path.join(folder, name)) != str(self._mirror)]
            # A second change within the clock's tick would leave the time as it is.
            self._listings[folder] = changed if changed < time.time_ns() - _CLOCK_LAG else 0, paths
        return paths

    def _named(self, code: str) -> Iterator[str]:
        if "/" not in code and ".." not in code:
            return
        from ...sync.mentions import mentions

        accounted_for = (f"{self._above[1]}/", *_NOT_FILES)
        for text in itertools.islice(itertools.chain.from_iterable(mentions(code)), _MOST):
            if not (text.startswith(("/", "~/", "../")) and text.isprintable()):
                continue
            path = os.path.abspath(os.path.expanduser(text))
            if f"{path}/".startswith(accounted_for) or self._mirror.is_relative_to(path):
                continue
            with contextlib.suppress(OSError):
                if (
                    os.stat(path).st_mtime_ns >= self._cell_began
                    and (kind := re.sub(r"\d+", "", path)) not in self._told
                ):
                    self._told.add(kind)
                    yield text


def _written_under(path: str, since: int) -> str | None:
    """Return a file at or under `path` that has been written since then."""
    nested = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    files = itertools.islice(nested, _MOST) if os.path.isdir(path) else [path]
    return next((file for file in files if os.lstat(file).st_mtime_ns >= since), None)
