"""The work that a kernel has going on besides its cells, seen from inside it.

An idle pool is not work, nor is a library's thread that waits for something to do. Anything else that is alive is.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import psutil

from . import own

GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/render", "/dev/dxg", "/dev/accel")

# These start again by themselves when they are needed, and hold none of the user's work.
_HELPER_COMMANDS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", "loky.backend.resource_tracker")
_OUR_COMMANDS = ("debugpy/adapter", "client.exit_watcher", "client.mourner")
_MACHINERY = ("raykernels", "ipykernel", "zmq", "debugpy", "pydevd", "_pydevd_bundle", "ray")
_HELPER_THREADS = ("tqdm._monitor", "IPython.core.history", "IPython.utils._process_posix")


class Work(NamedTuple):
    """Something that would end with this process. `words` may occur in the cell that started it."""

    name: str
    description: str
    words: tuple[str, ...] = ()


def unfinished() -> list[Work]:
    return [*_processes(), *_threads(), *_tasks(), *_kernels(), *_timers()]


def gpu_used() -> bool:
    """Whether a process of this kernel holds a GPU open."""
    for process in (psutil.Process(), *_family()):
        folder = f"/proc/{process.pid}/fd"
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(folder):
                with contextlib.suppress(OSError):
                    if os.readlink(f"{folder}/{descriptor}").startswith(GPU_DEVICES):
                        return True
    return False


def _family() -> set[psutil.Process]:
    """The kernel's descendants, with those that outlived their parent (`nohup ... &`): the nanny adopts them."""
    me = psutil.Process()
    nanny = me.parent() if own.inside() else None
    return set((nanny or me).children(recursive=True)) - {me}


def _processes() -> Iterator[Work]:
    idle = {getattr(worker, "pid", None) for worker in _idle_workers()}
    for process in _family():
        with contextlib.suppress(psutil.Error):
            if process.pid not in idle and process.status() != psutil.STATUS_ZOMBIE and not _is_helper(process):
                # The description has only the name, since a command line may hold a secret.
                yield Work(f"process {process.pid}", f"{process.name()} is still running", tuple(process.cmdline()))


def _is_helper(process: psutil.Process) -> bool:
    command = " ".join(process.cmdline())
    if any(ours in command for ours in _OUR_COMMANDS):
        return True
    # What a fork server forks has the same command line.
    return process.ppid() == os.getpid() and any(helper in command for helper in _HELPER_COMMANDS)


def _idle_workers() -> Iterator[Any]:
    """The processes and threads of the pools that have nothing to do. A pool is found by the thread that manages it."""
    threads = threading.enumerate()
    for thread in threads:
        if type(thread).__name__ == "_ExecutorManagerThread" and not vars(thread)["pending_work_items"]:
            yield from (thread, *vars(thread)["processes"].values())
        elif getattr(_target(thread), "__qualname__", "") == "Pool._handle_workers":
            jobs, _, _, _, _, workers, *_ = vars(thread)["_args"]
            if not jobs:
                yield from workers
                yield from (one for one in threads if any(part is jobs for part in vars(one).get("_args", ())))


def _target(thread: threading.Thread) -> Any:
    return vars(thread).get("_target")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _stack(ident: int | None) -> list[FrameType]:
    """A thread's frames, from the innermost."""
    frame = sys._current_frames().get(ident or 0)
    return [one for one, _ in traceback.walk_stack(frame)] if frame else []


def _is_users(frame: FrameType) -> bool:
    is_library = "-packages/" in frame.f_code.co_filename
    return not is_library and _package(frame) not in (*sys.stdlib_module_names, *_MACHINERY)


def is_idle_helper(thread: threading.Thread) -> bool:
    """Whether a thread belongs to a pool or a library, and waits without a time limit for something to do."""
    frames = _stack(thread.ident)
    if not frames or any(map(_is_users, frames)):
        return not frames
    places = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames]
    if places[0] == "concurrent.futures.thread._worker":
        return frames[0].f_locals["work_queue"].empty()
    if "asyncio.base_events.run_forever" in places:
        loop = frames[places.index("asyncio.base_events.run_forever")].f_locals["self"]
        # An idle loop listens only to the socket that wakes it.
        return not (asyncio.all_tasks(loop) or loop._scheduled or len(loop._selector.get_map()) > 1)
    is_waiting = places[0] == "threading.wait" and frames[0].f_locals.get("timeout") is None
    is_librarys = any(_package(frame) not in sys.stdlib_module_names for frame in frames) or places[1:2] == [
        "multiprocessing.queues._feed"
    ]
    return is_waiting and is_librarys and thread.daemon


def _threads() -> Iterator[Work]:
    known = {thread.ident: thread for thread in threading.enumerate()}
    idle = set(map(id, _idle_workers()))
    for ident in sys._current_frames().keys() - {threading.main_thread().ident, threading.get_ident()}:
        thread = known.get(ident)
        frames = _stack(ident)
        modules = [str(frame.f_globals.get("__name__")) for frame in frames]
        origin = next((module for module in reversed(modules) if module != "threading"), "")
        is_ours = origin.partition(".")[0] in _MACHINERY or origin in _HELPER_THREADS
        if not any(map(_is_users, frames)):
            if is_ours or not frames or id(thread) in idle or (thread and thread.name.startswith("raykernels")):
                continue
            if thread and is_idle_helper(thread):
                continue
        name = thread.name if thread else str(ident)
        functions = [frame.f_code.co_name for frame in frames if _package(frame) != "threading"]
        target = getattr(_target(thread), "__name__", "") if thread else ""
        yield Work(f"thread {name}", "it is still running", (name, target, type(thread).__name__, *functions))


def _is_machinery(function: Any) -> bool:
    while hasattr(function, "func"):  # a partial
        function = function.func
    return str(getattr(function, "__module__", None)).partition(".")[0] in (
        *_MACHINERY,
        "tornado",
        "asyncio",
        "IPython",
    )


def _tasks() -> Iterator[Work]:
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame is not None and _package(frame) not in (*_MACHINERY, "tornado"):
            function = frame.f_code.co_name
            yield Work(f"task {task.get_name()}", f"{function}() is still running", (task.get_name(), function))
    for timer in list(getattr(asyncio.get_running_loop(), "_scheduled", ())):
        if not timer.cancelled() and not _is_machinery(timer._callback):
            function = getattr(timer._callback, "__name__", "a function")
            yield Work(f"task {function}", "it is scheduled to run later", (function,))


def _kernels() -> Iterator[Work]:
    for kernel in list(getattr(sys.modules.get("raykernels.client.kernel"), "_open", ())):
        if kernel._bridge.owned and not kernel._bridge.error:
            description = "this kernel started it, and it would end; detach or stop it"
            yield Work(f"kernel {kernel.name}", description, (kernel.name, "raykernels", "raykernel"))


def _timers() -> Iterator[Work]:
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        yield Work("timer SIGALRM", "it has yet to go off")
