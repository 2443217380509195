"""The controller's answer to a user who wants to know what they could have."""

from __future__ import annotations

import asyncio
from collections import Counter

from ...model import ISOLATED, Resources
from ...net.rpc import handler
from ...policy import admission
from ...wire.live import Choice, Overview, Survey
from ...wire.service import Principal
from ...wire.users import Offer
from .kernels import Kernels
from .reporting import Reporting
from .requests import Requests

_SHOWN = ("CPU", "memory", "GPU")


class Surveying:
    def __init__(self, kernels: Kernels, requests: Requests, reporting: Reporting) -> None:
        self._kernels, self._requests, self._reporting = kernels, requests, reporting

    @handler
    async def survey(self, op: Survey, principal: Principal) -> Overview:
        principal.check_namespace(op.namespace)
        kernels = self._kernels
        total: Counter[str] = Counter()
        free: Counter[str] = Counter()
        most_free: Resources = {}
        for node in kernels.placer.capacity.nodes.values():
            for name in _SHOWN if not node.draining and ISOLATED not in node.resources else ():
                if name in node.resources:
                    amount = round(max(0, min(node.free.get(name, 0), node.unheld[name])), 4)
                    total.update({name: node.resources[name]})
                    free.update({name: amount})
                    most_free[name] = max(most_free.get(name, 0), amount)
        quota = self._reporting.quota(op.namespace, principal.grant)
        dashboard = None if principal.grant else await asyncio.to_thread(kernels.backend.dashboard)
        choices = await self._choices(op.kernel, principal) if op.kernel else []
        return Overview(dict(total), dict(free), most_free, kernels.placer.autoscaling, quota, choices, dashboard)

    async def _choices(self, kernel: str, principal: Principal) -> list[Choice]:
        record = self._requests.entry(kernel, principal).record
        config = self._kernels.config_for(record)
        return [
            Choice(
                kind.profile or "",
                kind.description,
                kind.resources,
                dict(config.profiles[kind.profile].max) if kind.profile else {},
                admission.obstacle_to_profile(record.request, kind.profile, config),
            )
            for kind in await self._requests.list_kinds(Offer(), principal)
        ]
