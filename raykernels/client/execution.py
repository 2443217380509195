"""Running one cell for a program: following its messages, keeping its output, and giving it up."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable
from typing import Any

from ..errors import ExecutionTimeout, KernelDied
from ..model import State
from ..units import format_duration
from ..wire import jupyter
from ..wire.outputs import CappedOutputs
from ..wire.session import Channel
from . import loop
from .bridge.bridge import Bridge
from .result import Result, error_of
from .waiting import Waiter

STOP_WITHIN = 3
"""How long an interrupted cell is given to end, before the timeout is raised regardless."""
OnOutput = Callable[[dict[str, Any]], object]


class Execution:
    def __init__(self, bridge: Bridge, waiter: Waiter, code: str, on_output: OnOutput | None, most: int | None) -> None:
        self._bridge, self._waiter, self._code, self._on_output = bridge, waiter, code, on_output
        self._outputs = CappedOutputs(most)
        self._reply: dict[str, Any] | None = None
        self._started = self._idle = False

    async def run(self, seconds: float | None) -> Result:
        deadline = None if seconds is None else time.monotonic() + seconds
        # One cell at a time, so that a timeout can interrupt only its own.
        if not await self._waiter.acquire(seconds):
            raise ExecutionTimeout(
                f"Another call's cell ran for all of {format_duration(seconds or 0)}; this one was not sent."
            )
        try:
            content = {"code": self._code, "silent": False, "allow_stdin": False, "stop_on_error": False}
            with self._bridge.send(Channel.SHELL, "execute_request", content) as self._conversation:
                try:
                    if await self._follow(deadline):
                        return self._result()
                except (KeyboardInterrupt, asyncio.CancelledError):
                    await self._abandon()
                    raise
                except KernelDied as error:
                    died = KernelDied(str(error))  # The bridge raises its own error again for every later call.
                    died.result = self._result(died)
                    raise died from None
                stopped = await self._abandon()
        finally:
            self._waiter.release()
        outcome = "was interrupted" if stopped else "has been asked to stop; restart() the kernel if it does not"
        timed_out = ExecutionTimeout(f"The cell did not end within {format_duration(seconds or 0)}, and {outcome}.")
        timed_out.result = self._result(timed_out)
        raise timed_out

    async def _abandon(self) -> bool:
        """Interrupt our cell, but never another client's that it is queued behind. Returns whether it has ended."""
        bridge = self._bridge

        def on_message(message: dict[str, Any]) -> None:
            if message["parent_header"].get("msg_id") == self._conversation.msg_id and message["msg_type"] != "status":
                if on_message in bridge.traffic.subscribers and message["msg_type"] == "execute_input":
                    bridge.interrupt()
                unsubscribe()

        unsubscribe = bridge.subscribe(on_message)
        if await self._follow(time.monotonic()):
            unsubscribe()
            return True
        if self._started or (await self._waiter.on_loop(bridge.describe())).state != State.busy:
            if self._started:
                unsubscribe()
            bridge.check()
            loop.get().call_soon_threadsafe(bridge.interrupt)
        elif not self._started:
            return await self._follow(time.monotonic() + 0.2)
        return await self._follow(time.monotonic() + STOP_WITHIN)

    async def _follow(self, deadline: float | None) -> bool:
        """Read the cell's messages until it ends or the deadline passes, and return whether it has ended."""
        while self._reply is None or not self._idle:
            try:
                timeout = None if deadline is None else deadline - time.monotonic()
                message = await self._waiter.next(self._conversation, timeout)
            except TimeoutError:
                return False
            msg_type, content = message["msg_type"], message["content"]
            if msg_type == "execute_reply":
                self._reply = content
            elif msg_type == "status":
                self._idle = content.get("execution_state") == "idle"
            elif msg_type == "execute_input":
                self._started = True
            elif jupyter.is_notice(message) and not self._started:
                print(content["text"], end="", file=sys.stderr)
            elif (output := self._outputs.add(msg_type, content)) and self._on_output:
                self._on_output(output)
            if deadline is not None and self._started and self._reply is None and time.monotonic() > deadline:
                return False  # a flood never leaves the inbox empty
        return True

    def _result(self, cause: Exception | None = None) -> Result:
        """The cell's result, or with a `cause` that has cut it short, its output so far."""
        reply = {"ename": type(cause).__name__, "evalue": str(cause)} if cause else self._reply or {}
        error = None if reply.get("status") == "ok" else error_of(reply)
        count: Any = reply.get("execution_count")
        return Result(self._code, self._outputs.result(), error, count, cut=self._outputs.cut)
