"""What one kernel may reach and use, from its request, its profile and the config."""

from __future__ import annotations

import asyncio
import functools
import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from msgspec.structs import replace

from ... import logs, paths
from ...checkpoints import local, retention
from ...checkpoints.stores import S3
from ...errors import InvalidRequest, IsolationUnavailable
from ...model import ISOLATED, Devices
from ...net.tasks import TaskGroup
from ...policy.admission import profile_of
from ...policy.cpu_account import CpuAccount
from ...units import format_size
from ...wire.service import Assignment
from .. import environment
from ..linux import cgroups
from ..protocol import GRANT_VARIABLE, PRIVATE_RAY_HOOK, Claim, Limits, Ready, SandboxSpec
from ..sandbox import device_files, disk

MIN_MARGIN = 128 * 2**20
_SECRET_FILES = ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_SERVER_KEY")
_S3_KEY_FILES = ("AWS_*_FILE",)
_RAY_FILES = ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_*")
_FOR_A_PRIVATE_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would skip the hook
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # without a network of its own, it listens only on loopback
}


@functools.cache
def _raylet() -> dict[str, str]:
    """The flags that this node's raylet was started with."""
    try:
        arguments = psutil.Process(int(os.environ["RAY_RAYLET_PID"])).cmdline()
    except (KeyError, psutil.Error):
        return {}
    return {name[2:]: value for name, _, value in (argument.partition("=") for argument in arguments)}


class RayNode(NamedTuple):
    """What the actor, which imports Ray, knows of the cluster and of this node."""

    address: str
    usable_cpus: Callable[[], float]
    service_env: dict[str, Any] = {}
    """The service's own runtime_env, which may be what brings raykernels to the nodes."""
    accelerators: frozenset[str] = frozenset()
    """The names of the resources that Ray takes for accelerators."""
    accelerator_variables: Callable[[str, Sequence[str]], dict[str, str]] = lambda kind, ids: {}
    ip: str = "127.0.0.1"


