"""Routes Jupyter messages between a kernel's clients and its process, and knows which cells are unfinished."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...net.sockets import new_author
from ...wire import codec, jupyter
from ...wire.history import History
from ...wire.jupyter import CELLS, CONTENT, HEADER, PARENT, Message
from ...wire.ops import Cell, Ended
from ...wire.session import Channel
from .clients import Clients, Held
from .process import Process

_ACTIVITY = CELLS | {"comm_msg", "complete_request", "inspect_request", "debug_request"}


@dataclass
class _Open:
    client: str
    message: Message
    started: bool = False
    interrupted: bool = False


class Cells:
    def __init__(self, clients: Clients, need_resources: Callable[[], None]) -> None:
        self._clients, self._need_resources = clients, need_resources
        self._author = new_author()
        self._open: dict[str, _Open] = {}
        """Sent to the process, and not yet idle."""
        self._unanswered: dict[str, _Open] = {}
        self._recalled: set[str] = set()
        self._subshells: set[object] = set()
        self._process: Process | None = None
        self.running: Process | None = None
        """The process, also while messages to it are held."""
        self.held: list[Held] = []
        self.resources = True
        """While false, cells wait, and everything else goes through."""
        self.history = History()
        self.active_at = time.time()
        self.idle = asyncio.Event()
        self.idle.set()
        self.on_busy: Callable[[], None] = lambda: None
        clients.on_message = self.from_client

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def waiting(self) -> bool:
        return any(jupyter.header_of(message[HEADER]).msg_type in CELLS for _, _, message in self.held)

    def serve(self, process: Process | None) -> None:
        """Pass messages to `process` from now on, those held first. With None, hold them all."""
        self._process = process
        self.release()

    def release(self) -> None:
        held, self.held = self.held, []
        for message in held:
            self.from_client(*message)

    def close_history(self) -> None:
        if first := next(iter(self._unanswered.values()), None):
            self.history.add_fatal(first.message)
        self.history.finish_all()

    def ended(self, event: Ended) -> None:
        """The process is gone. Each bridge ends its own client's cells."""
        self._open.clear()
        self._unanswered.clear()
        self._recalled.clear()
        self._subshells.clear()
        self.held.clear()
        self.history.finish_all()
        self.idle.set()
        self._clients.tell(event)

    def from_client(self, channel: Channel, client: str, message: Message) -> None:
        header = jupyter.header_of(message[HEADER])
        if header.subshell_id and header.subshell_id not in self._subshells:
            # A client that slept through a move still names a subshell of the old process.
            message[HEADER] = jupyter.dumps({**jupyter.loads(message[HEADER]), "subshell_id": None})
        if header.msg_type in _ACTIVITY:
            self.active_at = time.time()
        if header.msg_type == "interrupt_request":
            self._interrupt()
            self._clients.send(channel, client, self._author.reply(message, {"status": "ok"}))
        elif channel != Channel.SHELL and self.running and self._open:
            self.running.send(channel, client, message)  # the cell may be waiting for this
        elif self._process is None:
            self.held.append((channel, client, message))
        elif header.msg_type in CELLS and not self.resources:
            self.held.append((channel, client, message))
            self._need_resources()
        elif header.msg_type == "kernel_info_request" and channel == Channel.SHELL and self._busy_for_others(client):
            self._introduce(self._process, client, message)
        else:
            if header.msg_type in CELLS and channel == Channel.SHELL:
                self._open[header.msg_id] = self._unanswered[header.msg_id] = _Open(client, message)
                self.idle.clear()
                self.on_busy()
            self._process.send(channel, client, message)

    def from_kernel(self, channel: Channel, client: str, message: Message) -> None:
        msg_type = jupyter.header_of(message[HEADER]).msg_type
        if not codec.fits(message):
            text = f"A {msg_type} message was dropped: the limit is {codec.MAX_MESSAGE // 2**20} MiB."
            self._clients.publish(self._author.notice(text, message[PARENT]))
            if channel == Channel.IOPUB:
                return
            error = {"status": "error", "ename": "MessageTooLarge", "evalue": text, "traceback": []}
            message = [*message[:CONTENT], jupyter.dumps(error)]
        if msg_type == "create_subshell_reply":
            self._subshells.add(jupyter.loads(message[CONTENT]).get("subshell_id"))
        if channel != Channel.IOPUB:
            self._reply(channel, client, message)
        elif msg_type != "iopub_welcome" and (msg_type != "status" or self._note_status(message)):
            self.history.add(msg_type, message)
            self._clients.publish(message, bulk=msg_type in jupyter.BULK)

    def _reply(self, channel: Channel, client: str, message: Message) -> None:
        # Some clients stop reading output soon after a cell's reply, so on a slow link the reply must not lead.
        after_output = channel == Channel.STDIN
        if channel == Channel.SHELL:
            msg_id = jupyter.header_of(message[PARENT]).msg_id
            cell = self._unanswered.pop(msg_id, None)
            after_output = cell is not None and not cell.interrupted
            if cell is None and (aborted := [h for h in self.held if _id(h[2]) == msg_id]):
                self.held.remove(aborted[0])  # recalled, but the cell before it failed
                self._clients.publish(self._author.status("idle", message[PARENT]))
        self._clients.send(channel, client, message, after_output=after_output)

    def _note_status(self, message: Message) -> bool:
        """Whether clients should see it."""
        msg_id, idle = jupyter.header_of(message[PARENT]).msg_id, b'"idle"' in bytes(message[CONTENT])
        if msg_id in self._recalled:
            if idle:
                self._recalled.remove(msg_id)
            return False
        if cell := self._open.get(msg_id):
            cell.started = True
            if idle:
                del self._open[msg_id]
                self.history.finish(msg_id)
                self.active_at = time.time()
                if not self._open:
                    self.idle.set()
        return True

    def _interrupt(self) -> None:
        self.fail_held("KeyboardInterrupt", "The cell was interrupted before it started.")
        for cell in self._unanswered.values():
            cell.interrupted = True
        self._clients.let_replies_overtake()
        if self.running:
            self.running.interrupt()

    def fail_held(self, ename: str, evalue: str) -> None:
        held, self.held = self.held, []
        for channel, client, message in held:
            if jupyter.header_of(message[HEADER]).msg_type in CELLS:
                outputs, reply = self._author.failure(message, ename, evalue)
                for output in outputs:
                    self._clients.publish(output)
                self._clients.send(channel, client, reply, after_output=True)
            else:
                self.held.append((channel, client, message))

    def marked_history(self, mark: str) -> list[Cell]:
        self._clients.publish(
            self._author.write("status", {"execution_state": "busy" if self.busy else "idle", "mark": mark})
        )
        return self.history.cells()

    def say_to_waiting(self, text: str) -> None:
        for _, _, message in self.held:
            if jupyter.header_of(message[HEADER]).msg_type == "execute_request":
                return self._clients.publish(self._author.notice(text, message[HEADER]))

    def recall(self) -> list[str]:
        """Hold everything from now on, and take back the cells that have not started. Returns their ids."""
        self._process = None
        queued = [
            msg_id
            for msg_id, cell in self._open.items()
            if not jupyter.header_of(cell.message[HEADER]).subshell_id  # only the main shell's order is known
        ]
        # The cell that asks has started, whether or not we have heard so.
        asking = max((index for index, msg_id in enumerate(queued) if self._open[msg_id].started), default=0)
        queued = queued[asking + 1 :]
        for msg_id in reversed(queued):
            cell = self._open.pop(msg_id)
            del self._unanswered[msg_id]
            self.held.insert(0, (Channel.SHELL, cell.client, cell.message))
        self._recalled.update(queued)
        return queued

    def _busy_for_others(self, client: str) -> bool:
        return bool(self._open) and all(cell.client != client for cell in self._open.values())

    def _introduce(self, process: Process, client: str, request: Message) -> None:
        """Greet a client that attaches in the middle of a cell, which it would otherwise have to wait out."""
        self._clients.publish(self._author.status("busy", request[HEADER]))
        self._clients.send(Channel.SHELL, client, self._author.reply(request, process.info))
        self._clients.publish(self._author.status("idle", request[HEADER]))
        self._clients.publish(self._author.status("busy", next(iter(self._open.values())).message[HEADER]))


def _id(message: Message) -> str:
    return jupyter.header_of(message[HEADER]).msg_id
