"""What one connection to the relay carries. Each ZMQ message is one frame; its first byte is its kind."""

from __future__ import annotations

import enum

from msgspec import Struct

from .calls import MAX_CALL, ProtocolError, encode

VERSIONS = (1,)
"""The link versions that this release speaks."""

MAX_FRAME = MAX_CALL
STREAM_PREFIX = 5
"""The length of the kind and the stream's number, which begin a DATA or CLOSE frame."""


class Kind(enum.IntEnum):
    HELLO = 1
    WELCOME = 2
    REFUSED = 3
    PING = 4
    PONG = 5
    CALL = 6
    DATA = 7
    CLOSE = 8


class Keys(Struct, frozen=True):
    """The relay's public key, and the secret key of the one who dials. Both are Z85 text."""

    relay: str
    secret: str

    def __repr__(self) -> str:
        return "Keys(...)"


class Hello(Struct, frozen=True):
    versions: tuple[int, ...]
    release: str = ""
    actor: str | None = None
    """The name of the kernel actor that dials. Other peers leave it out."""
    login: str = ""
    """`user@host`, for the audit log."""


class Welcome(Struct, frozen=True):
    version: int
    release: str = ""
    cluster: str = ""
    """The address of the Ray cluster behind this relay. A credential's user is not told."""


class Refused(Struct, frozen=True):
    """The relay's reason for closing a connection. Unless it is `final`, dialling again may work."""

    reason: str
    final: bool = False
    denied: bool = False


def pack(kind: Kind, body: Struct | None = None) -> bytes:
    return bytes([kind]) + (b"" if body is None else encode(body))


def kind_of(frame: bytes | memoryview) -> Kind:
    try:
        kind = Kind(frame[0])
    except (IndexError, ValueError):
        raise ProtocolError("a frame of no known kind") from None
    if kind >= Kind.DATA and len(frame) < STREAM_PREFIX:
        raise ProtocolError("a truncated frame")
    return kind


def prefix(kind: Kind, stream: int) -> bytes:
    return bytes([kind]) + stream.to_bytes(4, "big")


def stream_of(frame: bytes | memoryview) -> int:
    return int.from_bytes(frame[1:STREAM_PREFIX], "big")


def agree(hello: Hello, release: str) -> int | Refused:
    """Return the newest version that both ends speak, or the refusal if there is none."""
    if common := set(hello.versions) & set(VERSIONS):
        return max(common)
    theirs = ", ".join(map(str, hello.versions[:8])) or "none"
    newer = max(hello.versions, default=0) > max(VERSIONS)
    return Refused(
        f"This client (raykernels {hello.release[:20]}) speaks link version {theirs}, and the cluster "
        f"(raykernels {release}) speaks {', '.join(map(str, VERSIONS))}. "
        + ("Upgrade the cluster with `raykernels up`." if newer else "Upgrade raykernels on this machine."),
        final=True,
    )
