"""Calling another actor of the service. Nothing here imports Ray, so a simulated cluster can use it too."""

from __future__ import annotations

import abc
from collections.abc import Awaitable, Callable

from ..errors import ClusterUnreachable
from ..net.retry import Backoff
from ..net.rpc import ActorDied
from ..wire.calls import Call, Failure, Op, R, Return, call_of, result_of
from ..wire.service import SERVICE, Principal

CONTROLLER, RELAY = "controller", "relay"
HELD_BY = "raykernels-held-by-"
"""A kernel actor's placement groups are named with this, the actor's name, a dash and a random word."""
SUCCESSOR_WITHIN = 60


class BadRuntimeEnv(ActorDied):
    """Ray could not set up the environment that an actor was to start in."""


class Callee(abc.ABC):
    """Something that answers the link's encoded operations."""

    @abc.abstractmethod
    async def forward(self, call: Call, principal: Principal) -> Return | Failure: ...

    async def call(self, op: Op[R]) -> R:
        return result_of(op, await self.forward(call_of(0, op), SERVICE))


class Handle(Callee):
    """One actor. Its calls raise `ActorDied` if it has died."""

    name: str

    @abc.abstractmethod
    async def death(self) -> ActorDied:
        """Wait until the actor is dead for good."""

    @abc.abstractmethod
    def kill(self) -> None: ...


class Successors(Callee):
    """The controller or the relay, whichever actor has that name now. A call is repeated on its successor."""

    def __init__(self, name: str, find: Callable[[str], Awaitable[Handle | None]]) -> None:
        self._name, self._find = name, find
        self._actor: Handle | None = None

    async def forward(self, call: Call, principal: Principal) -> Return | Failure:
        async def attempt() -> Return | Failure:
            actor, self._actor = self._actor or await self._find(self._name), None
            if actor is None:
                raise ActorDied("No actor has that name.")
            self._actor = actor
            try:
                return await actor.forward(call, principal)
            except ActorDied:
                self._actor = None
                raise

        try:
            return await attempt()
        except ActorDied:  # the time allowed counts from here, since a call may have waited for minutes
            backoff = Backoff(f"call the {self._name}", 0.05, 0.2, timeout=SUCCESSOR_WITHIN)
        try:
            return await backoff.retry(attempt, ActorDied)
        except ActorDied:
            raise ClusterUnreachable(f"The service's {self._name} does not answer. Run `raykernels up`.") from None
