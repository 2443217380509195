"""The controller's parts, put together. They import no Ray."""

from __future__ import annotations

from ...net.rpc import Dispatcher
from ...wire.calls import Call, Failure, Return
from ...wire.service import Configure, Principal, ShutDown
from .closing import Closing
from .configuring import Configuring
from .drains import Drains
from .housekeeping import Housekeeper
from .kernels import Kernels
from .moves import Moves
from .ray_workers import RayWorkers
from .recovery import recover
from .reporting import Reporting
from .reports import Reports
from .requests import Requests
from .runs import Runs
from .surveying import Surveying

_NOT_FOR_CLIENTS = (Configure.wire_name, ShutDown.wire_name)
"""`up` and `down` ask for these through Ray, since they have more to do there."""


class Server:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        moves = Moves(kernels)
        requests = Requests(kernels, moves)
        drains = Drains(kernels, moves)
        runs = Runs(kernels, moves, requests)
        reporting = Reporting(kernels)
        self.housekeeper = Housekeeper(kernels, drains, runs)
        self._configuring = Configuring(kernels)
        # The relay keeps a credential's user from the operator's operations.
        public: tuple[object, ...] = (
            requests,
            kernels.checkpoints,
            self._configuring,
            drains,
            Closing(kernels, moves),
            reporting,
        )
        public += (runs, Surveying(kernels, requests, reporting))
        self._for_clients = Dispatcher(*public)
        self._for_actors = Dispatcher(*public, Reports(kernels, moves), RayWorkers(kernels, requests), self.housekeeper)

    def add(self, handlers: object) -> None:
        """Answer further operations, for clients and actors alike."""
        self._for_clients.add(handlers)
        self._for_actors.add(handlers)

    async def start(self, by: str = "") -> None:
        """`by` is the login that put the service up."""
        self.kernels.checkpoints.load()
        await recover(self.kernels)
        self._configuring.catch_up(by)
        self.housekeeper.tend_pool()
        self.kernels.tasks.spawn(self.housekeeper.run())
        self.kernels.tasks.spawn(self.housekeeper.keep_counting())
        self.kernels.tasks.spawn(self.kernels.checkpoints.keep_tending())

    async def answer(self, call: Call, principal: Principal) -> Return | Failure:
        if call.name in _NOT_FOR_CLIENTS and not principal.service:
            return await Dispatcher().answer(call)
        answer = await (self._for_actors if principal.service else self._for_clients).answer(call, principal)
        self.kernels.audit.record_refusal(call.name, principal, answer)
        return answer

    def close(self) -> None:
        self.kernels.tasks.cancel()
        for entry in self.kernels.entries.values():
            entry.tasks.cancel()
