"""One event loop in the background for the whole process, so blocking calls work from any thread or notebook."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

R = TypeVar("R")

_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()


def _forget() -> None:
    global _loop, _lock
    _loop, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def get() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.SelectorEventLoop()  # Windows's default loop cannot watch ZMQ's descriptors
            threading.Thread(target=_loop.run_forever, name="raykernels", daemon=True).start()
        return _loop


def submit(work: Coroutine[Any, Any, R]) -> concurrent.futures.Future[R]:
    return asyncio.run_coroutine_threadsafe(work, get())


def run(work: Coroutine[Any, Any, R]) -> R:
    future = submit(work)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        raise
