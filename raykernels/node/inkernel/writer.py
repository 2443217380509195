"""The processes that write an automatic checkpoint.

The kernel forks a holder, which keeps the state of one boundary between cells until its turn comes. The holder forks a
worker, which saves that state. A library may crash or hang in a fork, since its threads are missing there. The holder
then forks another worker, which leaves out the variable that the last one stopped at.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from ...errors import RayKernelsError
from ...model import Report
from ...wire.calls import sendable
from ...wire.checkpoints import CheckpointNotWritten, CheckpointRoom, CheckpointWritten
from ..linux import children
from . import forking, own
from .baseline import Baseline

MOST_WAITING = 2
"""A holder gives up its turn once this many newer ones wait. `undo` needs the newest boundary but one."""
STALLED_IN_VARIABLE = 3
STALLED_ELSEWHERE = 60
"""After this many seconds without using the CPU, a worker is taken to hang."""
DEADLINE = 1800
_MOST_WORKERS = 10
_TICK = 0.02
_CANCELLED = 10**6


class Boundary(NamedTuple):
    """A moment between two cells, and the folder for its checkpoint."""

    shell: Any
    baseline: Baseline
    folder: Path
    created: float
    execution_count: int
    cells: tuple[str, ...]


class Turns:
    """How a kernel and its holders take turns, through files in the kernel's own folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._counter = folder / "boundaries"
        self.awaited = folder / "awaited"

    def count(self) -> int:
        """The number of the newest holder. It is kept as a file's size, which changes in one step."""
        return self._counter.stat().st_size if self._counter.exists() else 0

    def advance(self, steps: int = 1) -> int:
        number = self.count() + steps
        self._counter.touch()
        os.truncate(self._counter, number)
        return number

    def cancel_all(self) -> None:
        self.advance(_CANCELLED)

    def lock(self, name: str, how: int) -> int | None:
        """Return a descriptor that holds the lock, or None if `how` says not to wait and another process has it."""
        descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, how)
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        return descriptor

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Wait until no holder is left. Meanwhile they wait for nothing but each other."""
        self.awaited.touch()
        try:
            descriptor = self.lock("holders", fcntl.LOCK_EX)
        finally:
            self.awaited.unlink(missing_ok=True)
        assert descriptor is not None
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A process that the save has forked may have the descriptor too.
            os.close(descriptor)


def start(boundary: Boundary, turns: Turns, begin_after: float) -> None:
    """Fork a holder, which waits at least `begin_after` seconds unless the kernel dies or waits for it.

    It is a grandchild, so that the user's `os.wait` never meets it.
    """
    number = turns.advance()
    kernel = os.getpid()
    if child := forking.fork():
        with contextlib.suppress(ChildProcessError):  # The user ignores SIGCHLD.
            os.waitpid(child, 0)
        return
    try:
        turns.lock("holders", fcntl.LOCK_SH)
        is_apart, tell_apart = os.pipe()
        if forking.fork_again() == 0:
            children.become_checkpoint_writer()
            os.close(tell_apart)
            _Holder(boundary, turns, number, kernel).run(begin_after)
        else:  # Until the holder has its own process group, an interrupt or the kernel's death would end it.
            os.close(tell_apart)
            os.read(is_apart, 1)
    finally:
        os._exit(0)


def write(boundary: Boundary, room: int, **options: Any) -> dict[str, Any]:
    """Save the kernel from this process, and tell its supervisor. No other process may be doing so."""
    from .. import snapshot

    has_temporary_files = False
    with contextlib.suppress(OSError):
        has_temporary_files = bool(os.listdir(boundary.baseline.environ.get("TMPDIR", "")))
    try:
        answer = snapshot.save_checkpoint(
            boundary.shell, boundary.baseline, boundary.folder, room, own.folder(), **options
        )
    except RayKernelsError as error:
        own.ask(CheckpointNotWritten(sendable(str(error)) if "on_entry" in options else ""))
        raise
    if not answer["written"]:
        own.ask(CheckpointNotWritten())
        return answer
    report = msgspec.convert(sendable({**answer, "saved": ()}), Report)
    facts = boundary.created, boundary.execution_count, boundary.cells, has_temporary_files
    return answer | {"id": own.ask(CheckpointWritten(answer["index"], report, *facts))}


class _Holder:
    def __init__(self, boundary: Boundary, turns: Turns, number: int, kernel: int) -> None:
        self._boundary, self._turns, self._number, self._kernel = boundary, turns, number, kernel
        self._progress = mmap.mmap(-1, 4096)
        """Memory that is shared with the worker, which notes there the variable that it is pickling."""

    def run(self, begin_after: float) -> None:
        if not self._wait_for_turn(begin_after) or (room := own.ask(CheckpointRoom())) is None:
            return
        children.adopt_orphans()
        left_out: dict[str, str] = {}
        for _ in range(_MOST_WORKERS):
            self._note("")
            if (worker := forking.fork_again()) == 0:
                self._work(room, left_out)
            if (failure := self._watch(worker)) is None:
                return
            if not (name := self._noted()) or name in left_out:
                break
            left_out[name] = f"saving it in the background {failure}; `%raykernel checkpoint` may be able to"
        own.ask(CheckpointNotWritten(f"Saving the kernel in the background {failure}."))

    def _wait_for_turn(self, begin_after: float) -> bool:
        """Return True once this holder alone may write, or False if newer ones have taken its place."""
        begin_at = time.monotonic() + begin_after
        while self._turns.count() - self._number < MOST_WAITING:
            is_due = time.monotonic() > begin_at or self._turns.awaited.exists() or not psutil.pid_exists(self._kernel)
            if is_due and self._turns.lock("turn", fcntl.LOCK_EX | fcntl.LOCK_NB) is not None:
                return True
            time.sleep(_TICK)
        return False

    def _note(self, name: str) -> None:
        data = name.encode(errors="surrogatepass")[:4000] + b"\0"
        self._progress[: len(data)] = data

    def _noted(self) -> str:
        return self._progress[:].partition(b"\0")[0].decode(errors="replace")

    def _work(self, room: int, left_out: dict[str, str]) -> None:
        code = 1
        try:
            with contextlib.suppress(RayKernelsError):  # The supervisor has been told.
                write(self._boundary, room, force=True, left_out=left_out, on_entry=self._note)
            code = 0
        finally:
            os._exit(code)

    def _watch(self, pid: int) -> str | None:
        """Wait for a worker to end. Returns how it failed, if it did and the checkpoint is still wanted."""
        worker = psutil.Process(pid)
        began = worked_at = time.monotonic()
        seconds = 0.0
        try:
            while self._turns.count() - self._number < _CANCELLED:
                with contextlib.suppress(psutil.TimeoutExpired):
                    code = worker.wait(2 * _TICK)
                    if code == -signal.SIGKILL:
                        self._note("")
                        return "took more memory than the kernel had left"
                    return "crashes" if code else None
                now = time.monotonic()
                if (used := _cpu_seconds(pid)) != seconds:
                    seconds = used
                    worked_at = now
                if now > worked_at + (STALLED_IN_VARIABLE if self._noted() else STALLED_ELSEWHERE):
                    return "hangs"
                if now > began + DEADLINE:
                    return f"takes more than {DEADLINE // 60} minutes"
            return None
        finally:
            children.kill_children()  # One that outlived the holder would be taken for the user's.


def _cpu_seconds(worker: int) -> float:
    total = 0.0
    for pid in (worker, *children.descendants_of(worker)):
        with contextlib.suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:2])
    return total
