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
        return cls(number, kind, str(error), getattr(error, "skipped", {}))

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


def call_of(number: int, op: Op[Any]) -> Call:
    return Call(number, op.wire_name, Raw(encode(op)))


def result_of(op: Op[R], answer: Return | Failure) -> R:
    if isinstance(answer, Failure):
        raise answer.error()
    return decode(answer.value, get_args(type(op).__orig_bases__[0])[0])  # type: ignore[attr-defined]
