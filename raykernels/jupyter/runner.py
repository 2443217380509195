"""Runs a notebook on a new Ray kernel."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.channels import AsyncZMQSocketChannel
from jupyter_client.manager import AsyncKernelManager
from msgspec import Struct
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from .. import display
from ..client import api
from ..client.discovery import clusters, relay
from ..errors import InvalidRequest
from ..model import KernelInfo
from ..units import format_resources
from ..wire.ops import ListProfiles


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


def _read(path: Path) -> Any:
    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InvalidRequest(f"{path} is not a notebook: {str(error)[:200]}") from None


def run(
    path: Path,
    arguments: Mapping[str, Any],
    output: Path | None,
    allow_errors: bool,
    echo: Callable[[str], None] | None,
) -> Ran:
    notebook, say = _read(path), echo or (lambda text: None)
    if output and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise InvalidRequest(f"Cannot write {output}. Name a file in a folder that exists.")

    def show(cell: Any, **_: object) -> None:
        for shown in cell.outputs:
            failed = shown.output_type == "error"
            say(f"{shown.ename}: {shown.evalue}" if failed else display.output_text(shown).rstrip())

    relay.ask(clusters.find(arguments.get("cluster")), ListProfiles())  # the cluster's start is not the kernel's
    began, error = time.perf_counter(), None
    env = {"JPY_SESSION_NAME": str(path.absolute()), **(arguments.get("env") or {})}  # as Jupyter sets it
    with api.start(**{"workdir": path.absolute().parent, **arguments, "env": env}) as kernel:
        started, info = time.perf_counter(), kernel.info()
        say(
            f"Running {path} on {info.host} (node {(info.node_id or '')[:8]}, actor {info.actor_name}) with "
            f"{format_resources(info.resources)}. The kernel started in {(started - began) * 1000:.0f} ms."
        )
        manager = _Started()
        manager.load_connection_file(kernel.connection_file)
        client = NotebookClient(notebook, manager, allow_errors=allow_errors, timeout=None, on_cell_executed=show)
        try:
            client.execute()
        except CellExecutionError as failure:
            error = f"A cell of {path} failed with {failure.ename}: {failure.evalue}"
        finally:
            if client.kc:
                client.kc.stop_channels()
            if output:
                nbformat.write(notebook, output)
    return Ran(info, started - began, time.perf_counter() - started, error)
