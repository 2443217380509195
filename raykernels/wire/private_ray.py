"""The operations by which a sandboxed kernel's private Ray gets workers."""

from __future__ import annotations

from msgspec import Struct

from ..model import State
from .calls import Failure, Op
from .ops import Connected

# Asked from inside the kernel.


class BeginRay(Op[str | None], frozen=True):
    """The kernel is starting a Ray. Returns its address on the network of that Ray, or None if it can have none."""

    wire_name = "BeginRay"


class Workers(Struct, frozen=True):
    addresses: list[str]
    """The addresses of the workers whose raylets have started."""
    failure: Failure | None
    """Why a worker could not be started. That is tried again and again."""
    idle_timeout: float


class SetRayWorkers(Op[Workers], frozen=True):
    """Keep this many workers. It returns at once, and repeating it is how the kernel follows them."""

    wire_name = "SetRayWorkers"
    count: int
    profile: str | None
    gcs_port: int
    leaving: tuple[str, ...] = ()
    """The addresses of the workers that are to go before any other does."""
    is_awaited: bool = False
    """Whether a cell waits for the workers, and will raise a failure itself."""


# Asked of the controller, by the kernel's actor.


class AddRayWorker(Op[Connected], frozen=True):
    """Create a worker of the kernel `head` unless it is known, and wait for news of it as `Connect` does."""

    wire_name = "AddRayWorker"
    head: str
    id: str
    profile: str
    seen: tuple[State, str | None]


# Asked of the worker's actor, by the kernel's.


class JoinRay(Op[None], frozen=True):
    """Dial the kernel's actor with this key, and start a raylet at this address. Returns once it has joined."""

    wire_name = "JoinRay"
    endpoint: str
    key: str
    address: str
    gcs: str
