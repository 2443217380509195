"""What the two kinds of sandbox share."""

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
    """It lasts until the nanny kills its children."""

    dialer: socket.socket | None = None
    """With a network of its own: where the actor asks for sockets in it."""

    def __init__(self, sandbox_spec: SandboxSpec, home: Path) -> None:
        # The kernel can write in these two but not in `home`, so it cannot put a link in the place of either.
        self.sandbox_spec, self.folder, self.tmp = sandbox_spec, home / "run", home / "tmp"
        self.folder.mkdir()
        self.tmp.mkdir()
        self.variables = {
            "HOME": sandbox_spec.scratch,
            "TMPDIR": str(self.tmp),
            "IPYTHONDIR": str(self.folder / "ipython"),
        }
        self.info = self.describe(sandbox_spec)

    @staticmethod
    @abc.abstractmethod
    def problem() -> str | None:
        """Why this node cannot make one."""

    @staticmethod
    @abc.abstractmethod
    def describe(sandbox_spec: SandboxSpec) -> SandboxInfo: ...

    @abc.abstractmethod
    def fork(self, run: Callable[[], object], close: Collection[children.Closable]) -> int:
        """As `children.fork`, with the child inside."""

    def answer_dial(self) -> None:
        raise NotImplementedError

    def _settle(self) -> None:
        """The last steps of the child, before anything of the kernel's."""
        linux.lower_limit(resource.RLIMIT_FSIZE, self.sandbox_spec.file_size)
        linux.drop_privileges()
        linux.filter_calls()
        os.chdir(self.folder)
        for name in environment.matching(os.environ, _OF_THE_NODES_USER):
            del os.environ[name]
        os.environ.update(self.variables)
        tempfile.tempdir = None


def adapt(kernel: Any) -> None:
    """Inside: make an IPython kernel fit what its sandbox lacks."""
    if os.environ.get("RAYKERNELS_DEBUGGER") == "off":
        # It would listen on a loopback that others share, and asks for no password.
        sys.modules["ipykernel.debugger"]._is_debugpy_available = False  # type: ignore[attr-defined]
    if os.environ.get("RAYKERNELS_TERMINALS") == "off":
        kernel.shell.system = lambda command: _through_pipe(kernel.shell, command)


def _through_pipe(shell: Any, command: str) -> None:
    """`!command`, for which IPython would open a terminal."""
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
