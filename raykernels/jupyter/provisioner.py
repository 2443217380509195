"""The provisioner: Jupyter's server holds the bridge itself, so a start costs no new process."""

from __future__ import annotations

import asyncio
import functools
import os
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar, cast

import zmq
from jupyter_client.connect import KernelConnectionInfo, port_names
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase

from ..client import loop
from ..client.arguments import Plan
from ..errors import AccessDenied, Infeasible, InvalidRequest, QuotaExceeded
from ..net.tasks import within
from . import options, remembered, session
from .session import Session

R = TypeVar("R")


async def _on_loop(work: Coroutine[Any, Any, R]) -> R:
    return await asyncio.wrap_future(loop.submit(work))


class RayProvisioner(KernelProvisionerBase):
    session: Session | None = None
    _launched = False
    _arguments: Sequence[str] = ()

    @property
    def has_process(self) -> bool:
        return self._launched

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        manager: Any = self.parent
        if hasattr(manager, "_transport_encryption_policy"):  # an older jupyter_client never encrypts
            encryption = kwargs.pop("transport_encryption", manager.transport_encryption)
            policy = manager._transport_encryption_policy(encryption)
            wanted = policy == "required" or (policy == "auto" and manager._kernel_supports_curve_encryption())
            if wanted and manager.curve_publickey is None:
                manager.curve_publickey, manager.curve_secretkey = zmq.curve_keypair()
        self._arguments = kwargs.pop("extra_arguments", None) or ()
        return await super().pre_launch(cmd=list(self.kernel_spec.argv), **kwargs)

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        # `env` is the server's whole environment. Only what the kernelspec names may leave this machine.
        environ, values = kwargs["env"], options.parse_launch(cmd)
        named = {name: environ[name] for name in self.kernel_spec.env}
        if self.session:
            await _on_loop(self.session.renew(values, environ, named))
            await _on_loop(self.session.restart())
        else:
            cwd = str(kwargs.get("cwd") or os.getcwd())
            file = self.parent.connection_file or f"kernel-{self.kernel_id}.json"  # type: ignore[union-attr]
            plan = functools.partial(session.plan, values, environ, cwd, file, self._arguments, named)
            self.session = await self._begin_as_remembered(plan, environ.get("JPY_SESSION_NAME", ""))
            self.connection_info = cast(KernelConnectionInfo, self.session.connection)
        for name in port_names:
            setattr(self.parent, name, self.session.connection[name])
        self.parent.write_connection_file(jupyter_session=kwargs["env"].get("JPY_SESSION_NAME", ""))  # type: ignore[union-attr]
        self._launched = True
        return self.connection_info

    @property
    def spec_name(self) -> str:
        return os.path.basename(self.kernel_spec.resource_dir)

    async def _begin_as_remembered(self, plan: Callable[..., Plan], notebook: str) -> Session:
        known = remembered.load(notebook, self.spec_name)
        size = await asyncio.to_thread(remembered.agreed_size, notebook, known) if known.size else None
        try:
            return await self._begin(await asyncio.to_thread(plan, size=size, left_running=known.kernel))
        except (Infeasible, QuotaExceeded, AccessDenied, InvalidRequest) as error:
            if not size:
                raise
            notice = f"The kernel has its usual size, and not the one that this notebook remembers. {error}"
            return await self._begin(await asyncio.to_thread(plan), notice)

    async def _begin(self, plan: Plan, notice: str | None = None) -> Session:
        async def begin() -> Session:
            def remember() -> None:
                remembered.update(started.notebook, kernelspec, kernel=started.bridge.info.id)

            started = Session(plan, connection)
            started.bridge.on_detached = remember
            if notice:
                started.bridge.notice(notice)
            await started.begin()
            if not started.bridge.owned:
                remember()
            return started

        kernelspec = self.spec_name
        connection = self.parent.get_connection_info()  # type: ignore[union-attr]
        return await _on_loop(begin())

    async def poll(self) -> int | None:
        return None if self.session and not self.session.stopped.is_set() else 0

    async def wait(self) -> int | None:
        if self.session:
            await _on_loop(self.session.stopped.wait())
        self._launched = False
        return 0

    async def shutdown_requested(self, restart: bool = False) -> None:
        """The request is on its way to the bridge. Waiting for it here saves Jupyter's polling."""
        if self.session:
            await _on_loop(within(1, self.session.stopped))
        await self.kill()

    async def send_signal(self, signum: int) -> None:
        if signum != signal.SIGINT:
            await self.kill()
        elif self.session:
            bridge = self.session.bridge
            loop.get().call_soon_threadsafe(lambda: bridge.interrupt(may_be_shutdown=True))

    async def kill(self, restart: bool = False) -> None:
        # Jupyter also calls this in the middle of a restart, without saying so. Only `cleanup` knows.
        async def stop(held: Session) -> None:
            held.stopped.set()

        if self.session:
            await _on_loop(stop(self.session))

    async def terminate(self, restart: bool = False) -> None:
        await self.kill()

    async def cleanup(self, restart: bool = False) -> None:
        self._launched = False
        if self.session and not restart:
            ending, self.session = self.session, None
            await _on_loop(ending.close())
