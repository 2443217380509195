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
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpecManager
from msgspec.structs import replace

from ...errors import IsolationUnavailable
from .. import environment, protocol, sandbox
from ..inkernel import kernel
from ..linux import cgroup_limit, children
from ..protocol import Claim, Exited, Failed, Interrupt, Limits, Line, Peek, Ready, Recipe, SandboxSpec, Unfit
from ..sandbox import isolation
from ..sandbox.box import Box

OUTPUT_TAIL = 2000
CGROUP_TICK = 0.25


class Nanny:
    def __init__(self, recipe: Recipe, sandbox_spec: SandboxSpec | None, home: Path) -> None:
        self._recipe = recipe
        self._sandbox_spec = sandbox_spec
        self._home = self._folder = home
        self._box: Box | None = None
        self.cgroup_limit = cgroup_limit.CgroupLimit(home.name)
        self._signals = children.Signals()
        self._output, self._output_end = socket.socketpair()
        self._sockets = [self._output]
        self._output_tail = b""
        self._pid = 0
        (home / "tmp").mkdir()

    def run(self, template: socket.socket) -> None:
        self._sockets.append(template)
        with contextlib.suppress(IsolationUnavailable):  # the claim tries again, and reports it
            self._start_prewarmed()
        descriptors = socket.recv_fds(template, 1, 1)[1]
        template.close()
        if not descriptors:
            return
        self._actor = socket.socket(fileno=descriptors[0])
        self._sockets.append(self._actor)
        claim = protocol.receive(self._actor)
        if isinstance(claim, Peek):
            protocol.send(self._actor, self._ready("", False))
            claim = self._watch()
        if isinstance(claim, Claim):
            claim = replace(claim, cwd=environment.starting_folder(claim))
            try:
                answer = self._claim(claim)
            except IsolationUnavailable as error:
                answer = Failed(str(error), unavailable=True)
            if isinstance(answer, Ready):
                answer = self._ready(claim.cwd, answer.interrupt_by_message)
            if answer:
                protocol.send(self._actor, answer)
            if isinstance(answer, Ready) and (exited := self._watch()):
                protocol.send(self._actor, exited)

    def _ready(self, cwd: str, by_message: bool) -> Ready:
        box = self._box
        folder = str(self._folder)
        ready = Ready(self._pid, os.getpid(), folder, str(self._home), cwd, dict(self._connection), by_message)
        return replace(ready, sandbox=box.info, dialer=box.dialer.getsockname() if box.dialer else "") if box else ready

    def _start_prewarmed(self) -> None:
        self._start(lambda pipe: kernel.run(pipe, self._folder, self._recipe.preload, forked=True))

    def _start(self, run: Callable[[socket.socket], object]) -> None:
        if self._sandbox_spec:
            self._box = sandbox.build(self._sandbox_spec, self._home / "box")
            self._box.info = isolation.completed(self._box.info, ray=self._sandbox_spec.ray)
            self._folder = self._box.folder
        self._pipe, theirs = socket.socketpair()
        self._connection = write_connection_file(
            str(self._folder / kernel.CONNECTION_FILE),
            ip=str(self._folder / uuid.uuid4().hex[:4]),
            transport="ipc",
            key=uuid.uuid4().hex.encode(),
        )[1]

        def child() -> None:
            if not self._box or self._box.info.method != "bubblewrap":  # bubblewrap ends with the nanny by itself
                children.die_with_parent()
            for stream in (1, 2):
                os.dup2(self._output_end.fileno(), stream)
            self._output_end.close()
            run(theirs)

        fork = self._box.fork if self._box else children.fork
        self._pid = fork(child, [*self._sockets, self._signals, self._pipe])
        theirs.close()
        self.cgroup_limit.set(self.cgroup_limit.limits)

    def _claim(self, claim: Claim) -> Line | None:
        if not self._pid:
            children.kill_children()
            self._start_prewarmed()
        if self._box:
            debugger = {} if self._box.info.debugger else {"RAYKERNELS_DEBUGGER": "off"}
            claim = replace(claim, ours={**claim.ours, **self._box.variables, **debugger})
        if claim.kernel_name:
            self._discard()
            self._start(lambda pipe: self._exec_other(claim, claim.kernel_name or "", pipe))
            return self._watch(self._pipe)
        answer = self._send_claim(claim)
        if isinstance(answer, Unfit | Exited) and not os.path.lexists(self._folder / kernel.CLAIMED):
            self._discard()
            self._start(lambda pipe: self._exec_ipython(claim, pipe))
            answer = self._send_claim(claim)
        return answer

    def _send_claim(self, claim: Claim) -> Line | None:
        with contextlib.suppress(OSError):  # a prewarmed kernel that has died shows as Exited
            protocol.send(self._pipe, claim)
        return self._watch(self._pipe)

    def _discard(self) -> None:
        self._pipe.close()
        children.kill_children()
        self.cgroup_limit.close()

    def _exec(self, claim: Claim, argv: list[str], extra: dict[str, str]) -> None:
        variables = {**os.environ, **environment.for_kernel(claim, self._folder, extra)}
        if argv[0] in (sys.executable, "python", "python3", f"python3.{sys.version_info.minor}"):
            argv = [str(environment.packages(Path(claim.scratch)).python), *argv[1:]]
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.chdir(claim.cwd)
        os.execvpe(argv[0], argv, variables)

    def _exec_ipython(self, claim: Claim, pipe: socket.socket) -> None:
        pipe.set_inheritable(True)
        arguments = [str(pipe.fileno()), str(self._folder), *self._recipe.preload]
        self._exec(claim, [*environment.python_command("inkernel.kernel"), *arguments], {})

    def _exec_other(self, claim: Claim, name: str, pipe: socket.socket) -> None:
        """Exec another kernelspec. This runs in the child: a kernelspec in scratch must be read only in its sandbox."""
        manager = KernelSpecManager()
        own = environment.packages(Path(claim.scratch)).root / "share/jupyter/kernels"
        manager.kernel_dirs = [str(own), *manager.kernel_dirs]
        found = manager.find_kernel_specs()
        if name.lower() not in found:
            listing = ", ".join(sorted(found))
            return protocol.send(pipe, Failed(f"This node has no kernel called {name!r}. It has: {listing}."))
        spec = manager.get_kernel_spec(name)
        file = str(self._folder / kernel.CONNECTION_FILE)
        argv = [a.replace("{connection_file}", file).replace("{resource_dir}", spec.resource_dir) for a in spec.argv]
        protocol.send(pipe, Ready(interrupt_by_message=spec.interrupt_mode == "message"))
        self._exec(claim, argv, spec.env)

    def _watch(self, pipe: socket.socket | None = None) -> Line | None:
        """Wait for a message from `pipe` or the actor, or the kernel's exit, and return it. None means stop."""
        watched = [self._actor, self._output, self._signals.socket, *([pipe] if pipe else [])]
        dialer = self._box and self._box.dialer
        watched += [dialer] if dialer else []
        while True:
            readable = select.select(watched, [], [], CGROUP_TICK if self.cgroup_limit.active else None)[0]
            if used := self.cgroup_limit.tripped():
                children.kill_children()
                return Exited(-signal.SIGKILL, "", used, self.cgroup_limit.limits.limit)
            if self._box and dialer in readable:
                self._box.answer_dial()
            if self._output in readable:
                self._output_tail = (self._output_tail + self._output.recv(65536))[-OUTPUT_TAIL:]
            if pipe and pipe in readable:
                if answer := _answer(pipe):
                    return answer
                watched.remove(pipe)
            if self._signals.socket in readable:
                if self._signals.terminated():
                    return None
                if (code := children.reap().get(self._pid)) is not None:
                    children.kill_children()
                    return Exited(code, self._output_tail.decode(errors="replace"))
            if self._actor in readable:
                order = protocol.receive(self._actor)
                if isinstance(order, Limits):
                    self.cgroup_limit.set(order)
                elif not isinstance(order, Interrupt):
                    return order
                elif self._pid > 1:
                    os.killpg(self._pid, signal.SIGINT)


def _answer(pipe: socket.socket) -> Line | None:
    """Read the kernel's answer. It may have run user code by now, so it gets one short read and is not trusted."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if isinstance(answer := protocol.parse(pipe.recv(65536)), Ready | Unfit | Failed):
            return answer
    return None


def main(template: socket.socket, recipe: Recipe, sandbox_spec: SandboxSpec | None, name: str) -> None:
    children.adopt_orphans()
    (home := Path(environment.short_tmp(), name)).mkdir(mode=0o700)
    # The nanny's socket must stay open until the cleanup is done: the actor takes its closing to mean that.
    nanny = Nanny(recipe, sandbox_spec, home)
    try:
        with contextlib.suppress(ConnectionError):
            nanny.run(template)
    finally:
        children.kill_children()
        nanny.cgroup_limit.close()
        shutil.rmtree(home, ignore_errors=True)
