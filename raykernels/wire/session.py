"""The conversation between a bridge and a kernel actor: every message once, and in order on its channel.

A `Ledger` is what one end remembers across connections. A `Session` is one connection: its compression,
windows and batching. Its frames are a sequence byte and then records, each a tag, a 3-byte length and a body.
"""

from __future__ import annotations

import enum
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from .calls import ProtocolError
from .codec import MAX_PIECE, Reader, Writer
from .journal import Entry, Journal, Part, size_of
from .window import MAX_PIECES, MIN_WINDOW, Window, cost_of

BATCH_TIME = 0.1
"""Output is batched for this long, as often as tqdm redraws. At half of it, packet headers double a log's cost."""
BATCH_SIZE = 128 * 1024
ACK_TIME = 0.25


class Channel(enum.IntEnum):
    """The channels of a session, in the order in which they are served."""

    CONTROL = 0
    MANAGE = 1
    IOPUB = 2
    SHELL = 3
    STDIN = 4
    PORTS = 5
    FILES = 6


CALL_CHANNELS = (Channel.MANAGE, Channel.PORTS, Channel.FILES)
"""These carry calls and their answers; the others carry Jupyter's messages."""


# A tag is one of these, with the channel in its low four bits.
_COMPRESSED, _PLAIN, _ACK, _LATE_ACK, _PING, _PONG = range(0, 0x60, 0x10)
_ACK_BODY = struct.Struct(">BQ")


class Attach(Struct, frozen=True):
    """A bridge's first frame on a stream. `received` is None unless it resumes."""

    client: str
    received: dict[int, int] | None = None


class Attached(Struct, frozen=True):
    """The answer to Attach. If `resumed` is false, the actor does not know this client, and both start anew."""

    resumed: bool
    received: dict[int, int]
    iopub: int


class Delivery(NamedTuple):
    channel: Channel
    parts: list[Part]
    dropped: int


def _positions() -> dict[int, int]:
    return dict.fromkeys(map(int, Channel), 0)


@dataclass
class Ledger:
    journals: dict[int, Journal] = field(default_factory=lambda: {channel: Journal() for channel in Channel})
    acknowledged: dict[int, int] = field(default_factory=_positions)
    received: dict[int, int] = field(default_factory=_positions)
    held: set[Channel] = field(default_factory=set)
    """The channels under backpressure: their reader is behind, so their windows are not refilled."""
    overtake: int = 0
    """Shell messages that start before this position do not wait for iopub."""
    plain_bytes: int = 0

    def trim(self) -> None:
        """Forget what the peer has. The iopub journal is left to its owner, for it has other readers."""
        for channel, journal in self.journals.items():
            if channel != Channel.IOPUB:
                journal.trim(self.acknowledged[channel])


class _Outgoing:
    def __init__(self, journal: Journal, position: int) -> None:
        self.journal = journal
        self.position = position
        self.entries: deque[Entry] = deque()
        self.writer = Writer()
        self.window = Window()
        self.quiet_until = 0.0

    @property
    def batching(self) -> bool:
        """Whether all the unsent messages are bulk output that may wait for a fuller batch."""
        unsent = self.journal.end - self.position
        return 0 < unsent < BATCH_SIZE and self.journal.urgent_end <= self.position and not self.writer.queued


class _Incoming:
    def __init__(self) -> None:
        self.reader = Reader()
        self.pieces = self.cost = 0
        self.since = 0.0

    @property
    def due(self) -> bool:
        return self.cost >= MIN_WINDOW // 4 or self.pieces >= MAX_PIECES // 4


