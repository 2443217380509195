"""Trying again after a failure, with pauses that grow."""

from __future__ import annotations

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

log = logging.getLogger(__name__)

R = TypeVar("R")

jitter = random.Random()
"""Spreads the pauses, so that those who failed together do not return together. A user's `random` is left alone."""


class Backoff:
    """The pauses between attempts at one thing. They begin at `first` seconds, and grow by half up to `longest`.

    `doing` completes the sentence "Could not ..." in the log. `timeout` and `tries` limit the attempts.
    """

    def __init__(
        self, doing: str, first: float = 0.02, longest: float = 1, *, timeout: float = math.inf, tries: float = math.inf
    ) -> None:
        self._doing, self._first, self.longest = doing, first, longest
        self._deadline = time.monotonic() + timeout
        self._tries = tries
        self.failures = 0

    def reset(self) -> None:
        """Begin again with the shortest pause, after a success."""
        self.failures = 0

    def pause_after(self, cause: object) -> float | None:
        """Count and log a failure. Return the seconds to pause, or None if it is time to give up."""
        self.failures += 1
        if self.failures >= self._tries or time.monotonic() >= self._deadline:
            log.info("Could not %s, and gave up after %d tries: %s", self._doing, self.failures, cause)
            return None
        if self.failures.bit_count() == 1:  # a long outage must not fill the log
            log.info("Could not %s (try %d), and will try again: %s", self._doing, self.failures, cause)
        return min(self._first * 1.5 ** min(self.failures - 1, 50), self.longest) * jitter.uniform(0.5, 1)

    async def wait(self, cause: object) -> bool:
        """Pause after a failure. Return False, at once, if it is time to give up."""
        if (seconds := self.pause_after(cause)) is not None:
            await asyncio.sleep(seconds)
        return seconds is not None

    async def retry(self, attempt: Callable[[], Awaitable[R]], *on: type[Exception]) -> R:
        """Return the result of the first `attempt()` that raises none of `on`. On giving up, raise the last error."""
        while True:
            try:
                return await attempt()
            except on as error:
                if not await self.wait(error):
                    raise
