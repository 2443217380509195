"""Calls that carry TCP connections to a server that a kernel started."""

from __future__ import annotations

from .calls import Op

PIECE = 256 * 2**10


class PortCheck(Op[None], frozen=True):
    """Fails unless the kernel, or a process it started, listens on `port`."""

    wire_name = "PortCheck"
    port: int


class PortConnect(Op[int], frozen=True):
    """Connects to the kernel's server on `port`, and returns the new connection's number."""

    wire_name = "PortConnect"
    port: int


class PortRead(Op[bytes], frozen=True):
    """Waits for bytes from the server. The result is empty once it has finished sending."""

    wire_name = "PortRead"
    connection: int


class PortWrite(Op[None], frozen=True):
    """Sends bytes to the server. Empty `data` says that the client has finished sending."""

    wire_name = "PortWrite"
    connection: int
    data: bytes


class PortClose(Op[None], frozen=True):
    wire_name = "PortClose"
    connection: int
