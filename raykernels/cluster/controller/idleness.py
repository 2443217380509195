"""How long the whole cluster has had nothing to do."""

from __future__ import annotations

import asyncio
import time

from ...errors import AccessDenied
from ...net.rpc import handler
from ...policy.lifecycle import ControllerPhase as Phase
from ...wire.idleness import IdleFor
from ...wire.service import Principal
from ..private import jobs
from .kernels import Kernels
from .requests import poll_of


class Idleness:
    """A kernel is in use while it works or waits, or while its owner is connected. This is asked every few seconds."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._used_at = time.time()

    @handler
    async def idle_for(self, op: IdleFor, principal: Principal) -> float:
        if principal.namespace is not None:
            raise AccessDenied("Only the administrator may ask how long the cluster has been idle.")
        kernels, now = self._kernels, time.time()
        awake = [entry for entry in kernels.living() if entry.phase != Phase.HIBERNATED]
        moments = [self._used_at, kernels.admitted_at, await asyncio.to_thread(jobs.last_used)]
        moments += [info.idle_since or now for info in await asyncio.gather(*map(kernels.describe, awake))]
        for entry in kernels.living():
            if entry.record.owner and (
                entry.phase != Phase.HIBERNATED or now < entry.owner_heard_at + 2 * poll_of(entry)
            ):
                moments.append(now)
        self._used_at = max(moments)
        return max(0.0, time.time() - self._used_at)
