"""Tells the cluster that this process has exited, however it did.

A closed connection proves nothing, since networks close them too. So a tiny companion process waits on a
pipe from us, and when that closes it reports our exit for each kernel that we still owned.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from .discovery.clusters import Endpoint

_pipe: IO[bytes] | None = None
_watched: set[str] = set()


def _forget() -> None:
    """Close the pipe in a forked child, which would otherwise keep it open after our exit."""
    global _pipe
    if _pipe:
        _pipe.close()
    _pipe = None
    _watched.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def _tell(kernel: str, note: object) -> None:
    global _pipe
    with contextlib.suppress(OSError):
        if _pipe is None:
            from .discovery.booting import python_running

            nowhere = subprocess.DEVNULL
            companion = subprocess.Popen(
                python_running("client.exit_watcher"),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=nowhere,
                stderr=nowhere,
                cwd=os.path.abspath(os.sep),
                start_new_session=True,
            )
            _pipe = companion.stdin
            threading.Thread(target=companion.wait, daemon=True).start()
        assert _pipe
        _pipe.write(json.dumps([kernel, note]).encode() + b"\n")


def watch(endpoint: Endpoint, kernel: str, client: str) -> None:
    if kernel not in _watched:
        import msgspec

        _watched.add(kernel)
        _tell(kernel, [msgspec.to_builtins(endpoint.access), client, os.environ.get("RAYKERNELS_RELAY", "")])


def release(kernel: str) -> None:
    if kernel in _watched:
        _watched.remove(kernel)
        _tell(kernel, None)


def main() -> None:
    if hasattr(os, "fork") and os.fork():  # editors kill a kernel's whole tree of processes
        os._exit(0)
    if sys.platform == "win32" and sys.argv[-1] != "orphan":
        subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:], "orphan"], stdin=sys.stdin, creationflags=subprocess.CREATE_NO_WINDOW
        )
        return
    owned = {}
    for line in sys.stdin:
        kernel, note = json.loads(line)
        owned[kernel] = note
        if note is None:
            del owned[kernel]
    if owned:
        import msgspec

        from ..errors import RayKernelsError
        from ..wire.ops import OwnerExited
        from .discovery import relay
        from .discovery.access import Access
        from .discovery.clusters import Endpoint

        for kernel, (access, client, override) in owned.items():
            os.environ["RAYKERNELS_RELAY"] = override
            with contextlib.suppress(RayKernelsError):
                relay.ask(Endpoint("the cluster", msgspec.convert(access, Access)), OwnerExited(kernel, client))
