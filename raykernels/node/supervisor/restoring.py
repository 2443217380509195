"""Starting a kernel's process from a checkpoint: at its start, after its death, as it wakes, and to go back."""

from __future__ import annotations

import asyncio
import io
import logging
import shutil
import tempfile
from collections.abc import Awaitable
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace

from ...errors import InvalidRequest, KernelDied, RayKernelsError, StateLoss
from ...model import Report
from ...net import blobs
from ...net.tasks import limited
from ...policy import reasons
from ...wire.calls import ProtocolError, decode
from ...wire.checkpoints import Entry, RestoreCheckpoint
from ...wire.ops import BlobSize, Launch, Notice
from .checkpoints import launch_blob
from .saving import ask, check_has_variables
from .supervisor import Supervisor

log = logging.getLogger(__name__)

MOST_CRASHES = 3
"""After this many checkpoints have crashed the kernel as they loaded, no older one is tried."""
_NONE = "This kernel has no checkpoint. Save one with checkpoint(), or restart() it to go on without its variables."


class Loaded(NamedTuple):
    """The checkpoint that a process has loaded, if any, and why each newer one was passed over, by its description."""

    entry: Entry | None
    report: Report
    passed_over: dict[str, str]


class Restorer:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._checkpoints = supervisor, supervisor.checkpoints
        self.report = Report()
        """What the checkpoint that the kernel was launched from brought back."""

    async def candidates(self, name: str | None) -> list[Entry]:
        """Return the checkpoint that has this name, or else all of the kernel's, newest first."""
        check_has_variables(self._supervisor)
        if entries := [await self._checkpoints.find(name)] if name else await self._checkpoints.known():
            return entries
        raise InvalidRequest(_NONE)

    async def _choose(self, entries: list[Entry], passed_over: dict[str, str]) -> tuple[Entry, list[str]] | None:
        """Fetch the first checkpoint that is whole, or else the first that lacks only arrays, and name its damage."""
        partly: tuple[Entry, list[str]] | None = None
        damage: dict[str, str] = {}
        for entry in entries:
            if (damaged := await self._checkpoints.fetch(entry)) == []:
                passed_over |= damage
                return entry, []
            if damaged and not partly:
                partly = entry, damaged
                before_partly = dict(damage)
            damage[reasons.checkpoint(entry.checkpoint)] = "it is damaged"
        passed_over |= before_partly if partly else damage
        return partly

    async def _load(self, entry: Entry, damaged: list[str], last_cell: int) -> Report:
        """Load a checkpoint that has been fetched, in a process that has just started."""
        process = self._supervisor.process
        assert process
        request = {
            "op": "load_checkpoint",
            "folder": str(self._checkpoints.local.path),
            "index": entry.index,
            "damaged": damaged,
            "cells": entry.cells,
            "execution_count": entry.checkpoint.execution_count,
            "last_cell": last_cell,
        }
        try:
            answer = await limited(self._supervisor.request.timeout, ask(process, "load its variables", request))
        except asyncio.TimeoutError:
            raise KernelDied("It did not finish loading within the kernel's timeout.") from None
        return replace(msgspec.convert(answer, Report), size=entry.checkpoint.size)

    async def _start(self, launch: Launch, entries: list[Entry], last_cell: int, *, must_run: bool) -> Loaded:
        """Start the process, with the first of `entries` that is whole and loads.

        With `must_run`, the process is left empty if none does. Without it, a failure of the store is raised.
        """
        supervisor, passed_over, left = self._supervisor, {}, list(entries)  # type: ignore[var-annotated]
        with supervisor.handling_snapshot(may_crash=True):
            for _ in range(MOST_CRASHES):
                starting = supervisor.tasks.spawn(self._start_process(launch))
                try:
                    chosen = await self._choose(left, passed_over)
                except RayKernelsError as error:
                    if not must_run:
                        raise
                    passed_over[reasons.checkpoint(left[0].checkpoint)] = str(error).rstrip(".")
                    chosen = None
                finally:
                    await starting
                if chosen is None:
                    return Loaded(None, Report(), passed_over)
                entry = chosen[0]
                try:
                    report = await self._load(*chosen, last_cell)
                except RayKernelsError as error:
                    log.warning("The checkpoint %s of the kernel %s did not load: %s", entry.id, supervisor.id, error)
                    passed_over[reasons.checkpoint(entry.checkpoint)] = f"it does not load. {str(error).rstrip('.')}"
                    left = left[left.index(entry) + 1 :]
                    await supervisor.stop_process(gently=False)
                else:
                    if not chosen[1]:
                        await self._checkpoints.adopt(entry, entries)
                    return Loaded(entry, report, passed_over)
                finally:
                    self._checkpoints.release()
            await self._start_process(launch)
        return Loaded(None, Report(), passed_over)

    async def _start_process(self, launch: Launch) -> None:
        if self._supervisor.process is None:
            await self._supervisor.start_process(launch)

    def _whole_report(self, loaded: Loaded, *, has_files: bool = False) -> Report:
        """Return all that the kernel lacks: what was not saved, what did not load, and what newer checkpoints had."""
        assert loaded.entry
        entry, checkpoint = loaded.entry, loaded.entry.checkpoint
        doubts = checkpoint.doubts | loaded.report.doubts
        if not has_files and entry.had_temporary_files:
            doubts["temporary files"] = "those in TMPDIR went with the old process"
        if not has_files and entry.node_id != self._supervisor.assignment.info.node_id:
            doubts["files and packages"] = "this is another node, without those that were only on the old one"
        skipped = loaded.passed_over | checkpoint.skipped | loaded.report.skipped
        return replace(loaded.report, skipped=skipped, doubts=doubts)

    async def launch(self, launch: Launch, op: RestoreCheckpoint, *, has_files: bool = False) -> str:
        """Start a new or revived kernel from a checkpoint. Returns a sentence for its history."""
        supervisor, checkpoints = self._supervisor, self._checkpoints
        await checkpoints.take_stock()
        if checkpoints.lineage in ("", op.ended_lineage):
            checkpoints.begin_lineage()
        if op.death:
            entries = [entry for entry in await checkpoints.known() if entry.lineage == checkpoints.lineage]
        else:
            entries = await self.candidates(op.checkpoint)
        if op.stored_launch:
            launch = await self._stored_launch()
        loaded = await self._start(launch, entries, op.last_cell, must_run=bool(op.death))
        if loaded.entry is None:
            if not op.death:
                raise _unusable(loaded.passed_over)
            checkpoints.begin_lineage()
            supervisor.clients.announce([Notice(reasons.not_recovered(op.death, loaded.passed_over))])
            return "Started empty after its death, since it had no checkpoint that loads."
        self.report = self._whole_report(loaded, has_files=has_files)
        if has_files and loaded.entry.had_temporary_files:
            self.report.doubts["temporary files"] = "it has copies, but a path in a variable leads to its parent's"
        checkpoint = loaded.entry.checkpoint
        if op.death:
            supervisor.clients.announce([Notice(reasons.recovered(op.death, checkpoint, op.last_cell, self.report))])
        return f"Started from {reasons.checkpoint(checkpoint)}."

    async def _stored_launch(self) -> Launch:
        clients, name = self._supervisor.clients, launch_blob(self._supervisor.id)
        if await clients.call(BlobSize(name)):
            await blobs.download(clients, name, stored := io.BytesIO())
            try:
                launch: Launch = decode(stored.getvalue(), Launch)
                return await self._supervisor.host.files.adapt(replace(launch, moved=True))
            except ProtocolError as error:
                log.warning("The stored launch of the kernel %s is damaged: %s", self._supervisor.id, error)
        raise InvalidRequest(
            "The cluster no longer has this kernel's `env` and working folder, so only the program that started it "
            "can revive it. A named checkpoint can start a new kernel, with --restore."
        )

    async def arrive(self, entry: Entry, *, may_be_older: bool) -> Report:
        """Load the checkpoint of a hibernation or a move, in the process that has been started for it."""
        checkpoints = self._checkpoints
        checkpoints.lineage = entry.lineage
        await checkpoints.take_stock()
        known = await checkpoints.known() if may_be_older else []
        older = [
            one for one in known if one.lineage == entry.lineage and one.checkpoint.created < entry.checkpoint.created
        ]
        passed_over: dict[str, str] = {}
        try:
            if (chosen := await self._choose([entry, *older], passed_over)) is None:
                raise RayKernelsError(
                    f"Its saved variables are damaged, in the folder {entry.kernel} of the store of checkpoints. Put "
                    "that back from a backup, or restart the kernel to go on without them."
                )
            report = await self._load(*chosen, entry.checkpoint.execution_count)
            if not chosen[1]:
                await checkpoints.adopt(chosen[0], [entry])
        finally:
            checkpoints.release()
        if chosen[0] is entry:
            return report
        used = chosen[0].checkpoint
        lost = {f"what ran after cell {used.execution_count}": f"it is damaged, so {reasons.checkpoint(used)} is used"}
        return replace(report, skipped=lost | used.skipped | report.skipped, doubts=used.doubts | report.doubts)

    async def plan_undo(self, cells: tuple[str, ...], *, force: bool) -> list[Entry]:
        """Return the checkpoint from just before the last of `cells`, or none if that was the kernel's first."""
        if not self._checkpoints.are_automatic:
            raise InvalidRequest("Undo needs automatic checkpoints, and this kernel has them turned off.")
        if not cells:
            raise InvalidRequest("There is nothing to undo: no cell has run in this kernel.")
        if len(cells) == 1:
            return []
        known = await self._checkpoints.known()
        if found := [entry for entry in known if entry.cells[-1:] == cells[-2:-1]]:
            if (skipped := found[0].checkpoint.skipped) and not force:
                lost = reasons.variables(skipped)
                raise StateLoss(f"Nothing was undone, since that would lose {lost}. Go on with force=True.", skipped)
            return found[:1]
        nearest = next(
            (entry.checkpoint for entry in known if entry.cells[-1:] and entry.cells[-1] in cells[:-1]), None
        )
        advice = (
            f" The nearest has the variables as they were after cell {nearest.execution_count}: "
            f"`%raykernel restore {nearest.id}`."
            if nearest
            else ""
        )
        raise InvalidRequest(
            f"Nothing was undone, since no checkpoint is kept from just before the last cell. Cells that follow each "
            f"other quickly share one.{advice}"
        )

    async def go_back(self, entries: list[Entry]) -> tuple[Entry | None, Report]:
        """Replace an idle kernel's process by one with the first of `entries` that loads, or by an empty one."""
        supervisor, checkpoints = self._supervisor, self._checkpoints
        passed_over: dict[str, str] = {}
        chosen = await self._choose(entries, passed_over)
        checkpoints.release()
        if entries and chosen is None:
            raise _unusable(passed_over)
        present = [entry for entry in await checkpoints.known() if entry.lineage == checkpoints.lineage]
        last_cell = supervisor.cells.history.last_count()
        with tempfile.TemporaryFile() as carried:
            left = await self._set_files_aside(carried)

            async def start(launch: Launch) -> Loaded:
                await supervisor.start_process(launch)
                left.update(await supervisor.host.files.load(lambda file: _copy(carried, file)))
                await supervisor.host.files.take_over()
                if chosen is None:
                    checkpoints.begin_lineage()
                    return Loaded(None, Report(), {})
                # If it does not load, the kernel gets the state that it had, as far as that was saved.
                fallback = [entry for entry in present if entry.id != chosen[0].id]
                return await self._start(launch, [chosen[0], *fallback], last_cell, must_run=True)

            loaded = await supervisor.replace_process(start)
        if chosen is None:
            return None, Report()
        if loaded.entry is None or loaded.entry.id != chosen[0].id:
            now = f"It has {reasons.checkpoint(loaded.entry.checkpoint)}" if loaded.entry else "It is now empty"
            raise RayKernelsError(f"The kernel could not restore {reasons.variables(loaded.passed_over)}. {now}.")
        is_present = loaded.entry.lineage == checkpoints.lineage and loaded.entry.kernel == supervisor.id
        report = self._whole_report(loaded._replace(passed_over=passed_over), has_files=is_present)
        supervisor.report(f"Went back to {reasons.checkpoint(loaded.entry.checkpoint)}.")
        return loaded.entry, replace(report, skipped=report.skipped | left)

    async def _set_files_aside(self, carried: IO[bytes]) -> dict[str, str]:
        """Copy the kernel's temporary files, which would go with its process. Returns those that are too large."""
        files = self._supervisor.host.files
        left = await files.select(
            int(self._supervisor.assignment.config.hibernation.max_files_size), only_temporary=True
        )
        await files.save(lambda file: _copy(file, carried))
        return dict(left)


def _copy(source: IO[bytes], target: IO[bytes]) -> Awaitable[None]:
    source.seek(0)
    return asyncio.to_thread(shutil.copyfileobj, source, target)


def _unusable(passed_over: dict[str, str]) -> RayKernelsError:
    return RayKernelsError(f"The kernel cannot be restored from {reasons.variables(passed_over, most=3)}.")
