"""What kind of filesystem a path is on. Only Linux tells; elsewhere every path counts as local."""

from __future__ import annotations

import os
from pathlib import Path

from ..node.linux import mounts

_SHARED = ("nfs", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs")
_REMOTE = (*_SHARED, "9p", "fuse", "virtiofs", "vboxsf", "fakeowner")


def is_remote(path: Path) -> bool:
    """Return whether files there can change without this machine's inotify and leases knowing."""
    return _kind(path).startswith(_REMOTE)


def is_shared(path: Path) -> bool:
    """Return whether the filesystem is of a kind that a cluster's nodes mount together."""
    return _kind(path).startswith(_SHARED)


def _kind(path: Path) -> str:
    mount = mounts.holding(Path(os.path.realpath(path)))
    return mount.filesystem if mount else ""
