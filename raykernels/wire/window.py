"""Flow control: how many bytes of one channel may be sent before the peer acknowledges them."""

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
    """Return how much of the window a piece uses. Plain bytes count a little, to bound the receiver's memory."""
    return sent + plain // 32


class Window:
    """A flow-control window, sized to what the path delivers in a round trip plus QUEUE_TARGET."""

    def __init__(self) -> None:
        self.size: float = 2 * MIN_WINDOW
        self._sent = self._delivered = 0
        self._in_flight: deque[tuple[float, int, int]] = deque()
        self._rates: deque[float] = deque(maxlen=_SAMPLES)
        self._delays_at_smallest: list[float] = []
        self._floor = 0.0
        """The shortest recent round trip, if other traffic or a new route has made it longer than at first."""

    @property
    def open(self) -> bool:
        return self._sent - self._delivered < self.size and len(self._in_flight) < MAX_PIECES

    @property
    def piece(self) -> int:
        """The size of a piece. With fewer, larger pieces, the path would idle while each one is acknowledged."""
        return int(self.size) // 4

    def sent(self, cost: int, now: float) -> None:
        self._sent += cost
        self._in_flight.append((now, self._sent, self._delivered))

    def acknowledged(self, pieces: int, now: float, shortest: float | None) -> None:
        """Resize after an acknowledgement. `shortest` is the path's bare round trip, or None for a delayed one."""
        if not 0 < pieces <= len(self._in_flight):
            raise ProtocolError("an acknowledgement of what was never sent")
        before = self._delivered
        for _ in range(pieces):
            sent_at, self._delivered, delivered_then = self._in_flight.popleft()
        if shortest is None:
            return
        round_trip = max(now - sent_at, 1e-6)
        delivered = self._delivered - delivered_then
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
        """Take a delay for part of the path if it lasts even with the smallest window, since we do not cause it."""
        if delay is not None:
            self._delays_at_smallest.append(delay)
            if len(self._delays_at_smallest) < _SAMPLES:
                return
            self._floor = min(self._delays_at_smallest)
        self._delays_at_smallest.clear()
