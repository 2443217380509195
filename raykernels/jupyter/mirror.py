"""Running a cell on a Ray kernel so that it looks as if it ran in this one.

Under Jupyter the Ray kernel's messages are published again as this kernel's own, as they arrive. That carries
displays and their updates, widgets, and what a thread prints after its cell has ended.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import getpass
import sys
import time
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import comm

from ..client import loop
from ..client.bridge.bridge import SHUTDOWN_FOLLOWS_WITHIN
from ..errors import CellError, RayKernelsError
from ..wire.session import Channel

if TYPE_CHECKING:
    from ..client.bridge.traffic import Conversation
    from ..client.kernel import Kernel

Message = dict[str, Any]

_OUTPUTS = frozenset({"stream", "display_data", "update_display_data", "execute_result", "clear_output", "error"})
_REMEMBERED = 1000
_WIDGET_PATIENCE = 5.0


@dataclass
class _Turn:
    """A request to the Ray kernel, made on behalf of one to this kernel."""

    parent: Message
    count: int
    published: bool = True
    """False in a terminal and under `%%capture`, where outputs go through the shell instead."""
    errors: list[Message] | None = None
    """While a cell runs, its tracebacks wait here, for the last one is raised."""
    idle: bool = False
    reply: Message = field(default_factory=dict)


class Mirror:
    def __init__(self, shell: Any, kernel: Kernel) -> None:
        self._shell, self.kernel, self._bridge = shell, kernel, kernel._bridge
        self._front = getattr(shell, "kernel", None)
        self._turns: collections.OrderedDict[str, _Turn] = collections.OrderedDict()
        self._comms: dict[str, Any] = {}
        self._capturing: set[str] = set()
        self.options: Message | None = None
        """What `%raykernel start` was given, if that made it."""
        if self._front:
            self._bridge.subscribe(self._arrived)

    @property
    def alive(self) -> bool:
        return self._bridge.error is None

    def close_widgets(self) -> None:
        self._capturing.clear()
        while self._comms:
            self._comms.popitem()[1].close()

    def run(self, code: str) -> None:
        """Raises the cell's exception, if it has one, under its own name and with its own traceback."""
        sys.stdout.flush()
        sys.stderr.flush()
        errors: list[Message] = []
        msg_id, turn = self._turn()
        turn.published, turn.errors = bool(self._front) and hasattr(self._shell.display_pub, "session"), errors
        content: Message = {
            "code": code,
            "silent": False,
            "store_history": True,
            "user_expressions": {},
            "allow_stdin": getattr(self._front, "_allow_stdin", True),
            "stop_on_error": False,
        }
        try:
            with self._bridge.send(Channel.SHELL, "execute_request", content, msg_id=msg_id) as conversation:
                try:
                    self._follow(conversation, turn)
                except KeyboardInterrupt:
                    if self._outlasts_this_interrupt():
                        raise
                    self.kernel.interrupt()
                    self._follow(conversation, turn)  # A second interrupt stops the waiting, and the cell runs on.
            _catch_up()
        finally:
            turn.errors = None
        failed = turn.reply["status"] != "ok"
        shown = errors.pop()["content"] if failed and errors else turn.reply
        for message in errors:
            self._publish("error", message, turn)
        for payload in turn.reply.get("payload", ()):
            if payload.get("source") in ("page", "set_next_input"):
                self._shell.payload_manager.write_payload(payload)
        if failed:
            raise _exception(shown)

    def _outlasts_this_interrupt(self) -> bool:
        """Jupyter interrupts a kernel just before it shuts it down. That is not meant for one that lives on."""
        if self._front is None or self._bridge.owned:
            return False
        time.sleep(SHUTDOWN_FOLLOWS_WITHIN)
        return bool(self._shell.exit_now)

    def _turn(self) -> tuple[str, _Turn]:
        parent = self._front.get_parent("shell").get("header", {}) if self._front else {}
        msg_id = uuid.uuid4().hex
        self._turns[msg_id] = turn = _Turn(parent, self._shell.displayhook.prompt_count)
        if len(self._turns) > _REMEMBERED:
            self._turns.popitem(last=False)
        return msg_id, turn

    def _follow(self, conversation: Conversation, turn: _Turn) -> None:
        while not (turn.idle and turn.reply):
            message = conversation.next(None)
            kind, content = message["msg_type"], message["content"]
            if kind == "execute_reply":
                turn.reply = content
            elif kind == "status":
                turn.idle = content["execution_state"] == "idle"
            elif kind == "input_request":
                value = (getpass.getpass if content.get("password") else input)(content.get("prompt", ""))
                self._bridge.send(Channel.STDIN, "input_reply", {"value": value}).close()
            elif not turn.published:
                self._show(kind, content)

    def _show(self, kind: str, content: Message) -> None:
        if kind == "stream":
            stream = sys.stderr if content["name"] == "stderr" else sys.stdout
            print(content["text"], end="", file=stream, flush=True)
        elif kind == "clear_output":
            self._shell.display_pub.clear_output(content.get("wait", False))
        elif kind in ("display_data", "update_display_data", "execute_result"):
            self._shell.display_pub.publish(
                data=content["data"],
                metadata=content.get("metadata"),
                transient=content.get("transient"),
                update=kind == "update_display_data",
            )

    def _arrived(self, message: Message) -> None:
        """On the link's thread: every message that the Ray kernel publishes, whoever asked for it."""
        kind = message["msg_type"]
        turn = self._turns.get(message["parent_header"].get("msg_id", ""))
        if kind.startswith("comm_"):
            self._comm_arrived(kind, message, turn)
        elif turn and turn.published and kind in _OUTPUTS:
            if kind == "error" and turn.errors is not None and not self._capturing:
                turn.errors.append(message)
            else:
                self._publish(kind, message, turn)

    def _publish(self, kind: str, message: Message, turn: _Turn | None) -> None:
        assert self._front
        content = message["content"]
        if kind == "execute_result" and turn:
            content = {**content, "execution_count": turn.count}
        self._front.session.send(
            self._front.iopub_socket,
            kind,
            content,
            parent=turn.parent if turn else None,
            metadata=message.get("metadata"),
            buffers=message.get("buffers"),
        )

    def _comm_arrived(self, kind: str, message: Message, turn: _Turn | None) -> None:
        content = message["content"]
        comm_id = content.get("comm_id", "")
        if kind == "comm_open" and turn:
            # The front end's messages for this id now find a comm here, which passes them on.
            proxy = comm.create_comm(comm_id=comm_id, target_name=content["target_name"], primary=False)
            proxy.on_msg(self._pass_on)
            proxy.on_close(self._pass_on)
            comm.get_comm_manager().register_comm(proxy)
            self._comms[comm_id] = proxy
        if comm_id not in self._comms:
            return
        if kind == "comm_close":
            self._comms.pop(comm_id).close(content.get("data"))
            return
        state = (content.get("data") or {}).get("state")
        if isinstance(state, dict) and isinstance(state.get("msg_id"), str):
            # An Output widget names the request whose output it takes, and the front end knows only ours.
            if captured := self._turns.get(state["msg_id"]):
                self._capturing.add(comm_id)
                state = {**state, "msg_id": captured.parent.get("msg_id", "")}
                message = {**message, "content": {**content, "data": {**content["data"], "state": state}}}
            else:
                self._capturing.discard(comm_id)
        self._publish(kind, message, turn)

    def _pass_on(self, message: Message) -> None:
        """The front end stops listening to a message when this kernel goes idle, so wait for the Ray kernel to."""
        kind, content = message["header"]["msg_type"], message["content"]
        if kind == "comm_close":
            self._comms.pop(content["comm_id"], None)
        extras = {"buffers": message["buffers"], "metadata": message["metadata"], "msg_id": self._turn()[0]}
        with (
            contextlib.suppress(TimeoutError, RayKernelsError),
            self._bridge.send(Channel.SHELL, kind, content, **extras) as conversation,
        ):
            conversation.next(_WIDGET_PATIENCE)  # It may be busy with a cell, or out of reach.
            while conversation.next(None)["content"].get("execution_state") != "idle":
                pass
            _catch_up()


def _catch_up() -> None:
    """Subscribers hear of a message a moment after its conversation does."""
    loop.run(asyncio.sleep(0))


def _exception(content: Message) -> CellError:
    """Jupyter reports an exception by the name of its class and its text, so both are the original's."""
    name, value = content.get("ename") or "Aborted", content.get("evalue", "the kernel did not run the cell")
    kind = type(name, (CellError,), {"__str__": lambda self: value})
    return kind(name, value, content.get("traceback") or [f"{name}: {value}"])
