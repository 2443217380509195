"""Saving a kernel because somebody asked: for a checkpoint, or to hibernate or move."""

from __future__ import annotations

import asyncio
from typing import Any

import msgspec
from msgspec.structs import replace

from ...errors import InvalidRequest, RayKernelsError, StateLoss
from ...model import Checkpoint, Report, check_name
from ...policy import reasons
from ...wire.calls import sendable
from ...wire.checkpoints import Entry, SaveCheckpoint
from .process import Process
from .supervisor import Supervisor


def refusal(skipped: dict[str, str]) -> StateLoss:
    return StateLoss(f"This would lose {reasons.variables(skipped)}. {reasons.DELETE_OR_FORCE}", skipped)


def check_has_variables(supervisor: Supervisor) -> None:
    if kind := supervisor.request.kernel_name:
        raise InvalidRequest(f"A {kind} kernel has no checkpoints: only a Python kernel's variables can be saved.")


async def ask(process: Process, doing: str, request: dict[str, Any]) -> dict[str, Any]:
    """Send a request to our code in the kernel. `doing` completes the sentence "The kernel could not ..."."""
    answer: dict[str, Any] = sendable(await process.ask("raykernels_request", request))
    if answer.get("status") != "ok":
        raise RayKernelsError(f"The kernel could not {doing}: {answer.get('evalue')}")
    return answer


async def write(supervisor: Supervisor, force: bool) -> tuple[Report, Entry]:
    """Have an idle kernel write a checkpoint to its node. Raises `StateLoss` if it lacks anything, unless forced."""
    checkpoints = supervisor.checkpoints
    request = {
        "op": "save_checkpoint",
        "folder": str(checkpoints.local.path),
        "room": await checkpoints.measure_room(),
        "max_size": int(supervisor.assignment.config.hibernation.max_size),
        "force": force,
    }
    if supervisor.process is None:
        raise supervisor.died()
    with supervisor.handling_snapshot():
        answer = await ask(supervisor.process, "save its variables", request)
    report = msgspec.convert(answer, Report)
    if not answer["written"]:
        raise refusal(report.skipped)
    return report, checkpoints.local_entry(str(answer["id"]))


def begin_checkpoint(supervisor: Supervisor, op: SaveCheckpoint) -> asyncio.Task[Checkpoint]:
    """Hold new cells, and return the task that takes a checkpoint once the running ones have finished."""
    check_has_variables(supervisor)
    if op.name is not None:
        check_name(op.name, "The checkpoint's name")
    writing = supervisor.between_cells(lambda: write(supervisor, op.force))

    async def store() -> Checkpoint:
        entry = (await writing)[1]
        entry = replace(entry, checkpoint=replace(entry.checkpoint, name=op.name), is_automatic=False)
        await supervisor.checkpoints.publish(entry)
        supervisor.report(f"Saved the checkpoint {op.name or entry.id}.")
        return entry.checkpoint

    return supervisor.tasks.spawn(store())
