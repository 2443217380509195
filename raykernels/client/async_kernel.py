"""The handle to a kernel, with coroutines. The blocking `Kernel` is a thin layer over it."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import json
import os
import queue
import secrets
import sys
import warnings
import weakref
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import paths
from ..errors import InvalidRequest, KernelDied, RayKernelsError
from ..model import RAY_NAMESPACE, Checkpoint, KernelInfo, Report, check_name
from ..net.rpc import Remote
from ..sync import cp
from ..units import parse_duration, parse_size
from ..wire import ops
from ..wire.checkpoints import ListCheckpoints, SaveCheckpoint
from ..wire.session import Channel
from . import arguments, loop, opening
from .bridge.bridge import Bridge
from .discovery import clusters
from .execution import Execution, OnOutput
from .opening import Address
from .result import Result, result_of
from .terminal import say
from .waiting import Suspending, Waiter

if TYPE_CHECKING:
    from jupyter_client.asynchronous.client import AsyncKernelClient

_open: dict[AsyncKernel, int] = {}
"""With the process that opened each: a forked child's exit must not end them."""


@atexit.register
def _close_at_exit() -> None:
    ours = [kernel for kernel, pid in list(_open.items()) if pid == os.getpid()]
    reason = "its owner exited"
    concurrent.futures.wait([loop.submit(k._close(reason if k._bridge.owned else None, 1)) for k in ours], 30)


def warn_if_cluster_ends_with_us(endpoint: clusters.Endpoint) -> None:
    if endpoint.in_process:
        from ..cluster.bootstrap import driver

        if driver.owns_cluster():
            warnings.warn(
                "This kernel is detached, but its Ray cluster was started by ray.init() in this process and ends "
                "with it. For a kernel that outlives this process, use `ray start --head`, or no ray.init() at all.",
                stacklevel=5,
            )


