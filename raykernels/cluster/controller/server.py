"""The controller's parts, put together. They import no Ray."""

from __future__ import annotations

from ...net.rpc import Dispatcher
from ...wire.calls import Call, Failure, Return
from ...wire.service import Principal
from .housekeeping import Housekeeper
from .kernels import Kernels
from .moves import Moves
from .recovery import recover
from .reports import Reports
from .requests import Requests


class Server:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        moves = Moves(kernels)
        requests = Requests(kernels, moves)
        self.housekeeper = Housekeeper(kernels, moves)
        self._for_clients = Dispatcher(requests, kernels.checkpoints)
        self._for_actors = Dispatcher(requests, kernels.checkpoints, Reports(kernels, moves), self.housekeeper)

    def add(self, handlers: object) -> None:
        """Answer further operations, for clients and actors alike."""
        self._for_clients.add(handlers)
        self._for_actors.add(handlers)

    async def start(self) -> None:
        self.kernels.checkpoints.load()
        await recover(self.kernels)
        self.housekeeper.tend_pool()
        self.kernels.tasks.spawn(self.housekeeper.run())
        self.kernels.tasks.spawn(self.kernels.checkpoints.keep_tending())

    async def answer(self, call: Call, principal: Principal) -> Return | Failure:
        return await (self._for_actors if principal.service else self._for_clients).answer(call, principal)

    def close(self) -> None:
        self.kernels.tasks.cancel()
        for entry in self.kernels.entries.values():
            entry.tasks.cancel()
