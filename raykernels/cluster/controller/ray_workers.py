"""The controller's part in a private Ray: it admits a kernel's workers as kernels of that kernel's user."""

from __future__ import annotations

from ...errors import KernelDied
from ...model import ISOLATED, Request
from ...net.rpc import handler
from ...policy.admission import check_ray_workers
from ...policy.lifecycle import ControllerPhase as Phase
from ...wire.ops import Connect, Connected
from ...wire.private_ray import AddRayWorker
from ...wire.service import Principal
from .kernels import Kernels
from .requests import Requests


class RayWorkers:
    def __init__(self, kernels: Kernels, requests: Requests) -> None:
        self._kernels, self._requests = kernels, requests

    @handler
    async def add(self, op: AddRayWorker) -> Connected:
        head = self._kernels.entries.get(op.head)
        if head is None or head.phase == Phase.DEAD:
            raise KernelDied("The kernel that asked for this Ray worker has ended.")
        theirs, config = head.record.request, self._kernels.config_for(head.record)
        profile = config.profiles[check_ray_workers(theirs, op.profile, 1, config)]
        request = Request(
            namespace=theirs.namespace,
            name=f"{theirs.name[:40]}-worker-{op.id[:4]}",
            profile=op.profile,
            isolation=profile.isolation or ("node" if profile.resources.get(ISOLATED) else "sandbox"),
            detached=True,
            timeout=theirs.timeout,
            checkpoints=False,
            worker_of=op.head,
        )
        principal = Principal(service=True, namespace=theirs.namespace, grant=theirs.grant)
        return await self._requests.connect(Connect(op.id, op.head, request, 1, seen=op.seen), principal)
