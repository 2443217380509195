"""The phases of a kernel's life, and every transition between them that is legal.

Three parties follow a kernel, and each knows something that the others cannot:

- The controller knows which actor the kernel has, if any.
- A supervisor knows what the kernel's process on its own actor is doing. A kernel gets a new supervisor each time
  that it wakes or moves.
- A client's bridge knows whether that client can send cells now.

Each party has one `Lifecycle`, changes it only through `enter`, and derives the rest from it: for example, a
supervisor passes messages to the process only while it is RUNNING. A phase also serves as a lock. An operation waits
for a phase that it may begin from, and enters its own phase before it awaits anything else.

Busy and parked are not phases, because a kernel can be either in several phases. A supervisor derives them from its
unfinished cells and from what it has reserved.
"""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

log = logging.getLogger(__name__)


class ControllerPhase(enum.Enum):
    PENDING = "it waits for a node and an actor"
    RUNNING = "it has an actor"
    RECOVERING = "a new controller is catching up with its actor"
    RESIZING = "it waits for resources, on its own node or on another"
    MOVING = "its variables are being copied to a second actor"
    HIBERNATING = "its variables are being stored"
    HANDING_OVER = "it is changing actors, and clients wait for the outcome"
    HIBERNATED = "it has no actor"
    WAKING = "it waits for an actor, which then loads its variables"
    DEAD = "it has ended"


class SupervisorPhase(enum.Enum):
    ASSIGNED = "it waits for its client to launch it"
    STARTING = "its process is starting"
    RUNNING = "its process takes messages"
    RESTARTING = "its process is being replaced"
    FINISHING = "its running cells finish before it is saved"
    SAVING = "its variables are being stored"
    HANDED_OVER = "its clients have been disconnected, so that another actor can take them"
    RETIRED = "it lives on without this actor"
    RESTORING = "it is being loaded from a snapshot, and is not yet this actor's"
    ENDING = "its process and its resources are being freed"
    ENDED = "its clients may still read its last output"


class BridgePhase(enum.Enum):
    NEW = "it has not been asked for yet"
    STARTING = "this client is creating it"
    CONNECTING = "this client is reaching its actor"
    READY = "this client can send it messages"
    HIBERNATED = "the next cell wakes it"
    DEAD = "it has ended, or cannot be reached"
    CLOSING = "this client is letting go of it"
    CLOSED = "this client has let go of it"


_C, _S, _B = ControllerPhase, SupervisorPhase, BridgePhase

TRANSITIONS: dict[enum.Enum, set[enum.Enum]] = {
    _C.PENDING: {_C.RUNNING, _C.DEAD},
    _C.RUNNING: {_C.RESIZING, _C.HIBERNATING, _C.DEAD},
    _C.RECOVERING: {_C.RUNNING, _C.DEAD},
    _C.RESIZING: {_C.MOVING, _C.RUNNING, _C.DEAD},
    _C.MOVING: {_C.HANDING_OVER, _C.RUNNING, _C.DEAD},
    _C.HIBERNATING: {_C.HANDING_OVER, _C.RUNNING, _C.DEAD},
    _C.HANDING_OVER: {_C.RUNNING, _C.HIBERNATED, _C.DEAD},
    _C.HIBERNATED: {_C.WAKING, _C.DEAD},
    _C.WAKING: {_C.HANDING_OVER, _C.HIBERNATED, _C.DEAD},
    _C.DEAD: set(),  # a kernel that is revived is a new incarnation, which begins as PENDING
    _S.ASSIGNED: {_S.STARTING, _S.ENDING},
    _S.STARTING: {_S.RUNNING, _S.ENDING},
    _S.RUNNING: {_S.RESTARTING, _S.FINISHING, _S.ENDING},
    _S.RESTARTING: {_S.RUNNING, _S.ENDING},
    _S.FINISHING: {_S.SAVING, _S.RUNNING, _S.RESTARTING, _S.ENDING},
    _S.SAVING: {_S.HANDED_OVER, _S.RUNNING, _S.ENDING},
    _S.HANDED_OVER: {_S.RETIRED, _S.RUNNING, _S.ENDING},
    _S.RETIRED: set(),
    _S.RESTORING: {_S.RUNNING, _S.ENDING},
    _S.ENDING: {_S.ENDED},
    _S.ENDED: set(),
    _B.NEW: {_B.STARTING, _B.CONNECTING, _B.HIBERNATED, _B.CLOSING},
    _B.STARTING: {_B.READY, _B.HIBERNATED, _B.DEAD, _B.CLOSING},
    _B.CONNECTING: {_B.READY, _B.HIBERNATED, _B.DEAD, _B.CLOSING},
    _B.READY: {_B.CONNECTING, _B.HIBERNATED, _B.DEAD, _B.CLOSING},
    _B.HIBERNATED: {_B.CONNECTING, _B.DEAD, _B.CLOSING},
    _B.DEAD: {_B.STARTING, _B.CLOSING},
    _B.CLOSING: {_B.CLOSED},
    _B.CLOSED: set(),
}

P = TypeVar("P", ControllerPhase, SupervisorPhase, BridgePhase)


class IllegalTransition(RuntimeError):
    """A transition that is not in `TRANSITIONS` was attempted. This is a bug in raykernels."""


class Lifecycle(Generic[P]):
    """One party's phase for one kernel. `on_change` is called after each transition."""

    def __init__(self, kernel: str, first: P, on_change: Callable[[], object]) -> None:
        self._kernel = kernel
        self._phase: P = first
        self._on_change = on_change

    @property
    def phase(self) -> P:
        return self._phase

    def enter(self, phase: P, cause: str) -> None:
        if phase not in TRANSITIONS[self._phase]:
            raise IllegalTransition(f"The kernel {self._kernel} cannot go from {self._phase} to {phase}: {cause}.")
        level = logging.DEBUG if isinstance(phase, BridgePhase) else logging.INFO  # a bridge runs in a user's program
        log.log(level, "Kernel %s goes from %s to %s: %s", self._kernel, self._phase, phase.name, cause)
        self._phase = phase
        self._on_change()
