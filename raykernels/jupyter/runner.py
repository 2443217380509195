"""Runs a notebook on a new Ray kernel, and stays with it."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jupyter_client.channels import AsyncZMQSocketChannel
from jupyter_client.manager import AsyncKernelManager
from msgspec import Struct
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from .. import display, logs
from ..client import api
from ..client.discovery import clusters, relay
from ..client.kernel import Kernel
from ..errors import InvalidRequest, RayKernelsError
from ..model import KernelInfo
from ..units import format_resources
from ..wire.ops import ListProfiles
from . import notebooks

SAVE_EVERY = 1
STOP_WITHIN = 5
"""For how many seconds an interrupted cell is waited for."""
Echo = Callable[[str], None]


class Ran(Struct):
    kernel: KernelInfo
    start_seconds: float
    run_seconds: float
    error: str | None


class _Channel(AsyncZMQSocketChannel):
    async def get_msg(self, timeout: float | None = None) -> dict[str, Any]:  # type: ignore[override]
        """Looks again every second: nbclient sends while it waits, and a send can swallow ZMQ's wake-up."""
        while timeout is None:
            with contextlib.suppress(queue.Empty):
                return await super().get_msg(1)
        return await super().get_msg(timeout)


class _Started(AsyncKernelManager):
    """nbclient wants a manager, for a kernel that is already there."""

    has_kernel = True

    def client(self, **options: Any) -> Any:
        client = super().client(**options)
        client.shell_channel_class = _Channel
        return client

    async def is_alive(self) -> bool:  # type: ignore[override]
        return True  # a death arrives as the running cell's error, with its reason


class _Client(NotebookClient):
    """It shows each output as it comes, saves the notebook as it goes, and stops at a signal."""

    def __init__(self, notebook: Any, kernel: Kernel, output: Path | None, echo: Echo, **options: Any) -> None:
        manager = _Started()
        manager.load_connection_file(kernel.connection_file)
        super().__init__(notebook, manager, timeout=None, **options)
        self._kernel, self._output, self._echo = kernel, output, echo
        self._is_unsaved = True
        self.is_interrupted = False
        self.on_notebook_start = self._take_signals
        self.on_cell_start = self._stop_if_interrupted

    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        self._is_unsaved = True
        shown = super().process_message(msg, cell, cell_index)
        if shown and shown.output_type == "error":
            self._echo(f"{shown.ename}: {shown.evalue}\n")
        elif shown:
            self._echo(display.output_text(shown) + "\n" * (shown.output_type != "stream"))
        return shown

    def _take_signals(self, **_: object) -> None:
        """nbclient's own handlers would leave the cell running, and wait for it."""
        here, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task

        def interrupt() -> None:
            here.call_later(0 if self.is_interrupted else STOP_WITHIN, task.cancel)
            self.is_interrupted = True
            with logs.ignoring("interrupt the kernel", RayKernelsError):
                self._kernel.interrupt()

        for number in (signal.SIGINT, signal.SIGTERM):
            with contextlib.suppress(NotImplementedError):  # On Windows nbclient has set none.
                here.remove_signal_handler(number)
            signal.signal(number, lambda *_: here.call_soon_threadsafe(interrupt))

    def _stop_if_interrupted(self, **_: object) -> None:
        if self.is_interrupted:
            raise asyncio.CancelledError

    async def _keep_saving(self, output: Path) -> None:
        """Saving a large notebook gets a tenth of the time at most."""
        while True:
            began = time.monotonic()
            if self._is_unsaved:
                self._is_unsaved = False
                with logs.ignoring("save the notebook", InvalidRequest):  # The last save reports it.
                    notebooks.save(self.nb, output)
            await asyncio.sleep(max(SAVE_EVERY, 9 * (time.monotonic() - began)))

    async def run_all(self) -> None:
        saving = asyncio.ensure_future(self._keep_saving(self._output)) if self._output else None
        try:
            with contextlib.suppress(asyncio.CancelledError, DeadKernelError):  # nbclient's word for a cancellation
                await self.async_execute()
        finally:
            if saving:
                saving.cancel()
            if self.kc:
                self.kc.stop_channels()
            if self._output:
                notebooks.save(self.nb, self._output)


def start_for(path: Path, arguments: Mapping[str, Any]) -> Kernel:
    """Start a kernel for a notebook as Jupyter would: in its folder, and with its name."""
    env = {"JPY_SESSION_NAME": str(path.absolute()), **(arguments.get("env") or {})}
    return api.start(**{"workdir": path.absolute().parent, **arguments, "env": env})


def run(
    path: Path, notebook: Any, arguments: Mapping[str, Any], output: Path | None, allow_errors: bool, echo: Echo
) -> Ran:
    relay.ask(clusters.find(arguments.get("cluster")), ListProfiles())  # the cluster's start is not the kernel's
    began, error = time.perf_counter(), None
    with start_for(path, arguments) as kernel:
        started, info = time.perf_counter(), kernel.info()
        echo(
            f"Running {path} on {info.host} (node {(info.node_id or '')[:8]}, actor {info.actor_name}) with "
            f"{format_resources(info.resources)}. The kernel started in {(started - began) * 1000:.0f} ms.\n"
        )
        client = _Client(notebook, kernel, output, echo, allow_errors=allow_errors)
        try:
            asyncio.run(client.run_all())
        except CellExecutionError as failure:
            error = f"A cell of {path} failed with {failure.ename}: {failure.evalue}"
        if client.is_interrupted:
            error = f"{path} was interrupted." + (f" {output} has its outputs so far." if output else "")
    return Ran(info, started - began, time.perf_counter() - started, error)
