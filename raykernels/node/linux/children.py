"""Forking children, adopting their orphans, and ending them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from typing import Protocol

import psutil

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
WRITER = "rk-checkpoint"
WRITER_NICENESS = 10
libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int | bytes) -> None:
    if sys.platform == "linux":
        libc.prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Signals:
    """A socket that becomes readable when a child exits or we are asked to stop."""

    def __init__(self) -> None:
        self.socket, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def terminated(self) -> bool:
        return signal.SIGTERM in self.socket.recv(4096)

    def close(self) -> None:
        self.socket.close()
        self._writer.close()


class Closable(Protocol):
    def close(self) -> None: ...


def fork(run: Callable[[], object], close: Collection[Closable] = ()) -> int:
    """Run `run` in a child that leads its own session, and has a new process's signal handling."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.setsid()
        for inherited in close:
            inherited.close()
        run()
        code = 0
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(code)


def reap() -> dict[int, int]:
    """Reap the children that have ended, and return their exit codes by pid."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def read_proc(name: str) -> bytes:
    """Return the first 4 KiB of a file below /proc."""
    descriptor = os.open(f"/proc/{name}", os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def children_of(pid: int) -> list[int]:
    try:
        if not os.path.exists("/proc/thread-self/children"):
            return [child.pid for child in psutil.Process(pid).children()]
        found: list[int] = []
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as file:
                found += map(int, file.read().split())
        return found
    except (OSError, psutil.Error):
        return []


def descendants_of(pid: int) -> list[int]:
    found = children_of(pid)
    for child in found:
        found += children_of(child)
    return found


class Family:
    """A process and its descendants. The list is cached until Linux next gives out a pid."""

    def __init__(self, root: int) -> None:
        self._pids = [root]
        self._last_given = 0

    def pids(self) -> list[int]:
        last_given = 0  # This means unknown, and gVisor always reports it.
        with contextlib.suppress(OSError):
            last_given = int(read_proc("loadavg").split()[-1])
        if not last_given or last_given != self._last_given:
            self._last_given = last_given
            self._pids[1:] = descendants_of(self._pids[0])
        return list(self._pids)


def kill(descendants: Iterable[int]) -> None:
    """Kill processes that have just been found below a nanny."""
    for pid in descendants:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if pid > 1:
                os.kill(pid, signal.SIGKILL)


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill our children except those in `spare`, and then the orphans that they leave us.

    Only our own unreaped children are signalled, so a pid cannot have passed to a stranger.
    """
    while targets := [pid for pid in children_of(os.getpid()) if pid not in spare and pid > 1]:
        for pid in targets:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.getpgid(pid) == pid:
                    os.killpg(pid, signal.SIGKILL)
                os.kill(pid, signal.SIGKILL)
        for pid in targets:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def become_checkpoint_writer() -> None:
    """Lead a new process group under a name that `checkpoint_writers` knows, and yield CPU and memory to others.

    It stays in the kernel's session. Linux shares the CPU between sessions first, so the writer yields to its own
    kernel's cells, and is not starved by the rest of a busy node.
    """
    os.setpgid(0, 0)
    os.nice(WRITER_NICENESS)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    _prctl(_PR_SET_NAME, WRITER.encode())


def checkpoint_writers(pids: Iterable[int]) -> set[int]:
    """Return those of a kernel's processes that write its automatic checkpoints."""
    groups = {}
    theirs = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            name, _, fields = read_proc(f"{pid}/stat").rpartition(b") ")
            groups[pid] = int(fields.split()[2])
            if name.endswith(b"(" + WRITER.encode()):
                theirs.add(groups[pid])
    return {pid for pid, group in groups.items() if group in theirs}
