"""The supervisor's part in a kernel's packages. It installs nothing, and reads nothing that a kernel has installed."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
from msgspec.structs import replace

from ... import logs
from ...config import Config
from ...errors import InvalidRequest, RayKernelsError
from ...packages import store
from ...policy.admission import profile_of
from ...sync.folder import Folder
from ...sync.project import Project
from ...wire.calls import sendable
from ...wire.ops import Launch
from ...wire.packages import MAX_CARRIED, Frozen, Installed, PackageSpec
from ...wire.service import Assignment
from .. import environment, protocol
from ..protocol import Claim, Progress
from .process import Process, WheelsNeeded

T = TypeVar("T")
Transfer = Callable[[IO[bytes]], Awaitable[None]]

EXPIRE_AFTER = 5
_NO_SETTINGS = {"PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1", "NETRC": os.devnull}
"""A profile's list is read without the settings of the node's user, which a sandbox must not get."""


class Packages:
    def __init__(self, assignment: Callable[[], Assignment], scratch: Path) -> None:
        self._assignment = assignment
        self._folder = Folder(scratch)
        self.notice: Callable[..., None] = lambda text, **kind: None
        self._spec: PackageSpec | None = None
        self._frozen: Frozen | None = None
        self._download: Transfer | None = None
        """It is set while the kernel is arriving from another actor, and fetches its archive of wheels."""
        self._warnings: list[str] = []

    @property
    def label(self) -> str | None:
        return self._spec.label if self._spec else None

    def expect(self, frozen: Frozen | None, download: Transfer) -> None:
        """Have the next process start with the packages that the kernel had on another actor."""
        self._frozen = frozen
        self._download = download if frozen else None

    async def start(self, launch: Launch, attempt: Callable[[Callable[[Claim], Claim]], Awaitable[Process]]) -> Process:
        """Start a process with `attempt`, which is given a function that puts the packages into its claim."""
        request = self._assignment().request
        spec = launch.packages or self._of_profile()
        replaced = None
        if spec != self._spec and not self._download:
            replaced = self._frozen.layers if self._frozen else None
            self._frozen = None
        self._spec = spec
        self._warnings = []
        fields: dict[str, Any] = {
            "packages": spec,
            "frozen": self._frozen,
            "replaced": replaced,
            "arriving": self._download is not None,
            "preload": request.preload if request.has_packages else (),
        }
        try:
            process = await attempt(lambda claim: replace(claim, **fields))
        except WheelsNeeded:
            if self._download is None:
                raise
            name = f"wheels-{os.urandom(8).hex()}"
            with self._folder.enter(".packages", create=True) as inside:
                try:
                    with inside.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL) as file:
                        await self._download(file)
                    wheels = str(self._folder.path / ".packages" / name)
                    process = await attempt(lambda claim: replace(claim, wheels=wheels, **fields))
                finally:
                    inside.unlink(name)
        self._frozen = Frozen(process.ready.layers)
        self._download = None
        return process

    def _of_profile(self) -> PackageSpec | None:
        """Return the list that the kernel's profile has. A file that a profile names is read by the client."""
        assignment = self._assignment()
        request, config = assignment.request, assignment.config
        lines = profile_of(request, config).packages if request.profile in config.profiles else None
        if not lines or isinstance(lines, str):
            return None
        from ...packages import reading  # a start with no spare waits for every import

        found = reading.read(lines, Project(Path("/"), Path("/")), _NO_SETTINGS, mirrored=False)
        return found.spec if found else None

    def on_progress(self, progress: Progress) -> None:
        if progress.warning:
            if progress.text in self._warnings:  # a new interpreter repeats what the prewarmed kernel said
                return
            self._warnings = [*self._warnings[-9:], progress.text]
        if not self._download:  # an arriving kernel has no clients yet
            self.notice(progress.text, good=not progress.warning, progress=not progress.warning)

    def missing(self, process: Process) -> dict[str, str]:
        """Return the packages that an arriving kernel has lost, each with the reason."""
        warning = self._warnings[-1] if self._warnings else ""
        reason = " ".join(warning.split())[:500].rstrip(".") or "it could not be installed"
        return {f"the package {name} {version}": reason for name, version in process.ready.missing.items()}

    async def list(self, process: Process) -> Installed:
        return await _ask(process, protocol.LIST_PACKAGES, {}, Installed)

    async def freeze(self, process: Process, upload: Transfer) -> Frozen:
        """Describe the kernel's packages, and upload the wheels of those that `%pip` installed."""
        path = f"{process.ready.folder}/wheels"
        try:
            frozen = await _ask(process, protocol.FREEZE_PACKAGES, {"path": path}, Frozen)
            if frozen.added:
                # The kernel could have put a link or a pipe there.
                with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                    if os.fstat(file.fileno()).st_size > 2 * MAX_CARRIED:
                        raise InvalidRequest("The kernel's wheels are larger than their limit.")
                    await upload(file)
            return frozen
        finally:
            if os.path.lexists(path):
                with logs.ignoring(f"delete {path}", OSError):
                    os.unlink(path)


async def expire_unused(config: Config) -> None:
    """Remove the node's unused environments, once a kernel that has just started has had its first cells."""
    await asyncio.sleep(EXPIRE_AFTER)
    with logs.ignoring("expire unused environments", OSError):
        await asyncio.to_thread(store.expire, environment.scratch_root(config))


async def _ask(process: Process, request: str, content: dict[str, Any], kind: type[T]) -> T:
    answer = sendable(await process.ask(request, content))
    try:
        return msgspec.convert(answer["result"], kind)
    except (KeyError, msgspec.ValidationError):
        raise RayKernelsError(f"The kernel could not list its packages: {answer.get('evalue')}") from None
