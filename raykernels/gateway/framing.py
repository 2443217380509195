"""Jupyter's two websocket protocols. A message's parts are passed on as they are, wherever the protocol allows."""

from __future__ import annotations

import itertools
import json
import struct

from jupyter_server.services.kernels.connection.base import deserialize_msg_from_ws_v1, serialize_msg_to_ws_v1

from ..wire import jupyter
from ..wire.calls import ProtocolError
from ..wire.jupyter import BUFFERS, HEADER, Message
from ..wire.session import Channel

V1 = "v1.kernel.websocket.jupyter.org"
MAX_PARTS = 10_000
_CHANNELS = {"shell": Channel.SHELL, "control": Channel.CONTROL, "stdin": Channel.STDIN}
_FIELDS = ("header", "parent_header", "metadata", "content")


def read(data: str | bytes, *, v1: bool) -> tuple[Channel, Message]:
    """Parse a websocket message. Return its channel, and its parts from the header on."""
    try:
        if v1:
            if isinstance(data, str) or not 6 <= (count := int.from_bytes(data[:8], "little")) <= MAX_PARTS:
                raise ValueError
            _check_order([*struct.unpack_from(f"<{count}Q", data, 8), len(data)])
            name, parts = deserialize_msg_from_ws_v1(data)
        else:
            text, *buffers = [data] if isinstance(data, str) else _split(data)
            message = json.loads(text)
            name = message.get("channel") or "shell"
            parts = [*(json.dumps(message.get(field) or {}).encode() for field in _FIELDS), *buffers]
        if not jupyter.header_of(parts[0]).msg_type:
            raise ValueError
        return _CHANNELS[name], parts
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error):
        raise ProtocolError("That is not a Jupyter message for shell, control or stdin.") from None


def _split(data: bytes) -> list[bytes]:
    (count,) = struct.unpack_from("!I", data)
    if not 0 < count <= MAX_PARTS:
        raise ValueError
    offsets = [*struct.unpack_from(f"!{count}I", data, 4), len(data)]
    _check_order(offsets)
    return [data[start:end] for start, end in itertools.pairwise(offsets)]


def _check_order(offsets: list[int]) -> None:
    """Refuse parts that overlap, which would make a small frame into a huge message."""
    if offsets != sorted(offsets):
        raise ValueError


def write(channel: Channel, message: Message, *, v1: bool) -> str | bytes:
    name = channel.name.lower()
    if v1:
        return bytes(serialize_msg_to_ws_v1(message[HEADER:], name))
    header = jupyter.header_of(message[HEADER])
    buffers = message[BUFFERS:]
    short = {"msg_id": header.msg_id, "msg_type": header.msg_type, "channel": name}
    fields = b"".join(b'"%b":%b,' % (key.encode(), bytes(message[at])) for at, key in enumerate(_FIELDS, HEADER))
    text = b"{" + fields + jupyter.dumps(short if buffers else {**short, "buffers": []})[1:]
    if not buffers:
        return text.decode(errors="replace")
    parts = [text, *buffers]
    offsets = itertools.accumulate(map(len, parts[:-1]), initial=4 * (len(parts) + 1))
    return b"".join([struct.pack(f"!{len(parts) + 1}I", len(parts), *offsets), *parts])
