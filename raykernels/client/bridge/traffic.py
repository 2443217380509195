"""The Jupyter messages of one bridge: who asked for what, and what to say when the kernel cannot answer."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ... import __version__
from ...errors import RayKernelsError
from ...net.sockets import new_author
from ...units import format_size
from ...wire import jupyter
from ...wire.jupyter import CELLS, CONTENT, HEADER, IDENTITIES, NO_IDENTITIES, PARENT, Message
from ...wire.ops import Notice
from ...wire.session import Channel
from ..terminal import say
from .sockets import JupyterSockets

_NOT_YET_KNOWN = {
    "status": "ok",
    "protocol_version": "5.3",
    "implementation": "raykernels",
    "implementation_version": __version__,
    "language_info": {  # JupyterLab writes this into the notebook
        "name": "python",
        "version": "3",
        "mimetype": "text/x-python",
        "file_extension": ".py",
        "codemirror_mode": {"name": "ipython", "version": 3},
        "pygments_lexer": "ipython3",
        "nbconvert_exporter": "python",
    },
    "banner": "",
}


class Inbox(queue.SimpleQueue):
    on_put: Callable[[], object] | None = None
    """A coroutine that waits for the next item sets this, since it cannot block in `get`."""

    def put(self, item: tuple[Channel, Message] | RayKernelsError) -> None:  # type: ignore[override]
        super().put(item)
        if on_put := self.on_put:
            on_put()


class Conversation:
    """Every message that answers one request of this process."""

    def __init__(self, msg_id: str, on_close: Callable[[], object], check: Callable[[], None]) -> None:
        self.msg_id, self.close, self._check = msg_id, on_close, check
        self.sent = False
        """Whether the request has gone to the kernel, or still waits for one."""
        self.inbox = Inbox()

    def next(self, timeout: float | None = None) -> dict[str, Any]:
        while True:
            wait = 1.0 if timeout is None else max(0, min(1.0, timeout))
            try:
                item = self.inbox.get(timeout=wait)
                break
            except queue.Empty:
                self._check()
                if timeout is not None and (timeout := timeout - wait) <= 0:
                    raise TimeoutError from None
        if isinstance(item, RayKernelsError):
            self.inbox.put(item)
            raise item
        return {**jupyter.as_dict(item[1]), "channel": item[0].name.lower()}

    def __enter__(self) -> Conversation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass
class _Unanswered:
    request: Message
    position: int
    told: str = ""


class Traffic:
    def __init__(self, *, in_notebook: bool) -> None:
        self.author = new_author()
        self.sockets: JupyterSockets | None = None
        self.conversations: dict[str, Conversation] = {}
        self.subscribers: list[Callable[[dict[str, Any]], None]] = []
        self.kernel_info: dict[str, Any] = _NOT_YET_KNOWN
        self._in_notebook = in_notebook
        self._unanswered: dict[str, _Unanswered] = {}
        self._running: Message | None = None
        self.last_cell = 0
        """The execution count of the last cell that began, whichever client sent it."""
        self.cells_begun = 0
        self.has_comms = False
        """Whether the kernel has been seen to open a comm, as it does for each widget."""
        self.unshown: list[Notice] = []
        """The notices that wait for a cell to be shown under."""
        self.explain: Callable[[dict[str, Any]], str | None] | None = None
        """Gives a sentence to add to a cell's error, if this machine knows more of its cause."""

    @property
    def awaits_replies(self) -> bool:
        return bool(self._unanswered)

    @property
    def unanswered(self) -> list[Message]:
        return [cell.request for cell in self._unanswered.values()]

    def sent(self, msg_id: str, request: Message, position: int) -> None:
        self._unanswered[msg_id] = _Unanswered(request[: CONTENT + 1], position)

    def deliver(self, channel: Channel, message: Message, dropped: int = 0) -> str:
        """Pass a message from the kernel to whoever here wants it, and return its type."""
        msg_type = jupyter.header_of(message[HEADER]).msg_type
        if dropped:
            text = f"{format_size(dropped)} of output was dropped here: it was not read, and the journal was full."
            self.deliver(Channel.IOPUB, self.author.notice(text, message[PARENT]))
        if msg_type in ("error", "execute_reply"):
            message = self._explained(message)
        if channel == Channel.SHELL:
            self._unanswered.pop(jupyter.header_of(message[PARENT]).msg_id, None)
            if msg_type == "kernel_info_reply":
                self.kernel_info = jupyter.loads(message[CONTENT])
        if self.sockets and (channel == Channel.IOPUB or message[IDENTITIES] != NO_IDENTITIES):
            self.sockets.send(channel, message, msg_type)
        if self.conversations and (conversation := self.conversations.get(jupyter.header_of(message[PARENT]).msg_id)):
            conversation.inbox.put((channel, message))
        if channel == Channel.IOPUB:
            for subscriber in list(self.subscribers):
                asyncio.get_running_loop().call_soon(subscriber, jupyter.as_dict(message))
            self.has_comms |= msg_type == "comm_open"
            if msg_type == "execute_input":
                self._running = message
                self._note_cell(jupyter.loads(message[CONTENT]).get("execution_count"))
                self._flush_notices()
        return msg_type

    def _note_cell(self, count: object) -> None:
        self.last_cell = count if isinstance(count, int) else self.last_cell
        self.cells_begun += 1

    def note_death(self) -> None:
        """Count the cell that the kernel died in, if that was too quick for it to announce the cell."""
        first = next((msg_id for msg_id, cell in self._unanswered.items() if jupyter.is_shown(cell.request)), None)
        if first and not (self._running and jupyter.header_of(self._running[PARENT]).msg_id == first):
            self._note_cell(self.last_cell + 1)

    def _explained(self, message: Message) -> Message:
        if not self.explain or "evalue" not in (error := jupyter.loads(message[CONTENT])):
            return message
        if not isinstance(error.get("traceback"), list) or not (text := self.explain(error)):
            return message
        error["evalue"] = f"{error['evalue']}\n[raykernels] {text}"
        error["traceback"].append(f"[raykernels] {text}")
        return [*message[:CONTENT], jupyter.dumps(error), *message[CONTENT + 1 :]]

    def notice(self, text: str, *, good: bool = False, of_process: bool = False) -> None:
        if self._in_notebook:
            self.unshown = [*self.unshown[-20:], Notice(text, good, of_process=of_process)]
            self._flush_notices()
        else:
            say(text)

    def _flush_notices(self) -> None:
        if not (self._running and self.unshown):
            return
        cell = self._unanswered.get(jupyter.header_of(self._running[PARENT]).msg_id)
        if cell and jupyter.is_shown(cell.request):
            notices, self.unshown = self.unshown, []
            for notice in notices:
                self.deliver(Channel.IOPUB, self.author.notice(notice.text, self._running[PARENT], good=notice.good))

    def answer(self, channel: Channel, request: Message, content: dict[str, Any]) -> None:
        """Reply to a request in the kernel's place."""
        self.deliver(Channel.IOPUB, self.author.status("busy", request[HEADER]))
        self.deliver(channel, self.author.reply(request, content))
        self.deliver(Channel.IOPUB, self.author.status("idle", request[HEADER]))

    def answer_without_kernel(self, channel: Channel, request: Message, msg_type: str) -> bool:
        """Answer what clients ask merely to get going, so that it neither waits nor wakes the kernel."""
        answers = {
            "kernel_info_request": self.kernel_info,
            "comm_info_request": {"status": "ok", "comms": {}},
            "history_request": {"status": "ok", "history": []},
        }
        if msg_type in answers:
            self.answer(channel, request, answers[msg_type])
        return msg_type in answers or msg_type == "usage_request"

    def fail(self, request: Message, error: BaseException) -> None:
        header = jupyter.header_of(request[HEADER])
        if (conversation := self.conversations.get(header.msg_id)) and isinstance(error, RayKernelsError):
            conversation.inbox.put(error)
        elif header.msg_type in CELLS:
            outputs, reply = self.author.failure(request, type(error).__name__, str(error))
            for output in outputs:
                self.deliver(Channel.IOPUB, output)
            self.deliver(Channel.SHELL, reply)

    def fail_conversations(self, error: RayKernelsError) -> None:
        """End those of this process's requests that have gone to a kernel which is now gone."""
        for conversation in list(self.conversations.values()):
            if conversation.sent:
                conversation.inbox.put(error)

    def say_to_sent(self, text: str) -> None:
        """Show a notice, once, under the first cell that the kernel has been sent and has not answered."""
        cell = next((cell for cell in self._unanswered.values() if jupyter.is_shown(cell.request)), None)
        if cell and cell.told != text:
            cell.told = text
            self.deliver(Channel.IOPUB, self.author.notice(text, cell.request[HEADER]))

    def fail_sent(self, error: RayKernelsError, upto: float = float("inf"), *, quietly: bool = False) -> bool:
        """End the cells that a lost process had been sent. Returns whether there were any."""
        self.unshown = [notice for notice in self.unshown if not notice.of_process]
        lost = [msg_id for msg_id, cell in self._unanswered.items() if cell.position <= upto]
        for msg_id in lost:
            request = self._unanswered.pop(msg_id).request
            if not quietly or msg_id in self.conversations:
                self.fail(request, error)
        return bool(lost)
