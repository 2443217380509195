"""What a client starts its kernel's process with: variables, arguments and packages."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from .. import logs
from ..errors import ClusterUnreachable, InvalidRequest
from ..model import KernelInfo
from ..net.rpc import Remote
from ..sync.project import Project, nearest_root
from ..wire.checkpoints import RestoreCheckpoint
from ..wire.ops import Launch, ListPackages
from ..wire.packages import PackageSpec

ADVICE_AFTER = 0.1
"""The project is compared with the kernel this long after its start, so that a first cell does not wait for that."""


class Setup(NamedTuple):
    env: Mapping[str, str] = {}
    packages: str | tuple[str, ...] | None = None
    project: Project | None = None
    arguments: tuple[str, ...] = ()
    connection_name: str = ""
    environ: Mapping[str, str] = os.environ
    """The variables of whoever launches the kernel, in which index settings are looked for."""
    restore: str | None = None
    """The name or id of the checkpoint that the kernel first starts from."""
    fork: str = ""
    """If the kernel is a fork, the name under which its parent has stored all else that it starts from."""


class Launches:
    """Makes the Launch for each start and restart of one kernel. Set `setup` to change the next one."""

    def __init__(self, setup: Setup, notice: Callable[[str], None]) -> None:
        self.setup = setup
        self.restore = RestoreCheckpoint(setup.restore) if setup.restore else None
        """What the next start, but no restart, loads."""
        self._notice = notice
        self._folder = Path.cwd() if setup.packages and not setup.project else Path()
        self._of_profile: str | None = None
        self._spec: PackageSpec | None = None

    def make(self, of_mirror: Mapping[str, str]) -> Launch:
        """Return a Launch that lacks only its folder. `of_mirror` has the variables that the mirror needs."""
        setup = self.setup
        env = {**setup.env, **of_mirror}
        return Launch(env, packages=self._spec, arguments=setup.arguments, connection_name=setup.connection_name)

    async def read_packages(self) -> None:
        """Read the files that list the packages, which may have changed since the last launch."""
        if not (choice := self.setup.packages or self._of_profile):
            return
        from ..packages import reading

        setup, folder = self.setup, self._folder.absolute()
        project = setup.project or Project(nearest_root(folder), folder)
        environ = {**setup.environ, **setup.env}
        found = await asyncio.to_thread(reading.read, choice, project, environ, mirrored=bool(setup.project))
        self._spec = found.spec if found else None
        for note in found.notes if found else ():
            self._notice(note)

    async def read_again(self, *, raising: bool) -> None:
        """Read the packages for a restart. If that fails, raise, or else keep the earlier ones and say so."""
        try:
            await self.read_packages()
        except InvalidRequest as error:
            if raising:
                raise
            self._notice(f"The kernel was restarted with the packages that it had. {error}")

    async def follow_profile(self, info: KernelInfo) -> None:
        """A profile's `packages` may name a file of the project. A kernel that has no process yet says which."""
        if info.packages and not info.python and self.setup.project and not self.setup.packages:
            self._of_profile = info.packages
            await self.read_packages()

    def check_obeyed(self, info: KernelInfo) -> None:
        """Raise if the answer to a launch comes from release 0.1, which ignores packages."""
        if self._spec and not info.packages:
            raise ClusterUnreachable("The cluster's service is too old to install packages. Run `raykernels up`.")

    async def advise(self, info: KernelInfo, kernel: Remote) -> None:
        """Tell the user if a kernel that has just started does not suit their project."""
        if not (project := self.setup.project) or not info.python:
            return
        await asyncio.sleep(ADVICE_AFTER)
        from ..packages import advice, reading

        with logs.ignoring("compare the kernel with the project", Exception):
            if line := advice.about_python(project, info.python):
                self._notice(line)
            if (file := reading.project_file(project)) and file.name != info.packages:
                needed = await asyncio.to_thread(advice.requirements_of, file, project)
                if line := advice.about_packages(file, needed, await kernel.call(ListPackages())):
                    self._notice(line)
