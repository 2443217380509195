"""Changing the service's config, and keeping it in `state_dir`."""

from __future__ import annotations

import asyncio
import logging
import time

from ... import logs
from ...config import Config
from ...errors import InvalidRequest
from ...net.rpc import handler
from ...policy import reconfiguring
from ...wire.operating import IsEmpty, PreviewConfig, ShowConfig
from ...wire.service import Configure, Principal
from .kernels import Kernels

log = logging.getLogger(__name__)


class Configuring:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def catch_up(self, by: str) -> None:
        """Store the config that this controller was started with, which may differ from the last one's."""
        kernels, stored = self._kernels, None
        with logs.ignoring("read the stored config", InvalidRequest, level=logging.WARNING):
            stored = kernels.store.config()
        if stored != kernels.config:
            with logs.ignoring("store the config", InvalidRequest, level=logging.WARNING):
                kernels.store.save_config(kernels.config)
            self._note_change(stored or Config(), by)

    def _note_change(self, old: Config, by: str) -> None:
        kernels = self._kernels
        for line in reconfiguring.differences(old, kernels.config):
            section, _, rest = line.partition(":")[0].partition(".")
            names = [name for name in {**old.quotas, **kernels.config.quotas} if f"{rest}.".startswith(f"{name}.")]
            namespace = max(names, key=len, default=None) if section == "quotas" else None
            kernels.audit.record("config.changed", Principal(login=by), namespace, change=line)
        for entry in kernels.living():
            kernels.follow_profile(entry, old)

    @handler
    async def configure(self, op: Configure) -> None:
        kernels, old = self._kernels, self._kernels.config
        log.info("The config is replaced, as the operator asked.")
        kernels.store.save_config(op.config)
        kernels.backend.save_config(op.config)
        kernels.config = op.config
        self._note_change(old, op.by)
        await asyncio.gather(kernels.pool.reconfigure(), *map(kernels.update_actor, kernels.living()))

    @handler
    async def show(self, op: ShowConfig) -> Config:
        return self._kernels.config

    @handler
    async def preview(self, op: PreviewConfig) -> list[str]:
        kernels = self._kernels
        issued = await asyncio.to_thread(kernels.store.credentials)
        users = [(each.namespace, each.grant) for each in issued if each.namespace and not each.revoked]
        living = list(kernels.registry.living.values())
        return reconfiguring.effects(kernels.config, op.config, living, users, time.time())

    @handler
    async def is_empty(self, op: IsEmpty) -> bool:
        kernels = self._kernels
        return not (kernels.living() or kernels.checkpoints.size_of(None) or kernels.store.credentials())
