"""What the user is told about their files: each thing once."""

from __future__ import annotations

import posixpath
import shlex
from collections.abc import Callable, Hashable, Iterable, Mapping

from ..units import format_size
from . import rules as sync
from .rules import Limits

LEFT_OUT = f"{sync.OURS}-left-out"
"""The file, in the mirror, that lists what was not sent."""
_LISTED = 2000
_EXPECTED = (sync.HIDDEN, sync.OWN_RULES, sync.ENVIRONMENT)


class Notices:
    def __init__(self, notice: Callable[[str], None], limits: Limits, kernel: Callable[[], str]) -> None:
        self.tell, self._limits, self._kernel = notice, limits, kernel
        self._told: set[Hashable] = set()

    def once(self, key: Hashable, text: str) -> None:
        if key not in self._told:
            self._told.add(key)
            self.tell(text)

    def too_large(self, size: int) -> str:
        return f"{format_size(size)}, over the limit of {format_size(self._limits.file)}"

    def not_sent(self, left: Mapping[str, str]) -> None:
        if not (new := self._new("not sent", {path: why for path, why in left.items() if why not in _EXPECTED})):
            return
        text = f"Not sent to the kernel: {self._some(new)}."
        if path := _copyable(new):
            text += f" To send one, in the notebook's folder: `{self._cp(_local(path), f'{self._kernel()}:{path}')}`."
        if sync.GIT_RULES in new.values():
            text += f" A line `!PATH` in {sync.OWN_RULES} keeps an ignored path in sync."
        if sync.CROWDED in new.values():
            text += f" Listing what the kernel does not need in {sync.OWN_RULES} makes room."
        self.tell(f"{text} `!cat {LEFT_OUT}` lists all that was left out.")

    def not_fetched(self, left: Mapping[str, str], root: str) -> None:
        if new := self._new("not fetched", {path: why for path, why in left.items() if why != sync.HIDDEN}):
            text = f"Staying on the node, in {root}: {self._some(new)}."
            if path := _copyable(new):
                command = self._cp(f"{self._kernel()}:{path}", _local(path))
                text += f" To fetch one, in the notebook's folder: `{command}`."
            self.tell(text)

    def failed(self, problems: Mapping[str, str]) -> None:
        if new := self._new("failed", problems):
            self.tell(f"Could not sync {self._some(new)}. Nothing was overwritten; a later cell tries again.")

    def conflict(self, path: str, copy: str) -> None:
        self.tell(f"{_shown(path)} changed both here and on the node. The kernel's version is now {_shown(copy)}.")

    def trashed(self, path: str, trash: str) -> None:
        self.once("trash", f"The kernel deleted {_shown(path)}. What it deletes is kept here, in {trash}/.")

    def listing(self, left: Mapping[str, str]) -> bytes:
        order = sorted(left, key=lambda path: (left[path] == sync.HIDDEN, path.count("/"), path))
        lines = [f"{_shown(path)[:200]}\t{self._why(left[path])}\n" for path in order[:_LISTED]]
        return ("".join(lines) + f"and {len(order) - _LISTED:,} more\n" * (len(order) > _LISTED)).encode()

    def _new(self, topic: str, reasons: Mapping[str, str]) -> dict[str, str]:
        """A run that saves a checkpoint each epoch is told of the first."""

        def key(path: str) -> Hashable:
            return topic, "".join(mark for mark in path if not mark.isdigit())

        new = {path: reasons[path] for path in sorted(reasons, key=_prominence) if key(path) not in self._told}
        self._told.update(map(key, new))
        return new

    def _why(self, reason: str) -> str:
        if reason == sync.CROWDED:
            return f"past the limit of {self._limits.files:,} files or {format_size(self._limits.total)} in all"
        return f"in {reason}" if reason in (sync.GIT_RULES, sync.OWN_RULES) else reason

    def _some(self, reasons: Mapping[str, str]) -> str:
        groups: dict[str, list[str]] = {}
        for path, reason in reasons.items():
            groups.setdefault(reason, []).append(path)
        parts = [f"{_few(paths)} ({self._why(reason)})" for reason, paths in groups.items()]
        rest = sum(len(paths) for paths in list(groups.values())[5:])
        return "; ".join(parts[:5] + [f"and {rest:,} more"] * bool(rest))

    def _cp(self, source: str, target: str) -> str:
        return _shown(shlex.join(["raykernels", "cp", source, target]))


def _copyable(reasons: Mapping[str, str]) -> str | None:
    return next((path for path, why in reasons.items() if why not in (sync.SPECIAL, sync.MISNAMED)), None)


def _prominence(path: str) -> tuple[int, str]:
    return path.count("/"), path


def _few(paths: Iterable[str]) -> str:
    names = list(paths)
    return ", ".join(map(_shown, names[:4])) + f" and {len(names) - 4:,} more" * (len(names) > 4)


def _local(path: str) -> str:
    """So that the command takes it for neither an option nor a kernel's name."""
    return posixpath.join(".", path) if path.startswith("-") or ":" in path else path


def _shown(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