class Session:
    def __init__(self, ledger: Ledger, peer_received: Mapping[int, int], prefix: bytes = b"") -> None:
        self.ledger = ledger
        self._prefix = prefix
        self._outgoing: dict[Channel, _Outgoing] = {}
        for channel in Channel:
            journal = ledger.journals[channel]
            position = peer_received.get(channel, 0)
            if not ledger.acknowledged[channel] <= position <= journal.end:
                raise ProtocolError(f"a cursor outside the {channel.name.lower()} journal")
            ledger.acknowledged[channel] = position
            self._outgoing[channel] = _Outgoing(journal, position)
        self._incoming: dict[Channel, _Incoming] = {}
        self._frames_out = self._frames_in = 0
        self._records: list[Part] = []
        self._expanded = 0
        self._owes_pong = False
        self._pinged: float | None = None
        self._shortest: float | None = None
        self.round_trip: float | None = None
        self.progressed = False
        """Whether the peer has acknowledged more since this flag was last cleared."""

    def ping(self, now: float) -> None:
        if self._pinged is None:
            self._pinged = now
            self._record(_PING, b"")

    def receive(self, frame: Part, now: float) -> list[Delivery]:
        view = memoryview(frame)
        if len(view) < 5 or view[0] != self._frames_in & 0xFF:
            raise ProtocolError("a frame that is truncated or out of order")
        self._frames_in += 1
        self._expanded, start = 0, 1
        deliveries: list[Delivery] = []
        try:
            while start < len(view):
                end = start + 4 + int.from_bytes(view[start + 1 : start + 4], "big")
                if end > len(view):
                    raise ProtocolError("a truncated record")
                self._read_record(view[start], view[start + 4 : end], now, deliveries)
                start = end
        except ProtocolError:
            # Nothing of a bad frame is delivered, so nothing of it may count as received.
            for channel, parts, dropped in deliveries:
                self.ledger.received[channel] -= dropped + size_of(parts)
            raise
        return deliveries

    def _read_record(self, tag: int, body: memoryview, now: float, deliveries: list[Delivery]) -> None:
        kind = tag & 0xF0
        if kind > _PONG or tag & 0x0F >= len(Channel):
            raise ProtocolError("a record of no known kind")
        channel = Channel(tag & 0x0F)
        if kind == _PING:
            self._owes_pong = True
        elif kind == _PONG:
            if self._pinged is not None:
                self.round_trip = now - self._pinged
                self._pinged = None
                self._shortest = min(self.round_trip, self._shortest or self.round_trip)
        elif kind in (_ACK, _LATE_ACK):
            self._read_ack(channel, body, now, prompt=kind == _ACK)
        else:
            lane = self._incoming.get(channel) or self._incoming.setdefault(channel, _Incoming())
            plain = lane.reader.expand(body) if kind == _COMPRESSED else body
            self._expanded += len(plain)
            if lane.pieces >= MAX_PIECES or self._expanded > 2 * MAX_PIECE:
                raise ProtocolError("more data than the window allows")
            if not lane.pieces:
                lane.since = now
            lane.pieces += 1
            lane.cost += cost_of(len(body), len(plain))
            for dropped, parts in lane.reader.feed(plain):
                size = size_of(parts)
                self.ledger.received[channel] += dropped + size
                self.ledger.plain_bytes += size
                deliveries.append(Delivery(channel, parts, dropped))

    def _read_ack(self, channel: Channel, body: memoryview, now: float, prompt: bool) -> None:
        if len(body) != _ACK_BODY.size:
            raise ProtocolError("a malformed acknowledgement")
        pieces, position = _ACK_BODY.unpack(body)
        lane = self._outgoing[channel]
        if not self.ledger.acknowledged[channel] <= position <= lane.position:
            raise ProtocolError("an acknowledgement of what was never sent")
        lane.window.acknowledged(pieces, now, self._shortest if prompt else None)
        self.ledger.acknowledged[channel] = position
        self.progressed = True

    def frames(self, now: float, *, acknowledge: bool = False) -> Iterator[bytes]:
        """Yield the frames that may be sent now. Call again after receiving or appending, and at `deadline()`."""
        if self._owes_pong:
            self._owes_pong = False
            self._record(_PONG, b"")
        size, more = 0, True
        while more:
            more = False
            for channel, lane in self._outgoing.items():
                if (lane.position < lane.journal.end or lane.writer.queued) and self._fill(channel, lane, now):
                    piece, compressed, plain = lane.writer.take(self._piece_size(lane))
                    lane.window.sent(cost_of(len(piece), plain), now)
                    self._record((_COMPRESSED if compressed else _PLAIN) | channel, piece)
                    size, more = size + plain, True
                    if size >= MAX_PIECE // 16:
                        size = 0
                        yield self._frame()
        for channel, incoming in self._incoming.items():
            if incoming.pieces and channel not in self.ledger.held:
                due = incoming.due
                if due or acknowledge or self._records or now >= incoming.since + ACK_TIME:
                    body = _ACK_BODY.pack(incoming.pieces, self.ledger.received[channel])
                    self._record((_ACK if due else _LATE_ACK) | channel, body)
                    incoming.pieces = incoming.cost = 0
        if self._records:
            yield self._frame()

    def deadline(self) -> float | None:
        held = self.ledger.held
        times = [lane.since + ACK_TIME for name, lane in self._incoming.items() if lane.pieces and name not in held]
        iopub = self._outgoing[Channel.IOPUB]
        if iopub.batching and iopub.window.open:
            times.append(iopub.quiet_until)
        return min(times, default=None)

    @staticmethod
    def _piece_size(lane: _Outgoing) -> int:
        return min(MAX_PIECE, lane.window.piece)

    def _fill(self, channel: Channel, lane: _Outgoing, now: float) -> bool:
        """Move messages from the journal to the writer, and return whether there is then a piece to send."""
        if not lane.window.open or (now < lane.quiet_until and lane.batching):
            return False
        limit = self._piece_size(lane)
        iopub = self._outgoing[Channel.IOPUB]
        while lane.writer.queued < limit and lane.position < lane.journal.end:
            if not lane.entries:
                lane.entries.extend(lane.journal.read(lane.position))
            entry = lane.entries[0]
            overtakes = channel == Channel.SHELL and entry.start < self.ledger.overtake
            if entry.after > iopub.position - iopub.writer.queued and entry.after and not overtakes:
                break
            lane.entries.popleft()
            lane.writer.add(entry.parts, entry.start - lane.position)
            lane.position = entry.end
            lane.quiet_until = now + BATCH_TIME if entry.bulk else 0
            self.ledger.plain_bytes += entry.end - entry.start
        return lane.writer.queued > 0

    def _record(self, tag: int, body: Part) -> None:
        self._records += (bytes([tag]) + len(body).to_bytes(3, "big"), body)

    def _frame(self) -> bytes:
        frame = b"".join([self._prefix, bytes([self._frames_out & 0xFF]), *self._records])
        self._frames_out += 1
        self._records.clear()
        return frame
