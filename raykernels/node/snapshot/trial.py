"""A fresh process beside the kernel, which stands in for the kernel that will wake.

It imports what the kernel has imported and describes the result, so that the kernel can see what it has changed. Then
it loads the snapshot, to show what would not come back while the kernel still has it. A fork would not do: it already
has the modules and classes that the next kernel will have to find.
"""

from __future__ import annotations

import contextlib
import json
import marshal
import os
import subprocess
import sys
import types
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ipykernel.kernelapp import IPKernelApp

from ...errors import RayKernelsError
from ...units import format_duration
from . import imports, settings, surroundings
from .archive import Archive
from .graph import Graph, Reader, without_collection
from .reducers.base import context

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_SECONDS = 120
_SLOWEST_RATE = 5 * 2**20


class Trial:
    """The kernel's side of a trial. `describe` is optional, and `load` ends it."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self._connection, self._process = launch()
        wanted = {name: saved[name] for name in ("modules", "extensions")}
        self._send(wanted, str(context.home), [*map(str, sys.path), *imports.former_roots()])

    def describe(self) -> tuple[Graph, dict[str, int], dict[str, str]]:
        """The fresh process's objects and settings, and why each module that it could not import failed."""
        self._send(None)
        answer = self._receive(5 * _SECONDS)
        if type(answer) is _Ended:
            raise RayKernelsError(f"The kernel's state could not be checked: importing its modules again {answer}.")
        return answer

    def load(self, path: str) -> tuple[dict[str, str], bool]:
        """Why each entry that does not load does not, and whether that ended the process."""
        self._send(path)
        timeout = _SECONDS + os.path.getsize(path) / _SLOWEST_RATE
        entry = None
        while type(answer := self._receive(timeout)) is str:
            entry = answer
        if type(answer) is not _Ended:
            return answer, False
        if entry is None:
            raise RayKernelsError(f"The snapshot could not be checked: opening it {answer}.")
        return {entry: f"it does not come back (loading it {answer})"}, True

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def _send(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # The process has ended, and `_receive` says how.
            self._connection.send_bytes(marshal.dumps(message))

    def _receive(self, timeout: float) -> Any:
        if not self._connection.poll(timeout):
            return _Ended(f"takes more than {format_duration(timeout)}")
        try:
            return marshal.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            return _Ended(f"ends the process with status {self._process.wait()}")


class _Ended(str):
    """How the process failed to answer."""


def launch() -> tuple[Any, Any]:
    """Start a process that calls `serve`. Returns the connection to it, and the process."""
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *(str(entry) for entry in sys.path if entry)]
        quiet = subprocess.DEVNULL
        return ours, subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=[theirs.fileno()])


class _App(IPKernelApp):
    """Sets up a kernel that nobody can reach, since libraries look at the shell as they are imported."""

    def _bind_socket(self, socket: Any, port: int) -> int:
        return 0

    def _skip(self, **options: Any) -> None:
        pass

    init_connection_file = write_connection_file = init_poller = init_extensions = init_code = _skip
    init_heartbeat = log_connection_info = _skip


def serve(descriptor: int) -> None:
    """The fresh process's side of a trial."""
    connection = Connection(descriptor)

    def answer(value: Any) -> None:
        connection.send_bytes(marshal.dumps(value))

    wanted, home, path = marshal.loads(connection.recv_bytes())
    context.begin(home, is_trial=True)
    sys.argv = ["ipykernel_launcher.py", "-f"]
    app = _App.instance(transport="ipc")
    app.initialize(["--HistoryManager.hist_file=:memory:"])
    assert app.shell
    app.shell.run_cell("0", silent=True)
    sys.path[:] = path
    with surroundings.quietly():
        failures = surroundings.import_again(app.shell, wanted)
        while (snapshot := marshal.loads(connection.recv_bytes())[0]) is None:
            fresh = settings.read()
            with without_collection():
                answer((Reader(app.shell).describe(), fresh, failures))
        with open(snapshot, "rb") as file:
            answer(Archive(file).load(app.shell, trial=answer)[1])
    os._exit(0)  # No finalizer may run: it could remove what the kernel's own object still uses.


def main(path: str) -> None:
    """The trial of a kernel that still runs release 0.1. It notes each entry's name, and the failures at the end."""
    with open(os.dup(1), "w") as notes, open(path, "rb") as file:
        os.dup2(2, 1)  # Modules print as they are imported.

        def note(value: object) -> None:
            print(json.dumps(value), file=notes, flush=True)

        sys.modules["__main__"] = types.ModuleType("__main__")
        note(Archive(file).load(None, trial=note)[1])
        os._exit(0)
