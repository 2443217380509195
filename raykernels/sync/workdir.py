"""A local folder as a kernel's working directory: itself where the node shares it, else a mirror."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ..errors import InvalidRequest, RayKernelsError
from ..net.rpc import Remote
from ..units import parse_amount, parse_size
from ..wire.files import FilesEdit, FilesOpen, MakeFolder
from .folder import identity, printable
from .ledger import place_of
from .mirror import Mirror, Status
from .notices import Notices, unfetched
from .project import PROJECT_VARIABLE, Project
from .reminders import Reminders
from .rules import OURS, Limits

ALWAYS = "RAYKERNELS_SYNC_ALWAYS"
"""At 1, a folder is mirrored even to a node that has it."""


class Workdir:
    """One kernel's project, for as long as the kernel lives. It has a new `Mirror` on each node."""

    def __init__(self, remote: Remote, project: Project, notice: Callable[[str], None]) -> None:
        self.kernel_name: Callable[[], str] = lambda: "KERNEL"
        """For the commands that notices suggest."""
        self._remote, self._project = remote, project
        self._limits, self._may_share = _limits(), os.environ.get(ALWAYS) != "1"
        self._notices = Notices(notice, self._limits, lambda: self.kernel_name(), project.within)
        self._reminders = Reminders(project.root)
        self._mirror: Mirror | None = None
        self._named: tuple[str, ...] = ()
        self._unfetched: str | None = None
        """What to say if the kernel ends before its last files have come back."""
        self._opening = 0

    @property
    def variables(self) -> dict[str, str]:
        """What the kernel needs in its environment to find the project's root, on whichever node it is."""
        return {PROJECT_VARIABLE: posixpath.relpath("/", f"/{self._project.within}")} if self._project.within else {}

    @property
    def place(self) -> str:
        """The working directory within scratch, on any node that does not have the folder itself."""
        return posixpath.join(place_of(self._project.root), self._project.within).rstrip("/")

    async def open(self) -> str:
        """Return the working directory's path on the kernel's node. Files follow in the background."""
        self.pause()
        opening, (root, workdir) = self._opening, self._project
        if not workdir.is_dir() or printable(str(workdir)) != str(workdir):
            raise InvalidRequest(f"workdir {str(workdir)!r} is not a folder with a UTF-8 path. Name one that is.")
        try:
            place = place_of(root)
            with _probe(root) as probe:
                shared = str(root) if self._may_share else ""
                opened = await self._remote.call(FilesOpen(shared, place, probe, identity(root)))
            if opened.mirror and self._project.within:
                await self._remote.call(FilesEdit(opened.root, [MakeFolder(self._project.within)]))
            for text in self._reminders.collect(opened.mirror):
                self._notices.tell_lasting(text)
            if opened.elsewhere:
                text = f"The kernel works in {opened.elsewhere} on its node, and does not see the files in {root}."
                self._notices.once(text, text)
            if opened.mirror and opening == self._opening:
                self._mirror = Mirror(self._remote, self._project, opened, self._limits, self._notices, self._named)
                self._unfetched = unfetched(self.kernel_name(), opened.root)
                self._reminders.set_unfetched(opened.mirror, self._unfetched)
        except OSError as error:
            raise RayKernelsError(f"Cannot use {root} as the kernel's folder: {error}.") from None
        return posixpath.join(opened.root, self._project.within).rstrip("/") or "/"

    async def before_cell(self, code: str = "", report: Callable[[str], None] | None = None) -> None:
        """Send what has changed, and what `code` names. With nothing to send it does not suspend.

        `report` is told of the progress. Cancel this to give up on what the cell names.
        """
        while mirror := self._mirror:
            await mirror.before_cell(code, report or self._notices.tell)
            if mirror is self._mirror:  # else the kernel moved meanwhile
                return

    def status(self) -> Status | None:
        return self._mirror.status() if self._mirror else None

    def after_cell(self) -> None:
        if self._mirror:
            self._mirror.after_cell()

    def explain(self, error: Mapping[str, object]) -> str | None:
        """Return what to add to a cell's error, if it is about a file that was left out of the mirror."""
        return self._mirror.explain(error) if self._mirror else None

    async def fetch(self) -> None:
        """Fetch what the kernel has written so far, as before it is stopped."""
        if self._mirror:
            await self._mirror.fetch()

    async def flush(self) -> str | None:
        """Bring both sides up to date now. Return why they still differ, if they do."""
        return await self._mirror.flush() if self._mirror else None

    def pause(self) -> None:
        """Make no calls until the next `open`."""
        self._opening += 1
        mirror, self._mirror = self._mirror, None
        if mirror:
            if mirror.complete:
                self._forget_mirror()
            self._named = mirror.named
            mirror.stop()

    def kernel_ended(self, *, nothing_left: bool = False) -> None:
        """Stop, and say where the kernel's last files are, unless they have come back or there is `nothing_left`."""
        self.pause()
        if self._unfetched and not nothing_left:
            self._notices.tell_lasting(self._unfetched)
        self._forget_mirror()

    def _forget_mirror(self) -> None:
        if self._unfetched:
            self._unfetched = None
            self._reminders.set_unfetched()

    async def detach(self) -> None:
        """Bring both sides up to date, and stop. The kernel lives on."""
        await self.flush()
        await self.close()

    async def hand_over(self) -> None:
        """Stop. What the kernel writes from now on is fetched with the result of its run."""
        await self.close()
        self._forget_mirror()

    async def close(self) -> None:
        """Fetch what is left, and stop."""
        try:
            if self._mirror:
                await self._mirror.close()
        finally:
            self.pause()

    def leave(self, unshown: list[str]) -> None:
        """Leave to the next kernel for this folder the notices that nobody has seen. This is the last call."""
        self.pause()
        self._reminders.close([text for text in unshown if text in self._notices.lasting])


@contextlib.contextmanager
def _probe(folder: Path) -> Iterator[str | None]:
    """A path that exists on both machines need not be one folder. A file that appears in both shows that it is."""
    probe = folder / f"{OURS}-probe-{os.urandom(8).hex()}"
    try:
        probe.touch(exist_ok=False)
    except OSError:
        yield None
        return
    try:
        yield probe.name
    finally:
        probe.unlink(missing_ok=True)


def _limits() -> Limits:
    def limit(name: str, parse: Callable[[str, str], float], default: int) -> int:
        name = f"RAYKERNELS_SYNC_{name}"
        value = int(parse(os.environ[name], name)) if os.environ.get(name) else default
        if not 1 <= value < 2**62:
            raise InvalidRequest(f"{name} must be at least 1 and below 2^62, not {os.environ[name]!r}.")
        return value

    usual = Limits()
    return Limits(
        limit("MAX_FILES", parse_amount, usual.files),
        limit("MAX_TOTAL", parse_size, usual.total),
        limit("MAX_FILE_SIZE", parse_size, usual.file),
        limit("MAX_NAMED", parse_size, usual.named),
    )
