"""How much of one channel may be on its way at once."""

from __future__ import annotations

from collections import deque

from .calls import ProtocolError

MIN_WINDOW = 32 * 1024
MAX_WINDOW = 8 * 2**20
MAX_PIECES = 128
QUEUE_TARGET = 0.05
"""The delay that a full window may add for other channels, such as an interrupt's reply."""


def cost_of(sent: int, plain: int) -> int:
    """Plain bytes count a little, since they bound the receiver's memory and work."""
    return sent + plain // 32


class Window:
    """Sized to what the path delivers in one round trip and QUEUE_TARGET: full speed, with a short queue."""

    def __init__(self) -> None:
        self.size: float = 2 * MIN_WINDOW
        self._sent = self._delivered = 0
        self._flying: deque[tuple[float, int, int]] = deque()

    @property
    def open(self) -> bool:
        return self._sent - self._delivered < self.size and len(self._flying) < MAX_PIECES

    def sent(self, cost: int, now: float) -> None:
        self._sent += cost
        self._flying.append((now, self._sent, self._delivered))

    def acknowledged(self, pieces: int, now: float, shortest: float | None) -> None:
        """`shortest` is the path's bare round trip, or None if this acknowledgement was held back."""
        if not 0 < pieces <= len(self._flying):
            raise ProtocolError("an acknowledgement of what was never sent")
        before = self._delivered
        for _ in range(pieces):
            sent_at, self._delivered, delivered_then = self._flying.popleft()
        if shortest is None:
            return
        round_trip, allowed = max(now - sent_at, 1e-6), shortest + QUEUE_TARGET
        ideal = (self._delivered - delivered_then) / round_trip * allowed
        if round_trip < allowed:
            # A sender with little to say learns nothing about the path, so it keeps what it had.
            ideal = max(ideal, self.size)
        self.size = max(MIN_WINDOW, min(ideal, self.size + self._delivered - before, MAX_WINDOW))
