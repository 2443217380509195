"""The controller actor. It decides, and is on no kernel's data path."""

from __future__ import annotations

from msgspec.structs import replace

from ..errors import RayKernelsError
from ..net.rpc import Dispatcher, spawn
from ..wire.calls import Call, Failure, decode, encode
from . import actors, ops, service
from .ops import Asker


class Controller(actors.Served):
    def __init__(self, build: str) -> None:
        self._build = build
        self._started = service.start_on_loop(self._start)

    async def _start(self) -> None:
        # Ray imports this module in every process that holds a handle to us, as each kernel actor does.
        from .housekeeping import Housekeeper
        from .idleness import Idleness
        from .kernels import Kernels
        from .moves import Moves
        from .probe import Doctor
        from .reports import Reports
        from .requests import Requests
        from .store import Store, claim_state_dir

        settings = service.settings()
        assert settings
        if settings.state_dir is None:
            service.set_settings(settings := replace(settings, state_dir=str(claim_state_dir(settings.config))))
        spawn(service.keep_alive(actors.RELAY, self._build))
        kernels = Kernels(settings.config, self._build, Store(settings.state_dir or ""))
        await kernels.recover()
        moves = Moves(kernels)
        keeper = Housekeeper(kernels, moves)
        keeper.tend_pool()
        door = await actors.Lasting(actors.RELAY).call(ops.WhereIsRelay(actor=True))
        doctor = Doctor(lambda: kernels.config, lambda: kernels.placer.autoscaling, relay=lambda: door.address)
        self._public = Dispatcher(Requests(kernels, moves), doctor)
        self.dispatcher = Dispatcher(Requests(kernels, moves), doctor, Reports(kernels, moves), keeper)
        self._public.add(Idleness(keeper))
        spawn(keeper.run())

    async def call(self, call: bytes, asker: bytes) -> bytes:
        request: Call = decode(call, Call)
        who: Asker = decode(asker, Asker)
        try:
            await self._started()
        except RayKernelsError as error:
            return encode(Failure.of(request.number, error))
        return encode(await (self.dispatcher if who.service else self._public).answer(request, who))
