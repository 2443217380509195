"""The template: a single-threaded process that has imported ipykernel, and forks a keeper for each connection.

It keeps a few keepers forked ahead, each with a blank kernel that is initialised and waits for its claim.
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

from . import children, keeper, kernel, protocol
from .protocol import Failed, Ready, Recipe

REFILL_DELAY = 0.15
"""Forking ahead waits this long, so that it does not compete with the first cell of the kernel just taken."""


def serve(control: socket.socket, recipe: Recipe) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(recipe.socket)
    listener.listen(256)
    signals = children.Signals()
    children.adopt_orphans()
    keepers: set[int] = set()
    blanks: dict[int, socket.socket] = {}

    def fork_keeper(*also_close: socket.socket) -> None:
        ours, theirs = socket.socketpair()
        close = [control, listener, signals, ours, *blanks.values(), *also_close]
        pid = children.fork(lambda: keeper.keep(theirs, recipe), close)  # type: ignore[arg-type]
        theirs.close()
        keepers.add(pid)
        blanks[pid] = ours

    refill_at = 0.0
    protocol.send(control, Ready(pid=os.getpid()))
    while True:
        wanting = len(blanks) < recipe.blanks
        timeout = max(0, refill_at - time.monotonic()) if wanting else None
        readable = select.select([control, listener, signals.socket], [], [], timeout)[0]
        if control in readable:
            update = protocol.receive(control)
            if not isinstance(update, Recipe):
                return
            recipe = update
        if signals.socket in readable:
            if signals.terminated():
                return
            for pid in children.reap():
                keepers.discard(pid)
                if pid in blanks:
                    blanks.pop(pid).close()
                    refill_at = time.monotonic() + 1
            children.kill_children(spare=keepers)  # what a keeper that was killed has left
        elif listener in readable:
            with listener.accept()[0] as connection:
                if not blanks:
                    fork_keeper(connection)
                with blanks.pop(next(iter(blanks))) as blank, contextlib.suppress(OSError):
                    socket.send_fds(blank, [b"!"], [connection.fileno()])
            refill_at = time.monotonic() + REFILL_DELAY
        elif not readable:
            fork_keeper()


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
        serve(control, recipe)
    finally:
        shutil.rmtree(os.path.dirname(recipe.socket), ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    main(int(sys.argv[1]))
