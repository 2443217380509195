"""The controller and the relay as a pair: their settings, and how each brings the other back."""

from __future__ import annotations

import asyncio
import importlib
import os
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import ray

from ..net.rpc import spawn
from ..wire.calls import decode, encode
from ..wire.service import Settings
from . import actors
from .private import core

HEAD = "node:__internal_head__"


def settings() -> Settings | None:
    """None while the service is down."""
    data = core.read("settings")
    return decode(data, Settings) if data else None


def set_settings(new: Settings | None) -> None:
    core.write("settings", new and encode(new))  # type: ignore[arg-type]


def head_id() -> str:
    return next(str(node["NodeID"]) for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])


def create(name: str, build: str) -> actors.Handle:
    kind = getattr(importlib.import_module(f"{__package__}.{name}.actor"), name.title())
    return actors.Handle(name, actors.create(kind, name, head_id(), build, max_restarts=-1))


async def keep_alive(name: str, build: str) -> None:
    """Ray restarts an actor that crashes, but not one that was killed with `ray.kill`."""
    while (current := settings()) and current.build == build:
        await (await asyncio.to_thread(create, name, build)).death()
        await asyncio.sleep(0.2)


def leave_if_killed() -> None:
    """For a constructor. A worker that is told to die just before it becomes an actor ignores that, and stays."""

    async def check(name: str | None, handle: object) -> None:
        await asyncio.sleep(1)  # a user may be waiting for this actor
        if name and await asyncio.to_thread(actors.find, name) != handle:
            os._exit(0)

    context = ray.get_runtime_context()
    spawn(check(context.get_actor_name(), context.current_actor))


def start_on_loop(start: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], Awaitable[None]]:
    """Begin an actor's work from its constructor, since a restarted actor may never be called.

    Returns what its methods await to know that it has started.
    """
    actors.run_ahead_of_batch()
    leave_if_killed()
    task = spawn(start())
    return lambda: asyncio.shield(task)
