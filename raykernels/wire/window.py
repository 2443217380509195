"""How much of one channel may be on its way at once."""

from __future__ import annotations

from collections import deque

from .calls import ProtocolError

MIN_WINDOW = 32 * 1024
MAX_WINDOW = 8 * 2**20
MAX_PIECES = 128
QUEUE_TARGET = 0.05
"""The delay that a full window may add for other channels, such as an interrupt's reply."""
_SAMPLES = 8


def cost_of(sent: int, plain: int) -> int:
    """Plain bytes count a little, since they bound the receiver's memory and work."""
    return sent + plain // 32


class Window:
    """Sized to what the path delivers in one round trip and QUEUE_TARGET: full speed, with a short queue."""

    def __init__(self) -> None:
        self.size: float = 2 * MIN_WINDOW
        self._sent = self._delivered = 0
        self._flying: deque[tuple[float, int, int]] = deque()
        self._rates: deque[float] = deque(maxlen=_SAMPLES)
        self._delays_at_smallest: list[float] = []
        self._floor = 0.0
        """A round trip that others' traffic, or a new route, has made longer than the path's first."""

    @property
    def open(self) -> bool:
        return self._sent - self._delivered < self.size and len(self._flying) < MAX_PIECES

    @property
    def piece(self) -> int:
        """With fewer, larger pieces, the path would idle while each one is acknowledged."""
        return int(self.size) // 4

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
        round_trip, delivered = max(now - sent_at, 1e-6), self._delivered - delivered_then
        self._floor = min(self._floor, round_trip)
        base = max(shortest, self._floor)
        self._rates.append(delivered / round_trip)  # the best of several, so that jitter is not taken for a queue
        ideal = max(self._rates) * (base + QUEUE_TARGET)
        if round_trip < base + QUEUE_TARGET / 2:
            ideal = max(ideal, 1.5 * delivered)  # a long path would otherwise take seconds to fill
        if round_trip < base + QUEUE_TARGET:
            # A sender with little to say learns nothing about the path, so it keeps what it had.
            ideal = max(ideal, self.size)
        self.size = max(MIN_WINDOW, min(ideal, self.size + self._delivered - before, MAX_WINDOW))
        self._notice_floor(round_trip if self.size == MIN_WINDOW and round_trip > base + QUEUE_TARGET else None)

    def _notice_floor(self, delay: float | None) -> None:
        """A delay that lasts with the smallest window is not of our making, and holding back does not cure it."""
        if delay is not None:
            self._delays_at_smallest.append(delay)
            if len(self._delays_at_smallest) < _SAMPLES:
                return
            self._floor = min(self._delays_at_smallest)
        self._delays_at_smallest.clear()
