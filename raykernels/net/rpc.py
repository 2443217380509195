"""Making and answering calls on an event loop."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar, get_type_hints

from msgspec import Raw

from ..errors import InvalidRequest, RayKernelsError
from ..wire.calls import (
    Call,
    Failure,
    Op,
    ProtocolError,
    R,
    Return,
    call_of,
    decode,
    decoder_of,
    encode,
    encode_lossy,
    result_of,
)

log = logging.getLogger(__name__)
F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


class ActorDied(Exception):
    """An actor has died or does not answer. The message is Ray's report."""

    @property
    def reason(self) -> str:
        """A short form of the report, which for a killed process is a page of guesses."""
        if "unexpectedly exits" in str(self):
            return "its process crashed or was killed, perhaps by the system for lack of memory"
        if "temporarily unavailable" in str(self):
            return "it stopped answering"
        return str(self).strip().splitlines()[-1][:300].rstrip(".")


class Remote(Protocol):
    """Something that answers operations: an actor, the relay, or the other end of a link."""

    async def call(self, op: Op[R]) -> R: ...


class Caller:
    """Matches answers to the calls that wait for them."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Return | Failure]] = {}

    async def call(self, op: Op[R], send: Callable[[bytes], None]) -> R:
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            send(encode(call_of(number, op)))
            return result_of(op, await answer)
        finally:
            del self._waiting[number]

    def answered(self, answer: Return | Failure) -> None:
        if (waiting := self._waiting.get(answer.number)) and not waiting.done():
            waiting.set_result(answer)

    def fail_all(self, error: Exception) -> None:
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_exception(error)


def handler(method: F) -> F:
    """Mark a method as the one that answers its parameter `op`. If it has a second one, it is told who is asking."""
    method.handles_op = True  # type: ignore[attr-defined]
    return method


@functools.cache
def _handlers_of(service: type) -> list[tuple[str, type[Op[Any]], bool]]:
    methods = inspect.getmembers(service, lambda member: hasattr(member, "handles_op"))
    return [(name, get_type_hints(method)["op"], method.__code__.co_argcount > 2) for name, method in methods]


def prepare_handlers(service: type) -> None:
    """Build the decoders of a class's handlers now, so that the first call to each is not slow."""
    for _, kind, _ in _handlers_of(service):
        decoder_of(kind)


class Dispatcher:
    """Answers calls with the `@handler` methods of some objects."""

    def __init__(self, *services: object) -> None:
        self._handlers: dict[str, tuple[type, Callable[..., Awaitable[Any]], bool]] = {}
        for service in services:
            self.add(service)

    def add(self, service: object) -> None:
        for name, kind, wants_principal in _handlers_of(type(service)):  # type: ignore[arg-type]
            self._handlers[kind.wire_name] = (kind, getattr(service, name), wants_principal)

    def __contains__(self, name: str) -> bool:
        return name in self._handlers

    async def answer(self, call: Call, principal: object = None) -> Return | Failure:
        try:
            if call.name not in self._handlers:
                raise InvalidRequest(
                    f"The other end does not know {call.name[:80]!r}: it runs an older raykernels. "
                    "Run `raykernels up` with this one, and start a new kernel."
                )
            kind, method, wants_principal = self._handlers[call.name]
            op: object = decode(call.body, kind)
            result = await (method(op, principal) if wants_principal else method(op))
            return Return(call.number, Raw(encode_lossy(result)))
        except RayKernelsError as error:
            log.info("%s was refused: %s", call.name[:80], error)
            return Failure.of(call.number, error)
        except ProtocolError as error:
            log.warning("%s was refused as %s.", call.name[:80], error)
            return Failure.of(call.number, InvalidRequest(f"{call.name} was refused as {error}."))
        except Exception as error:
            log.exception("%s failed", call.name)
            return Failure.of(call.number, RayKernelsError(f"{call.name} failed on the cluster: {error!r}"))
