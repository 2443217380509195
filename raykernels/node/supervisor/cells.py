"""Routes Jupyter messages between a kernel's clients and its process, and knows which cells are unfinished."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ...net.sockets import new_author
from ...net.tasks import Changes
from ...wire import codec, jupyter
from ...wire.history import History, shortened
from ...wire.jupyter import CELLS, CONTENT, HEADER, PARENT, Message
from ...wire.live import Followed, queued_cell
from ...wire.ops import Cell, Ended
from ...wire.session import Channel
from .clients import Clients, Pending
from .process import Process

SENT_TOGETHER = 0.5
"""Cells that arrive within this many seconds of the first count as one Run All."""
_ACTIVITY = CELLS | {"comm_msg", "complete_request", "inspect_request", "debug_request"}


@dataclass
class _Open:
    client: str
    message: Message
    started: bool = False
    interrupted: bool = False


def _is_cell(message: Message) -> bool:
    return jupyter.header_of(message[HEADER]).msg_type in CELLS


def _stops_on_error(message: Message) -> bool:
    if jupyter.header_of(message[HEADER]).msg_type != "execute_request":
        return False
    content = jupyter.loads(message[CONTENT])
    return bool(content.get("stop_on_error", True) and not content.get("silent"))


class Gate(Protocol):
    """What `Cells` asks the supervisor, to know whether a message may go to the process."""

    process: Process | None

    @property
    def serving(self) -> bool: ...
    def admit_cell(self) -> bool: ...
    def on_interrupt(self) -> None: ...


class Cells:
    def __init__(self, clients: Clients, gate: Gate) -> None:
        self._clients, self._gate = clients, gate
        self._author = new_author()
        self._open: dict[str, _Open] = {}
        """The cells that were sent to the process, and for which it has not yet reported idle."""
        self._unanswered: dict[str, _Open] = {}
        self._recalled: set[str] = set()
        self._subshells: set[object] = set()
        self.pending: list[Pending] = []
        """The messages that the process has not been given yet, oldest first."""
        self.explanation: str | None = None
        """Why cells wait. It is shown under the first of them."""
        self._explained: tuple[str, str] | None = None
        self._refusal: tuple[str, str] | None = None
        self._collecting = False
        self.history = History()
        self.active_at = self.idle_since = time.time()
        """When a user last did something; and when they or the kernel's background work did."""
        self._queries: set[str] = set()
        """The ids of the requests for completion or help that the process has yet to answer."""
        self._queried_at = 0.0
        self._busy_seconds = self._busy_since = 0.0
        self.changes = Changes()
        self.on_busy: Callable[[], None] = lambda: None
        clients.on_message = self.from_client

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def busy_seconds(self) -> float:
        """For how long cells have run here, in all."""
        return self._busy_seconds + (time.monotonic() - self._busy_since if self._open else 0)

    def _count_busy_time(self) -> None:
        """Call this before the first cell opens or the last one closes."""
        self._busy_seconds = self.busy_seconds
        self._busy_since = time.monotonic()

    @property
    def waiting(self) -> bool:
        return any(_is_cell(message) for _, _, message in self.pending)

    def note_activity(self) -> None:
        self.active_at = self.idle_since = time.time()

    def has_worked_since(self, when: float) -> bool:
        """Whether the process has worked for a user since then, which would explain its use of the CPU."""
        return bool(self._queries) or max(self.active_at, self._queried_at) >= when

    def note_background_work(self) -> None:
        self.idle_since = time.time()

    def adopt(self, pending: list[Pending]) -> None:
        """Take on the messages that were pending at the kernel's last actor."""
        self.pending = pending

    def release(self) -> None:
        """Pass on those pending messages that may now go. Call this whenever the gate may have opened."""
        if self._gate.serving:
            pending, self.pending = self.pending, []
            for message in pending:
                self._route(*message, jupyter.header_of(message[2][HEADER]))

    def close_history(self) -> None:
        if first := next(iter(self._unanswered.values()), None):
            self.history.add_fatal(first.message)
        self.history.finish_all(time.time())

    def draw_line(self) -> dict[str, int]:
        """Drop the pending cells, as a restart begins. Returns, for `ended`, where each client's later cells begin."""
        self.pending = [message for message in self.pending if not _is_cell(message[2])]
        self._refusal = None
        return self._clients.received()

    def ended(self, event: Ended, line: dict[str, int] | None = None) -> None:
        """Tell the clients that the process is gone. Each then fails the cells that it sent before the `line`."""
        self._count_busy_time()
        self._open.clear()
        self._unanswered.clear()
        self._recalled.clear()
        self.forget_process()
        self.history.finish_all(time.time())
        self._clients.tell_ended(event, self.draw_line() if line is None else line)
        self.changes.notify()

    def forget_process(self) -> None:
        self._subshells.clear()
        self._queries.clear()

    def from_client(self, channel: Channel, client: str, message: Message) -> None:
        header = jupyter.header_of(message[HEADER])
        if header.msg_type in _ACTIVITY:
            self.note_activity()
        if header.msg_type == "interrupt_request":
            self.interrupt()
            self._clients.send(channel, client, self._author.reply(message, {"status": "ok"}))
        elif header.msg_type in CELLS and self.pending:
            self.pending.append((channel, client, message))  # it must not overtake a cell that waits
            self.release()
        else:
            self._route(channel, client, message, header)
        self.explain(self.explanation)

    def _route(self, channel: Channel, client: str, message: Message, header: jupyter.Header) -> None:
        process = self._gate.process
        if header.subshell_id and header.subshell_id not in self._subshells:
            # A client that slept through a move still names a subshell of the old process.
            message[HEADER] = jupyter.dumps({**jupyter.loads(message[HEADER]), "subshell_id": None})
        if channel != Channel.SHELL and process and self._open:
            process.send(channel, client, message)  # the cell may be waiting for this
        elif not (process and self._gate.serving) or (header.msg_type in CELLS and not self._admit(message, header)):
            self.pending.append((channel, client, message))
        elif header.msg_type == "kernel_info_request" and channel == Channel.SHELL and self._busy_for_others(client):
            self._introduce(process, client, message)
        else:
            if header.msg_type in CELLS and channel == Channel.SHELL:
                self._count_busy_time()
                self._open[header.msg_id] = self._unanswered[header.msg_id] = _Open(client, message)
                self._clients.withdraw_announcements()
                self.on_busy()
                self.changes.notify()
            elif header.msg_type in ("complete_request", "inspect_request"):
                self._queries.add(header.msg_id)
            process.send(channel, client, message)

    def _admit(self, message: Message, header: jupyter.Header) -> bool:
        return not self._collects_refused(message, header) and self._gate.admit_cell()

    def refuse_next(self, error: tuple[str, str] | None) -> bool:
        """Give the next cell this error in place of running it, if it asks to stop on errors, as a notebook's cells do.

        The cells that were sent together with it fail too. Returns whether such a cell is already waiting.
        """
        self._refusal = error
        return next((_stops_on_error(message) for _, _, message in self.pending if _is_cell(message)), False)

    def _collects_refused(self, message: Message, header: jupyter.Header) -> bool:
        """Whether this cell must wait to be refused. Nothing marks the end of a Run All, so that takes a moment."""
        if self._refusal and not self._collecting and header.msg_type == "execute_request":
            if _stops_on_error(message):
                self._collecting = True
                asyncio.get_running_loop().call_later(SENT_TOGETHER, self._refuse_pending)
            elif not jupyter.loads(message[CONTENT]).get("silent"):
                self._refusal = None
        return self._collecting

    def _refuse_pending(self) -> None:
        if self._refusal:
            self.fail_pending(*self._refusal, _stops_on_error)
        self._refusal = None
        self._collecting = False
        self.release()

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
            cell = self._open.get(jupyter.header_of(message[PARENT]).msg_id) if msg_type == "execute_input" else None
            self.history.add(msg_type, message, jupyter.cell_id_of(cell.message) if cell else "")
            self._clients.publish(message, bulk=msg_type in jupyter.BULK)

    def _reply(self, channel: Channel, client: str, message: Message) -> None:
        # Some clients stop reading output soon after a cell's reply, so on a slow link the reply must not lead.
        after_output = channel == Channel.STDIN
        if channel == Channel.SHELL:
            msg_id = jupyter.header_of(message[PARENT]).msg_id
            if msg_id in self._queries:
                self._queries.remove(msg_id)
                self._queried_at = time.time()
            cell = self._unanswered.pop(msg_id, None)
            after_output = cell is not None and not cell.interrupted
            if cell is None and (aborted := [h for h in self.pending if _id(h[2]) == msg_id]):
                self.pending.remove(aborted[0])  # recalled, but the cell before it failed
                self._clients.publish(self._author.status("idle", message[PARENT]))
        self._clients.send(channel, client, message, after_output=after_output)

    def _note_status(self, message: Message) -> bool:
        """Note a cell's start or end. Returns whether clients should see the message."""
        msg_id, idle = jupyter.header_of(message[PARENT]).msg_id, b'"idle"' in bytes(message[CONTENT])
        if msg_id in self._recalled:
            if idle:
                self._recalled.remove(msg_id)
            return False
        if cell := self._open.get(msg_id):
            cell.started = True
            if idle:
                self._count_busy_time()
                del self._open[msg_id]
                self.history.finish(msg_id, time.time())
                self.note_activity()
                self.changes.notify()
        return True

    def interrupt(self) -> None:
        self.fail_pending("KeyboardInterrupt", "The cell was interrupted before it started.")
        self._gate.on_interrupt()
        for cell in self._unanswered.values():
            cell.interrupted = True
        self._clients.let_replies_overtake()
        if self._gate.process and (self._gate.serving or self._open):  # a save or a restore is not interrupted
            self._gate.process.interrupt()

    def fail_pending(self, ename: str, evalue: str, which: Callable[[Message], bool] = _is_cell) -> None:
        """Answer each pending cell with this error."""
        failing = [pending for pending in self.pending if which(pending[2])]
        self.pending = [pending for pending in self.pending if not which(pending[2])]
        for channel, client, request in failing:
            outputs, reply = self._author.failure(request, ename, evalue)
            for output in outputs:
                self._clients.publish(output)
            self._clients.send(channel, client, reply, after_output=True)
        self.changes.notify()

    def recent(self) -> list[Cell]:
        return shortened(self.history.cells())

    def mark(self, mark: str) -> None:
        """Show clients where, among the messages on iopub, the history now ends."""
        self._clients.publish(
            self._author.write("status", {"execution_state": "busy" if self.busy else "idle", "mark": mark})
        )

    def followed(self) -> Followed:
        cells = self.history.cells()
        messages = {cell.id: self.history.messages(cell.id) for cell in cells if cell.running}
        sent = [*(cell.message for cell in self._open.values()), *(message for _, _, message in self.pending)]
        queued = [
            queued_cell(message) for message in sent if jupyter.is_shown(message) and _id(message) not in messages
        ]
        return Followed(cells, queued, messages, time.time())

    def explain(self, explanation: str | None) -> None:
        """Set why cells wait, and say it under the first of them, now or when it comes."""
        if explanation != self.explanation:
            self.explanation = explanation
            self.changes.notify()
        for _, _, message in self.pending if explanation else []:
            if explanation and jupyter.is_shown(message):
                header = jupyter.header_of(message[HEADER])
                if self._explained != (header.msg_id, explanation):
                    self._explained = header.msg_id, explanation
                    self._clients.publish(self._author.notice(explanation, message[HEADER], good=True))
                return

    def recall(self) -> list[str]:
        """Take back from the process the cells that it has not started, and make them pending. Returns their ids."""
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
            self.pending.insert(0, (Channel.SHELL, cell.client, cell.message))
        self._recalled.update(queued)
        return queued

    def _busy_for_others(self, client: str) -> bool:
        return bool(self._open) and all(cell.client != client for cell in self._open.values())

    def _introduce(self, process: Process, client: str, request: Message) -> None:
        """Answer the kernel_info_request of a client that attaches during a cell, so that it need not wait that out."""
        self._clients.publish(self._author.status("busy", request[HEADER]))
        self._clients.send(Channel.SHELL, client, self._author.reply(request, process.info))
        self._clients.publish(self._author.status("idle", request[HEADER]))
        self._clients.publish(self._author.status("busy", next(iter(self._open.values())).message[HEADER]))


def _id(message: Message) -> str:
    return jupyter.header_of(message[HEADER]).msg_id
