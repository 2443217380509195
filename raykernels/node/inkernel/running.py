"""What a kernel has going on besides its cells, seen from inside it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from . import own

GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/render", "/dev/dxg", "/dev/accel")

# These start again by themselves when they are needed, and hold none of the user's work.
_HELPER_COMMANDS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", "loky.backend.resource_tracker")
_HELPER_PACKAGES = ("raykernels", "ipykernel", "IPython", "zmq", "debugpy", "pydevd", "_pydevd_bundle", "ray", "tqdm")


def unfinished(namespace: dict[str, Any]) -> dict[str, str]:
    """The work that would end with this process, each with a description."""
    return dict([*_processes(), *_threads(), *_tasks(namespace), *_kernels()])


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


def _processes() -> Iterator[tuple[str, str]]:
    for process in _family():
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and not _is_helper(process):
                # Only the name: a command line may hold a secret.
                yield f"process {process.pid}", f"{process.name()} is still running"


def _is_helper(process: psutil.Process) -> bool:
    command = " ".join(process.cmdline())
    if "debugpy/adapter" in command or "client.exit_watcher" in command:
        return True
    # What a fork server forks has the same command line.
    return process.ppid() == os.getpid() and any(helper in command for helper in _HELPER_COMMANDS)


def _threads() -> Iterator[tuple[str, str]]:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame is None or thread is threading.main_thread() or isinstance(thread, threading._DummyThread):
            continue
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("concurrent.futures.thread", "_worker"):
            continue  # A pool's thread with nothing to do.
        origins = type(thread).__module__, getattr(getattr(thread, "_target", None), "__module__", None) or ""
        if thread.name.startswith("raykernels") or any(name.partition(".")[0] in _HELPER_PACKAGES for name in origins):
            continue
        yield f"thread {thread.name}", "it is still running"


def _tasks(namespace: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for task in asyncio.all_tasks():
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame is not None and frame.f_globals is namespace:
            yield f"task {task.get_name()}", f"{frame.f_code.co_name}() is still running"


def _kernels() -> Iterator[tuple[str, str]]:
    for kernel in list(getattr(sys.modules.get("raykernels.client.kernel"), "_open", ())):
        if kernel._bridge.owned and not kernel._bridge.error:
            yield f"kernel {kernel.name}", "this kernel started it, and it would end; detach or stop it"