class Confinement:
    def __init__(self, assignment: Callable[[], Assignment], ray: RayNode, tasks: TaskGroup) -> None:
        self._assignment, self._ray, self._tasks = assignment, ray, tasks
        request, config = assignment().request, assignment().config
        self.sandboxed = request.isolation in ("sandbox", "node")
        self.whole_node = request.isolation == "node"
        # Read once: a change of the config does not loosen a kernel that restarts.
        self._profile = profile_of(request, config) if self.sandboxed else None
        self._without_sandbox = self.whole_node and not config.sandbox.on_single_use_nodes
        self.has_ray = self._profile is None or self._profile.holds_token
        self.has_private_ray = self._profile is not None and self._profile.ray == "private"
        self.private_token = secrets.token_hex(32)
        self._account = CpuAccount()
        self.scratch = environment.scratch_for(config, request.namespace, sandboxed=not self.has_ray)
        self._shm = 0
        self._measuring: asyncio.Task[None] | None = None
        self._measure_at = 0.0
        self._least_stored: int | None = None
        self._too_full: str | None = None

    @property
    def memory_limit(self) -> int:
        """The kernel's limit in bytes, or zero if it has none."""
        default = self._assignment().config.sandbox.memory if self.sandboxed and not self.whole_node else 0
        return int(self._assignment().request.resources.get("memory", default))

    @property
    def cpus(self) -> float:
        return self._ray.usable_cpus() if self.whole_node else self._assignment().request.resources.get("CPU", 0)

    def charge(self, cores: float) -> None:
        """Note how many cores the kernel has used since the last call."""
        if self.sandboxed and not self.whole_node:
            self._account.charge(cores, self.cpus, time.monotonic())

    def limits(self, *, saving: bool) -> Limits:
        limit = self.memory_limit
        # A save takes memory of its own, and the poll should come first otherwise.
        margin = max(MIN_MARGIN, limit // 10) + (3 * limit if saving else 0)
        # A cgroup charges the kernel for the pages of the object store that it is the first to touch.
        margin += int(_raylet().get("object_store_memory", 0)) if self.has_ray and limit else 0
        processes = self._assignment().config.sandbox.processes if self.sandboxed and not self.whole_node else 0
        if not (limit or processes):
            return Limits()
        return Limits(limit, margin + self._shm, self.has_ray, processes, self.cpus, self._account.is_overdrawn)

    def _device_files(self, devices: Devices) -> tuple[str, ...]:
        if self.whole_node:
            return device_files.of_all_accelerators()
        known = device_files.gpus() if "GPU" in devices else {}
        return tuple(dict.fromkeys(known[gpu] for gpu in devices.get("GPU", ()) if gpu in known))

    def device_variables(self, devices: Devices) -> dict[str, str]:
        """The variables that show a kernel its own accelerators, and hide the node's others."""
        if self.sandboxed and (files := self._device_files(devices)):  # a driver numbers those that it can open
            devices = {**devices, "GPU": [str(number) for number in range(len(files))]}
        of_node = _raylet().get("static_resource_list", "").split(",")
        variables: dict[str, str] = {}
        for kind in self._ray.accelerators & {"GPU", *of_node, *devices}:
            variables |= self._ray.accelerator_variables(kind, tuple(devices.get(kind, ())))
        return variables

    def grant(self, variables: dict[str, str], devices: Devices) -> dict[str, str]:
        """The variables that tell a kernel its grant, as it is seen from inside. `variables` are those for its CPUs."""
        for_ray = {GRANT_VARIABLE: json.dumps(self._grant_of_ray())} if self.has_private_ray else {}
        if self.whole_node:
            threads = environment.thread_variables(self.cpus)
            return {name: count for name, count in threads.items() if name in variables} | for_ray
        return variables | self.device_variables(devices) | for_ray

    def _grant_of_ray(self) -> dict[str, float]:
        """On a node of its own, the kernel's Ray counts the GPUs by itself."""
        resources = {name: amount for name, amount in self._assignment().request.resources.items() if name != ISOLATED}
        shared = {} if self.whole_node else {"GPU": 0, "processes": self._assignment().config.sandbox.processes}
        return {**shared, **resources, "CPU": self.cpus, "memory": self.memory_limit or cgroups.limit()}

    def warning(self, devices: Devices) -> str | None:
        """What the user must be told at each start, if the kernel's sandbox is not as they would expect."""
        if self._without_sandbox:
            return "This kernel has its node to itself, and no sandbox within it, as the cluster's config says."
        if self.sandboxed and not self.whole_node and (kinds := device_files.unknown(devices)):
            return f"This kernel cannot use its {' or '.join(kinds)}. {device_files.ADVICE}"
        return None

    def restrict(self, claim: Claim) -> Claim:
        if not self.sandboxed:
            return claim
        cwd = claim.cwd and os.path.normpath(claim.cwd)
        if cwd and not Path(cwd).is_relative_to(self.scratch):
            raise InvalidRequest(f"A sandboxed kernel cannot start in {claim.cwd!r}. Name a folder in its scratch.")
        ours = {name: value for name, value in claim.ours.items() if name != "RAYKERNELS_HOME"}
        if not self.has_ray:
            ours = {name: value for name, value in ours.items() if not name.startswith("RAY_")}
            ours.pop("RAYKERNELS_RUNTIME_ENV", None)
            ours.pop("RAYKERNELS_SERVICE_ENV", None)
            ours["RAY_RUNTIME_ENV_HOOK"] = "raykernels.node.inkernel.no_ray.hook"
            if self.has_private_ray:
                ours["RAY_RUNTIME_ENV_HOOK"] = PRIVATE_RAY_HOOK
                ours |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.private_token, **_FOR_A_PRIVATE_RAY}
        elif "RAY_AUTH_TOKEN_PATH" not in ours and (token := Path.home() / ".ray/auth_token").exists():
            ours.setdefault("RAY_AUTH_TOKEN", token.read_text().strip())  # its HOME is another
        return replace(claim, cwd=cwd, ours=ours)

    def served(self, cwd: Path) -> Path:
        """The folder that file calls start from. A runtime_env's working_dir is shared with other namespaces."""
        return self.scratch if self.sandboxed and not cwd.is_relative_to(self.scratch) else cwd

    def sandbox_spec(self, devices: Devices) -> SandboxSpec | None:
        if (profile := self._profile) is None:
            return None
        config, namespace = self._assignment().config, self._assignment().request.namespace
        settings, session = config.sandbox, _raylet().get("temp_dir", "/tmp/ray")
        if self._without_sandbox:
            if (profile.network or settings.network) == "none":
                raise IsolationUnavailable('network = "none" needs a sandbox. Turn sandbox.on_single_use_nodes on.')
            return None
        readable: list[str] = []
        writable: list[str] = []
        for mount in (*settings.mounts, *profile.mounts):
            path, _, mode = mount.partition(":")
            (writable if mode == "rw" else readable).append(os.path.normpath(path.replace("{namespace}", namespace)))
        try:
            inodes = tuple(os.stat(path).st_ino for path in (str(self.scratch), *readable, *writable))
        except OSError as error:
            raise IsolationUnavailable(
                f"The sandbox cannot mount {error.filename} on {self._assignment().info.host}: {error.strerror}. "
                "Make it there, or change `mounts` in the cluster's config."
            ) from None
        hidden = [paths.home(), environment.scratch_root(config), config.state_dir, "/run/secrets", "/var/run/secrets"]
        if (store := config.checkpoints.store or "").startswith(S3):
            hidden += ["~/.aws", *environment.matching(os.environ, _S3_KEY_FILES).values()]
        else:
            hidden.append(store)
        if profile.holds_token:
            writable.append(session)
            readable += environment.matching(os.environ, _RAY_FILES).values()
        else:
            hidden += [session, "~/.ray", *environment.matching(os.environ, _SECRET_FILES).values()]
        self._shm = (self.memory_limit or cgroups.limit()) // 2
        return SandboxSpec(
            str(self.scratch),
            settings.method,
            profile.network or settings.network,
            settings.block,
            tuple(readable),
            tuple(writable),
            tuple(os.path.realpath(os.path.expanduser(path)) for path in hidden if path),
            self._device_files(devices),
            profile.holds_token,
            self._shm,
            0 if self.whole_node else settings.processes,
            int(settings.scratch),
            inodes,
            self.whole_node,
        )

    def excess(self, ready: Ready, pids: list[int]) -> str | None:
        """Why a sandboxed kernel must end, if it has too many processes or has stored too much."""
        if not self.sandboxed:
            return None
        if time.monotonic() > self._measure_at and (self._measuring is None or self._measuring.done()):
            self._measuring = self._tasks.spawn(self._measure_disk(ready.home))
        threads, most = 0, self._assignment().config.sandbox.processes
        for pid in [] if self.whole_node else pids:
            with logs.ignoring("count a process's threads", OSError, level=logging.DEBUG):
                threads += os.stat(f"/proc/{pid}/task").st_nlink - 2
        if threads > most + 8:  # the few that hold its sandbox are not its own
            return f"it ran {threads} processes and threads, and its limit is {most}"
        return self._too_full

    async def _measure_disk(self, home: str) -> None:
        began, most = time.monotonic(), self._assignment().config.sandbox.scratch
        quota = retention.quota(self._assignment().request, self._assignment().config)

        def measure() -> int:
            """Checkpoints have their own quota. The larger of two readings counts, since they change meanwhile."""
            before = disk.used(self.scratch / local.FOLDER)
            total = disk.used(self.scratch, Path(home))
            return total - min(max(before, disk.used(self.scratch / local.FOLDER)), quota)

        stored = await asyncio.to_thread(measure)
        self._measure_at = time.monotonic() + max(1, 20 * (time.monotonic() - began))
        # One that finds its scratch too full may run, for how else would it delete anything.
        self._least_stored = min(stored, self._least_stored or stored)
        if stored > max(most, self._least_stored + 2**20):
            self._too_full = (
                f"its scratch and temporary files grew to {format_size(stored)}, and their limit is "
                f"{format_size(most)}. Start it again and delete some"
            )
