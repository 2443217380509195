"""The node, as one kernel uses it: its scratch folder, its variables, its sandbox, and the template that forks it."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ...checkpoints import retention
from ...checkpoints.local import LocalCopy
from ...errors import InvalidRequest, KernelDied
from ...model import Devices
from ...net.retry import Backoff
from ...net.rpc import Dispatcher, Remote
from ...net.tasks import TaskGroup
from ...policy.admission import variables_at_launch
from ...wire.ops import Launch
from ...wire.service import Assignment, TemplateFor
from .. import environment
from ..linux.usage import Meter
from ..protocol import CHECKPOINTS_VARIABLE, FIRST_CHECKPOINT_VARIABLE, Claim
from .confinement import Confinement, RayNode
from .files import KernelFiles
from .packages import EXPIRE_AFTER, Packages, expire_unused
from .ports import PortService
from .process import OnMessage, PrewarmedSlot, Process, TemplateGone

_FOR_RAY_INIT = environment.matching(
    os.environ,
    [
        "RAY_AUTH_*",
        "RAY_USE_TLS",
        "RAY_TLS_*",
        "RAY_TMPDIR",
        "RAY_ENABLE_*",
        "RAY_USAGE_STATS_ENABLED",
        "RAYKERNELS_HOME",
    ],
)


class Host:
    """All that a supervisor needs from the operating system. The tests run supervisors on a simulated one."""

    def __init__(
        self, assignment: Callable[[], Assignment], template: str, slot: PrewarmedSlot, ray: RayNode, controller: Remote
    ) -> None:
        self._assignment, self._template, self._slot = assignment, template, slot
        self._ray, self._controller = ray, controller
        self._tasks = TaskGroup()
        try:
            self.confinement = Confinement(assignment, ray, self._tasks)
        except OSError as error:
            raise InvalidRequest(
                f"The node cannot use {error.filename}: {error.strerror}. Check scratch_dir."
            ) from None
        self.accelerators = ray.accelerators
        self.scratch = self.confinement.scratch
        self.files = KernelFiles(self.scratch, assignment().info.node_id, may_share=not self.confinement.sandboxed)
        self.packages = Packages(assignment, self.scratch)
        self.checkpoints = LocalCopy(self.scratch, assignment().info.id, assignment().info.node_id or "")
        self._first_checkpoint_at = time.time() + retention.first_delay(assignment().new_neighbours)
        self._process: Process | None = None
        self._ports = PortService(self._owner_of_ports, lambda: self._process.ready.dialer if self._process else "")
        self.services = [self.files.service, self._ports]
        """These answer a client's calls for files and for forwarded ports."""
        self.meter: Meter | None = None

    def _owner_of_ports(self) -> int | None:
        """The nanny adopts servers that were put in the background, but is outside a sandbox's own network."""
        if self._process is None or self._process.exited.done():
            return None
        ready = self._process.ready
        return ready.pid if ready.dialer else ready.nanny

    @property
    def fixes_gpus(self) -> bool:
        """Whether the kernel keeps the GPUs that it started with, as a sandbox does, whether it uses them or not."""
        return self.confinement.sandboxed

    def grant_variables(self, launch: Launch, devices: Devices) -> dict[str, str]:
        """The environment variables that tell a kernel how many CPUs and which accelerators it has."""
        request = self._assignment().request
        threads = environment.thread_variables(request.resources.get("CPU", 0))
        theirs = {**request.runtime_env.get("env_vars", {}), **launch.env}
        variables = {name: count for name, count in threads.items() if name not in theirs}
        return self.confinement.grant(variables, devices)

    def _claim(self, launch: Launch, devices: Devices) -> Claim:
        request = self._assignment().request
        runtime_env = request.runtime_env
        ours = {
            **self.grant_variables(launch, devices),
            **_FOR_RAY_INIT,
            "RAY_ADDRESS": self._ray.address,
            "RAYKERNELS_NAMESPACE": request.namespace,
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would skip the hook
            "RAY_RUNTIME_ENV_HOOK": "raykernels.node.inkernel.ray_hook.hook",
            "RAYKERNELS_SCRATCH": str(self.scratch),
            **({"RAYKERNELS_WORKDIR": launch.cwd} if launch.cwd else {}),
            **({"RAYKERNELS_RUNTIME_ENV": msgspec.json.encode(runtime_env).decode()} if runtime_env else {}),
            **({"RAYKERNELS_SERVICE_ENV": json.dumps(self._ray.service_env)} if self._ray.service_env else {}),
        }
        if retention.is_automatic(request, self._assignment().config):
            ours[CHECKPOINTS_VARIABLE] = str(self.checkpoints.path)
            ours[FIRST_CHECKPOINT_VARIABLE] = str(self._first_checkpoint_at)
        plain = {name: os.path.expandvars(value) for name, value in variables_at_launch(request).items()}
        reserved = {"CUDA_VISIBLE_DEVICES", *self.confinement.device_variables(devices)}
        theirs = {name: value for name, value in {**plain, **launch.env}.items() if name not in reserved}
        claim = Claim(
            str(self.scratch),
            launch.cwd or "",
            ours,
            theirs,
            request.kernel_name,
            launch.moved,
            kernel_id=self._assignment().info.id,
            connection_name=launch.connection_name,
            arguments=launch.arguments,
        )
        return self.confinement.restrict(claim)

    @property
    def _prewarmed_from(self) -> str | None:
        return None if self.confinement.sandboxed or self._assignment().request.kernel_name else self._template

    def prewarm(self) -> None:
        """Connect to a prewarmed kernel for the next `start`, while something else is waited for."""
        self._slot.fill(self._prewarmed_from)

    async def start(
        self, launch: Launch, devices: Devices, on_message: OnMessage, inside: Dispatcher, saving: Callable[[], bool]
    ) -> Process:
        """Start a kernel process. `inside` answers its calls, and `saving` says when it may use extra memory."""

        async def attempt(with_packages: Callable[[Claim], Claim]) -> Process:
            if backoff.failures:
                info = self._assignment().info
                self._template = await self._controller.call(TemplateFor(info.id, info.node_id or ""))
            claim, spec = self._claim(launch, devices), self.confinement.sandbox_spec(devices)
            process = self._slot.take(self._prewarmed_from) or Process(self._template)
            await process.start(
                with_packages(claim),
                spec,
                on_message,
                inside,
                lambda: self.confinement.limits(saving=saving()),
                self.packages.on_progress,
                self._assignment().request.timeout,
            )
            return process

        backoff = Backoff("fork a kernel", 0, tries=2)
        try:
            process = self._process = await backoff.retry(lambda: self.packages.start(launch, attempt), TemplateGone)
        except TemplateGone:
            raise KernelDied("The kernel did not start: its template keeps crashing.") from None
        if warning := self.confinement.warning(devices):
            self.packages.notice(warning)
        self.meter = Meter(process.ready.nanny)
        self.files.note_process(process.ready, self.confinement.served(Path(process.ready.cwd)))
        self._tasks.spawn(expire_unused(self._assignment().config))
        self._tasks.spawn(self._expire_checkpoints())
        return process

    async def _expire_checkpoints(self) -> None:
        """Remove the checkpoints that other kernels left on this node, once this one has had its first cells."""
        await asyncio.sleep(EXPIRE_AFTER)
        await asyncio.to_thread(self.checkpoints.remove_abandoned, self._assignment().config.checkpoints.keep_dead)

    def stop(self) -> None:
        """Free what only a running kernel needs. Its files can still be fetched."""
        self._slot.empty()
        self._ports.close()
        self._tasks.cancel()

    def close(self) -> None:
        self.files.service.close()
