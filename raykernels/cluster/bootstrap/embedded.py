"""A one-node Ray of our own, for a machine with no cluster. This process is its head, and stops when unused."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import filelock
import ray
from msgspec.structs import replace

from ... import logs, paths
from ...config import Config
from ...errors import RayKernelsError
from ...model import RAY_NAMESPACE
from ...net.tasks import limited, within
from ...node.environment import short_tmp
from ...wire import service as ops
from ...wire.calls import Failure, decode, encode
from .. import actors, service
from ..private import core
from . import boot
from .orders import EMBEDDED_LABEL, Order, Outcome


async def _serve(order: Order, folder: Path) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    controller = actors.successors(actors.CONTROLLER)
    while not stop.is_set() and (settings := service.settings()):
        with logs.ignoring("ask the controller whether it is in use", asyncio.TimeoutError, RayKernelsError):
            if 0 < settings.config.stop_after < await limited(2, controller.call(ops.Unused())):
                break
        await within(1, stop)
    (folder / "door").unlink(missing_ok=True)
    with logs.ignoring("take the service down", asyncio.TimeoutError, RayKernelsError):
        await limited(20, boot.take_down(replace(order, force=True)))


async def _run(order: Order, folder: Path) -> None:
    config = replace(order.config or Config(), state_dir=str(folder / "state"))
    try:
        outcome = await boot.put_up(replace(order, config=config), embedded=True)
    except RayKernelsError as error:
        outcome = Outcome(failure=Failure.of(0, error))
    paths.write_private(folder / "door", encode(outcome))
    if not outcome.failure:
        await _serve(order, folder)


def main() -> None:
    """The client waits for the file `door`; the lock `running` says whether to believe it."""
    logs.to_stderr()
    order: Order = decode(sys.stdin.buffer.read(), Order)
    folder = paths.private_dir(paths.home() / "embedded")
    with filelock.FileLock(folder / "running", timeout=10):
        # Ray's default folder belongs to whichever user of the machine came first.
        session = tempfile.mkdtemp(prefix="raykernels-", dir=short_tmp(18))  # Ray's sockets lie deep within it
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
        os.environ.setdefault("REPORTER_UPDATE_INTERVAL_MS", "600000")  # statistics for a dashboard that is not there
        try:
            core.start_quiet_head(
                namespace=RAY_NAMESPACE,
                labels={EMBEDDED_LABEL: "true"},
                log_to_driver=False,
                logging_level=logging.WARNING,
                _temp_dir=session,
            )
            asyncio.run(_run(order, folder))
        finally:
            ray.shutdown()
            shutil.rmtree(session, ignore_errors=True)
