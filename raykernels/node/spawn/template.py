"""Starts a fork server, and controls it."""

from __future__ import annotations

import logging
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Sequence

from msgspec.structs import replace

from ... import logs
from ...errors import InvalidRequest
from .. import environment, protocol
from ..protocol import Failed, OneMore, Ready, Recipe


def _remove_after_us(folder: str) -> socket.socket:
    """Remove `folder` once the returned socket closes. A grandchild does it, since `ray.kill` kills children."""
    ours, theirs = socket.socketpair()
    with theirs:
        script = 'exec 3<&0; (read _ <&3; rm -rf "$0") &'
        subprocess.run(["/bin/sh", "-c", script, folder], stdin=theirs.fileno(), cwd="/", start_new_session=True)
    return ours


class Template:
    def __init__(self, preload: Sequence[str], prewarm_count: int, variables: dict[str, str], cwd: str) -> None:
        folder = tempfile.mkdtemp(prefix="raykernels-template-", dir=environment.short_tmp())
        self._cleanup_socket = _remove_after_us(folder)
        self._recipe = Recipe(f"{folder}/socket", tuple(preload), prewarm_count)
        answer = self._launch(variables, cwd)
        if answer is None and self._process.wait() == -signal.SIGKILL:  # Something else killed it, so try again.
            answer = self._launch(variables, cwd)
        if isinstance(answer, Failed):
            raise InvalidRequest(answer.reason)
        if not isinstance(answer, Ready):
            raise InvalidRequest(
                f"The kernel's interpreter exited with code {self._process.wait()} while it imported "
                f"{', '.join(['ipykernel', *preload])}. Check preload and runtime_env."
            )

    def _launch(self, variables: dict[str, str], cwd: str) -> protocol.Line | None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*environment.python_command("spawn.forkserver"), str(theirs.fileno())],
                env=variables,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        # Ray's workers run at nice 15, which is for batch work. Only a privileged process may undo it.
        with logs.ignoring("raise the fork server's priority", OSError, level=logging.DEBUG):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, 0)
        with logs.ignoring("send the fork server its recipe", ConnectionError):
            protocol.send(self._control, self._recipe)
            return protocol.receive(self._control)
        return None

    @property
    def socket(self) -> str:
        return self._recipe.socket

    @property
    def alive(self) -> bool:
        return self._process.poll() is None and os.path.exists(self.socket)

    def keep_ahead(self, prewarm_count: int) -> None:
        if prewarm_count != self._recipe.prewarm_count:
            self._recipe = replace(self._recipe, prewarm_count=prewarm_count)
            protocol.send(self._control, self._recipe)

    def expect(self) -> None:
        protocol.send(self._control, OneMore())
