"""The work that a kernel has going on besides its cells, seen from inside it.

An idle pool is not work, nor is a library's thread that waits for something to do. Anything else that is alive is.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

import psutil

from ..linux import children
from ..protocol import KEEP_SANDBOX_OPEN
from . import own, private_ray, ray_workers

GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/render", "/dev/dxg", "/dev/accel")

# These start again by themselves when they are needed, and hold none of the user's work.
_HELPER_COMMANDS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", "loky.backend.resource_tracker")
_OUR_COMMANDS = ("debugpy/adapter", "client.exit_watcher", "client.mourner", KEEP_SANDBOX_OPEN)
_MACHINERY = ("raykernels", "ipykernel", "zmq", "debugpy", "pydevd", "_pydevd_bundle", "ray")
_NOT_USERS = frozenset([*sys.stdlib_module_names, *_MACHINERY])
_HELPER_THREADS = ("tqdm._monitor", "IPython.core.history", "IPython.utils._process_posix")
_NO_ACTOR = "f" * 24
"""How the actor id in a Ray task's id begins, if the task is no call to an actor."""


class Work(NamedTuple):
    """Something that would end with this process. `words` may occur in the cell that started it."""

    name: str
    description: str
    words: tuple[str, ...] = ()


class Activity(NamedTuple):
    """What goes on inside the kernel's process. Finding it takes a fraction of a millisecond."""

    pid: int
    root: int
    """The process below which the kernel's own are. That is its nanny, which adopts those of `nohup ... &`."""
    when: float
    """The seconds since the machine started."""
    threads: list[Work]
    others: list[Work]
    is_waiting: dict[int, bool]
    """Whether each thread that is alive only waits for work, by the id of its `Thread`."""
    idle_processes: set[int]

    @classmethod
    def now(cls) -> Activity:
        stacks = {
            ident: _stack(frame) for ident, frame in sys._current_frames().items() if ident != threading.get_ident()
        }
        known = {thread.ident: thread for thread in threading.enumerate()}
        is_waiting = {id(one): _is_waiting(one, stacks.get(one.ident or 0, [])) for one in known.values()}
        workers = list(_idle_workers())
        idle = {*map(id, workers), *(key for key, waits in is_waiting.items() if waits)}
        threads = [
            _work_of(known.get(ident), ident, frames)
            for ident, frames in stacks.items()
            if ident != threading.main_thread().ident
            and (
                any(map(_is_users, frames)) or not (id(known.get(ident)) in idle or _is_ours(known.get(ident), frames))
            )
        ]
        pids = {worker.pid for worker in workers if not isinstance(worker, threading.Thread)}
        when = time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else math.inf
        others = [*_tasks(), *_kernels(), *_timers(), *_ray_work()]
        return cls(os.getpid(), _root(), when, threads, others, is_waiting, pids)


at_fork: Activity | None = None
"""In a fork of the kernel, which has none of its threads or children: what went on in the kernel."""


def unfinished() -> list[Work]:
    activity = at_fork or Activity.now()
    return [*_processes(activity), *activity.threads, *activity.others]


def phase_of(thread: threading.Thread) -> Literal["new", "waiting", "working", "finished"]:
    """A thread is waiting if it belongs to a pool or a library, and waits without a time limit for something to do."""
    if at_fork:
        is_waiting = at_fork.is_waiting.get(id(thread))
    elif thread.is_alive():
        is_waiting = _is_waiting(thread, _stack(sys._current_frames().get(thread.ident or 0)))
    else:
        is_waiting = None
    if is_waiting is None:
        return "finished" if thread.ident else "new"
    return "waiting" if is_waiting else "working"


def exit_code(process: Any) -> int | None:
    """Like `process.poll()`, for the `Popen` of subprocess or multiprocessing. It also works in a fork."""
    if not at_fork:
        return process.poll()
    if process.returncode is None:
        with contextlib.suppress(OSError):
            fields = children.read_proc(f"{process.pid}/stat").rpartition(b")")[2].split()
            if fields[0] == b"Z":
                return os.waitstatus_to_exitcode(int(fields[49]))
    return process.returncode


def gpu_used() -> bool:
    """Whether a process of this kernel holds a GPU open."""
    for process in (psutil.Process(), *_family(os.getpid(), _root())):
        folder = f"/proc/{process.pid}/fd"
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(folder):
                with contextlib.suppress(OSError):
                    if os.readlink(f"{folder}/{descriptor}").startswith(GPU_DEVICES):
                        return True
    return False


