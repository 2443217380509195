"""What the user is told about their files. Each thing is told once, and a problem again if it comes back."""

from __future__ import annotations

import posixpath
import shlex
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

from ..units import format_names, format_size
from . import rules as sync
from .left_out import why
from .rules import Limits, above

LEFT_OUT = f"{sync.OURS}-left-out"
"""The file, in the mirror, that lists what was not sent."""
_LISTED = 2000
_EXPECTED = (sync.HIDDEN, sync.OWN_RULES, sync.ENVIRONMENT)


def unfetched(kernel: str, root: str) -> str:
    """Return where the last files of a kernel are, if they may not have come back, and how to get them."""
    return (
        f"Some of what the kernel {kernel} wrote may not have come back. It stays on its node, in {root}. "
        f"To fetch it: `{_cp(f'{kernel}:{root}', 'recovered')}`."
    )


class Notices:
    """Paths are shown from the project's root. Commands are for the working directory, `workdir` within it."""

    def __init__(self, notice: Callable[[str], None], limits: Limits, kernel: Callable[[], str], workdir: str) -> None:
        self.tell, self._limits, self._kernel = notice, limits, kernel
        self._workdir = workdir
        self.lasting: set[str] = set()
        """The notices that say where a file is, and so still matter once the kernel has ended."""
        self._told: set[Hashable] = set()
        self._failing: set[str] = set()
        self._waiting: dict[str, set[str]] = {}
        self._out_of_sync: set[str] = set()

    def tell_lasting(self, text: str) -> None:
        self.lasting.add(text)
        self.tell(text)

    def once(self, key: Hashable, text: str) -> None:
        if key not in self._told:
            self._told.add(key)
            self.tell(text)

    def too_large(self, size: int, limit: int) -> str:
        return f"{format_size(size)}, over the limit of {format_size(limit)}"

    def not_sent(self, left: Mapping[str, str]) -> None:
        unexpected = {path: reason for path, reason in left.items() if reason not in _EXPECTED}
        refused = {path: reason for path, reason in unexpected.items() if reason == sync.NO_ROOM}
        if not (new := self._new("not sent", unexpected) | self._new("refused", refused)):
            return
        text = f"Not sent to the kernel: {self._some(new)}."
        if path := self._copyable(new):
            command = _cp(_local(path), f"{self._kernel()}:{path}")
            if set(new.values()) == {sync.NO_ROOM}:
                text += f" To send one, in the notebook's folder: `{command}`."
            else:
                text += f" A cell that names one gets it first. Or, in the notebook's folder: `{command}`."
        if sync.CROWDED in new.values():
            text += f" Listing what the kernel does not need in {sync.OWN_RULES} makes room."
        self.tell(f"{text} `!cat {self._from_workdir(LEFT_OUT)}` lists all that was left out.")

    def not_fetched(self, left: Mapping[str, str], root: str) -> None:
        if new := self._new("not fetched", left):
            text = f"Staying on the node, in {root}: {self._some(new)}."
            if path := self._copyable(new):
                command = _cp(f"{self._kernel()}:{path}", _local(path))
                text += f" To fetch one, in the notebook's folder: `{command}`."
            self.tell_lasting(text)

    def failed(self, problems: Mapping[str, str]) -> None:
        if untold := [path for path in problems if self._failing.isdisjoint([path, *above(path)])]:
            self._failing.update(untold)
            new = {path: problems[path] for path in sorted(untold, key=_prominence)}
            self.tell_lasting(f"Could not sync {self._some(new)}. Nothing was overwritten; a later cell tries again.")

    def out_of_sync(self, problem: str) -> None:
        if problem not in self._out_of_sync:
            self._out_of_sync.add(problem)
            self.tell(f"Files are not in sync with the kernel: {problem}. The next cell tries again.")

    def note_in_sync(self) -> None:
        self._out_of_sync.clear()

    def note_edited(self, paths: Iterable[str]) -> None:
        """The user expects the next cell to see these edits, and so is told if one of them fails too."""
        self._failing.difference_update(paths)

    def note_unsettled(self, failed: Collection[str], waiting: Collection[str]) -> None:
        """Forget the problems of all other paths."""
        self._failing.intersection_update(failed)
        self._waiting = {path: told for path, told in self._waiting.items() if path in waiting}

    def sending(self, paths: Iterable[str], size: int) -> str:
        return f"Sending {_few(paths)} ({format_size(size)}), which the cell names. It stays in sync from now on."

    def conflict(self, path: str, copy: str, *, kernel_first: bool, was_open: bool) -> None:
        cause = "changed both here and on the node"
        if was_open:
            cause = (
                f"differs between the two sides, and is open for writing {'in the kernel' if kernel_first else 'here'}"
            )
        outcome = "The kernel's version keeps the name, and yours" if kernel_first else "The kernel's version"
        self.tell_lasting(f"{_shown(path)} {cause}. {outcome} is now {_shown(copy)}.")

    def waiting(self, path: str, *, open_here: bool, open_there: bool) -> None:
        if open_here and open_there:
            text = "is open for writing both here and in the kernel. The two differ until one side closes it."
        elif open_here:
            text = "is open for writing on this machine. The kernel's changes to it arrive when it is closed."
        else:
            text = "is open for writing in the kernel. Your change to it is sent when the kernel closes it."
        if text not in (told := self._waiting.setdefault(path, set())):
            told.add(text)
            self.tell(f"{_shown(path)} {text}")

    def trashed(self, path: str, trash: str) -> None:
        self.once("trash", f"The kernel deleted {_shown(path)}. What it deletes is kept here, in {trash}/.")

    def listing(self, left: Mapping[str, str]) -> bytes:
        order = sorted(left, key=lambda path: (left[path] == sync.HIDDEN, path.count("/"), path))
        lines = [f"{_shown(path)[:200]}\t{why(left[path], self._limits)}\n" for path in order[:_LISTED]]
        return ("".join(lines) + f"and {len(order) - _LISTED:,} more\n" * (len(order) > _LISTED)).encode()

    def _new(self, topic: str, reasons: Mapping[str, str]) -> dict[str, str]:
        """Return what has not been told, by itself or with its folder. Of numbered checkpoints, the first is told."""

        def key(path: str) -> Hashable:
            return topic, "".join(mark for mark in path if not mark.isdigit())

        untold = [path for path in reasons if self._told.isdisjoint(map(key, [path, *above(path)]))]
        new = {path: reasons[path] for path in sorted(untold, key=_prominence)}
        self._told.update(map(key, new))
        return new

    def _some(self, reasons: Mapping[str, str]) -> str:
        groups: dict[str, list[str]] = {}
        for path, reason in reasons.items():
            groups.setdefault(reason, []).append(path)
        parts = [f"{_few(paths)} ({why(reason, self._limits)})" for reason, paths in groups.items()]
        rest = sum(len(paths) for paths in list(groups.values())[5:])
        return "; ".join(parts[:5] + [f"and {rest:,} more"] * bool(rest))

    def _copyable(self, reasons: Mapping[str, str]) -> str | None:
        paths = (path for path, reason in reasons.items() if reason not in (sync.SPECIAL, sync.MISNAMED))
        return next(map(self._from_workdir, paths), None)

    def _from_workdir(self, path: str) -> str:
        return posixpath.relpath(f"/{path}", f"/{self._workdir}")


def _cp(source: str, target: str) -> str:
    return _shown(shlex.join(["raykernels", "cp", source, target]))


def _prominence(path: str) -> tuple[int, str]:
    return path.count("/"), path


def _few(paths: Iterable[str]) -> str:
    return format_names(map(_shown, paths), 4)


def _local(path: str) -> str:
    """So that the command takes it for neither an option nor a kernel's name."""
    return posixpath.join(".", path) if path.startswith("-") or ":" in path else path


def _shown(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
