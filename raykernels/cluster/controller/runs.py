"""The controller's part in unattended notebooks: it keeps them going, and hands out what they have stored."""

from __future__ import annotations

import asyncio
import os
import time

from ... import logs
from ...errors import InvalidRequest
from ...net.blobs import PIECE
from ...net.rpc import ActorDied, handler
from ...policy.lifecycle import ControllerPhase as Phase
from ...wire.runs import Piece, ReadStored, ReleaseRun, StoreRun, blob_of
from ...wire.service import Principal
from .entry import Entry
from .kernels import Kernels
from .moves import Moves
from .requests import Requests

WAKE_EVERY = 30


class Runs:
    def __init__(self, kernels: Kernels, moves: Moves, requests: Requests) -> None:
        self._kernels, self._moves, self._requests = kernels, moves, requests
        self._woken_at: dict[str, float] = {}

    def tend(self, now: float) -> None:
        """Wake the runs that have been hibernated, as by a drain, and expire the results that nobody has fetched."""
        kernels = self._kernels
        self._woken_at = {kernel: at for kernel, at in self._woken_at.items() if now < at + WAKE_EVERY}
        for entry in kernels.living() if now > kernels.closed_until else ():
            if entry.record.info.run and entry.phase == Phase.HIBERNATED and entry.id not in self._woken_at:
                self._woken_at[entry.id] = now
                self._moves.begin_waking(entry)
        for record in kernels.registry.unfetched():
            if now > record.since + kernels.config.hibernation.keep:
                self._release(kernels.entries[record.id], "Its result was not fetched in time, and its files expired.")

    def _release(self, entry: Entry, story: str) -> None:
        entry.record.update(run=None)
        self._kernels.records.drop_files_of_run(entry.id)
        self._kernels.changed(entry, story)

    @handler
    async def release(self, op: ReleaseRun, principal: Principal) -> None:
        entry = self._requests.entry(op.id, principal)
        if entry.phase == Phase.DEAD and entry.record.info.run:
            self._release(entry, "Its result was fetched.")

    @handler
    async def store(self, op: StoreRun, principal: Principal) -> None:
        entry = self._requests.entry(op.id, principal)
        if entry.actor:
            with logs.ignoring(f"have the kernel {entry.id} store its run", ActorDied):
                await entry.actor.call(op)

    @handler
    async def read(self, op: ReadStored, principal: Principal) -> Piece:
        entry = self._requests.entry(op.id, principal)
        path = self._kernels.store.blob(blob_of(entry.id, op.part))
        if not op.offset:
            self._requests.audit("kernel.read", entry, principal)

        def read() -> Piece:
            try:
                with path.open("rb") as file:
                    status = os.fstat(file.fileno())
                    file.seek(op.offset)
                    return Piece(file.read(PIECE), f"{status.st_ino} {status.st_mtime_ns}", time.time())
            except FileNotFoundError:
                return Piece(b"", "", time.time())
            except OSError as error:
                raise InvalidRequest(f"The head could not read {path}: {error.strerror}.") from None

        return await asyncio.to_thread(read)
