"""The parent of one kernel. It adopts the kernel's orphans, reports its exit, and leaves nothing behind.

It lives as long as its connection to the kernel actor, so a killed actor takes the whole tree with it.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpecManager
from msgspec.structs import replace

from . import children, environment, kernel, protocol
from .protocol import Claim, Exited, Failed, Interrupt, Line, Ready, Recipe, Unfit

LAST_WORDS = 2000


class Keeper:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._recipe, self._folder = recipe, folder
        self._signals = children.Signals()
        self._output, self._output_end = socket.socketpair()
        self._sockets = [self._output]
        self._last_words = b""
        self._pid = 0
        (folder / "tmp").mkdir()

    def run(self, template: socket.socket) -> None:
        self._sockets.append(template)
        self._start(lambda pipe: kernel.run(pipe, self._folder, self._recipe.preload, forked=True))
        descriptors = socket.recv_fds(template, 1, 1)[1]
        template.close()
        if not descriptors:
            return
        self._actor = socket.socket(fileno=descriptors[0])
        self._sockets.append(self._actor)
        claim = protocol.receive(self._actor)
        if isinstance(claim, Claim):
            claim = replace(claim, cwd=environment.starting_folder(claim))
            answer = self._claim(claim)
            if isinstance(answer, Ready):
                answer = replace(answer, pid=self._pid, keeper=os.getpid(), folder=str(self._folder), cwd=claim.cwd)
            if answer:
                protocol.send(self._actor, answer)
            if isinstance(answer, Ready) and (exited := self._watch()):
                protocol.send(self._actor, exited)

    def _start(self, run: Callable[[socket.socket], object]) -> None:
        self._pipe, theirs = socket.socketpair()
        self._connection = write_connection_file(
            str(self._folder / kernel.CONNECTION_FILE),
            ip=str(self._folder / uuid.uuid4().hex[:4]),
            transport="ipc",
            key=uuid.uuid4().hex.encode(),
        )[1]

        def child() -> None:
            children.die_with_parent()
            for stream in (1, 2):
                os.dup2(self._output_end.fileno(), stream)
            self._output_end.close()
            run(theirs)

        self._pid = children.fork(child, [*self._sockets, self._signals, self._pipe])
        theirs.close()

    def _claim(self, claim: Claim) -> Line | None:
        if claim.kernel_name:
            return self._start_other(claim, claim.kernel_name)
        answer = self._offer(claim)
        if isinstance(answer, Unfit | Exited) and not os.path.exists(self._folder / kernel.CLAIMED):
            self._discard()
            self._start(lambda pipe: self._exec_ipython(claim, pipe))
            answer = self._offer(claim)
        return replace(answer, connection=self._connection) if isinstance(answer, Ready) else answer

    def _offer(self, claim: Claim) -> Line | None:
        with contextlib.suppress(OSError):  # a blank that has died shows as Exited
            protocol.send(self._pipe, claim)
        return self._watch(self._pipe)

    def _discard(self) -> None:
        self._pipe.close()
        children.kill_children()

    def _exec(self, claim: Claim, argv: list[str], extra: dict[str, str]) -> None:
        variables = environment.for_kernel(claim, self._folder, extra)
        if argv[0] in (sys.executable, "python", "python3", f"python3.{sys.version_info.minor}"):
            argv = [str(environment.packages(Path(claim.scratch)).python), *argv[1:]]
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.chdir(claim.cwd)
        os.execvpe(argv[0], argv, variables)

    def _exec_ipython(self, claim: Claim, pipe: socket.socket) -> None:
        pipe.set_inheritable(True)
        arguments = [str(pipe.fileno()), str(self._folder), *self._recipe.preload]
        self._exec(claim, [*environment.python_command("kernel"), *arguments], {})

    def _start_other(self, claim: Claim, name: str) -> Line:
        self._discard()
        manager = KernelSpecManager()
        own = environment.packages(Path(claim.scratch)).root / "share/jupyter/kernels"
        manager.kernel_dirs = [str(own), *manager.kernel_dirs]
        found = manager.find_kernel_specs()
        if name.lower() not in found:
            return Failed(f"This node has no kernel called {name!r}. It has: {', '.join(sorted(found))}.")
        spec = manager.get_kernel_spec(name)
        file = str(self._folder / kernel.CONNECTION_FILE)
        argv = [a.replace("{connection_file}", file).replace("{resource_dir}", spec.resource_dir) for a in spec.argv]
        self._start(lambda pipe: self._exec(claim, argv, spec.env))
        return Ready(connection=self._connection, interrupt_by_message=spec.interrupt_mode == "message")

    def _watch(self, pipe: socket.socket | None = None) -> Line | None:
        """Until the kernel says something on `pipe` or exits; None if the actor goes first."""
        watched = [self._actor, self._output, self._signals.socket, *([pipe] if pipe else [])]
        while True:
            readable = select.select(watched, [], [])[0]
            if self._output in readable:
                self._last_words = (self._last_words + self._output.recv(65536))[-LAST_WORDS:]
            if pipe and pipe in readable:
                if answer := protocol.receive(pipe):
                    return answer
                watched.remove(pipe)
            if self._signals.socket in readable:
                if self._signals.terminated():
                    return None
                if (code := children.reap().get(self._pid)) is not None:
                    children.kill_children()
                    return Exited(code, self._last_words.decode(errors="replace"))
            if self._actor in readable:
                if not isinstance(protocol.receive(self._actor), Interrupt):
                    return None
                if self._pid > 1:
                    os.killpg(self._pid, signal.SIGINT)


def keep(template: socket.socket, recipe: Recipe) -> None:
    children.adopt_orphans()
    folder = Path(tempfile.mkdtemp(prefix="raykernel-", dir=environment.short_tmp()))
    keeper = Keeper(recipe, folder)  # held to the end, for the actor reads the closing of its socket as "all gone"
    try:
        with contextlib.suppress(ConnectionError):
            keeper.run(template)
    finally:
        children.kill_children()
        shutil.rmtree(folder, ignore_errors=True)
