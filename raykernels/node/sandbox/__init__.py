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
def choose(method: str = "auto", alone: bool = False) -> type[Box]:
    """Return the kind of sandbox that works here. A trial decides, so that a failed start never picks a weaker one."""
    problems = []
    for name, kind in _METHODS.items():
        if method in ("auto", name):
            if not (problem := linux.problem() or kind.problem(alone)):
                return kind
            problems.append(problem)
    raise IsolationUnavailable(
        f"This node cannot make a sandbox: {'; '.join(dict.fromkeys(problems))}. {advice()} "
        f"Or use Linux {'6.2' if alone else '6.12'} or later with Landlock."
    )


def advice(root: Path = Path("/")) -> str:
    """Say how to make bubblewrap work on this node. docs/concepts/security.md has the recipes."""
    switch = root / "proc/sys/kernel/apparmor_restrict_unprivileged_userns"
    restricted = switch.exists() and switch.read_text().strip() == "1"
    profile = "AppArmor forbids user namespaces on this machine, so load raykernels' profile on it (deploy/apparmor)"
    if (root / "dev/termination-log").exists():  # the kubelet gives one to every container
        if restricted:
            return f"{profile}, and set `sandbox: bubblewrap-apparmor` in the cluster's file."
        return "A default pod forbids user namespaces, so set `sandbox: bubblewrap` in the cluster's file."
    return f"Install bubblewrap. {profile}." if restricted else "Install bubblewrap and allow user namespaces."


def build(spec: SandboxSpec, home: Path) -> Box:
    """Make a sandbox in `home`. That folder is emptied first, since an earlier sandbox may have left links in it."""
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    return choose(spec.method, spec.alone)(spec, home)
