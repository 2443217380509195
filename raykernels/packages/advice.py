"""The one line that tells a user that the kernel's environment is not what their project needs."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..errors import InvalidRequest
from ..sync.project import Project
from ..wire.packages import LOCK_FILE, PYPROJECT, Installed
from . import indexes, reading
from .text import named_requirements, read_text

NAMED_AT_MOST = 3


def requirements_of(file: Path, project: Project) -> list[Requirement]:
    """Return what a lock file, pyproject.toml or requirements file asks for by name."""
    if file.name == LOCK_FILE:
        lines = _exported(file)
    elif file.name == PYPROJECT:
        lines = indexes.read_toml(file)["project"]["dependencies"]
    else:
        found = reading.read(str(file), project, os.environ)
        lines = list(found.spec.requirements) if found else []
    return list(named_requirements(lines))


def _exported(lock: Path) -> list[str]:
    import uv

    command = [uv.find_uv_bin(), "export", "--frozen", "--offline", "--no-hashes", "--no-header", "--no-annotate"]
    done = subprocess.run(command, cwd=lock.parent, capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL)
    if done.returncode:
        raise InvalidRequest(f"uv cannot read {lock}: {' '.join(done.stderr.split())[:300]}")
    return done.stdout.splitlines()


def about_packages(file: Path, needed: list[Requirement], installed: Installed) -> str | None:
    unmet = {}
    for requirement in needed:
        name = canonicalize_name(requirement.name)
        version = installed.versions.get(name)
        # No option changes the kernel's Ray, or its raykernels.
        if name in ("ray", "raykernels") or (requirement.marker and not requirement.marker.evaluate(installed.markers)):
            continue
        if version is None:
            unmet[name] = f"{name} is missing"
        elif not requirement.specifier.contains(version, prereleases=True):
            unmet[name] = f"{name} is {version}, not {str(requirement.specifier).removeprefix('==')}"
    if not unmet:
        return None
    more = f"; and {len(unmet) - NAMED_AT_MOST} more" if len(unmet) > NAMED_AT_MOST else ""
    listed = "; ".join(list(unmet.values())[:NAMED_AT_MOST])
    return (
        f"The kernel does not have what {file.name} asks for ({listed}{more}). "
        "Start it with --packages auto, or packages='auto'."
    )


def about_python(project: Project, version: str) -> str | None:
    """Compare the kernel's Python with the project's .python-version, or else with the one that runs this."""
    file = project.root / ".python-version"
    pinned = re.search(r"^[^#\d\n]*(\d+\.\d+)", read_text(file), re.M) if file.is_file() else None
    ours = pinned[1] if pinned else ".".join(platform.python_version_tuple()[:2])
    theirs = ".".join(version.split(".")[:2])
    if theirs == ours:
        return None
    return (
        f"The kernel runs Python {theirs}, and {'.python-version asks for' if pinned else 'yours is'} {ours}. Choose "
        f"a Python {ours} kernelspec that the nodes have with --kernel-name, or kernel_name=."
    )
