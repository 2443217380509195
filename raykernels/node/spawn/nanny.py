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
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpecManager
from msgspec.structs import replace

from ...errors import IsolationUnavailable
from ...packages import layers
from ...packages.overlay import Overlay
from .. import environment, protocol, sandbox
from ..inkernel import kernel, packages
from ..linux import cgroup_limit, children
from ..linux.priority import Priority
from ..protocol import Claim, Exited, Failed, Interrupt, Limits, Line, Peek, Progress, Ready, Recipe, SandboxSpec, Unfit
from ..sandbox import isolation
from ..sandbox.box import Box

OUTPUT_TAIL = 2000
MAX_ANSWER = 32768
CGROUP_TICK = 0.25
WRITERS_END_WITHIN = 15
"""For how many seconds a crash is not reported, while the checkpoint of the cell before it is still being written."""


class Nanny:
    def __init__(self, recipe: Recipe, sandbox_spec: SandboxSpec | None, home: Path) -> None:
        self._recipe = recipe
        self._sandbox_spec = sandbox_spec
        self._home = self._folder = home
        self._box: Box | None = None
        self.cgroup_limit = cgroup_limit.CgroupLimit(home.name)
        self._priority = Priority()
        self._signals = children.Signals()
        self._output, self._output_end = socket.socketpair()
        self._sockets = [self._output]
        self._output_tail = b""
        self._pid = 0
        self._used_at_kill = 0
        """The memory in use when the cgroup killed a process that may have been writing a checkpoint."""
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
            protocol.send(self._actor, self._ready("", Ready()))
            claim = self._watch()
        if isinstance(claim, Claim):
            claim = replace(claim, cwd=environment.starting_folder(claim))
            try:
                answer = self._claim(claim)
            except IsolationUnavailable as error:
                answer = Failed(str(error), unavailable=True)
            if isinstance(answer, Ready):
                answer = self._ready(claim.cwd, answer)
            if answer:
                protocol.send(self._actor, answer)
            if isinstance(answer, Ready) and (exited := self._watch()):
                protocol.send(self._actor, exited)

    def _ready(self, cwd: str, of_kernel: Ready) -> Ready:
        """Return what the actor is told. Of the kernel's own answer it gets only what the kernel alone knows."""
        box = self._box
        ready = Ready(
            self._pid,
            os.getpid(),
            str(self._folder),
            str(self._home),
            cwd,
            dict(self._connection),
            of_kernel.interrupt_by_message,
            layers=of_kernel.layers,
            missing=of_kernel.missing,
        )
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
            str(self._folder / environment.CONNECTION_FILE),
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
            self._start(lambda pipe: self._exec_kernel(claim, pipe))
            return self._watch(self._pipe)
        answer = self._send_claim(claim)
        if isinstance(answer, Unfit | Exited) and not os.path.lexists(self._folder / kernel.CLAIMED):
            self._discard()
            self._start(lambda pipe: self._exec_kernel(claim, pipe))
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

    def _exec_kernel(self, claim: Claim, pipe: socket.socket) -> None:
        """Start a new program as the kernel. This runs in the child, since only a sandbox may read what it made."""
        try:
            overlay = packages.prepare(claim, pipe, self._folder)
        except packages.FAILURES as error:
            return protocol.send(pipe, packages.failure(error, claim))
        if claim.kernel_name:
            return self._exec_other(claim, claim.kernel_name, overlay, pipe)
        pipe.set_inheritable(True)
        arguments = [str(pipe.fileno()), str(self._folder), *self._recipe.preload]
        self._exec(claim, overlay, [*environment.python_command("inkernel.kernel"), *arguments], {})

    def _exec_other(self, claim: Claim, name: str, overlay: Overlay, pipe: socket.socket) -> None:
        manager = KernelSpecManager()
        own = [str(prefix / "share/jupyter/kernels") for prefix in (overlay.root, overlay.built) if prefix]
        manager.kernel_dirs = [*own, *manager.kernel_dirs]
        found = manager.find_kernel_specs()
        if name.lower() not in found:
            listing = ", ".join(sorted(found))
            return protocol.send(pipe, Failed(f"This node has no kernel called {name!r}. It has: {listing}."))
        spec = manager.get_kernel_spec(name)
        file = environment.connection_file(claim, self._folder)
        argv = [a.replace("{connection_file}", file).replace("{resource_dir}", spec.resource_dir) for a in spec.argv]
        ready = Ready(interrupt_by_message=spec.interrupt_mode == "message", layers=layers.names_of(overlay))
        protocol.send(pipe, ready)
        self._exec(claim, overlay, [*argv, *claim.arguments], spec.env)

    def _exec(self, claim: Claim, overlay: Overlay, argv: list[str], extra: dict[str, str]) -> None:
        variables = {**os.environ, **environment.for_kernel(claim, self._folder, overlay, extra)}
        if argv[0] in (sys.executable, "python", "python3", f"python3.{sys.version_info.minor}"):
            argv = [str(overlay.python), *argv[1:]]
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.chdir(claim.cwd)
        os.execvpe(argv[0], argv, variables)

    def _watch(self, pipe: socket.socket | None = None) -> Line | None:
        """Wait for a message from `pipe` or the actor, or the kernel's exit, and return it. None means stop."""
        watched = [self._actor, self._output, self._signals.socket, *([pipe] if pipe else [])]
        dialer = self._box and self._box.dialer
        watched += [dialer] if dialer else []
        while True:
            self._follow_priority()
            ticks = self.cgroup_limit.active or self._priority.is_lowered
            readable = select.select(watched, [], [], CGROUP_TICK if ticks else None)[0]
            if (used := self.cgroup_limit.tripped()) and not self._blame_writers(used):
                children.kill_children()
                return Exited(-signal.SIGKILL, "", used, self.cgroup_limit.limits.limit)
            if self._box and dialer in readable:
                self._box.answer_dial()
            if self._output in readable:
                self._output_tail = (self._output_tail + self._output.recv(65536))[-OUTPUT_TAIL:]
            if pipe and pipe in readable:
                answer = _answer(pipe)
                if isinstance(answer, Progress):
                    protocol.send(self._actor, answer)
                    continue
                if answer:
                    return answer
                watched.remove(pipe)
            if self._signals.socket in readable:
                if self._signals.terminated():
                    return None
                if (code := children.reap().get(self._pid)) is not None:
                    return self._after_exit(code)
            if self._actor in readable:
                order = protocol.receive(self._actor)
                if isinstance(order, Limits):
                    self.cgroup_limit.set(order)
                elif not isinstance(order, Interrupt):
                    return order
                elif self._pid > 1:
                    os.killpg(self._pid, signal.SIGINT)

    def _follow_priority(self) -> None:
        limits = self.cgroup_limit.limits
        if limits.yields and not self.cgroup_limit.weighs_cpu:
            self._priority.lower(limits.cpus)
        else:
            self._priority.restore()

    def _blame_writers(self, used: int) -> bool:
        """End the writers of checkpoints, which the cgroup kills first. Returns whether there were any."""
        writers = children.checkpoint_writers(children.descendants_of(os.getpid()))
        children.kill(writers)
        self._used_at_kill = used
        return bool(writers)

    def _after_exit(self, code: int) -> Exited:
        """End all that the kernel has left. After a crash, the writers of checkpoints may finish first."""
        deadline = time.monotonic() + WRITERS_END_WITHIN * bool(code)
        while time.monotonic() < deadline and (
            writers := children.checkpoint_writers(children.children_of(os.getpid()))
        ):
            children.kill_children(spare=writers)
            if select.select([self._actor], [], [], 0.01)[0] and protocol.receive(self._actor) is None:
                break
            children.reap()
        children.kill_children()
        if code == -signal.SIGKILL and (used := self.cgroup_limit.tripped() or self._used_at_kill):
            return Exited(code, "", used, self.cgroup_limit.limits.limit)
        return Exited(code, self._output_tail.decode(errors="replace"))


def _answer(pipe: socket.socket) -> Line | None:
    """Read the kernel's answer. It may have run user code by now, so it gets one short read and is not trusted."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        line = pipe.recv(pipe.recv(MAX_ANSWER, socket.MSG_PEEK).find(b"\n") + 1, socket.MSG_DONTWAIT)
        if isinstance(answer := protocol.parse(line), Ready | Progress | Unfit | Failed):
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
