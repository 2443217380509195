"""A fresh process beside the kernel, which stands in for the kernel that will wake.

It imports what the kernel has imported and describes the result, so that the kernel can see what it has changed. Then
it loads the snapshot, to show what would not come back while the kernel still has it. A fork would not do: it already
has the modules and classes that the next kernel will have to find.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import marshal
import os
import subprocess
import sys
import types
import zlib
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from ipykernel.kernelapp import IPKernelApp

from ...errors import RayKernelsError
from ...units import format_duration
from . import imports, settings, surroundings
from .archive import Archive
from .graph import Graph, Reader, without_collection
from .reducers.base import context, is_installed

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_CACHE = "fresh-import"
_SECONDS = 120
_SLOWEST_RATE = 5 * 2**20


class Trial:
    """The kernel's side of a trial. The process starts when it is first needed, and `load` ends it.

    With a `cache`, which is a private folder, `describe` needs no process while the kernel imports nothing new.
    """

    def __init__(self, saved: dict[str, Any], cache: str | os.PathLike[str] | None = None) -> None:
        wanted = {name: saved[name] for name in ("modules", "extensions")}
        self._setup = wanted, str(context.home), [*map(str, sys.path), *imports.former_roots()]
        self._cache = cache
        self._connection: Any = None
        self._process: Any = None

    def start(self) -> None:
        if self._process is None:
            self._connection, self._process = launch()
            self._send(self._setup)

    def describe(self) -> tuple[Graph, dict[str, int], dict[str, str], list[str]]:
        """The fresh process's objects and settings, the doubts that importing has raised, and what it did not run."""
        key = self._key()
        data = self._read_cache(key)
        if data is None:
            self._send(None)
            data = self._receive(5 * _SECONDS)
            if type(data) is _Ended:
                raise RayKernelsError(f"The kernel's state could not be checked: importing its modules again {data}.")
            self._write_cache(key, data)
        return marshal.loads(data)

    def load(self, path: str) -> tuple[dict[str, str], bool]:
        """Why each entry that does not load does not, and whether that ended the process."""
        self._send(path)
        timeout = _SECONDS + os.path.getsize(path) / _SLOWEST_RATE
        entry = None
        while type(answer := self._receive_value(timeout)) is str:
            entry = answer
        if type(answer) is not _Ended:
            return answer, False
        if entry is None:
            raise RayKernelsError(f"The snapshot could not be checked: opening it {answer}.")
        return {entry: f"it does not come back (loading it {answer})"}, True

    def close(self) -> None:
        if self._process is not None:
            self._connection.close()
            self._process.kill()
            self._process.wait()

    def _key(self) -> bytes:
        """A hash of all that a fresh import depends on, as far as that can be told."""
        wanted, _, path = self._setup
        files = [context.locate(*place) for place in wanted["modules"].values() if place and place[0]]
        # Installing or removing a package changes the folder that it is in.
        files += [entry for entry in path if is_installed(entry + os.sep)]
        facts = self._setup, os.getcwd(), sorted(os.environ.items()), list(map(_edition, [__file__, *files]))
        return hashlib.sha256(marshal.dumps(facts, 2)).digest()

    def _read_cache(self, key: bytes) -> bytes | None:
        if self._cache is not None:
            with contextlib.suppress(OSError), open(Path(self._cache, _CACHE), "rb") as file:
                if file.read(len(key)) == key:
                    checksum = int.from_bytes(file.read(4), "big")
                    data = file.read()
                    return data if data and zlib.crc32(data, zlib.crc32(key)) == checksum else None
        return None

    def _write_cache(self, key: bytes, data: bytes) -> None:
        """A file that was cut short, or that two processes wrote at once, fails its checksum."""
        if self._cache is not None:
            with contextlib.suppress(OSError):
                descriptor = os.open(Path(self._cache, _CACHE), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                with open(descriptor, "wb") as file:
                    file.writelines([key, zlib.crc32(data, zlib.crc32(key)).to_bytes(4, "big"), data])

    def _send(self, message: Any) -> None:
        self.start()
        with contextlib.suppress(OSError):  # The process has ended, and `_receive` says how.
            self._connection.send_bytes(marshal.dumps(message))

    def _receive(self, timeout: float) -> Any:
        if not self._connection.poll(timeout):
            return _Ended(f"takes more than {format_duration(timeout)}")
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            return _Ended(f"ends the process with status {self._process.wait()}")

    def _receive_value(self, timeout: float) -> Any:
        answer = self._receive(timeout)
        return answer if type(answer) is _Ended else marshal.loads(answer)


def _edition(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class _Ended(str):
    """How the process failed to answer."""


def launch() -> tuple[Any, Any]:
    """Start a process that calls `serve`. Returns the connection to it, and the process."""
    ours, theirs = Pipe()
    # A frozen module's functions name no file, so they would all differ from those of a kernel that has none frozen.
    python = [sys.executable, *(["-Xfrozen_modules=off"] if sys._xoptions.get("frozen_modules") == "off" else [])]
    with theirs:
        command = [*python, "-c", _START, str(theirs.fileno()), *(str(entry) for entry in sys.path if entry)]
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
    from . import effects  # which a kernel has no need to load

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
    copied: list[str] = []

    def may_run(name: str, run: Callable[[], object]) -> bool:
        if name not in copied and not effects.has_none(run):
            copied.append(name)
        return name not in copied

    with surroundings.quietly(), without_collection():
        failures = surroundings.import_again(app.shell, wanted, may_run)
        while (snapshot := marshal.loads(connection.recv_bytes())) is None:
            fresh = settings.read()
            answer((Reader(app.shell).describe(), fresh, failures, copied))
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
