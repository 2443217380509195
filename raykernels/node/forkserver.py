"""The template: a single-threaded process that has imported ipykernel, and forks a keeper for each connection.

It keeps a few keepers forked ahead, each with a blank kernel that is initialised and waits for its claim.
A sandbox holds one namespace's scratch, so those are forked ahead for the few that last asked for one.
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

from ..errors import IsolationUnavailable
from . import backstop, children, keeper, kernel, protocol, sandbox
from .protocol import Failed, OneMore, Ready, Recipe, Walls
from .sandbox import linux

REFILL_DELAY = 0.15
"""Forking ahead waits this long, so that it does not compete with the first cell of the kernel just taken."""
EXPECTED_WITHIN = 30
WARM_SANDBOXES, WARM_FOR = 4, 3600


class Server:
    def __init__(self, control: socket.socket, recipe: Recipe) -> None:
        self._control, self._recipe = control, recipe
        self._plain, self._sandboxed = _listen(recipe.socket), _listen(recipe.socket + protocol.SANDBOXED)
        self._signals = children.Signals()
        self._keepers: dict[int, str] = {}
        """The name of each one's folder and cgroups."""
        self._blanks: dict[int, tuple[Walls | None, socket.socket]] = {}
        self._asked_for: dict[Walls, float] = {}
        """The sandboxes that were last asked for, and when; the latest comes last."""
        self._expected: list[float] = []
        """Until when a blank is kept for each kernel that is on its way."""
        self._refill_at = 0.0

    def serve(self) -> None:
        children.adopt_orphans()
        protocol.send(self._control, Ready(pid=os.getpid()))
        while True:
            wanted = self._tend()
            timeout = max(0, self._refill_at - time.monotonic()) if wanted else 60 if self._blanks else None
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
                self._fork_keeper(wanted[0])

    def _tend(self) -> list[Walls | None]:
        """Drop the blanks that are no longer worth keeping, and say which are missing."""
        recent = list(self._asked_for.items())[-WARM_SANDBOXES:] if self._recipe.blanks else []
        self._asked_for = {walls: at for walls, at in recent if time.monotonic() < at + WARM_FOR}
        self._expected = [until for until in self._expected if time.monotonic() < until]
        wanted: list[Walls | None] = [*[None] * (self._recipe.blanks + len(self._expected)), *self._asked_for]
        for pid, (walls, _) in list(self._blanks.items()):
            if walls in wanted:
                wanted.remove(walls)
            else:
                self._blanks.pop(pid)[1].close()
        return wanted

    def _reap(self) -> None:
        killed = []
        for pid, code in children.reap().items():
            if (name := self._keepers.pop(pid, None)) and code:
                killed.append(name)
            if pid in self._blanks:
                self._blanks.pop(pid)[1].close()
                self._refill_at = time.monotonic() + 1
        children.kill_children(spare=self._keepers)  # what a keeper that was killed has left
        for name in killed:
            backstop.remove(name)

    def _fork_keeper(self, walls: Walls | None, *also_close: socket.socket) -> int:
        if walls:
            with contextlib.suppress(IsolationUnavailable):  # the keeper reports it
                sandbox.choose(walls.method)  # so that its keepers need not try again
        ours, theirs = socket.socketpair()
        close: list[children.Closable] = [self._control, self._plain, self._sandboxed, self._signals, ours, *also_close]
        close += [blank for _, blank in self._blanks.values()]
        # Under an older Landlock, a name that cannot be guessed is what guards the sockets in its folder.
        name = backstop.PREFIX + os.urandom(10).hex()
        pid = children.fork(lambda: keeper.keep(theirs, self._recipe, walls, name), close)
        theirs.close()
        self._keepers[pid] = name
        self._blanks[pid] = walls, ours
        return pid

    def _hand_over(self, connection: socket.socket, *, sandboxed: bool) -> None:
        if linux.is_from_a_sandbox(connection):
            return
        walls = None
        if sandboxed:
            if not select.select([connection], [], [], 10)[0]:
                return
            if not isinstance(said := protocol.receive(connection), Walls):
                return
            walls = said
            self._asked_for.pop(walls, None)
            self._asked_for[walls] = time.monotonic()
        del self._expected[:1]
        ready = (pid for pid, (its_walls, _) in self._blanks.items() if its_walls == walls)
        with self._blanks.pop(next(ready, 0) or self._fork_keeper(walls, connection))[1] as blank:
            socket.send_fds(blank, [b"!"], [connection.fileno()])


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
        backstop.sweep()
        Server(control, recipe).serve()
    finally:
        shutil.rmtree(os.path.dirname(recipe.socket), ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    main(int(sys.argv[1]))
