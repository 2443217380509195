"""How long the whole cluster has had nothing to do."""

from __future__ import annotations

import asyncio
import time

from ..errors import AccessDenied
from ..net.rpc import handler
from ..wire.idleness import IdleFor
from .housekeeping import Housekeeper
from .ops import Asker, Unused
from .private import jobs


class Idleness:
    def __init__(self, keeper: Housekeeper) -> None:
        self._keeper = keeper

    @handler
    async def idle_for(self, op: IdleFor, asker: Asker) -> float:
        if asker.namespace is not None:
            raise AccessDenied("Only the administrator may ask how long the cluster has been idle.")
        last_job = await asyncio.to_thread(jobs.last_used)
        return max(0.0, min(await self._keeper.unused(Unused()), time.time() - last_job))
