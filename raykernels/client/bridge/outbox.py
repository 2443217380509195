"""A bridge's messages on their way to the kernel. They wait here, in order, while it cannot take them."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...errors import InvalidRequest, RayKernelsError
from ...net.tasks import TaskGroup
from ...sync.workdir import Workdir
from ...wire import codec, jupyter
from ...wire.calls import invalid_text
from ...wire.jupyter import CELLS, CONTENT, HEADER, Message
from ...wire.session import Channel
from .link import Link
from .traffic import Traffic

log = logging.getLogger(__name__)


def check_message(message: Message, header: jupyter.Header) -> InvalidRequest | None:
    """Why a client's message cannot be given to a kernel, if it cannot."""
    if not codec.fits(message):
        return InvalidRequest(f"A message may hold {codec.MAX_MESSAGE // 2**20} MiB at most.")
    if header.msg_type == "execute_request":
        try:
            str(jupyter.loads(message[CONTENT]).get("code")).encode()
        except UnicodeEncodeError as error:
            return invalid_text("The cell's code", error)
    return None


class Queued(NamedTuple):
    channel: Channel
    message: Message
    header: jupyter.Header


class Outbox:
    def __init__(
        self, link: Link, traffic: Traffic, workdir: Workdir | None, tasks: TaskGroup, is_open: Callable[[], bool]
    ) -> None:
        self._link, self._traffic, self._workdir, self._tasks, self._is_open = link, traffic, workdir, tasks, is_open
        self._items: deque[Queued] = deque()
        self._draining: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Queued]:
        return iter(self._items)

    @property
    def flowing(self) -> bool:
        return self._is_open() and self._link.stream is not None

    @property
    def has_cells(self) -> bool:
        return any(item.header.msg_type in CELLS for item in self._items)

    @property
    def needs_kernel(self) -> bool:
        """Whether a message is worth waking the kernel for.

        JupyterLab asks for the state of all widgets whenever a notebook is opened. That waits, unless there are some.
        """
        asking: set[object] = set()
        for item in self._items:
            content = jupyter.loads(item.message[CONTENT]) if item.header.msg_type.startswith("comm_") else {}
            if content.get("target_name") == "jupyter.widget.control" and not self._traffic.has_comms:
                asking.add(content.get("comm_id"))
            if item.channel == Channel.SHELL and content.get("comm_id") not in asking:
                return True
        return False

    def put(self, channel: Channel, message: Message, header: jupyter.Header) -> bool:
        """Send a message, or keep it. Returns False if it has to wait."""
        if self.flowing and (channel != Channel.SHELL or not (self._items or self._workdir)):
            self._pass_on(channel, message, header)
        elif header.msg_type != "usage_request":  # it is sent every few seconds, and would be stale by then
            self._items.append(Queued(channel, message, header))
            return False
        return True

    def _pass_on(self, channel: Channel, message: Message, header: jupyter.Header) -> None:
        self._link.send(channel, message)
        if conversation := self._traffic.conversations.get(header.msg_id):
            conversation.sent = True
        if header.msg_type in CELLS and channel == Channel.SHELL:
            self._traffic.sent(header.msg_id, message, self._link.ledger.journals[channel].end)

    def drain(self) -> None:
        if self._draining is None or self._draining.done():
            self._draining = self._tasks.spawn(self._drain())

    async def _drain(self) -> None:
        while self._items and self.flowing:
            first = self._items[0]
            if self._workdir and first.header.msg_type == "execute_request":
                try:
                    await self._workdir.before_cell(str(jupyter.loads(first.message[CONTENT]).get("code")), self.say)
                except Exception as error:
                    log.info("Files could not be sent before a cell.", exc_info=True)
                    self.fail(RayKernelsError(f"The cell did not run, since its files could not be sent: {error!r}"))
            if self._items and self._items[0] is first and self._is_open():
                self._pass_on(*self._items.popleft())

    def answer_without_kernel(self) -> None:
        queued, self._items = self._items, deque()
        for item in queued:
            if not self._traffic.answer_without_kernel(item.channel, item.message, item.header.msg_type):
                self._items.append(item)
        self._link.progress.notify()

    def say(self, text: str, *, good: bool = True) -> None:
        """Show a notice under the first cell that waits."""
        if cell := next((item for item in self._items if jupyter.is_shown(item.message)), None):
            self._traffic.deliver(Channel.IOPUB, self._traffic.author.notice(text, cell.message[HEADER], good=good))

    def fail(self, error: BaseException, *, quietly: bool = False, everything: bool = False) -> None:
        """End the cells that wait, or `everything`. With `quietly`, a Jupyter client gets no error for its cells."""
        queued, self._items = self._items, deque()
        for item in queued:
            if item.header.msg_type not in CELLS and not everything:
                self._items.append(item)
            elif not quietly or item.header.msg_id in self._traffic.conversations:
                self._traffic.fail(item.message, error)
        self._link.progress.notify()
        if self._draining and not self._draining.done() and self._draining is not asyncio.current_task():
            self._draining.cancel()  # which stops sending the files that the first cell named
            self._draining = None
            self.drain()
