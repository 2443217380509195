"""Background tasks, and waiting with a timeout.

Every background task belongs to a `TaskGroup`, and every group belongs to one object, which cancels it as it closes.
Use `within` and `limited` in place of `asyncio.wait_for`. Before Python 3.12 that function loses a cancellation that
arrives just as the awaited work ends, and the cancelled task then runs on.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from ..errors import RayKernelsError
from .rpc import ActorDied

log = logging.getLogger(__name__)

R = TypeVar("R")


class TaskGroup:
    """The background tasks of one object.

    A task that raises a `RayKernelsError` or `ActorDied` has failed in a foreseen way, and that is only logged.
    Any other exception is a bug.
    It is also passed to `on_failure`, so that the owner can answer whoever was waiting for the task.
    """

    def __init__(self, on_failure: Callable[[BaseException], object] = lambda error: None) -> None:
        self._on_failure = on_failure
        self._tasks: dict[asyncio.Task[Any], None] = {}  # a dict, so that they are cancelled in a known order
        self._closed = False

    def spawn(self, work: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        """Run `work` in the background. In a closed group it is cancelled before it begins."""
        task = asyncio.get_running_loop().create_task(work, name=getattr(work, "__qualname__", None))
        self._tasks[task] = None
        task.add_done_callback(self._finished)
        if self._closed:
            task.cancel()
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if task.cancelled() or (error := task.exception()) is None:
            return
        if isinstance(error, RayKernelsError | ActorDied):
            log.info("%s ended with: %s", task.get_name(), error)
        else:
            log.error("%s failed", task.get_name(), exc_info=error)
            self._on_failure(error)

    def cancel(self) -> None:
        """Close the group and cancel its tasks, except the one that calls this."""
        self._closed = True
        for task in self._others():
            task.cancel()

    async def close(self) -> None:
        """Cancel the tasks, and wait until they have ended."""
        self.cancel()
        if others := self._others():
            await asyncio.wait(others)

    def _others(self) -> list[asyncio.Task[Any]]:
        return [task for task in self._tasks if task is not asyncio.current_task()]


class Changes:
    """Lets tasks wait until a condition on some state holds. The state's owner calls `notify` after each change."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Return True as soon as `condition()` is true, or False if it is not after `timeout` seconds."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while not condition():
            self._waiters.append(waiter := loop.create_future())
            try:
                if not (await asyncio.wait([waiter], timeout=deadline and deadline - loop.time()))[0]:
                    return bool(condition())
            finally:
                if waiter in self._waiters:
                    self._waiters.remove(waiter)
        return True


async def limited(seconds: float | None, work: Awaitable[R]) -> R:
    """Return the result of `work`, or cancel it and raise `asyncio.TimeoutError` after `seconds`."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=seconds)
    finally:
        timed_out = task.cancel()
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
    if timed_out:
        raise asyncio.TimeoutError
    return task.result()


async def within(seconds: float | None, event: asyncio.Event) -> bool:
    """Wait for `event`. False means that the time has run out and the event is still not set."""
    if not event.is_set():
        with contextlib.suppress(asyncio.TimeoutError):
            return await limited(seconds, event.wait())
    return event.is_set()


async def outcome(task: asyncio.Task[R], if_cancelled: Callable[[], Exception]) -> R:
    """Wait for a task that belongs to somebody else. It runs on if the caller is cancelled."""
    await asyncio.wait([task])
    if task.cancelled():
        raise if_cancelled()
    return task.result()


def aligned(period: float) -> float:
    """Return a delay of about `period` that ends at a multiple of it on the loop's clock.

    The timers of many kernels then go off together. Waking a process costs more than what most of them do.
    """
    now = asyncio.get_running_loop().time()
    return (round(now / period) + 1) * period - now
