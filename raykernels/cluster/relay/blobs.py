"""The relay's answers to requests for stored files: packages, snapshots and outputs."""

from __future__ import annotations

import asyncio

from ...errors import AccessDenied, InvalidRequest
from ...net.blobs import PIECE
from ...net.rpc import handler
from ...wire.ops import BlobSize, GetBlob, PutBlob
from ...wire.service import Principal
from ..store import Store

MAX_PACKAGE = 500 * 2**20


class Blobs:
    def __init__(self, store: Store) -> None:
        self.store = store

    @staticmethod
    def _check(name: str, principal: Principal) -> None:
        if not principal.service and not name.startswith("packages/"):
            raise AccessDenied("A client may store and read only packages on the head.")

    @handler
    async def size(self, op: BlobSize, principal: Principal) -> int | None:
        self._check(op.name, principal)
        return self.store.size(op.name)

    @handler
    async def put(self, op: PutBlob, principal: Principal) -> None:
        self._check(op.name, principal)
        if op.offset < 0 or (not principal.service and op.offset + len(op.data) > MAX_PACKAGE):
            raise InvalidRequest(f"A package may hold {MAX_PACKAGE // 2**20} MiB. Use `excludes` in the runtime_env.")
        await asyncio.to_thread(self.store.put, op.name, op.upload, op.offset, op.data, op.last)

    @handler
    async def get(self, op: GetBlob, principal: Principal) -> bytes:
        self._check(op.name, principal)
        return await asyncio.to_thread(self.store.get, op.name, op.offset, PIECE)
