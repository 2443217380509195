"""This process's mount table."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")


class Mount(NamedTuple):
    device: int
    root: Path
    """The folder of the filesystem that is seen at `point`."""
    point: Path
    filesystem: str
    source: str
    options: list[str]


def table(proc: Path = PROC) -> list[Mount]:
    """Return the mounts, oldest first. The list is empty where there is no /proc."""
    try:
        lines = os.fsdecode((proc / "self/mountinfo").read_bytes()).split("\n")
    except OSError:
        return []
    mounts = []
    for line in filter(None, lines):
        before, _, after = line.partition(" - ")
        device, root, point = map(_unescape, before.split(" ")[2:5])
        filesystem, source, options = after.split(" ", 2)
        number = os.makedev(*map(int, device.split(":")))
        mounts.append(Mount(number, Path(root), Path(point), filesystem, _unescape(source), options.split(",")))
    return mounts


def holding(path: Path, device: int | None = None, proc: Path = PROC) -> Mount | None:
    """Return the mount that `path` is on.

    A file that is already open may have been mounted over since, so its `device` decides where a mount has it.
    Overlays and btrfs give their files devices that no mount has.
    """
    above = [mount for mount in table(proc) if path.is_relative_to(mount.point)]
    candidates = [mount for mount in above if mount.device == device] or above
    return max(reversed(candidates), key=lambda mount: len(mount.point.parts), default=None)


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)
