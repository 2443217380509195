"""Loading a snapshot in a fresh process, to learn what would not come back while the kernel still has it.

A fork would not do: it already has the modules and classes that the next kernel will have to find.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import types

from ...errors import RayKernelsError
from ...units import format_duration
from .archive import Archive
from .surroundings import former_roots

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(sys.argv[1])"
_SECONDS = 120
_SLOWEST_RATE = 5 * 2**20


def failures(path: str) -> dict[str, str]:
    """Why each entry that does not load does not."""
    timeout = _SECONDS + os.path.getsize(path) / _SLOWEST_RATE
    command = [sys.executable, "-c", _START, path, *map(str, sys.path), *former_roots()]
    with tempfile.TemporaryFile(dir=os.path.dirname(path)) as notes:
        try:
            quiet = subprocess.DEVNULL
            code = subprocess.run(command, stdin=quiet, stdout=notes, stderr=quiet, timeout=timeout).returncode
            problem = f"ends the process with status {code}"
        except subprocess.TimeoutExpired:
            problem = f"takes more than {format_duration(timeout)}"
        notes.seek(0)
        last = json.loads((notes.readlines() or [b"null"])[-1])
    if last is None:
        raise RayKernelsError(f"The snapshot could not be checked: opening it {problem}.")
    return {last: f"it does not come back (loading it {problem})"} if isinstance(last, str) else last


def main(path: str) -> None:
    """Notes each entry's name before loading it, and the failures at the end."""
    with open(os.dup(1), "w") as notes, open(path, "rb") as file:
        os.dup2(2, 1)  # Modules print as they are imported.

        def note(value: object) -> None:
            print(json.dumps(value), file=notes, flush=True)

        sys.modules["__main__"] = types.ModuleType("__main__")
        archive = Archive(file)
        note(archive.load(trial=note)[1])
        os._exit(0)  # No finalizer may run: it could remove what the kernel's own object still uses.
