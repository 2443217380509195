"""The controller actor. It decides, and is on no kernel's data path."""

from __future__ import annotations

from msgspec.structs import replace

from ...errors import RayKernelsError
from ...net.rpc import Dispatcher, spawn
from ...wire import service as ops
from ...wire.calls import Call, Failure, decode, encode
from ...wire.service import Principal
from .. import actors, service


class Controller(actors.Served):
    def __init__(self, build: str) -> None:
        self._build = build
        self._started = service.start_on_loop(self._start)

    async def _start(self) -> None:
        # Ray imports this module in every process that holds a handle to us, as each kernel actor does.
        from ..doctor.probe import Doctor
        from ..store import Store, claim_state_dir
        from .housekeeping import Housekeeper
        from .idleness import Idleness
        from .kernels import Kernels
        from .moves import Moves
        from .reports import Reports
        from .requests import Requests

        settings = service.settings()
        assert settings
        if settings.state_dir is None:
            service.set_settings(settings := replace(settings, state_dir=str(claim_state_dir(settings.config))))
        spawn(service.keep_alive(actors.RELAY, self._build))
        kernels = Kernels(settings.config, self._build, Store(settings.state_dir or ""))
        await kernels.recover()
        moves = Moves(kernels)
        housekeeper = Housekeeper(kernels, moves)
        housekeeper.tend_pool()
        relay_endpoint = await actors.Lasting(actors.RELAY).call(ops.WhereIsRelay(actor=True))
        doctor = Doctor(
            lambda: kernels.config, lambda: kernels.placer.autoscaling, relay=lambda: relay_endpoint.address
        )
        self._public = Dispatcher(Requests(kernels, moves), doctor)
        self.dispatcher = Dispatcher(Requests(kernels, moves), doctor, Reports(kernels, moves), housekeeper)
        self._public.add(Idleness(housekeeper))
        spawn(housekeeper.run())

    async def call(self, call: bytes, principal: bytes) -> bytes:
        request: Call = decode(call, Call)
        who: Principal = decode(principal, Principal)
        try:
            await self._started()
        except RayKernelsError as error:
            return encode(Failure.of(request.number, error))
        return encode(await (self.dispatcher if who.service else self._public).answer(request, who))
