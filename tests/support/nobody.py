"""Running a command as an ordinary user."""

import sys
from pathlib import Path

import raykernels

NOBODY = 65534


def as_nobody():
    """A command to run another under. The interpreter may lie in a folder that only root can enter."""
    needed = [Path(path).resolve() for path in (sys.prefix, sys.base_prefix, Path(raykernels.__file__).parents[1])]
    closed = {folder for path in needed for folder in path.parents if not folder.stat().st_mode & 0o001}
    command = ["bwrap", "--dev-bind", "/", "/", *(word for folder in closed for word in ("--tmpfs", str(folder)))]
    for path in needed:
        command += ["--dir", str(path), "--ro-bind", str(path), str(path)]
    return [*command, "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
