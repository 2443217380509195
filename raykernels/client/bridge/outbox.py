"""A bridge's messages on their way to the kernel. They wait here, in order, while it cannot take them."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ...net.rpc import spawn
from ...sync.workdir import Workdir
from ...wire import jupyter
from ...wire.jupyter import CELLS, HEADER, Message
from ...wire.session import Channel
from .link import Link
from .traffic import Traffic


class Queued(NamedTuple):
    channel: Channel
    message: Message
    header: jupyter.Header


class Outbox:
    def __init__(self, link: Link, traffic: Traffic, workdir: Workdir | None) -> None:
        self._link, self._traffic, self._workdir = link, traffic, workdir
        self._items: deque[Queued] = deque()
        self._draining: asyncio.Task[None] | None = None
        self.ready = False
        """The kernel has answered, and has not moved or ended since."""

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Queued]:
        return iter(self._items)

    @property
    def flowing(self) -> bool:
        return self.ready and self._link.stream is not None

    @property
    def has_cells(self) -> bool:
        return any(item.header.msg_type in CELLS for item in self._items)

    def offer(self, channel: Channel, message: Message, header: jupyter.Header) -> bool:
        """Whether it has to wait."""
        if self.flowing and (channel != Channel.SHELL or not (self._items or self._workdir)):
            self._pass_on(channel, message, header)
        elif header.msg_type != "usage_request":  # it is sent every few seconds, and is stale by the time
            self._items.append(Queued(channel, message, header))
            return True
        return False

    def _pass_on(self, channel: Channel, message: Message, header: jupyter.Header) -> None:
        self._link.send(channel, message)
        if header.msg_type in CELLS and channel == Channel.SHELL:
            self._traffic.sent(header.msg_id, message, self._link.ledger.journals[channel].end)

    def drain(self) -> None:
        if self._draining is None or self._draining.done():
            self._draining = spawn(self._drain())

    async def _drain(self) -> None:
        while self._items and self.flowing:
            first = self._items[0]
            if self._workdir and first.header.msg_type == "execute_request":
                await self._workdir.before_cell()
            if self._items and self._items[0] is first and self.ready:
                self._pass_on(*self._items.popleft())

    def stand_in(self) -> None:
        """Answer what needs no kernel."""
        self._items = deque(item for item in self._items if not self._traffic.stand_in(*item[:2], item.header.msg_type))

    def say(self, text: str) -> None:
        """Under the first cell that waits."""
        if cell := next((item for item in self._items if item.header.msg_type == "execute_request"), None):
            self._traffic.deliver(Channel.IOPUB, self._traffic.author.notice(text, cell.message[HEADER]))

    def fail(self, error: BaseException, *, quietly: bool = False, keep_others: bool) -> None:
        """End the cells that wait."""
        queued, self._items = self._items, deque()
        for item in queued:
            if item.header.msg_type not in CELLS:
                if keep_others:
                    self._items.append(item)
            elif not quietly or item.header.msg_id in self._traffic.conversations:
                self._traffic.fail(item.message, error)
