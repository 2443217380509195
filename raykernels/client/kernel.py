"""The blocking handle to a kernel. Each method runs the coroutine of that name to its end."""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..model import Checkpoint, KernelInfo, Report
from .async_kernel import AsyncKernel
from .bridge.bridge import Bridge
from .result import Result
from .waiting import finish

if TYPE_CHECKING:
    from jupyter_client.blocking.client import BlockingKernelClient


class Kernel:
    """From `raykernels.start` or `raykernels.get`. Its methods block, and may be called from any thread.

    It pickles as a handle that does not own the kernel, so a Ray task or actor can be given it.
    """

    def __init__(self, core: AsyncKernel) -> None:
        self._core = core

    @property
    def _bridge(self) -> Bridge:
        return self._core._bridge

    @property
    def name(self) -> str:
        return self._core.name

    @property
    def id(self) -> str:
        return self._core.id

    def execute(
        self,
        code: str,
        *,
        timeout: float | str | None = None,
        on_output: Callable[[dict[str, Any]], object] | None = None,
        max_output: int | str | None = None,
    ) -> Result:
        """Run a cell. `on_output` gets each nbformat output as it comes. An exception in the cell is a result.

        Of output beyond `max_output` characters, the result keeps the beginning and the end.
        """
        return finish(self._core.execute(code, timeout=timeout, on_output=on_output, max_output=max_output))

    def push(self, /, **variables: object) -> None:
        finish(self._core.push(**variables))

    def pull(self, name: str) -> Any:
        return finish(self._core.pull(name))

    def interrupt(self) -> None:
        finish(self._core.interrupt())

    def restart(self) -> None:
        """A new process with the same name, resources and ports. It is empty, also if the kernel had died."""
        finish(self._core.restart())

    def close(self) -> None:
        """End the kernel, whoever started it."""
        finish(self._core.close())

    def detach(self) -> None:
        """Let the kernel outlive this process, and any `with` block that it is in."""
        finish(self._core.detach())

    def resize(
        self,
        resources: Mapping[str, float | str] | None = None,
        *,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: int | str | None = None,
        label_selector: Mapping[str, str] | None = None,
        force: bool = False,
        timeout: float | str = 600,
    ) -> Report:
        """Change the resources that are named, and keep the others. Zero gives one up."""
        size: dict[str, Any] = {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
        return finish(self._core.resize(resources, **size, label_selector=label_selector, force=force, timeout=timeout))

    def hibernate(self, *, force: bool = False) -> Report:
        """Save the variables and free everything. The next cell wakes the kernel."""
        return finish(self._core.hibernate(force=force))

    def checkpoint(self, name: str | None = None, *, force: bool = False) -> Checkpoint:
        """Save the kernel's state, once its running cell has ended. One with a `name` outlives the kernel."""
        return finish(self._core.checkpoint(name, force=force))

    def checkpoints(self) -> list[Checkpoint]:
        """The kernel's checkpoints that are kept, newest first."""
        return finish(self._core.checkpoints())

    def restore(self, checkpoint: Checkpoint | str | None = None) -> Report:
        """Go back to a checkpoint, by default the newest. This also revives a kernel that has died."""
        return finish(self._core.restore(checkpoint))

    def fork(self, count: int = 1) -> list[Kernel]:
        """Start independent kernels, each with this one's state, request and files. All of them start, or none."""
        return list(map(Kernel, finish(self._core.fork(count))))

    def sync(self) -> None:
        """Return once both sides of the mirror agree."""
        finish(self._core.sync())

    def upload(self, local: str | os.PathLike[str], remote: str | os.PathLike[str] | None = None) -> str:
        """Copy a file or a folder to the kernel, by default into its working directory. Returns the copy's path."""
        return finish(self._core.upload(local, remote))

    def download(self, remote: str | os.PathLike[str], local: str | os.PathLike[str] | None = None) -> str:
        """Copy a file or a folder from the kernel, by default into the current folder. Returns the copy's path."""
        return finish(self._core.download(remote, local))

    def forward(self, port: int, local_port: int = 0) -> str:
        """A `host:port` on this machine that leads to a server which the kernel has started."""
        return finish(self._core.forward(port, local_port))

    def outputs(self) -> list[Result]:
        """Recent cells and what they printed, oldest first, whoever ran them."""
        return finish(self._core.outputs())

    def info(self) -> KernelInfo:
        return finish(self._core.info())

    @property
    def actor_name(self) -> str | None:
        return finish(self._core.actor_name)

    @property
    def actor(self) -> Any | None:
        """Ray's handle to the kernel's actor. This process must have joined that cluster with `ray.init()`."""
        return finish(self._core.actor)

    @property
    def connection_file(self) -> str:
        return finish(self._core.connection_file)

    def client(self) -> BlockingKernelClient:
        """A jupyter_client client, its channels started. Call its `stop_channels()` when done."""
        from jupyter_client.blocking.client import BlockingKernelClient

        client = BlockingKernelClient(connection_file=self.connection_file)
        client.load_connection_file()
        client.start_channels()
        with contextlib.suppress(queue.Empty):
            client.get_iopub_msg(timeout=10)  # the welcome: from here on, no output is missed
        return client

    def __enter__(self) -> Kernel:
        return self

    def __exit__(self, *exception: object) -> None:
        """Ends a kernel that we own. Of one that is detached or somebody else's, it only lets go."""
        finish(self._core.__aexit__())

    def __repr__(self) -> str:
        return repr(self._core)

    def _repr_html_(self) -> str:
        return self.info()._repr_html_()
