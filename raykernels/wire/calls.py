"""Requests and their answers.

An operation is a struct, named by its class, whose type parameter is what it returns. Unknown fields are
ignored and unknown operations are refused by name, so the two ends need not be the same release.
"""

from __future__ import annotations

import functools
from typing import Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Raw, Struct

from .. import errors
from ..config import decode_value, encode_value

R = TypeVar("R")

MAX_CALL = 4 * 2**20
"""The most that a request to the relay may hold. Larger things travel in pieces."""


class ProtocolError(Exception):
    """The peer broke the protocol. The connection ends; nothing else does."""


class Op(Struct, Generic[R], frozen=True):
    pass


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
        return cls(number, type(error).__name__, str(error), getattr(error, "skipped", {}))

    def error(self) -> errors.RayKernelsError:
        if self.kind == "StateLoss":
            return errors.StateLoss(self.message, self.skipped)
        known = {kind.__name__: kind for kind in errors.RayKernelsError.__subclasses__()}
        del known["CellError"]
        return known.get(self.kind, errors.RayKernelsError)(self.message)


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
    return Call(number, type(op).__name__, Raw(encode(op)))


def result_of(op: Op[R], answer: Return | Failure) -> R:
    if isinstance(answer, Failure):
        raise answer.error()
    return decode(answer.value, get_args(type(op).__orig_bases__[0])[0])  # type: ignore[attr-defined]