class AsyncKernel:
    """From `raykernels.aio.start` or `get`. It pickles as a handle that does not own the kernel."""

    def __init__(self, source: Bridge | Address, waiter: Callable[[], Waiter] = Suspending) -> None:
        self._source, self._make_waiter, self._waiter = source, waiter, waiter()
        self._file: Path | None = None
        if isinstance(source, Bridge):
            _open[self] = os.getpid()

    @property
    def _bridge(self) -> Bridge:
        """A handle that was unpickled connects on its first use, and lets go when it is collected."""
        if isinstance(self._source, Address):
            self._source = bridge = opening.reopen(self._source)
            weakref.finalize(self, lambda: loop.submit(bridge.close()))
        return self._source

    async def _connected(self) -> Bridge:
        return self._source if isinstance(self._source, Bridge) else await self._waiter.call(lambda: self._bridge)

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncKernel, (self._address, self._make_waiter)

    @property
    def _address(self) -> Address:
        return self._source if isinstance(self._source, Address) else Address.of(self._source)

    @property
    def name(self) -> str:
        return self._source.name if isinstance(self._source, Address) else self._source.info.name

    @property
    def id(self) -> str:
        return self._source.id if isinstance(self._source, Address) else self._source.info.id

    async def execute(
        self,
        code: str,
        *,
        timeout: float | str | None = None,
        on_output: OnOutput | None = None,
        max_output: int | str | None = None,
    ) -> Result:
        """Run a cell. Cancelling this interrupts it. See `raykernels.Kernel.execute`."""
        if not isinstance(code, str):
            raise InvalidRequest(f"code must be text, not a {type(code).__name__}.")
        seconds = None if timeout is None else parse_duration(timeout, "timeout")
        most = None if max_output is None else int(parse_size(max_output, "max_output"))
        return await Execution(await self._connected(), self._waiter, code, on_output, most).run(seconds)

    async def push(self, /, **variables: object) -> None:
        from . import objects

        await self._waiter.call(lambda: objects.push(self._bridge, variables))

    async def pull(self, name: str) -> Any:
        from . import objects

        return await self._waiter.call(lambda: objects.pull(self._bridge, name))

    async def interrupt(self) -> None:
        (bridge := await self._connected()).check()
        loop.get().call_soon_threadsafe(bridge.interrupt)

    async def restart(self) -> None:
        await self._waiter.on_loop((await self._connected()).restart())

    async def close(self) -> None:
        await self._connected()
        await self._waiter.on_loop(self._close("it was closed"))

    async def _close(self, reason: str | None, timeout: float = 10) -> None:
        _open.pop(self, None)
        await self._bridge.close(reason, timeout=timeout)
        if self._file:
            self._file.unlink(missing_ok=True)

    async def detach(self) -> None:
        await self._waiter.on_loop((await self._connected()).detach())
        warn_if_cluster_ends_with_us(self._bridge.link.endpoint)

    async def resize(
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
        wanted = arguments.resources_of(resources, num_cpus, num_gpus, memory)
        selector = None if label_selector is None else arguments.selector_of(label_selector)
        if not wanted and selector is None:
            raise InvalidRequest("Say what to change, as in resize(num_gpus=1).")
        op = ops.ResizeKernel(self.id, wanted, selector, bool(force), parse_duration(timeout, "timeout"))
        return await self._waiter.on_loop((await self._connected()).change(op))

    async def hibernate(self, *, force: bool = False) -> Report:
        return await self._waiter.on_loop((await self._connected()).change(ops.HibernateKernel(self.id, bool(force))))

    async def checkpoint(self, name: str | None = None, *, force: bool = False) -> Checkpoint:
        name = None if name is None else check_name(name, "The checkpoint's name")
        return await self._waiter.on_loop((await self._connected()).checkpoint(SaveCheckpoint(name, bool(force))))

    async def checkpoints(self) -> list[Checkpoint]:
        bridge = await self._connected()
        return await self._waiter.on_loop(bridge.link.ask(ListCheckpoints(bridge.info.namespace, self.id)))

    async def restore(self, checkpoint: Checkpoint | str | None = None) -> Report:
        name = arguments.checkpoint_of(checkpoint)
        return await self._waiter.on_loop((await self._connected()).restore(name))

    async def fork(self, count: int = 1) -> list[AsyncKernel]:
        if not isinstance(count, int) or isinstance(count, bool) or not 1 <= count <= opening.MAX_FORKS:
            raise InvalidRequest(f"count must be a whole number from 1 to {opening.MAX_FORKS}, not {count!r}.")
        bridges = await self._waiter.on_loop(opening.fork(await self._connected(), count))
        return [AsyncKernel(bridge, self._make_waiter) for bridge in bridges]

    async def sync(self) -> None:
        await self._waiter.on_loop((await self._connected()).sync())

    async def upload(self, local: str | os.PathLike[str], remote: str | os.PathLike[str] | None = None) -> str:
        return await self._copy(cp.upload, local, remote)

    async def download(self, remote: str | os.PathLike[str], local: str | os.PathLike[str] | None = None) -> str:
        return await self._copy(cp.download, remote, local)

    async def _copy(
        self, copy: Callable[[Remote, str, str], Awaitable[cp.Summary]], source: object, target: object
    ) -> str:
        paths = arguments.path_text(source), "." if target is None else arguments.path_text(target)
        bridge = await self._connected()

        async def run() -> cp.Summary:
            await bridge.until_ready()
            return await copy(bridge.remote(Channel.FILES), *paths)

        summary = await self._waiter.on_loop(run())
        if summary.skipped:
            say(f"Links and special files were not copied: {', '.join(summary.skipped[:5])}.")
        if summary.failed:
            problems = "; ".join(f"{path} ({why})" for path, why in list(summary.failed.items())[:5])
            raise RayKernelsError(f"Could not copy {problems}. Call it again to resume.")
        return summary.target

    async def forward(self, port: int, local_port: int = 0) -> str:
        return await self._waiter.on_loop((await self._connected()).forward(port, local_port))

    async def outputs(self) -> list[Result]:
        cells = await self._waiter.on_loop((await self._connected()).link.ask(ops.KernelHistory(self.id)))
        return list(map(result_of, cells))

    async def info(self) -> KernelInfo:
        return await self._waiter.on_loop((await self._connected()).describe())

    @property
    async def actor_name(self) -> str | None:
        return (await self.info()).actor_name

    @property
    async def actor(self) -> Any | None:
        if (name := await self.actor_name) is None:
            return None
        if not clusters.ray_is_initialised():
            raise InvalidRequest(f"Call ray.init({self._bridge.link.endpoint.ray!r}) first, to get an actor's handle.")
        return await self._waiter.call(functools.partial(sys.modules["ray"].get_actor, name, namespace=RAY_NAMESPACE))

    @property
    async def connection_file(self) -> str:
        bridge = await self._connected()

        async def listen() -> Path:
            if bridge.closed:
                raise KernelDied(f"The kernel {self.name!r} was closed.")
            if self._file is None:
                wanted = {"transport": "tcp", "ip": "127.0.0.1", "key": secrets.token_hex(16)}
                connection = bridge.listen({**wanted, "signature_scheme": "hmac-sha256", "kernel_name": ""})
                self._file = paths.home() / "connections" / f"kernel-{bridge.link.client}.json"
                paths.write_private(self._file, json.dumps(connection).encode())
            return self._file

        return str(await self._waiter.on_loop(listen()))

    async def client(self) -> AsyncKernelClient:
        """A jupyter_client client, its channels started. Call its `stop_channels()` when done."""
        from jupyter_client.asynchronous.client import AsyncKernelClient

        client = AsyncKernelClient(connection_file=await self.connection_file)
        client.load_connection_file()
        client.start_channels()
        with contextlib.suppress(queue.Empty):
            await client.get_iopub_msg(timeout=10)  # the welcome: from here on, no output is missed
        return client

    async def __aenter__(self) -> AsyncKernel:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if isinstance(self._source, Bridge):
            await self._waiter.on_loop(self._close("it was closed" if self._source.owned else None))

    def __repr__(self) -> str:
        if isinstance(self._source, Address):
            return f"<Kernel {self._source.namespace}/{self.name}>"
        info = self._source.info
        return f"<Kernel {info.namespace}/{info.name}{f' on {info.host}' if info.host else ''}: {info.state}>"
