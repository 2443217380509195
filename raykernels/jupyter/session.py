"""A kernel as Jupyter holds it. The provisioner and the launcher differ only in how Jupyter talks to them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..client import api, arguments
from ..client.arguments import Plan
from ..client.bridge.bridge import Bridge
from ..client.discovery import clusters
from ..errors import KernelNotFound, RayKernelsError
from ..net.rpc import spawn
from . import options

ANSWER_WITHIN = 30
"""Jupyter gives a kernel 60 s to answer. One that is still starting by now is stood in for."""


def plan(values: Mapping[str, Any], environ: Mapping[str, str], cwd: str, extra_env: Mapping[str, str] = {}) -> Plan:
    """Blocks. A detached kernel with a name is attached to if it lives, and started if not."""
    given = {"workdir": cwd, **options.to_arguments(values, environ)}
    notebook = {name: environ[name] for name in ("JPY_SESSION_NAME",) if name in environ}
    given["env"] = {**notebook, **extra_env, **given.get("env", {})}
    given["workdir"] = Path(cwd, Path(given["workdir"]).expanduser())
    endpoint = clusters.find(given.get("cluster") or environ.get("RAYKERNELS_CLUSTER") or None)
    fresh = arguments.plan(endpoint, given, from_jupyter=True)
    if given.get("detached") and "name" in given:
        with contextlib.suppress(KernelNotFound):
            return fresh._replace(info=api.look_up(endpoint, fresh.info.name, fresh.info.namespace))
    return fresh


class Session:
    """Lives on the client's loop."""

    def __init__(self, plan: Plan, connection: Mapping[str, Any]) -> None:
        self.bridge = Bridge(*plan, in_notebook=True)
        self.connection = self.bridge.listen(connection)
        self.stopped = asyncio.Event()
        """In Jupyter's eyes: it asked the kernel to go, or the kernel died."""
        self.restart_wanted = False
        self.bridge.on_death = self.stopped.set
        self.bridge.on_shutdown = self._on_shutdown

    def _on_shutdown(self, restart: bool) -> None:
        self.restart_wanted = restart
        self.stopped.set()

    async def begin(self) -> None:
        """Raises what goes wrong at once. What goes wrong after a wait is shown under the user's cells."""
        bridge = self.bridge
        try:
            await self._briefly(bridge.attach() if bridge.info.created else bridge.start())
        except BaseException:
            await self.close()
            raise

    async def restart(self) -> None:
        """Never raises, since Jupyter would tell nobody: the next cell says what went wrong."""
        self.stopped.clear()
        if self.bridge.error and self.bridge.stopped_on_purpose:
            # Jupyter restarts whatever ends, which would undo `raykernels stop`, and even `down`.
            self.bridge.start_on_demand = True
            return
        with contextlib.suppress(RayKernelsError):
            await self._briefly(self.bridge.restart())

    async def _briefly(self, work: Any) -> None:
        """Until it is done, has to wait, or is placed: Jupyter may get its client ready while the process starts."""
        self.bridge.placed.clear()
        task = spawn(work)
        signs = [asyncio.ensure_future(event.wait()) for event in (self.bridge.waiting, self.bridge.placed)]
        await asyncio.wait([task, *signs], timeout=ANSWER_WITHIN, return_when=asyncio.FIRST_COMPLETED)
        for sign in signs:
            sign.cancel()
        if task.done():
            task.result()
        elif self.bridge.waiting.is_set() or not self.bridge.placed.is_set():
            self.bridge.stand_in()

    async def close(self) -> None:
        self.stopped.set()
        await self.bridge.close("Jupyter shut it down" if self.bridge.owned else None)
