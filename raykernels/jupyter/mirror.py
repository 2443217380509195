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
_MAX_REQUESTS = 1000
_WIDGET_TIMEOUT = 5.0


@dataclass
class _Request:
    """A request to the Ray kernel, made on behalf of one to this kernel."""

    parent: Message
    count: int
    published: bool = True
    """This is false in a terminal and under `%%capture`, where outputs go through the shell instead."""
    errors: list[Message] | None = None
    """The tracebacks of the running cell. They are not published yet, because the last one will be raised."""
    idle: bool = False
    reply: Message = field(default_factory=dict)


class Mirror:
    """Runs cells on one Ray kernel, and shows their output and widgets as the local kernel's own."""

    def __init__(self, shell: Any, kernel: Kernel) -> None:
        self._shell = shell
        self.kernel = kernel
        self._bridge = kernel._bridge
        self._local_kernel = getattr(shell, "kernel", None)
        self._requests: collections.OrderedDict[str, _Request] = collections.OrderedDict()
        self._comms: dict[str, Any] = {}
        self._capturing: set[str] = set()
        self.options: Message | None = None
        """The options of the `%raykernel start` that started this kernel, if one did."""
        if self._local_kernel:
            self._bridge.subscribe(self._arrived)

    @property
    def alive(self) -> bool:
        return self._bridge.error is None

    def close_widgets(self) -> None:
        self._capturing.clear()
        while self._comms:
            self._comms.popitem()[1].close()

    def run(self, code: str) -> None:
        """Run a cell. If it fails, raise its exception, under the original name and with the original traceback."""
        sys.stdout.flush()
        sys.stderr.flush()
        errors: list[Message] = []
        msg_id, request = self._new_request()
        request.published = bool(self._local_kernel) and hasattr(self._shell.display_pub, "session")
        request.errors = errors
        content: Message = {
            "code": code,
            "silent": False,
            "store_history": True,
            "user_expressions": {},
            "allow_stdin": getattr(self._local_kernel, "_allow_stdin", True),
            "stop_on_error": False,
        }
        try:
            with self._bridge.send(Channel.SHELL, "execute_request", content, msg_id=msg_id) as conversation:
                try:
                    self._follow(conversation, request)
                except KeyboardInterrupt:
                    if self._outlives_this_interrupt():
                        raise
                    self.kernel.interrupt()
                    self._follow(conversation, request)  # A second interrupt stops the waiting, and the cell runs on.
            _wait_for_subscribers()
        finally:
            request.errors = None
        failed = request.reply["status"] != "ok"
        shown = errors.pop()["content"] if failed and errors else request.reply
        for message in errors:
            self._publish("error", message, request)
        for payload in request.reply.get("payload", ()):
            if payload.get("source") in ("page", "set_next_input"):
                self._shell.payload_manager.write_payload(payload)
        if failed:
            raise _exception(shown)

    def _outlives_this_interrupt(self) -> bool:
        """Return whether the interrupt is the one that precedes a shutdown, which the Ray kernel will outlive."""
        if self._local_kernel is None or self._bridge.owned:
            return False
        time.sleep(SHUTDOWN_FOLLOWS_WITHIN)
        return bool(self._shell.exit_now)

    def _new_request(self) -> tuple[str, _Request]:
        parent = self._local_kernel.get_parent("shell").get("header", {}) if self._local_kernel else {}
        msg_id = uuid.uuid4().hex
        self._requests[msg_id] = request = _Request(parent, self._shell.displayhook.prompt_count)
        if len(self._requests) > _MAX_REQUESTS:
            self._requests.popitem(last=False)
        return msg_id, request

    def _follow(self, conversation: Conversation, request: _Request) -> None:
        while not (request.idle and request.reply):
            message = conversation.next(None)
            kind, content = message["msg_type"], message["content"]
            if kind == "execute_reply":
                request.reply = content
            elif kind == "status":
                request.idle = content["execution_state"] == "idle"
            elif kind == "input_request":
                value = (getpass.getpass if content.get("password") else input)(content.get("prompt", ""))
                self._bridge.send(Channel.STDIN, "input_reply", {"value": value}).close()
            elif not request.published:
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
        """Handle a message that the Ray kernel has published for any client. This runs on the link's thread."""
        kind = message["msg_type"]
        request = self._requests.get(message["parent_header"].get("msg_id", ""))
        if kind.startswith("comm_"):
            self._comm_arrived(kind, message, request)
        elif request and request.published and kind in _OUTPUTS:
            if kind == "error" and request.errors is not None and not self._capturing:
                request.errors.append(message)
            else:
                self._publish(kind, message, request)

    def _publish(self, kind: str, message: Message, request: _Request | None) -> None:
        assert self._local_kernel
        content = message["content"]
        if kind == "execute_result" and request:
            content = {**content, "execution_count": request.count}
        self._local_kernel.session.send(
            self._local_kernel.iopub_socket,
            kind,
            content,
            parent=request.parent if request else None,
            metadata=message.get("metadata"),
            buffers=message.get("buffers"),
        )

    def _comm_arrived(self, kind: str, message: Message, request: _Request | None) -> None:
        content = message["content"]
        comm_id = content.get("comm_id", "")
        if kind == "comm_open" and request:
            # The front end's messages for this id now find a comm here, which passes them on.
            proxy = comm.create_comm(comm_id=comm_id, target_name=content["target_name"], primary=False)
            proxy.on_msg(self._forward_comm)
            proxy.on_close(self._forward_comm)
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
            if captured := self._requests.get(state["msg_id"]):
                self._capturing.add(comm_id)
                state = {**state, "msg_id": captured.parent.get("msg_id", "")}
                message = {**message, "content": {**content, "data": {**content["data"], "state": state}}}
            else:
                self._capturing.discard(comm_id)
        self._publish(kind, message, request)

    def _forward_comm(self, message: Message) -> None:
        """Send a widget's message to the Ray kernel, and wait: the front end stops listening once we go idle."""
        kind, content = message["header"]["msg_type"], message["content"]
        if kind == "comm_close":
            self._comms.pop(content["comm_id"], None)
        extras = {"buffers": message["buffers"], "metadata": message["metadata"], "msg_id": self._new_request()[0]}
        with (
            contextlib.suppress(TimeoutError, RayKernelsError),
            self._bridge.send(Channel.SHELL, kind, content, **extras) as conversation,
        ):
            conversation.next(_WIDGET_TIMEOUT)  # It may be busy with a cell, or out of reach.
            while conversation.next(None)["content"].get("execution_state") != "idle":
                pass
            _wait_for_subscribers()


def _wait_for_subscribers() -> None:
    """Wait until subscribers have had the messages so far. They get each a moment after its conversation does."""
    loop.run(asyncio.sleep(0))


def _exception(content: Message) -> CellError:
    """Return an exception with the original's class name and text, since Jupyter reports those two."""
    name, value = content.get("ename") or "Aborted", content.get("evalue", "the kernel did not run the cell")
    kind = type(name, (CellError,), {"__str__": lambda self: value})
    return kind(name, value, content.get("traceback") or [f"{name}: {value}"])
