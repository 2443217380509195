"""What a kernelspec's argv runs, for clients that ignore provisioners: a process that stands for the kernel."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import zmq

from .. import logs
from ..client import loop
from ..client.arguments import Plan
from ..client.bridge.bridge import Bridge
from ..client.opening import look_up
from ..errors import InvalidRequest, KernelNotFound
from ..net.tasks import within
from . import session
from .editor import EditorBridge
from .session import Session

NAME_FREED_WITHIN = 10


def _read(file: str) -> dict[str, Any]:
    try:
        connection: dict[str, Any] = json.loads(Path(file).read_bytes())
        return {"ip": "127.0.0.1", **connection, "key": connection["key"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidRequest(f"{file} is not a Jupyter connection file ({error}). Let Jupyter run this.") from None


def _watch_parent() -> Callable[[], bool]:
    """Return a function that says whether the client which started this process has exited."""
    if sys.platform == "win32":
        import _winapi

        # An editor passes no handle, but Node has Windows end its children with it.
        handle = int(os.environ.get("JPY_PARENT_PID", 0))
        return lambda: bool(handle) and _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_OBJECT_0
    parent = os.getppid()
    independent = "JPY_PARENT_PID" not in os.environ and os.getsid(0) == os.getpid()  # as jupyter_client starts one
    return lambda: not independent and os.getppid() != parent


async def _serve(plan: Plan, connection: dict[str, Any], restarted_with: Path, orphaned: Callable[[], bool]) -> None:
    """A detached kernel is restarted by the launcher that exits, and only the next one has Jupyter's new variables.

    So the first leaves a hash of its own in the file `restarted_with`. If those differ, the second restarts it again.
    """
    variables = hashlib.sha256(json.dumps(dict(plan.setup.env), sort_keys=True).encode()).digest()
    in_editor = "JPY_PARENT_PID" not in os.environ
    held = Session(plan, connection, EditorBridge if in_editor else Bridge)
    here, bridge = asyncio.get_running_loop(), held.bridge
    _on_signal[signal.SIGINT] = lambda: here.call_soon_threadsafe(lambda: bridge.interrupt(may_be_shutdown=True))
    _on_signal[signal.SIGTERM] = lambda: here.call_soon_threadsafe(held.stopped.set)
    if restarted_with.exists():
        if plan.info.created and restarted_with.read_bytes() != variables:
            bridge.begin_restart()
        restarted_with.unlink()
    await held.begin()
    while not await within(1, held.stopped):
        if orphaned():
            return await bridge.close()  # our exit tells the cluster, which lets the cells finish
    died = bridge.error
    if held.restart_wanted and not bridge.owned and not died:
        with logs.ignoring(f"write {restarted_with}", OSError):
            restarted_with.touch(0o600, exist_ok=False)
            restarted_with.write_bytes(variables)
        await held.restart()  # the next launcher finds it by its name
    await held.close()
    zmq.Context.instance().destroy()  # this returns once ZMQ's own thread has sent the last replies
    if died:
        raise died


_on_signal: dict[int, Any] = {}


def launch(connection_file: str, values: Mapping[str, Any], kernel_arguments: Sequence[str] = ()) -> None:
    def handle(number: int, frame: object) -> None:
        if number in _on_signal:
            _on_signal[number]()
        elif number == signal.SIGTERM:
            sys.exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    orphaned = _watch_parent()
    connection_file = connection_file.strip('"')  # VS Code quotes a path that has a space, though no shell reads it
    connection = _read(connection_file)
    plan = session.plan(values, os.environ, os.getcwd(), connection_file, kernel_arguments)
    if values.get("name") and not values.get("detached"):
        _wait_for_name(plan)
    loop.run(_serve(plan, connection, Path(f"{connection_file}.restarted"), orphaned))


def _wait_for_name(plan: Plan) -> None:
    """At a restart, VS Code starts the next launcher while the last one is still ending the kernel of that name."""
    deadline = time.monotonic() + NAME_FREED_WITHIN
    with contextlib.suppress(KernelNotFound):
        while look_up(plan.endpoint, plan.info.name, plan.info.namespace).owner and time.monotonic() < deadline:
            time.sleep(0.1)
