"""Which of a kernel's checkpoints are kept."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path

from ..config import Config
from ..model import Request
from ..wire.checkpoints import Entry

MOST_UNNAMED = 20
"""How many checkpoints are kept that a user asked for and gave no name."""
MOST_NAMED = 200
"""How many named checkpoints a namespace may have."""


def is_automatic(request: Request, config: Config) -> bool:
    """Whether a kernel checkpoints by itself: as its request says, or else its profile, or else the cluster."""
    profile = config.profiles.get(request.profile or "")
    choices = (request.checkpoints, profile.checkpoints if profile else None, config.checkpoints.enabled)
    return not request.kernel_name and next(choice for choice in choices if choice is not None)


def quota(request: Request, config: Config) -> int:
    """How many bytes the checkpoints of the kernel's namespace may take, in the store and on each node."""
    own = config.quota(request).checkpoints
    return int(config.checkpoints.quota if own is None else own)


def newest_first(entries: Iterable[Entry]) -> list[Entry]:
    """Sort the entries. Of two with one id, the later one in `entries` stays."""
    by_id = {entry.id: entry for entry in entries}
    return sorted(by_id.values(), key=lambda entry: entry.checkpoint.created, reverse=True)


def kept(entries: Iterable[Entry], count: int) -> list[Entry]:
    """Return the named checkpoints, the newest unnamed ones, and the newest `count` automatic ones.

    The last automatic one before the latest restart also stays, so that a restart by mistake can be taken back.
    """
    ordered = newest_first(entries)
    automatic = [entry for entry in ordered if entry.is_automatic]
    current = [entry for entry in automatic if entry.lineage == automatic[0].lineage]
    earlier = [entry for entry in automatic if entry.lineage != automatic[0].lineage]
    named = [entry for entry in ordered if entry.checkpoint.name]
    unnamed = [entry for entry in ordered if not entry.is_automatic and not entry.checkpoint.name]
    return newest_first([*named, *unnamed[:MOST_UNNAMED], *current[:count], *earlier[: int(count > 1)]])


def room_on_disk(folder: Path) -> int:
    """Return the bytes that automatic checkpoints may take there. They leave a tenth of the disk free, up to 1 GiB."""
    disk = shutil.disk_usage(folder)
    return max(0, disk.free - min(disk.total // 10, 2**30))


def first_delay(new_neighbours: int) -> float:
    """For how many seconds a new kernel puts off its automatic checkpoints.

    A kernel's first one takes about a second of CPU, which is wasted on a kernel that is closed soon after. If many
    began together, they would starve the starts behind them.
    """
    return min(max(new_neighbours, 2), 30)
