"""`isolation="node"`: the kernel's node takes no other work from now on, and leaves the cluster after it."""

from __future__ import annotations

import asyncio

from ray.exceptions import RayError

from ..errors import IsolationUnavailable
from ..node import isolation
from .ops import Seat
from .private.drain import drain


async def take_node(seat: Seat) -> None:
    """Once its actor, template and reservation are there, and before any of its code runs."""
    await asyncio.to_thread(isolation.describe, seat.config.sandbox)  # no node is spent on a kernel that cannot start
    try:
        refusal = await asyncio.to_thread(drain, seat.info.node_id or "", f"it served the kernel {seat.info.id}")
    except RayError as error:
        refusal = str(error)
    if refusal:
        raise IsolationUnavailable(
            f"Ray would not close {seat.info.host} to other work: {refusal.rstrip('.')}. Start the kernel again."
        )
