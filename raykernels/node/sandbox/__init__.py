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
    """Return the kind of sandbox that works here. A trial decides, so that a failed start never picks a weaker one."""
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


def build(spec: SandboxSpec, home: Path) -> Box:
    """Make a sandbox in `home`. That folder is emptied first, since an earlier sandbox may have left links in it."""
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    return choose(spec.method)(spec, home)
