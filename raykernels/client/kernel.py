"""The handle to a kernel."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import json
import os
import queue
import secrets
import sys
import threading
import time
import warnings
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import paths
from ..errors import ExecutionTimeout, InvalidRequest, KernelDied, RayKernelsError
from ..model import RAY_NAMESPACE, Checkpoint, KernelInfo, Report, State, check_name
from ..net.rpc import Remote
from ..sync import cp
from ..units import format_duration, format_size, parse_duration
from ..wire import jupyter, ops
from ..wire.checkpoints import ListCheckpoints, SaveCheckpoint
from ..wire.history import Outputs
from ..wire.session import Channel
from . import arguments, loop
from .bridge.bridge import Bridge
from .bridge.traffic import Conversation
from .discovery import clusters
from .result import Result, error_of
from .terminal import say

if TYPE_CHECKING:
    from jupyter_client.blocking.client import BlockingKernelClient

STOP_WITHIN = 3
"""How long an interrupted cell is given to end, before the timeout is raised regardless."""

_open: dict[Kernel, int] = {}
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
                stacklevel=3,
            )


class Kernel:
    """From `raykernels.start` or `raykernels.get`. Its methods block, and may be called from any thread."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._turn = threading.RLock()
        self._file: Path | None = None
        _open[self] = os.getpid()

    @property
    def name(self) -> str:
        return self._bridge.info.name

    @property
    def id(self) -> str:
        return self._bridge.info.id

    def execute(
        self,
        code: str,
        *,
        timeout: float | str | None = None,
        on_output: Callable[[dict[str, Any]], object] | None = None,
    ) -> Result:
        """Run a cell. `on_output` gets each nbformat output as it comes. An exception in the cell is a result."""
        if not isinstance(code, str):
            raise InvalidRequest(f"code must be text, not a {type(code).__name__}.")
        seconds = None if timeout is None else parse_duration(timeout, "timeout")
        deadline = None if seconds is None else time.monotonic() + seconds
        # One cell at a time, so that a timeout can interrupt only its own.
        if not self._turn.acquire(timeout=-1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)):
            raise ExecutionTimeout(
                f"Another thread's cell ran for all of {format_duration(seconds or 0)}; this one was not sent."
            )
        try:
            content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
            with self._bridge.send(Channel.SHELL, "execute_request", content) as conversation:
                run = _Run(conversation, on_output)
                try:
                    if run.follow(deadline):
                        return run.result(code)
                except KeyboardInterrupt:
                    self._abandon(run)
                    raise
                except KernelDied as error:
                    died = KernelDied(str(error))  # The bridge raises its own error again for every later call.
                    died.result = run.so_far(code, died)
                    raise died from None
                stopped = self._abandon(run)
        finally:
            self._turn.release()
        outcome = "was interrupted" if stopped else "has been asked to stop; restart() the kernel if it does not"
        timed_out = ExecutionTimeout(f"The cell did not end within {format_duration(seconds or 0)}, and {outcome}.")
        timed_out.result = run.so_far(code, timed_out)
        raise timed_out

    def _abandon(self, run: _Run) -> bool:
        """Interrupt our cell, but never another client's that it is queued behind. Returns whether it has ended."""

        def on_message(message: dict[str, Any]) -> None:
            if message["parent_header"].get("msg_id") == run.conversation.msg_id and message["msg_type"] != "status":
                if on_message in self._bridge.traffic.subscribers and message["msg_type"] == "execute_input":
                    self._bridge.interrupt()
                unsubscribe()

        unsubscribe = self._bridge.subscribe(on_message)
        if run.follow(time.monotonic()):
            unsubscribe()
            return True
        if run.started or self.info().state != State.busy:
            if run.started:
                unsubscribe()
            self.interrupt()
        elif not run.started:
            return run.follow(time.monotonic() + 0.2)
        return run.follow(time.monotonic() + STOP_WITHIN)

    def push(self, /, **variables: object) -> None:
        from . import objects

        objects.push(self._bridge, variables)

    def pull(self, name: str) -> Any:
        from . import objects

        return objects.pull(self._bridge, name)

    def interrupt(self) -> None:
        self._bridge.check()
        loop.get().call_soon_threadsafe(self._bridge.interrupt)

    def restart(self) -> None:
        """A new process with the same name, resources and ports. It is empty, also if the kernel had died."""
        loop.run(self._bridge.restart())

    def close(self) -> None:
        """End the kernel, whoever started it."""
        loop.run(self._close("it was closed"))

    async def _close(self, reason: str | None, timeout: float = 10) -> None:
        _open.pop(self, None)
        await self._bridge.close(reason, timeout=timeout)
        if self._file:
            self._file.unlink(missing_ok=True)

    def detach(self) -> None:
        """Let the kernel outlive this process, and any `with` block that it is in."""
        loop.run(self._bridge.detach())
        warn_if_cluster_ends_with_us(self._bridge.link.endpoint)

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
        wanted = arguments.resources_of(resources, num_cpus, num_gpus, memory)
        selector = None if label_selector is None else arguments.selector_of(label_selector)
        if not wanted and selector is None:
            raise InvalidRequest("Say what to change, as in resize(num_gpus=1).")
        op = ops.ResizeKernel(self.id, wanted, selector, bool(force), parse_duration(timeout, "timeout"))
        return loop.run(self._bridge.change(op))

    def hibernate(self, *, force: bool = False) -> Report:
        """Save the variables and free everything. The next cell wakes the kernel."""
        return loop.run(self._bridge.change(ops.HibernateKernel(self.id, bool(force))))

    def checkpoint(self, name: str | None = None, *, force: bool = False) -> Checkpoint:
        """Save the kernel's state, once its running cell has ended. One with a `name` outlives the kernel."""
        name = None if name is None else check_name(name, "The checkpoint's name")
        return loop.run(self._bridge.checkpoint(SaveCheckpoint(name, bool(force))))

    def checkpoints(self) -> list[Checkpoint]:
        """The kernel's checkpoints that are kept, newest first."""
        return loop.run(self._bridge.link.ask(ListCheckpoints(self._bridge.info.namespace, self.id)))

    def restore(self, checkpoint: Checkpoint | str | None = None) -> Report:
        """Go back to a checkpoint, by default the newest. This also revives a kernel that has died."""
        return loop.run(self._bridge.restore(arguments.checkpoint_of(checkpoint)))

    def sync(self) -> None:
        """Return once both sides of the mirror agree."""
        loop.run(self._bridge.sync())

    def upload(self, local: str | os.PathLike[str], remote: str | os.PathLike[str] | None = None) -> str:
        """Copy a file or a folder to the kernel, by default into its working directory. Returns the copy's path."""
        return self._copy(cp.upload, local, remote)

    def download(self, remote: str | os.PathLike[str], local: str | os.PathLike[str] | None = None) -> str:
        """Copy a file or a folder from the kernel, by default into the current folder. Returns the copy's path."""
        return self._copy(cp.download, remote, local)

    def _copy(self, copy: Callable[[Remote, str, str], Awaitable[cp.Summary]], source: object, target: object) -> str:
        paths = arguments.path_text(source), "." if target is None else arguments.path_text(target)

        async def run() -> cp.Summary:
            await self._bridge.until_ready()
            return await copy(self._bridge.remote(Channel.FILES), *paths)

        summary = loop.run(run())
        if summary.skipped:
            say(f"Links and special files were not copied: {', '.join(summary.skipped[:5])}.")
        if summary.failed:
            problems = "; ".join(f"{path} ({why})" for path, why in list(summary.failed.items())[:5])
            raise RayKernelsError(f"Could not copy {problems}. Call it again to resume.")
        return summary.target

    def forward(self, port: int, local_port: int = 0) -> str:
        """A `host:port` on this machine that leads to a server which the kernel has started."""
        return loop.run(self._bridge.forward(port, local_port))

    def outputs(self) -> list[Result]:
        """Recent cells and what they printed, oldest first, whoever ran them."""
        return list(map(result_of, loop.run(self._bridge.link.ask(ops.KernelHistory(self.id)))))

    def info(self) -> KernelInfo:
        return loop.run(self._bridge.describe())

    @property
    def actor_name(self) -> str | None:
        return self.info().actor_name

    @property
    def actor(self) -> Any | None:
        """Ray's handle to the kernel's actor. This process must have joined that cluster with `ray.init()`."""
        if (name := self.actor_name) is None:
            return None
        if not clusters.ray_is_initialised():
            raise InvalidRequest(f"Call ray.init({self._bridge.link.endpoint.ray!r}) first, to get an actor's handle.")
        return sys.modules["ray"].get_actor(name, namespace=RAY_NAMESPACE)

    @property
    def connection_file(self) -> str:
        async def listen() -> Path:
            if self._bridge.closed:
                raise KernelDied(f"The kernel {self.name!r} was closed.")
            if self._file is None:
                wanted = {"transport": "tcp", "ip": "127.0.0.1", "key": secrets.token_hex(16)}
                connection = self._bridge.listen({**wanted, "signature_scheme": "hmac-sha256", "kernel_name": ""})
                self._file = paths.home() / "connections" / f"kernel-{self._bridge.link.client}.json"
                paths.write_private(self._file, json.dumps(connection).encode())
            return self._file

        return str(loop.run(listen()))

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
        loop.run(self._close("it was closed" if self._bridge.owned else None))

    def __repr__(self) -> str:
        info = self._bridge.info
        return f"<Kernel {info.namespace}/{info.name}{f' on {info.host}' if info.host else ''}: {info.state}>"

    def _repr_html_(self) -> str:
        return self.info()._repr_html_()


