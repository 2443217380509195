"""Sandboxes: bubblewrap where user namespaces are allowed, else Landlock. A nanny builds one and forks into it."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path

from ...errors import IsolationUnavailable
from ..protocol import SandboxSpec
from . import bubblewrap, landlock, linux
from .box import Box

_METHODS: dict[str, type[Box]] = {"bubblewrap": bubblewrap.Bubblewrap, "landlock": landlock.Landlock}


@functools.cache
def choose(method: str = "auto") -> type[Box]:
    """Decided by a trial, and never by a start that fails: that would weaken a sandbox by accident."""
    problems = []
    for name, kind in _METHODS.items():
        if method in ("auto", name):
            if not (problem := linux.problem() or kind.problem()):
                return kind
            problems.append(problem)
    raise IsolationUnavailable(
        f"This node cannot make a sandbox: {'; '.join(dict.fromkeys(problems))}. "
        "Install bubblewrap and allow user namespaces, or use Linux 6.12 or later with Landlock."
    )


def build(sandbox_spec: SandboxSpec, home: Path) -> Box:
    """`home` is emptied: a sandbox that was there before may have left links in it."""
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    return choose(sandbox_spec.method)(sandbox_spec, home)
