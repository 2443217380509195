"""Which local folder is mirrored for a kernel, and where in it the kernel works."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from ..errors import InvalidRequest
from ..wire.files import MIRRORS
from .rules import OWN_RULES

AUTO = "auto"
PROJECT_VARIABLE = "RAYKERNELS_PROJECT_ROOT"
"""In a kernel, the path from the folder in which it started to the project's root. Unset, they are the same."""
_MARKS = (OWN_RULES, "pyproject.toml", ".git")
_HOLDERS_OF_HOMES = (Path("/home"), Path("/Users"))


class Project(NamedTuple):
    """`root` is the folder that is mirrored. `workdir` lies at or below it, and is the kernel's working directory."""

    root: Path
    workdir: Path

    @property
    def within(self) -> str:
        """The path of `workdir` from `root`, written with `/`. It is empty if they are the same folder."""
        return "/".join(self.workdir.relative_to(self.root).parts)


def resolve(workdir: object = None, project: object = None) -> Project | None:
    """Return the project for these two arguments of `start`, or None if neither is given.

    Without a `workdir` the kernel works in the current folder if that lies in the project, and else in its root.
    """
    if workdir is None and project is None:
        return None
    inner = Path.cwd().resolve() if workdir is None else _folder(workdir, "workdir")
    if project is None:
        return Project(inner, inner)
    if project == AUTO:
        return Project(nearest_root(inner), inner)
    root = _folder(project, "project")
    if inner.is_relative_to(root):
        return Project(root, inner)
    if workdir is None:
        return Project(root, root)
    raise InvalidRequest(f"workdir {inner} does not lie in project {root}. Name a project that holds it, or 'auto'.")


def nearest_root(workdir: Path) -> Path:
    """Return the nearest folder at or above `workdir` that is marked as a project. If none is, return `workdir`."""
    home = Path(os.path.expanduser("~")).resolve()
    for folder in (workdir, *workdir.parents):
        if home.is_relative_to(folder) or folder.parent in (folder, *_HOLDERS_OF_HOMES):
            break
        if any(os.path.lexists(folder / mark) for mark in _MARKS):
            return folder
    return workdir


def mirror_holding(path: Path, scratch: Path) -> Path | None:
    """On a node: return the root of the mirror that `path` lies in, if it lies in one."""
    parts = path.relative_to(scratch).parts if path.is_relative_to(scratch) else ()
    return scratch.joinpath(*parts[:3]) if len(parts) >= 3 and parts[0] == MIRRORS else None


def _folder(given: object, argument: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.path.isdir(os.path.expanduser(given)):
        raise InvalidRequest(f"{argument} must be a folder on this machine, and {str(given)!r} is not.")
    return Path(given).expanduser().resolve()
