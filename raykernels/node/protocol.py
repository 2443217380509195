"""What a kernel actor, a nanny and a kernel say to each other: lines of JSON on Unix sockets."""

from __future__ import annotations

import socket
from typing import Any

import msgspec
from msgspec import Struct

from ..model import SandboxInfo

ACTOR_SOCKET = "actor"
"""The socket, in a kernel's folder, on which its supervisor answers code that runs in the kernel."""
SANDBOXED = "-sandboxed"
"""The suffix of a template's second socket, where Sandbox spec come before the Claim."""


class Recipe(Struct, frozen=True, tag="Recipe", rename={"prewarm_count": "blanks"}):
    """What a template holds ready."""

    socket: str
    preload: tuple[str, ...] = ()
    prewarm_count: int = 2


class SandboxSpec(Struct, frozen=True, tag="Walls"):
    """A sandbox. Kernels that have the same sandbox spec can be forked ahead."""

    scratch: str
    method: str = "auto"
    network: str = "outbound"
    block: tuple[str, ...] = ()
    readable: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    """Left out even of a folder that is shown."""
    gpus: tuple[str, ...] = ()
    """Their devices."""
    ray: bool = False
    shm: int = 0
    processes: int = 0
    file_size: int = 0
    inodes: tuple[int, ...] = ()
    """Of the scratch and the mounts: one that is made anew needs a new sandbox."""


class Limits(Struct, frozen=True, tag="Ceiling"):
    """For a kernel's cgroups. Zero is no limit."""

    limit: int = 0
    margin: int = 0
    """How far above its memory limit the cgroup stops it."""
    frees_shared: bool = True
    """Whether shared memory comes on top of that."""
    processes: int = 0


class Peek(Struct, frozen=True, tag="Peek"):
    """May come before the Claim. The answer is a Ready for the prewarmed kernel, so that it can be greeted ahead."""


class OneMore(Struct, frozen=True, tag="OneMore"):
    """Asks a template for a further prewarmed kernel, soon to be taken."""


class Claim(Struct, frozen=True, tag="Claim"):
    """Makes a prewarmed kernel somebody's."""

    scratch: str
    cwd: str
    """If empty: the runtime_env's working_dir, or else the scratch folder."""
    ours: dict[str, str]
    """The variables that raykernels sets."""
    theirs: dict[str, str]
    """The user's, which win."""
    kernel_name: str | None = None
    moved: bool = False


class Ready(Struct, frozen=True, tag="Ready", rename={"nanny": "keeper"}):
    pid: int = 0
    nanny: int = 0
    folder: str = ""
    """For the kernel's sockets. It can write there."""
    home: str = ""
    """The nanny's, which holds `folder` and the kernel's temporary files."""
    cwd: str = ""
    connection: dict[str, Any] = {}
    interrupt_by_message: bool = False
    sandbox: SandboxInfo | None = None
    dialer: str = ""
    """Gives sockets in the kernel's network namespace, if it has its own."""


class Unfit(Struct, frozen=True, tag="Unfit"):
    """This claim needs an interpreter that starts from nothing."""


class Failed(Struct, frozen=True, tag="Failed"):
    reason: str
    unavailable: bool = False
    """It is the sandbox that could not be had."""


class Interrupt(Struct, frozen=True, tag="Interrupt"):
    pass


class Exited(Struct, frozen=True, tag="Exited"):
    code: int
    last_words: str
    used: int = 0
    limit: int = 0
    """Of memory, if its cgroup stopped it."""


Line = Recipe | OneMore | SandboxSpec | Limits | Peek | Claim | Ready | Unfit | Failed | Interrupt | Exited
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
