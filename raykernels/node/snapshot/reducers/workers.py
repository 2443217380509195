"""Reducers for locks, queues, threads, processes and pools. One that is at work is refused."""

from __future__ import annotations

import asyncio
import collections
import functools
import os
import queue
import subprocess
import threading
from typing import Any

from ...inkernel import running
from .base import Reduction, Refused, attributes_of, blank, context, copied, reduces, set_state

_OF_THREAD = frozenset([*vars(threading.Thread()), "_ident", "_native_id"]) - {"_name", "_target", "_args", "_kwargs"}


@reduces("thread", "lock")
def _lock(lock: Any) -> Reduction:
    return make_lock, (False, int(lock.locked()))


@reduces("thread", "RLock")
def _reentrant_lock(lock: Any) -> Reduction:
    depth = int(repr(lock).partition("count=")[2].split()[0])
    if depth and not lock._is_owned():
        raise Refused("it is or holds a lock that another thread holds")
    return make_lock, (True, depth)


@reduces("thread", "_local")
def _thread_local(local: threading.local) -> Reduction:
    return copied(local)


@reduces("threading", "Condition")
def _condition(condition: threading.Condition) -> Reduction:
    """A thread that waits on it now starts again from its beginning, if at all."""
    return copied(condition, _waiters=collections.deque())


@reduces("queue", "SimpleQueue")
def _simple_queue(waiting: queue.SimpleQueue[Any]) -> Reduction:
    items = [waiting.get_nowait() for _ in range(waiting.qsize())]
    for item in items:
        waiting.put(item)
    return simple_queue, (items,)


@reduces("threading", "Thread")
def _thread(thread: threading.Thread) -> Reduction:
    if thread is threading.main_thread():
        return threading.main_thread, ()
    phase = running.phase_of(thread)
    if phase == "working":
        raise Refused("it is or holds a thread that is still running")
    state = {name: value for name, value in attributes_of(thread).items() if name not in _OF_THREAD}
    return make_thread, (type(thread), thread.daemon, phase), state, None, None, set_state


@reduces("subprocess", "Popen")
def _subprocess(process: subprocess.Popen[Any]) -> Reduction:
    return copied(process, returncode=_exit_code(process))


def _exit_code(process: Any) -> int:
    code = running.exit_code(process)
    if code is None:
        raise Refused("it is or holds a process that is still running")
    return code


@reduces("multiprocessing", "BaseProcess")
def _process(process: Any) -> Reduction:
    state = attributes_of(process) | {"_config": {"daemon": process.daemon}}
    if process._popen is not None:
        state["_popen"] = ended = blank(type(process._popen))
        vars(ended).update(pid=process.pid, returncode=_exit_code(process._popen), finalizer=None, sentinel=None)
    return blank, (type(process),), state, None, None, adopt


@reduces("concurrent", "ThreadPoolExecutor")
def _thread_executor(executor: Any) -> Reduction:
    if "working" in map(running.phase_of, executor._threads):
        raise Refused("it is or holds a pool that is at work")
    return copied(executor, _threads=set(), _work_queue=queue.SimpleQueue(), _idle_semaphore=threading.Semaphore(0))


@reduces("concurrent", "ProcessPoolExecutor")
@reduces("joblib", "ProcessPoolExecutor")
def _process_executor(executor: Any) -> Reduction:
    if executor._pending_work_items:
        raise Refused("it is or holds a pool that is at work")
    if not type(executor).__module__.startswith("concurrent"):
        raise Refused("it is or holds one of joblib's pools, outside of joblib")
    arguments = executor._max_workers, executor._mp_context, executor._initializer, executor._initargs
    return process_executor, (type(executor), arguments, executor._shutdown_thread)


@reduces("multiprocessing", "Pool")
def _pool(pool: Any) -> Reduction:
    if pool._cache and pool._state != "TERMINATE":
        raise Refused("it is or holds a pool that is at work")
    options = {"processes": pool._processes, "initializer": pool._initializer, "initargs": pool._initargs}
    if type(pool).__name__ != "ThreadPool":
        options |= {"maxtasksperchild": pool._maxtasksperchild, "context": pool._ctx}
    return make_pool, (type(pool), options, pool._state)


@reduces("multiprocessing", "ApplyResult", "IMapIterator")
def _pool_result(result: Any) -> Reduction:
    if result._job in result._cache:
        raise Refused("it is or holds a result that is not ready")
    return copied(result, _cache={}, _pool=None)


@reduces("asyncio", "Future")
def _future(future: asyncio.Future[Any]) -> Reduction:
    if not future.done():
        raise Refused("it is or holds an asyncio task or future that has not finished")
    if future.cancelled():
        return done_future, ("cancel",)
    error = future._exception
    return done_future, ("set_exception", error) if error else ("set_result", future.result())


# Snapshots name the functions below.


def make_lock(is_reentrant: bool, depth: int) -> Any:
    lock = threading.RLock() if is_reentrant else threading.Lock()
    for _ in range(depth):
        lock.acquire()
    return lock


def simple_queue(items: list[Any]) -> queue.SimpleQueue[Any]:
    made: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for item in items:
        made.put(item)
    return made


def make_thread(kind: type, is_daemon: bool, phase: str) -> threading.Thread:
    thread = blank(kind)
    threading.Thread.__init__(thread, daemon=is_daemon)
    if phase == "finished":
        thread.run = int
        threading.Thread.start(thread)
        threading.Thread.join(thread)
        del thread.run
    elif phase == "waiting":
        context.afterwards.append(functools.partial(threading.Thread.start, thread))
    return thread


def adopt(process: Any, state: dict[str, Any]) -> None:
    import multiprocessing

    config = multiprocessing.current_process()._config | state["_config"]  # type: ignore[attr-defined]
    set_state(process, state | {"_parent_pid": os.getpid(), "_config": config})


def process_executor(kind: Any, arguments: tuple[Any, ...], is_shut_down: bool) -> Any:
    executor = blank(kind)
    if not context.is_trial:
        kind.__init__(executor, *arguments)
        if is_shut_down:
            executor.shutdown()
    return executor


def make_pool(kind: Any, options: dict[str, Any], state: str) -> Any:
    """The workers are forked last, so that they have the functions of every cell."""
    pool = blank(kind)
    vars(pool).update({f"_{name}": value for name, value in options.items()}, _state="INIT", _pool=[], _cache={})
    pool._ctx = options.get("context")

    def start() -> None:
        kind.__init__(pool, **(options if state == "RUN" else options | {"processes": 1, "initializer": None}))
        if state != "RUN":
            pool.terminate()
            vars(pool).update(_state=state, _processes=options["processes"])

    context.afterwards.append(start)
    return pool


def done_future(method: str, *outcome: Any) -> asyncio.Future[Any]:
    future = asyncio.get_event_loop().create_future()
    getattr(future, method)(*outcome)
    future._log_traceback = False
    return future
