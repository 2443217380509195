"""Forking a kernel: storing what its forks start from, and starting as one of them.

A fork loads a checkpoint of its parent, and works in a folder of its own, which begins as a copy of the parent's.
"""

from __future__ import annotations

import functools
import io
import os
import secrets
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from ...errors import InvalidRequest, StateLoss
from ...net import blobs
from ...net.rpc import handler
from ...net.tasks import outcome
from ...policy import reasons
from ...sync.carry import FORK_PREFIX
from ...sync.project import PROJECT_VARIABLE
from ...wire.calls import ProtocolError, decode, encode_lossy
from ...wire.checkpoints import Entry, RestoreCheckpoint
from ...wire.files import MIRRORS
from ...wire.forks import DropFork, Forkable, SaveFork
from ...wire.ops import BlobSize, Launch
from ...wire.packages import Frozen
from . import saving
from .restoring import Restorer
from .supervisor import Supervisor


class _Source(Struct, frozen=True):
    namespace: str
    launch: Launch
    packages: Frozen
    within: str
    """The working directory, from the root of the folder that is copied."""
    version: int = 1


def _blob(token: str, part: str) -> str:
    return f"forks/{token}.{part}"


class Parent:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._tokens: set[str] = set()

    @handler
    async def save(self, op: SaveFork) -> Forkable:
        supervisor, token = self._supervisor, secrets.token_hex(16)
        saving.check_has_variables(supervisor)
        self._tokens.add(token)
        entry = await outcome(supervisor.between_cells(lambda: self._save(token)), supervisor.died)
        await supervisor.run(supervisor.checkpoints.publish(replace(entry, is_automatic=False)))
        supervisor.report("Forked.")
        return Forkable(token, entry.id, supervisor.request)

    async def _save(self, token: str) -> Entry:
        """Save the variables, and then the files: saving a variable may flush its file."""
        supervisor = self._supervisor

        def upload(part: str) -> functools.partial:
            return functools.partial(supervisor.clients.upload, _blob(token, part))

        most = int(supervisor.assignment.config.hibernation.max_files_size)
        assert supervisor.launch and supervisor.process
        to_root = supervisor.launch.env.get(PROJECT_VARIABLE, ".")
        try:
            _, entry = await saving.write(supervisor, False)
            within = await supervisor.host.files.save_copy(most, to_root, upload("files"))
        except StateLoss as error:
            lost = reasons.variables(error.skipped)
            raise StateLoss(f"A fork would lack {lost}. Delete that, and fork again.", error.skipped) from None
        packages = await supervisor.host.packages.freeze(supervisor.process, upload("wheels"))
        source = _Source(supervisor.request.namespace, supervisor.launch, packages, within)
        await upload("launch")(io.BytesIO(encode_lossy(source)))
        return entry

    @handler
    async def drop(self, op: DropFork) -> None:
        if op.token in self._tokens:
            self._tokens.remove(op.token)
            for part in ("launch", "files", "wheels"):  # the controller later sweeps up the empty files
                await self._supervisor.clients.upload(_blob(op.token, part), io.BytesIO())


async def start_as_fork(supervisor: Supervisor, restorer: Restorer, launch: Launch, op: RestoreCheckpoint) -> str:
    """Start a new kernel's process from what its parent stored. Returns a sentence for its history."""

    async def download(part: str, file: IO[bytes]) -> None:
        if await supervisor.clients.call(BlobSize(name := _blob(launch.fork, part))):
            await blobs.download(supervisor.clients, name, file)

    await download("launch", stored := io.BytesIO())
    try:
        source: _Source | None = decode(stored.getvalue(), _Source)
    except ProtocolError:
        source = None
    if source is None or source.namespace != supervisor.request.namespace:
        raise InvalidRequest("What this fork was to start from is no longer stored. Fork again.")
    root = supervisor.host.scratch / MIRRORS / f"{FORK_PREFIX}{supervisor.id}" / "files"
    cwd = os.path.normpath(root / source.within)
    ours = replace(source.launch, cwd=cwd, place="", moved=True, connection_name="", restore=None)
    supervisor.host.packages.expect(source.packages, functools.partial(download, "wheels"))
    process = await supervisor.start_process(ours)
    lost = supervisor.host.packages.missing(process)
    lost |= await supervisor.host.files.load_copy(root, functools.partial(download, "files"))
    await restorer.launch(ours, op, has_files=True)
    if lost := lost | restorer.report.skipped:
        raise StateLoss(f"A fork would lack {reasons.variables(lost)}. Delete that, and fork again.", lost)
    return "Started as a fork."
