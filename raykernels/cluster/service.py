"""The controller and the relay as a pair: their settings, and how each brings the other back."""

from __future__ import annotations

import asyncio

import ray

from ..net.retry import Backoff
from ..wire.calls import decode, encode
from ..wire.service import Settings
from . import actors
from .private import core

HEAD = "node:__internal_head__"


def settings() -> Settings | None:
    """What the service was put up with, or None while it is down."""
    data = core.read("settings")
    return decode(data, Settings) if data else None


def set_settings(new: Settings | None) -> None:
    core.write("settings", new and encode(new))  # type: ignore[arg-type]


def head_id() -> str:
    return next(str(node["NodeID"]) for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])


def create(name: str, build: str) -> actors.RayHandle:
    """Create the controller or the relay. Asking for the head's own resource lets Ray restart it on the next head."""
    return actors.create(name, head_id(), build, may_move=True, resources={HEAD: 0.001}, max_restarts=-1)


async def keep_alive(name: str, build: str) -> None:
    """Create the controller or the relay whenever it is gone. Ray does not restart an actor after `ray.kill`."""
    backoff = Backoff(f"keep the {name} alive", 0.3, 0.3)
    while (current := settings()) and current.build == build:
        actor = await asyncio.to_thread(create, name, build)
        await backoff.wait((await actor.death()).reason)
