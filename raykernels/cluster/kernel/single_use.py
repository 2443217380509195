"""`isolation="node"`: the kernel's node takes no other work from now on, and leaves the cluster after it."""

from __future__ import annotations

import asyncio

from ray.exceptions import RayError

from ...errors import IsolationUnavailable
from ...node.sandbox import isolation
from ...wire.service import Assignment
from ..private.drain import drain


async def take_node(assignment: Assignment) -> None:
    """Close the node to other work. Call this once the kernel has its actor and resources, before its code runs."""
    if (settings := assignment.config.sandbox).on_single_use_nodes:  # no node is spent on a kernel that cannot start
        await asyncio.to_thread(isolation.describe, settings, alone=True)
    try:
        refusal = await asyncio.to_thread(
            drain, assignment.info.node_id or "", f"it served the kernel {assignment.info.id}"
        )
    except RayError as error:
        refusal = str(error)
    if refusal:
        raise IsolationUnavailable(
            f"Ray would not close {assignment.info.host} to other work: {refusal.rstrip('.')}. Start the kernel again."
        )
