"""The two ways in which the API waits: in its caller's event loop, or by blocking its caller's thread.

`AsyncKernel` is written once, and awaits nothing but a `Waiter`. With `Blocking` it never suspends, so `finish` can run
it without an event loop. Callbacks then run in the caller's own thread, and Ctrl-C is raised where the caller waits.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..net.tasks import within
from . import loop

if TYPE_CHECKING:
    from .bridge.traffic import Conversation

R = TypeVar("R")


class Waiter(Protocol):
    """Each handle has one. It also has the handle's lock, which lets one cell run at a time."""

    async def on_loop(self, work: Coroutine[Any, Any, R]) -> R:
        """Run `work` on the event loop that has the bridges."""

    async def call(self, function: Callable[[], R]) -> R:
        """Call a function that may block."""

    async def next(self, conversation: Conversation, timeout: float | None) -> dict[str, Any]: ...
    async def acquire(self, timeout: float | None) -> bool: ...
    def release(self) -> None: ...


class Blocking:
    def __init__(self) -> None:
        self._lock = threading.RLock()

    async def on_loop(self, work: Coroutine[Any, Any, R]) -> R:
        return loop.run(work)

    async def call(self, function: Callable[[], R]) -> R:
        return function()

    async def next(self, conversation: Conversation, timeout: float | None) -> dict[str, Any]:
        return conversation.next(timeout)

    async def acquire(self, timeout: float | None) -> bool:
        return self._lock.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def release(self) -> None:
        self._lock.release()


def finish(work: Coroutine[Any, Any, R]) -> R:
    """Return the result of a coroutine whose waiter is `Blocking`."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError(f"{work} has awaited something other than its waiter.")


class Suspending:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def on_loop(self, work: Coroutine[Any, Any, R]) -> R:
        return await asyncio.wrap_future(loop.submit(work))

    async def call(self, function: Callable[[], R]) -> R:
        return await asyncio.to_thread(function)

    async def next(self, conversation: Conversation, timeout: float | None) -> dict[str, Any]:
        here, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has been closed
                here.call_soon_threadsafe(arrived.set)

        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        await asyncio.sleep(0)  # in a flood of output, the caller's other tasks must still run
        conversation.inbox.on_put = wake
        try:
            while True:
                try:
                    return conversation.next(0)
                except TimeoutError:
                    if time.monotonic() >= deadline:
                        raise
                await within(min(1, deadline - time.monotonic()), arrived)
        finally:
            conversation.inbox.on_put = None

    async def acquire(self, timeout: float | None) -> bool:
        acquiring = asyncio.ensure_future(self._lock.acquire())
        try:
            await asyncio.wait([acquiring], timeout=timeout)
        except asyncio.CancelledError:
            if not acquiring.cancel():
                self._lock.release()
            raise
        return not acquiring.cancel()

    def release(self) -> None:
        self._lock.release()
