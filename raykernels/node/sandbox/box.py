"""The base class of the two kinds of sandbox."""

from __future__ import annotations

import abc
import os
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ...model import SandboxInfo
from .. import environment
from ..linux import children
from ..protocol import SandboxSpec
from . import linux

SHARED_NETWORK = "it shares the node's network, loopback included, so [sandbox] block does not apply"
_OF_THE_NODES_USER = ("XDG_*", "JUPYTER_*_DIR", "PIP_CACHE_DIR", "UV_CACHE_DIR")


class Box(abc.ABC):
    """One kernel's sandbox. It lasts until the nanny kills its children."""

    dialer: socket.socket | None = None
    """If the sandbox has its own network, the actor connects here to get sockets in that network."""

    def __init__(self, spec: SandboxSpec, home: Path) -> None:
        # The kernel can write in these two but not in `home`, so it cannot put a link in the place of either.
        self.spec = spec
        self.folder = home / "run"
        self.tmp = home / "tmp"
        self.folder.mkdir()
        self.tmp.mkdir()
        self.variables = {
            "HOME": spec.scratch,
            "TMPDIR": str(self.tmp),
            "IPYTHONDIR": str(self.folder / "ipython"),
        }
        self.info = self.describe(spec)

    @staticmethod
    @abc.abstractmethod
    def problem(alone: bool = False) -> str | None:
        """Return why this node cannot make this kind of sandbox, or None if it can. See `SandboxSpec.alone`."""

    @staticmethod
    @abc.abstractmethod
    def describe(spec: SandboxSpec) -> SandboxInfo: ...

    @abc.abstractmethod
    def fork(self, run: Callable[[], object], close: Collection[children.Closable]) -> int:
        """Fork as `children.fork` does, with the child inside the sandbox."""

    def answer_dial(self) -> None:
        raise NotImplementedError

    def _confine(self) -> None:
        """Drop the child's privileges and set its environment, before any of the kernel's code runs."""
        linux.lower_limit(resource.RLIMIT_FSIZE, self.spec.file_size)
        linux.drop_privileges()
        linux.filter_calls()
        os.chdir(self.folder)
        for name in environment.matching(os.environ, _OF_THE_NODES_USER):
            del os.environ[name]
        os.environ.update(self.variables)
        tempfile.tempdir = None


def adapt(kernel: Any) -> None:
    """Adapt an IPython kernel to what its sandbox lacks. This runs inside the sandbox."""
    if os.environ.get("RAYKERNELS_DEBUGGER") == "off":
        # It would listen on a loopback that others share, and asks for no password.
        sys.modules["ipykernel.debugger"]._is_debugpy_available = False  # type: ignore[attr-defined]
    if os.environ.get("RAYKERNELS_TERMINALS") == "off":
        kernel.shell.system = lambda command: _through_pipe(kernel.shell, command)


def _through_pipe(shell: Any, command: str) -> None:
    """Run `!command` through a pipe. IPython would open a terminal, which this sandbox cannot."""
    command = shell.var_expand(command, depth=2)
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, shell=True, errors="replace", **pipes) as process:
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
        except KeyboardInterrupt:
            process.kill()
            raise
    shell.user_ns["_exit_code"] = process.returncode