def result_of(cell: ops.Cell) -> Result:
    errors = [error_of(output) for output in cell.outputs if output["output_type"] == "error"]
    text = f"[raykernels] {format_size(cell.cut)} of this cell's output was not kept.\n"
    cut = [{"output_type": "stream", "name": "stderr", "text": text}] if cell.cut else []
    return Result(cell.code, cut + cell.outputs, errors[-1] if errors else None, cell.execution_count, cell.running)


class _Run:
    """One cell, as its messages come in."""

    def __init__(self, conversation: Conversation, on_output: Callable[[dict[str, Any]], object] | None) -> None:
        self.conversation, self._on_output = conversation, on_output
        self._outputs = Outputs()
        self._reply: dict[str, Any] | None = None
        self.started = self._idle = False

    def follow(self, deadline: float | None) -> bool:
        """Read the cell's messages until it ends or the deadline passes, and return whether it has ended."""
        while self._reply is None or not self._idle:
            try:
                message = self.conversation.next(None if deadline is None else deadline - time.monotonic())
            except TimeoutError:
                return False
            msg_type, content = message["msg_type"], message["content"]
            if msg_type == "execute_reply":
                self._reply = content
            elif msg_type == "status":
                self._idle = content.get("execution_state") == "idle"
            elif msg_type == "execute_input":
                self.started = True
            elif jupyter.is_notice(message) and not self.started:
                print(content["text"], end="", file=sys.stderr)
            elif (output := self._outputs.add(msg_type, content)) and self._on_output:
                self._on_output(output)
            if deadline is not None and self.started and self._reply is None and time.monotonic() > deadline:
                return False  # a flood never leaves the inbox empty
        return True

    def so_far(self, code: str, cause: Exception) -> Result:
        """The result of a cell that `cause` has cut short."""
        error = error_of({"ename": type(cause).__name__, "evalue": str(cause), "traceback": []})
        return Result(code, self._outputs.result(), error, None)

    def result(self, code: str) -> Result:
        assert self._reply is not None
        error = None if self._reply.get("status") == "ok" else error_of(self._reply)
        return Result(code, self._outputs.result(), error, self._reply.get("execution_count"))
