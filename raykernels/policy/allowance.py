"""How much of the relay the credentials of one namespace may use. The administrator and the service have no limit."""

from __future__ import annotations

MAX_CONNECTIONS = 256
MAX_CALLS = 512
"""How many calls may be under way, or wait for their turn."""
MAX_BUFFERED = 128 * 2**20
"""How many bytes may wait in the relay for the namespace's clients and kernels to read them."""
CALLS_A_SECOND, CALLS_AT_ONCE = 100, 1000
FRAMES_A_SECOND, FRAMES_AT_ONCE = 10_000, 20_000
SHUT_OUT_FOR = 5
"""For how many seconds a namespace cannot connect again after it has passed a limit."""


class Bucket:
    """A token bucket, which can be overdrawn."""

    def __init__(self, rate: float, size: float) -> None:
        self._rate, self._size = rate, size
        self._tokens, self._counted_at = size, float("-inf")

    def take(self, tokens: float, now: float) -> float:
        """Take tokens, and return for how many seconds the bucket is then overdrawn."""
        self._tokens = min(self._size, self._tokens + self._rate * (now - self._counted_at)) - tokens
        self._counted_at = now
        return max(0, -self._tokens / self._rate)


class Allowance:
    def __init__(self) -> None:
        self.calls = Bucket(CALLS_A_SECOND, CALLS_AT_ONCE)
        self.frames = Bucket(FRAMES_A_SECOND, FRAMES_AT_ONCE)
        self.shut_out_until = float("-inf")
