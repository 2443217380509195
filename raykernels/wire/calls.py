"""Requests and their answers.

An operation is a struct whose type parameter is what it returns. Unknown fields are ignored and unknown operations
are refused by name, so the two ends need not be the same release. The names of operations, fields and errors are
part of the protocol: a class may be renamed, but what it is called on the wire may not.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar, Generic, TypeVar, get_args

import msgspec
from msgspec import Raw, Struct

from .. import errors
from ..config import decode_value, encode_value

R = TypeVar("R")

MAX_CALL = 4 * 2**20
"""The most that a request to the relay may hold. Larger things travel in pieces."""


ERRORS: dict[str, type[errors.RayKernelsError]] = {
    "InvalidRequest": errors.InvalidRequest,
    "Infeasible": errors.Infeasible,
    "QuotaExceeded": errors.QuotaExceeded,
    "StartTimeout": errors.StartTimeout,
    "ExecutionTimeout": errors.ExecutionTimeout,
    "StateLoss": errors.StateLoss,
    "KernelNotFound": errors.KernelNotFound,
    "KernelDied": errors.KernelDied,
    "ClusterUnreachable": errors.ClusterUnreachable,
    "AccessDenied": errors.AccessDenied,
    "IsolationUnavailable": errors.IsolationUnavailable,
    "RayKernelsError": errors.RayKernelsError,
}
"""The errors that cross the link, by their names on the wire. A subclass travels as the first class that it is."""


class ProtocolError(Exception):
    """The peer broke the protocol. The connection ends; nothing else does."""


class Op(Struct, Generic[R], frozen=True):
    wire_name: ClassVar[str]


class Call(Struct, array_like=True, tag=0):
    number: int
    name: str
    body: Raw


class Return(Struct, array_like=True, tag=1):
    number: int
    value: Raw


class Failure(Struct, array_like=True, tag=2):
    number: int
    kind: str
    message: str
    skipped: dict[str, str] = {}

    @classmethod
    def of(cls, number: int, error: errors.RayKernelsError) -> Failure:
        kind = next(name for name, known in ERRORS.items() if isinstance(error, known))
        return cls(number, kind, *sendable([str(error), getattr(error, "skipped", {})]))

    def error(self) -> errors.RayKernelsError:
        if self.kind == "StateLoss":
            return errors.StateLoss(self.message, self.skipped)
        return ERRORS.get(self.kind, errors.RayKernelsError)(self.message)


Exchange = Call | Return | Failure

encode = msgspec.msgpack.Encoder(enc_hook=encode_value).encode


def decode(data: bytes | bytearray | memoryview | Raw, kind: Any) -> Any:
    try:
        return decoder_of(kind).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a malformed message: {error}") from None


@functools.cache
def decoder_of(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=decode_value)


def sendable(value: Any) -> Any:
    """A copy of plain data in which whatever MessagePack cannot hold is spelt out: lone surrogates, huge integers."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)
    if isinstance(value, dict):
        return {sendable(key): sendable(item) for key, item in value.items()}
    return list(map(sendable, value)) if isinstance(value, list | tuple) else value


def encode_lossy(value: object) -> bytes:
    """Encode something that is only shown, such as a cell's output, whatever text and numbers it holds."""
    try:
        return encode(value)
    except (UnicodeEncodeError, OverflowError):
        return encode(sendable(msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=encode_value)))


def call_of(number: int, op: Op[Any]) -> Call:
    try:
        return Call(number, op.wire_name, Raw(encode(op)))
    except UnicodeEncodeError as error:
        raise invalid_text("The request", error) from None
    except OverflowError:
        raise errors.InvalidRequest("The request holds a whole number beyond 64 bits. Use a smaller one.") from None


def invalid_text(what: str, error: UnicodeEncodeError) -> errors.InvalidRequest:
    """The error for a lone surrogate. It shows only that character, since the text around it may be a secret."""
    return errors.InvalidRequest(
        f"{what} holds {error.object[error.start]!r}, a lone surrogate, which is not valid Unicode. It usually comes "
        "from bytes that were decoded with the wrong encoding. Remove it, or write it as an escape."
    )


def result_of(op: Op[R], answer: Return | Failure) -> R:
    if isinstance(answer, Failure):
        raise answer.error()
    return decode(answer.value, get_args(type(op).__orig_bases__[0])[0])  # type: ignore[attr-defined]
