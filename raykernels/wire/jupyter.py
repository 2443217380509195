"""Jupyter messages as the link carries them: unsigned, with their identities folded into one part."""

from __future__ import annotations

import hmac
import itertools
import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from .calls import ProtocolError, decode, encode
from .journal import Part

DELIMITER = b"<IDS|MSG>"
IDENTITIES, HEADER, PARENT, METADATA, CONTENT, BUFFERS = range(6)
NO_IDENTITIES = encode([])
CELLS = frozenset({"execute_request", "raykernels_request"})
"""The requests that run code. A kernel handles them one at a time."""
BULK = frozenset({"stream", "display_data", "update_display_data", "clear_output", "comm_msg"})

Message = list[Part]


class Header(Struct, gc=False):
    msg_type: str = ""
    msg_id: str = ""
    subshell_id: str | None = None


_header = msgspec.json.Decoder(Header).decode


def header_of(part: Part) -> Header:
    """Return the header's fields that we route by. They are empty if it is unreadable; its receiver reports that."""
    try:
        return _header(part)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Header()


def loads(part: Part) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(part)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Kernels also write NaN and lone surrogates, which strict JSON lacks

        try:
            value = json.loads(bytes(part).decode(errors="replace"))
        except ValueError:
            return {}
    return value if isinstance(value, dict) else {}


def dumps(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value).encode()


def identities_of(message: Message) -> list[bytes]:
    return decode(message[IDENTITIES], list[bytes])


def check(message: Message) -> Message:
    if len(message) < BUFFERS:
        raise ProtocolError("a Jupyter message with parts missing")
    return message


def as_dict(message: Message) -> dict[str, Any]:
    """Return a message in the form that jupyter_client gives."""
    header, parent, metadata, content = map(loads, message[HEADER:BUFFERS])
    return {
        "header": header,
        "msg_id": header.get("msg_id"),
        "msg_type": header.get("msg_type"),
        "parent_header": parent,
        "metadata": metadata,
        "content": content,
        "buffers": message[BUFFERS:],
    }


class Author:
    """Writes the Jupyter messages that raykernels itself sends: requests, and answers on behalf of a kernel.

    `now` returns the current time as an ISO date.
    """

    def __init__(self, now: Callable[[], str]) -> None:
        self._now = now
        self.session = uuid.uuid4().hex
        self._count = itertools.count()

    def write(
        self,
        msg_type: str,
        content: dict[str, Any],
        parent: Part = b"{}",
        identities: Part = NO_IDENTITIES,
        metadata: dict[str, Any] | None = None,
        msg_id: str | None = None,
    ) -> Message:
        header = {
            "msg_id": msg_id or f"{self.session}_{next(self._count)}",
            "msg_type": msg_type,
            "username": "raykernels",
            "session": self.session,
            "date": self._now(),
            "version": "5.3",
        }
        return [identities, dumps(header), parent, dumps(metadata or {}), dumps(content)]

    def reply(self, request: Message, content: dict[str, Any]) -> Message:
        msg_type = header_of(request[HEADER]).msg_type.removesuffix("_request") + "_reply"
        return self.write(msg_type, content, request[HEADER], request[IDENTITIES])

    def status(self, state: str, parent: Part) -> Message:
        return self.write("status", {"execution_state": state}, parent)

    def failure(self, request: Message, ename: str, evalue: str) -> tuple[list[Message], Message]:
        """Return the output and the reply of a cell that cannot run, or cannot finish."""
        error = {"ename": ename, "evalue": evalue, "traceback": [f"\x1b[31m{ename}\x1b[0m: {evalue}"]}
        outputs = [self.write("error", error, request[HEADER]), self.status("idle", request[HEADER])]
        return outputs, self.reply(request, {"status": "error", "execution_count": None, **error})

    def notice(self, text: str, parent: Part, *, good: bool = False) -> Message:
        """Return a line of ours for a cell's output. Jupyter shows stderr in red, so `good` news goes to stdout."""
        content = {"name": "stdout" if good else "stderr", "text": f"[raykernels] {text}\n"}
        return self.write("stream", content, parent, metadata=_NOTICE)


_NOTICE = {"raykernels": "notice"}


def is_shown(request: Message) -> bool:
    """Whether a request is a cell whose output the user sees. Front ends send hidden ones of their own."""
    if header_of(request[HEADER]).msg_type != "execute_request":
        return False
    content = loads(request[CONTENT])
    return not content.get("silent") and content.get("store_history") is not False


def cell_id_of(request: Message) -> str:
    """Return the id that a notebook has for the cell of an execute_request, or nothing if it has sent none."""
    return str(loads(request[METADATA]).get("cellId", ""))[:200] if len(request[METADATA]) > 2 else ""


def is_notice(message: dict[str, Any]) -> bool:
    return bool(message["metadata"] == _NOTICE)


class Signer:
    """Checks and removes the signatures of incoming Jupyter messages, and signs outgoing ones."""

    def __init__(self, key: bytes, scheme: str = "hmac-sha256") -> None:
        self._mac = hmac.new(key, digestmod=scheme.removeprefix("hmac-")) if key else None

    def _sign(self, parts: Sequence[Part]) -> bytes:
        if self._mac is None:
            return b""
        mac = self._mac.copy()
        for part in parts:
            mac.update(part)
        return mac.hexdigest().encode()

    def seal(self, message: Message, identities: Sequence[bytes]) -> list[Part]:
        return [*identities, DELIMITER, self._sign(message[HEADER:BUFFERS]), *message[HEADER:]]

    def open(self, frames: list[Part], skip: int = 0) -> Message | None:
        """Return the message without its first `skip` identities, or None if it is malformed or wrongly signed."""
        try:
            at = frames.index(DELIMITER)
        except ValueError:
            return None
        body = frames[at + 2 :]
        if at < skip or len(body) < 4:
            return None
        if self._mac is not None and not hmac.compare_digest(frames[at + 1], self._sign(body[:4])):
            return None
        return [encode(frames[skip:at]), *body]
