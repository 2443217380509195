"""A kernel's files on its node: how they are served to clients, moved with the kernel, and fetched at its end."""

from __future__ import annotations

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO

import psutil
from msgspec.structs import replace

from ... import logs
from ...errors import StateLoss
from ...model import FilesLeft
from ...sync.carry import Carrier, Selection
from ...sync.folder import Folder
from ...sync.project import mirror_holding
from ...sync.service import FileService
from ...wire.ops import Launch
from ..protocol import Ready

Transfer = Callable[[IO[bytes]], Awaitable[None]]


class KernelFiles:
    def __init__(self, scratch: Path, node_id: str | None, *, may_share: bool) -> None:
        self.service = FileService(scratch)
        self.service.may_share = may_share
        self.left: FilesLeft | None = None
        """The kernel's mirror, if it held files that no client had fetched when the kernel was saved or ended."""
        self._scratch, self._node_id = scratch, node_id
        self._carrier = Carrier(scratch, self.service)
        self._ready = Ready()
        self._selection = Selection([], [], [], {})
        self._notices: list[str] = []

    @property
    def workdir(self) -> str | None:
        return str(self.service.cwd) if self.service.cwd else None

    @property
    def mirror(self) -> Folder | None:
        root = self.service.cwd and mirror_holding(self.service.cwd, self._scratch)
        return Folder(self._scratch, str(root.relative_to(self._scratch))) if root else None

    @property
    def _tmp(self) -> Path:
        folder = Path(self._ready.folder)
        return (folder.parent if self._ready.sandbox else folder) / "tmp"

    def note_process(self, ready: Ready, cwd: Path) -> None:
        self.stop()
        self._ready = ready
        self.service.cwd = cwd

    async def adapt(self, launch: Launch) -> Launch:
        """Return the launch of a kernel that arrives here. If this node lacks its folder, it gets a mirror."""
        if not (launch.cwd and launch.place) or await asyncio.to_thread(os.path.isdir, launch.cwd):
            return launch
        return replace(launch, cwd=str(self._scratch / launch.place))

    async def select(self, max_size: int, *, only_temporary: bool = False) -> dict[str, str]:
        """Choose the files that move with the kernel. Return those that there is no room for, with the reason."""

        def choose() -> None:
            held: set[str] = set()
            with logs.ignoring("list the kernel's open files", psutil.Error):
                held = {file.path for file in psutil.Process(self._ready.pid).open_files()}
            self._selection = self._carrier.select(self._tmp, max_size, held, only_temporary=only_temporary)

        await asyncio.to_thread(choose)
        return self._selection.skipped

    async def save(self, upload: Transfer) -> None:
        """Store what `select` chose."""
        with tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(self._carrier.pack, self._selection, Path(self._ready.home), self._tmp, archive)
            archive.seek(0)
            await upload(archive)
        await self._note_what_is_left()

    async def load(self, download: Transfer) -> dict[str, str]:
        """Put the stored files in place. Return those that could not be, with the reason."""
        with tempfile.TemporaryFile() as archive:
            await download(archive)
            try:
                skipped, self._notices = await asyncio.to_thread(self._carrier.unpack, archive, self._tmp)
            except StateLoss as error:
                return error.skipped
        self._carrier.link_homes(Path(self._ready.home), displace=False)
        return skipped

    async def take_over(self) -> list[str]:
        """The kernel goes on here. Return what its user should know of its files."""
        self.left = None
        await asyncio.to_thread(self._carrier.link_homes, Path(self._ready.home), displace=True)
        notices, self._notices = self._notices, []
        return notices

    async def save_copy(self, max_size: int, to_root: str, upload: Transfer) -> str:
        """Store the kernel's project and temporary files for its forks. Returns its working directory in the project.

        `to_root` is the path from the working directory to the project's root, as the kernel's client gave it.
        """
        assert self.service.cwd
        cwd = self.service.cwd
        is_ours = cwd.is_relative_to(self._scratch) or not self.service.may_share
        above = mirror_holding(cwd, self._scratch) or (cwd if is_ours else Path(os.path.normpath(cwd / to_root)))
        with tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(self._carrier.pack_copy, above, self._tmp, max_size, archive)
            archive.seek(0)
            await upload(archive)
        return os.path.relpath(cwd, above)

    async def load_copy(self, root: Path, download: Transfer) -> dict[str, str]:
        """Fill a fork's folder. Return the files that could not be put there, with the reason."""
        with tempfile.TemporaryFile() as archive:
            await download(archive)
            return await asyncio.to_thread(self._carrier.unpack_copy, archive, root, self._tmp)

    async def finish(self, *, is_closed: bool) -> None:
        """Let clients fetch what the kernel wrote last. Its process must have ended."""
        self.left = None
        if not await self.service.drain():
            await self._note_what_is_left()
        if is_closed and not self.left:
            await asyncio.to_thread(self._carrier.remove_copy)

    async def _note_what_is_left(self) -> None:
        mirror = await asyncio.to_thread(self._carrier.unfetched_mirror)
        self.left = FilesLeft(self._node_id, str(mirror)) if mirror else None

    def stop(self) -> None:
        """Remove what led to the TMPDIR of a process that has ended."""
        self._carrier.unlink_homes(Path(self._ready.home))
