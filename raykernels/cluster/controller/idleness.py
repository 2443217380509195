"""How long the whole cluster has had nothing to do."""

from __future__ import annotations

import asyncio
import time

from ...errors import AccessDenied
from ...net.rpc import handler
from ...wire.idleness import IdleFor
from ...wire.service import Principal, Unused
from ..private import jobs
from .housekeeping import Housekeeper


class Idleness:
    def __init__(self, housekeeper: Housekeeper) -> None:
        self._housekeeper = housekeeper

    @handler
    async def idle_for(self, op: IdleFor, principal: Principal) -> float:
        if principal.namespace is not None:
            raise AccessDenied("Only the administrator may ask how long the cluster has been idle.")
        last_job = await asyncio.to_thread(jobs.last_used)
        return max(0.0, min(await self._housekeeper.unused(Unused()), time.time() - last_job))
