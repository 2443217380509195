"""The controller as a Ray actor."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING

import ray

from ...errors import RayKernelsError
from ...wire.calls import Call, Failure, decode, encode
from ...wire.service import Principal, WhereIsRelay
from .. import actors, service

if TYPE_CHECKING:
    from .server import Server

log = logging.getLogger(__name__)


class Controller(actors.Served):
    def __init__(self, build: str) -> None:
        super().__init__()
        actors.run_ahead_of_batch()
        self._build = build
        self._starting = self.tasks.spawn(self._start())  # at once, since a restarted actor may never be called

    async def _start(self) -> Server:
        # Ray imports this module in every process that holds a handle to us, as each kernel actor does.
        from .. import state_dir
        from ..backend import Backend
        from ..doctor.probe import Doctor
        from ..store import Store
        from .idleness import Idleness
        from .kernels import Kernels
        from .metrics import Metrics
        from .server import Server

        settings = service.settings()
        assert settings
        port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
        if settings.state_dir is None:
            settings = state_dir.settle(settings, port)
            service.set_settings(settings)
        else:
            state_dir.resume(settings, port)
        kernels = Kernels(Backend(), settings.config, self._build, Store(settings.state_dir or ""), Metrics())
        server = Server(kernels)
        try:
            kernels.tasks.spawn(service.keep_alive(actors.RELAY, self._build))
            await server.start(settings.by)
            relay = await kernels.backend.relay.call(WhereIsRelay(actor=True))
        except BaseException:
            server.close()
            raise
        server.add(
            Doctor(
                lambda: kernels.config, lambda: kernels.placer.autoscaling, lambda: relay.address, kernels.check_state
            )
        )
        server.add(Idleness(kernels))
        return server

    async def call(self, call: bytes, principal: bytes) -> bytes:
        request: Call = decode(call, Call)
        if self._starting.done() and self._starting.exception():
            log.info("The controller tries again to start.")
            self._starting = self.tasks.spawn(self._start())
        try:
            server = await asyncio.shield(self._starting)
        except RayKernelsError as error:
            return encode(Failure.of(request.number, error))
        except Exception as error:
            return encode(Failure.of(request.number, RayKernelsError(f"The controller could not start: {error!r}")))
        return encode(await server.answer(request, decode(principal, Principal)))
