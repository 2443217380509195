"""A kernel as Jupyter holds it. The provisioner and the launcher differ only in how Jupyter talks to them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .. import logs
from ..client import arguments
from ..client.arguments import Plan
from ..client.bridge.bridge import Bridge
from ..client.discovery import clusters
from ..client.opening import look_up
from ..errors import InvalidRequest, KernelNotFound, RayKernelsError
from ..sync.project import AUTO
from . import kernelspec, options
from .remembered import Size


def plan(
    values: Mapping[str, Any],
    environ: Mapping[str, str],
    cwd: str,
    connection_file: str,
    kernel_arguments: Sequence[str] = (),
    extra_env: Mapping[str, str] = {},
    *,
    size: Size | None = None,
    left_running: str | None = None,
) -> Plan:
    """Decide which kernel to start or attach to. A detached one with a name is attached to if it lives. This blocks.

    `size` takes the place of the kernelspec's. `left_running` is the id of a kernel that this notebook has detached.
    """
    given = {"workdir": ".", **options.to_arguments(values, environ)}
    if size:
        given = {key: value for key, value in given.items() if key not in ("num_cpus", "num_gpus", "memory")}
        given |= {"resources": {**given.get("resources", {}), **size.resources}, "profile": size.profile}
    given["env"] = variables(values, environ, extra_env)
    given["workdir"] = Path(cwd, Path(given["workdir"]).expanduser())
    if given.get("project", AUTO) != AUTO:
        given["project"] = Path(cwd, Path(given["project"]).expanduser())
    endpoint = clusters.find(given.get("cluster") or environ.get("RAYKERNELS_CLUSTER") or None)
    fresh = arguments.plan(endpoint, given, from_jupyter=True)
    name = Path(connection_file).name
    fresh = fresh._replace(
        setup=fresh.setup._replace(arguments=tuple(kernel_arguments), connection_name=name, environ=environ)
    )
    if existing := fresh.info.name if given.get("detached") and "name" in given else left_running:
        with contextlib.suppress(KernelNotFound):
            info = look_up(endpoint, existing, fresh.info.namespace)
            assert fresh.request
            return fresh._replace(info=info, request=replace(fresh.request, name=info.name, detached=True))
    return fresh


def variables(values: Mapping[str, Any], environ: Mapping[str, str], extra_env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that leave this machine: the notebook's name, the kernelspec's, and those of --env."""
    notebook = {name: environ[name] for name in ("JPY_SESSION_NAME",) if name in environ}
    named = {**notebook, **extra_env, **options.to_arguments({"env": values.get("env")}, environ).get("env", {})}
    return kernelspec.unquote_variables(named, environ)


class Session:
    """A bridge, with Jupyter's five ports bound. Create and use it on the client's event loop."""

    def __init__(self, plan: Plan, connection: Mapping[str, Any], kind: type[Bridge] = Bridge) -> None:
        self.bridge = kind(*plan, in_notebook=True)
        self.connection = self.bridge.listen(connection)
        self.stopped = asyncio.Event()
        """Set when Jupyter should see the kernel as stopped: it asked for that, or the kernel died."""
        self.restart_wanted = False
        self.shared_with: str | None = None
        """The notebook that the kernel was started for, if that is another one."""
        self.watchers = 0
        """How many front ends show the kernel's state themselves."""
        self.bridge.on_death = self._on_death
        self.bridge.on_shutdown = self._on_shutdown

    @property
    def notebook(self) -> str:
        return self.bridge.launches.setup.env.get("JPY_SESSION_NAME", "")

    def _on_death(self) -> None:
        """Jupyter restarts a kernel that it sees stop, and shows a dialog that would cover a watcher's better one."""
        if self.watchers:
            self.bridge.start_on_demand = True
        else:
            self.stopped.set()

    def _on_shutdown(self, restart: bool) -> None:
        self.restart_wanted = restart
        self.stopped.set()

    async def begin(self) -> None:
        """Start the kernel. This raises what goes wrong at once. A later error is shown under the user's cells."""
        bridge, other = self.bridge, self.bridge.info.notebook
        self.shared_with = other if other and self.notebook and other != self.notebook[-500:] else None
        if self.shared_with:
            bridge.notice(
                f"This notebook shares the kernel {bridge.info.name!r} with {self.shared_with}. They have the same "
                "variables and working folder, and an interrupt or a restart affects both."
            )
        try:
            await bridge.briefly(
                bridge.begin_attach() if bridge.info.created else bridge.begin_start(), until_placed=True
            )
        except BaseException:
            await self.close()
            raise

    async def renew(self, values: Mapping[str, Any], environ: Mapping[str, str], extra_env: Mapping[str, str]) -> None:
        """Have the next restart use the variables as they are now."""
        launches = self.bridge.launches
        try:
            launches.setup = launches.setup._replace(env=variables(values, environ, extra_env), environ=environ)
        except InvalidRequest as error:
            self.bridge.notice(f"The kernel was restarted with the variables that it had. {error}")

    async def restart(self) -> None:
        """Restart the kernel. This never raises, since Jupyter would tell nobody: the next cell shows the error."""
        self.stopped.clear()
        if self.bridge.error and self.bridge.stopped_on_purpose:
            # Jupyter restarts whatever ends, which would undo `raykernels stop`, and even `down`.
            self.bridge.start_on_demand = True
            return
        with logs.ignoring("restart the kernel", RayKernelsError):
            await self.bridge.briefly(self.bridge.begin_restart(), until_placed=True)

    async def close(self) -> None:
        self.stopped.set()
        await self.bridge.close("Jupyter shut it down" if self.bridge.owned else None)
