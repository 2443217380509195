"""A local folder as a kernel's working directory: itself where the node shares it, else a mirror."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import InvalidRequest, RayKernelsError
from ..net.rpc import Remote
from ..units import parse_amount, parse_size
from ..wire.files import FilesOpen
from .folder import identity, printable
from .ledger import place_of
from .mirror import Mirror
from .notices import Notices
from .rules import OURS, Limits

ALWAYS = "RAYKERNELS_SYNC_ALWAYS"
"""At 1, a folder is mirrored even to a node that has it."""


class Workdir:
    def __init__(self, remote: Remote, folder: Path, notice: Callable[[str], None]) -> None:
        self.kernel_name: Callable[[], str] = lambda: "KERNEL"
        """For the commands that notices suggest."""
        self._remote, self._folder = remote, folder.expanduser().resolve()
        self._limits, self._may_share = _limits(), os.environ.get(ALWAYS) != "1"
        self._notices = Notices(notice, self._limits, lambda: self.kernel_name())
        self._mirror: Mirror | None = None
        self._opening = 0

    async def open(self) -> str:
        """The folder's path on the kernel's node, after one round trip. Files follow in the background."""
        self.pause()
        opening, folder = self._opening, self._folder
        if not folder.is_dir() or printable(str(folder)) != str(folder):
            raise InvalidRequest(f"workdir {str(folder)!r} is not a folder with a UTF-8 path. Name one that is.")
        try:
            place = place_of(folder)
            with _probe(folder) as probe:
                shared = str(folder) if self._may_share else ""
                opened = await self._remote.call(FilesOpen(shared, place, probe, identity(folder)))
            if opened.mirror and opening == self._opening:
                self._mirror = Mirror(self._remote, folder, opened.root, opened.mirror, self._limits, self._notices)
        except OSError as error:
            raise RayKernelsError(f"Cannot use {folder} as the kernel's folder: {error}.") from None
        return opened.root

    async def before_cell(self) -> None:
        """Send what has changed. With nothing to send it does not suspend."""
        while mirror := self._mirror:
            await mirror.before_cell()
            if mirror is self._mirror:  # else the kernel moved meanwhile
                return

    def after_cell(self) -> None:
        if self._mirror:
            self._mirror.after_cell()

    async def flush(self) -> None:
        """Bring both sides up to date now, as before a kernel leaves its node."""
        if self._mirror:
            await self._mirror.flush()

    def pause(self) -> None:
        """Make no calls until the next `open`."""
        self._opening += 1
        mirror, self._mirror = self._mirror, None
        if mirror:
            mirror.stop()

    async def close(self) -> None:
        try:
            if self._mirror:
                await self._mirror.close()
        finally:
            self.pause()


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
    )
