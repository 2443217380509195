"""What of the user's folder is not in the mirror, and what to say when a cell misses some of it."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..units import format_size
from . import rules as sync
from .project import Project
from .rules import Limits, Scope, above

_NOT_FOUND = re.compile(r"no such file|not found|not exist|non-?existent|no files found|unable to open", re.IGNORECASE)
_COPY = "`raykernels cp` or Kernel.upload"
_QUOTED = re.compile(r"""(['"])(.+?)\1""")
_WORD = re.compile(r"""[^\s'"`=,;|<>()]+""")
_FINAL = (sync.HIDDEN, sync.OWN_RULES, sync.ENVIRONMENT, sync.SPECIAL, sync.UNREADABLE, sync.MISNAMED)
"""The reasons that hold even for a path that a cell names."""


class LeftOut:
    """`reasons` says why each of some paths is left out. What lies under such a path is left out with it."""

    def __init__(self, reasons: Mapping[str, str], scope: Scope) -> None:
        self._reasons, self._scope = reasons, scope
        on_request = [path for path, reason in reasons.items() if reason not in _FINAL]
        self.any_on_request = bool(on_request)
        self._holders = {folder for path in on_request for folder in above(path)}

    def reason(self, path: str) -> str | None:
        for each in (path, *reversed([*above(path)])):
            if each in self._reasons or each in self._scope.names:
                return self._reasons.get(each)
        return None

    def is_named(self, path: str) -> bool:
        return self._scope.is_named(path)

    def on_request(self, path: str) -> bool:
        """Return whether `path` is left out only until a cell names it."""
        return self.reason(path) not in (None, *_FINAL)

    def holds_some_on_request(self, path: str) -> bool:
        return path in self._holders


def words(text: str) -> Iterator[str]:
    """Yield what may be a path in a command or a message: each quoted part, and each word."""
    yield from (match[2] for match in _QUOTED.finditer(text))
    yield from _WORD.findall(text)


def explain(error: Mapping[str, object], project: Project, mirror: str, left: LeftOut, limits: Limits) -> str | None:
    """If a cell's `error` says that a file was not found, and the user has it, return why and what to do."""
    message = str(error.get("evalue"))[:2000]
    if error.get("ename") != "FileNotFoundError" and not _NOT_FOUND.search(message):
        return None
    for word in itertools.islice(words(message), 50):
        if not word.isprintable() or not ("/" in word or "." in word.strip(".") or repr(word) in message):
            continue
        if word.startswith(f"{posixpath.dirname(mirror)}/"):
            word = posixpath.relpath(word, posixpath.join(mirror, project.within))
        for base in (project.workdir, project.root):
            if text := _explain_path(word, Path(os.path.normpath(base / word)), project, left, limits):
                return text
    return None


def _explain_path(word: str, local: Path, project: Project, left: LeftOut, limits: Limits) -> str | None:
    if not os.path.lexists(local):
        if local.is_relative_to(project.root) and left.is_named(local.relative_to(project.root).as_posix()):
            return None
        # The cell may have tried to write there, or to list a pattern.
        if not (local.parent.is_dir() and "/" in word) or project.workdir.is_relative_to(local.parent):
            return None
        local, word = local.parent, posixpath.dirname(word)
    if not local.is_relative_to(project.root):
        return (
            f"{word} is on your machine, but outside {project.root}, the folder that the kernel has. Start the kernel "
            f"with a `project` that holds it (--project auto finds the repository), or copy it with {_COPY}."
        )
    path = local.relative_to(project.root).as_posix()
    relative = Path(os.path.relpath(local, project.workdir)).as_posix()
    if os.path.isabs(word):
        return f"{word} is a path on your machine, and the kernel has that folder elsewhere. Write {relative!r}."
    if (reason := left.reason(path)) is None:
        return None
    return f"{word} is on your machine, but was not sent: {why(reason, limits)}. {_advice(path, relative, reason)}"


def _advice(path: str, relative: str, reason: str) -> str:
    if reason == sync.HIDDEN:
        hidden = next((part for part in path.split("/") if part.startswith(".")), posixpath.basename(path))
        return f"To send it, add the line `!{hidden}` to {sync.OWN_RULES}."
    if reason == sync.OWN_RULES:
        return "To send it, remove the line that excludes it."
    if reason == sync.SPECIAL:
        return f"Copy what it points to with {_COPY}."
    if reason in _FINAL:
        return f"Copy it with {_COPY}."
    if reason == sync.NO_ROOM:
        return f"Name a smaller part of it, copy it with {_COPY}, or raise RAYKERNELS_SYNC_MAX_NAMED."
    return f"Write its path in the cell, as {relative!r}, and it is sent first. Or copy it with {_COPY}."


def why(reason: str, limits: Limits) -> str:
    """Return a reason for leaving a path out as the user reads it."""
    if reason == sync.CROWDED:
        return f"past the limit of {limits.files:,} files or {format_size(limits.total)} in all"
    if reason == sync.NO_ROOM:
        return f"past the limit of {sync.MAX_NAMED_FILES:,} files or {format_size(limits.named)} for what cells name"
    return f"in {reason}" if reason in (sync.GIT_RULES, sync.OWN_RULES) else reason