def gpu_counted() -> bool:
    """Whether a library may have counted the GPUs. It keeps that count, also if it found none and so opened none."""
    if sys.modules.keys() & {"torch", "jax", "tensorflow", "cupy"} or gpu_used():
        return True
    with open("/proc/self/maps", "rb") as maps:
        return any(driver in line for line in maps for driver in (b"/libcuda.", b"/libamdhip", b"/libze_loader"))


def _root() -> int:
    """In a sandbox with its own process ids the nanny is out of sight, and orphans go to the sandbox's process 1."""
    return (os.getppid() or 1) if own.inside() else os.getpid()


def _family(pid: int, root: int) -> list[psutil.Process]:
    """The processes that the kernel `pid` has started. It need not be alive itself."""
    pids = [*children.descendants_of(root), *(children.descendants_of(pid) if root == 1 else ())]
    family = []
    for other in set(pids) - {pid, *children.checkpoint_writers(pids)}:
        with contextlib.suppress(psutil.Error):
            family.append(psutil.Process(other))
    return family


def _processes(activity: Activity) -> Iterator[Work]:
    for process in _family(activity.pid, activity.root):
        with contextlib.suppress(psutil.Error):
            if at_fork and process.create_time() - psutil.boot_time() > activity.when:
                continue  # A later cell has started it.
            is_idle = process.pid in activity.idle_processes or process.status() == psutil.STATUS_ZOMBIE
            if not is_idle and not _is_helper(process, activity.pid):
                # The description has only the name, since a command line may hold a secret.
                yield Work(f"process {process.pid}", f"{process.name()} is still running", tuple(process.cmdline()))


def _is_helper(process: psutil.Process, kernel: int) -> bool:
    command = " ".join(process.cmdline())
    if any(ours in command for ours in _OUR_COMMANDS):
        return True
    if private_ray.is_started_here() and private_ray.is_daemon(command):
        return True
    # What a fork server forks has the same command line.
    return process.ppid() == kernel and any(helper in command for helper in _HELPER_COMMANDS)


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


def _stack(frame: FrameType | None) -> list[FrameType]:
    """A thread's frames, from the innermost."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_users(frame: FrameType) -> bool:
    return "-packages/" not in frame.f_code.co_filename and _package(frame) not in _NOT_USERS


def _is_waiting(thread: threading.Thread, frames: list[FrameType]) -> bool:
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
    is_librarys = any(_package(frame) not in sys.stdlib_module_names for frame in frames)
    return is_waiting and thread.daemon and (is_librarys or "multiprocessing.queues._feed" in places)


def _is_ours(thread: threading.Thread | None, frames: list[FrameType]) -> bool:
    """Whether a thread is one that the next kernel starts for itself."""
    modules = (str(frame.f_globals.get("__name__")) for frame in reversed(frames))
    origin = next((module for module in modules if module != "threading"), "")
    is_named = thread is not None and thread.name.startswith("raykernels")
    return is_named or origin.partition(".")[0] in _MACHINERY or origin in _HELPER_THREADS


def _work_of(thread: threading.Thread | None, ident: int, frames: list[FrameType]) -> Work:
    name = thread.name if thread else str(ident)
    functions = [frame.f_code.co_name for frame in frames if _package(frame) != "threading"]
    target = getattr(_target(thread), "__name__", "") if thread else ""
    return Work(f"thread {name}", "it is still running", (name, target, type(thread).__name__, *functions))


def _is_machinery(function: Any) -> bool:
    while hasattr(function, "func"):  # a partial
        function = function.func
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    return package in (*_MACHINERY, "tornado", "asyncio", "IPython")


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
    modules = [sys.modules.get(f"raykernels.client.{name}") for name in ("async_kernel", "kernel")]  # ours, and 0.1's
    for kernel in [kernel for module in modules for kernel in list(getattr(module, "_open", ()))]:
        if kernel._bridge.owned and not kernel._bridge.error:
            description = "this kernel started it, and it would end; detach or stop it"
            yield Work(f"kernel {kernel.name}", description, (kernel.name, "raykernels", "raykernel"))


def _timers() -> Iterator[Work]:
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        yield Work("timer SIGALRM", "it has yet to go off")


def _ray_work() -> Iterator[Work]:
    """Yield the kernel's unfinished Ray tasks, which would end with it, and its private Ray's busy workers.

    Calls to actors are left out, since a detached actor goes on without the kernel.
    """
    worker: Any = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    if hasattr(worker, "core_worker"):
        pending = worker.core_worker.get_pending_children_task_ids(worker.current_task_id)
        if count := sum(task.actor_id().hex().startswith(_NO_ACTOR) for task in pending):
            yield Work("Ray tasks", f"{count} {'has' if count == 1 else 'have'} not finished")
    if ray_workers.are_working():
        yield Work("Ray workers", "they are running tasks or actors", ("ray_workers",))
