"""What a kernel actor, a keeper and a kernel say to each other: lines of JSON on Unix sockets."""

from __future__ import annotations

import socket
from typing import Any

import msgspec
from msgspec import Struct


class Recipe(Struct, frozen=True, tag=True):
    """What a template holds ready."""

    socket: str
    preload: tuple[str, ...] = ()
    blanks: int = 2


class Claim(Struct, frozen=True, tag=True):
    """Makes a blank kernel somebody's."""

    scratch: str
    cwd: str
    """If empty: the runtime_env's working_dir, or else the scratch folder."""
    ours: dict[str, str]
    """The variables that raykernels sets."""
    theirs: dict[str, str]
    """The user's, which win."""
    kernel_name: str | None = None
    moved: bool = False


class Ready(Struct, frozen=True, tag=True):
    pid: int = 0
    keeper: int = 0
    folder: str = ""
    """The kernel's own: its sockets and its temporary files."""
    cwd: str = ""
    connection: dict[str, Any] = {}
    interrupt_by_message: bool = False


class Unfit(Struct, frozen=True, tag=True):
    """This claim needs an interpreter that starts from nothing."""


class Failed(Struct, frozen=True, tag=True):
    reason: str


class Interrupt(Struct, frozen=True, tag=True):
    pass


class Exited(Struct, frozen=True, tag=True):
    code: int
    last_words: str


Line = Recipe | Claim | Ready | Unfit | Failed | Interrupt | Exited
parse = msgspec.json.Decoder(Line).decode


def line(message: Line) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def send(connection: socket.socket, message: Line) -> None:
    connection.sendall(line(message))


def receive(connection: socket.socket) -> Line | None:
    """Blocks for one line, and reads no further. None if the other end has gone."""
    data = b""
    try:
        while not data.endswith(b"\n"):
            ahead = connection.recv(65536, socket.MSG_PEEK)
            if not ahead:
                return None
            data += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
    except ConnectionError:
        return None
    return parse(data)
