"""The fork server: a single-threaded process that has imported ipykernel, and forks a nanny for each connection.

It keeps a few nannies forked ahead, each with a prewarmed kernel that is initialised and waits for its claim.
A sandbox contains one namespace's scratch, so sandboxed kernels are prewarmed only for the latest few specs.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import shutil
import socket
import sys
import time

from ...errors import IsolationUnavailable
from .. import protocol, sandbox
from ..inkernel import kernel
from ..linux import cgroup_limit, children
from ..protocol import Failed, OneMore, Ready, Recipe, SandboxSpec
from ..sandbox import linux
from . import nanny

REFILL_DELAY = 0.15
"""Forking ahead waits this long, so that it does not compete with the first cell of the kernel just taken."""
EXPECTED_WITHIN = 30
WARM_SANDBOXES, WARM_FOR = 4, 3600


class Server:
    def __init__(self, control: socket.socket, recipe: Recipe) -> None:
        self._control = control
        self._recipe = recipe
        self._plain = _listen(recipe.socket)
        self._sandboxed = _listen(recipe.socket + protocol.SANDBOXED)
        self._signals = children.Signals()
        self._nannies: dict[int, str] = {}
        """The name of each nanny's folder and cgroups, by pid."""
        self._prewarmed: dict[int, tuple[SandboxSpec | None, socket.socket]] = {}
        self._asked_for: dict[SandboxSpec, float] = {}
        """The sandboxes that were last asked for, and when; the latest comes last."""
        self._expected: list[float] = []
        """For each kernel that is about to start, the time until which an extra prewarmed kernel is kept."""
        self._refill_at = 0.0

    def serve(self) -> None:
        children.adopt_orphans()
        protocol.send(self._control, Ready(pid=os.getpid()))
        while True:
            wanted = self._prune_prewarmed()
            timeout = max(0, self._refill_at - time.monotonic()) if wanted else 60 if self._prewarmed else None
            watched = [self._control, self._plain, self._sandboxed, self._signals.socket]
            readable = select.select(watched, [], [], timeout)[0]
            if self._control in readable:
                update = protocol.receive(self._control)
                if isinstance(update, OneMore):
                    self._expected = [*self._expected[-7:], time.monotonic() + EXPECTED_WITHIN]
                elif isinstance(update, Recipe):
                    self._recipe = update
                else:
                    return
            if self._signals.socket in readable:
                if self._signals.terminated():
                    return
                self._reap()
            for listener in (self._plain, self._sandboxed):
                if listener in readable:
                    with listener.accept()[0] as connection, contextlib.suppress(OSError):
                        self._hand_over(connection, sandboxed=listener is self._sandboxed)
                    self._refill_at = time.monotonic() + REFILL_DELAY
            if wanted and not readable:
                self._fork_nanny(wanted[0])

    def _prune_prewarmed(self) -> list[SandboxSpec | None]:
        """Drop the prewarmed kernels that are no longer wanted, and return the specs of those that are missing."""
        recent = list(self._asked_for.items())[-WARM_SANDBOXES:] if self._recipe.prewarm_count else []
        self._asked_for = {sandbox_spec: at for sandbox_spec, at in recent if time.monotonic() < at + WARM_FOR}
        self._expected = [until for until in self._expected if time.monotonic() < until]
        wanted: list[SandboxSpec | None] = [
            *[None] * (self._recipe.prewarm_count + len(self._expected)),
            *self._asked_for,
        ]
        for pid, (sandbox_spec, _) in list(self._prewarmed.items()):
            if sandbox_spec in wanted:
                wanted.remove(sandbox_spec)
            else:
                self._prewarmed.pop(pid)[1].close()
        return wanted

    def _reap(self) -> None:
        killed = []
        for pid, code in children.reap().items():
            if (name := self._nannies.pop(pid, None)) and code:
                killed.append(name)
            if pid in self._prewarmed:
                self._prewarmed.pop(pid)[1].close()
                self._refill_at = time.monotonic() + 1
        children.kill_children(spare=self._nannies)  # what a nanny that was killed has left
        for name in killed:
            cgroup_limit.remove(name)

    def _fork_nanny(self, sandbox_spec: SandboxSpec | None, *also_close: socket.socket) -> int:
        if sandbox_spec:
            with contextlib.suppress(IsolationUnavailable):  # the nanny reports it
                sandbox.choose(sandbox_spec.method, sandbox_spec.alone)  # so that its nannies need not try again
        ours, theirs = socket.socketpair()
        close: list[children.Closable] = [self._control, self._plain, self._sandboxed, self._signals, ours, *also_close]
        close += [prewarmed for _, prewarmed in self._prewarmed.values()]
        # Under an older Landlock, a name that cannot be guessed is what guards the sockets in its folder.
        name = cgroup_limit.PREFIX + os.urandom(10).hex()
        pid = children.fork(lambda: nanny.main(theirs, self._recipe, sandbox_spec, name), close)
        theirs.close()
        self._nannies[pid] = name
        self._prewarmed[pid] = sandbox_spec, ours
        return pid

    def _hand_over(self, connection: socket.socket, *, sandboxed: bool) -> None:
        if linux.is_from_a_sandbox(connection):
            return
        sandbox_spec = None
        if sandboxed:
            if not select.select([connection], [], [], 10)[0]:
                return
            if not isinstance(said := protocol.receive(connection), SandboxSpec):
                return
            sandbox_spec = said
            self._asked_for.pop(sandbox_spec, None)
            self._asked_for[sandbox_spec] = time.monotonic()
        del self._expected[:1]
        ready = (pid for pid, (spec, _) in self._prewarmed.items() if spec == sandbox_spec)
        with self._prewarmed.pop(next(ready, 0) or self._fork_nanny(sandbox_spec, connection))[1] as prewarmed:
            socket.send_fds(prewarmed, [b"!"], [connection.fileno()])


def _listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(256)
    return listener


def main(descriptor: int) -> None:
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    recipe = protocol.receive(control)
    assert isinstance(recipe, Recipe)
    try:
        if problem := kernel.prepare_template(recipe.preload):
            protocol.send(control, Failed(problem))
            return
        # The collector would otherwise write to every object's header, and so copy every page.
        gc.freeze()
        cgroup_limit.sweep()
        Server(control, recipe).serve()
    finally:
        shutil.rmtree(os.path.dirname(recipe.socket), ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    main(int(sys.argv[1]))
