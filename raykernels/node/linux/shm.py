"""Where this node's object store really is, read from /proc by one of Ray's workers."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ...policy import health
from ...wire.health import NodeShm, Platform
from . import cgroups, mounts
from .mounts import PROC

SHM = Path("/dev/shm")
_PLASMA = r"(/(?:.*/)?plasma\w{6})(?: \(deleted\))?"
_MAPPING = re.compile(rf"^(\w+)-(\w+) \S+ \S+ (\w+):(\w+) \d+ +{_PLASMA}$", re.MULTILINE)


class _Mapped(NamedTuple):
    path: Path
    size: int
    device: int


def store_warning() -> str | None:
    """Return a warning for a user whose kernel starts on this node, if the object store is on disk."""
    try:
        store = _locate(_raylet_flags())
    except OSError:
        return None
    return f"On this node, {health.on_disk(store)}" if store.placement == "disk" else None


def inspect(node_id: str) -> NodeShm:
    """Return what /proc and the filesystems say about the store. Raise OSError where there is no Linux /proc."""
    flags = _raylet_flags()
    store = _locate(flags)
    touched = None
    fallback = 0
    for path, status in _raylet_files().items():
        if path == store.path:
            touched = min(status.st_blocks * 512, store.capacity or 0)
        else:
            fallback += status.st_size
    _, free = _space(Path(store.path or "/").parent)
    spills = Path(flags.get("fallback_directory", "/")) / f"ray_spilled_objects_{node_id}"
    return replace(store, touched=touched, fallback=fallback, spilled=_folder_size(spills), filesystem_free=free)


def platform(environ: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Platform:
    """Return the platform that this node runs on, which decides how the size of /dev/shm is set."""
    if "KUBERNETES_SERVICE_HOST" in environ or os.path.exists(root / "var/run/secrets/kubernetes.io"):
        return "jupyterhub" if "JUPYTERHUB_API_URL" in environ else "kubernetes"
    if environ.get("AWS_EXECUTION_ENV") == "AWS_ECS_FARGATE":
        return "fargate"
    if "ECS_CONTAINER_METADATA_URI_V4" in environ or "ECS_CONTAINER_METADATA_URI" in environ:
        return "ecs"
    return "docker" if os.path.exists(root / ".dockerenv") or os.path.exists(root / "run/.containerenv") else "host"


def _locate(flags: Mapping[str, str]) -> NodeShm:
    mapped = [
        _Mapped(Path(path), int(end, 16) - int(start, 16), os.makedev(int(major, 16), int(minor, 16)))
        for start, end, major, minor, path in _MAPPING.findall(os.fsdecode((PROC / "self/maps").read_bytes()))
    ]
    if not mapped:
        raise OSError("this process has not mapped an object store")
    # Objects that overflowed are mapped too, each from a file of its own with a name like the store's.
    capacity = int(flags.get("object_store_memory", 0)) or max(file.size for file in mapped)
    store = min(mapped, key=lambda file: abs(file.size - capacity))
    mount = mounts.holding(store.path, store.device)
    if mount is None:
        raise OSError(f"no mount holds {store.path}")
    shm_size, shm_free = _space(SHM)
    return NodeShm(
        placement="memory" if health.in_memory(mount.filesystem) else "disk",
        path=str(store.path),
        filesystem=mount.filesystem,
        network=health.on_network(mount.filesystem, mount.source),
        capacity=capacity,
        shm_size=shm_size,
        shm_free=shm_free,
        memory_limit=cgroups.limit(),
        platform=platform(),
    )


def _raylet() -> Path:
    return PROC / os.environ.get("RAY_RAYLET_PID", str(os.getppid()))


def _raylet_flags() -> dict[str, str]:
    """Return the raylet's flags, or none if it cannot be seen, as from a worker in a container of its own."""
    try:
        arguments = os.fsdecode((_raylet() / "cmdline").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name[2:]: value for name, _, value in (argument.partition("=") for argument in arguments)}


def _raylet_files() -> dict[str, os.stat_result]:
    """Stat the store and its fallback files. They are unlinked, so only the raylet's descriptors lead to them."""
    files = {}
    with contextlib.suppress(OSError):
        for link in (_raylet() / "fd").iterdir():
            with contextlib.suppress(OSError):  # closed meanwhile
                if match := re.fullmatch(_PLASMA, os.readlink(link)):
                    files[match[1]] = link.stat()
    return files


def _space(folder: Path) -> tuple[int, int] | tuple[None, None]:
    """Return the size and free bytes of a folder's filesystem. A ramfs, or a tmpfs with no limit, has neither."""
    try:
        status = os.statvfs(folder)
    except OSError:
        return None, None
    return (status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize) if status.f_blocks else (None, None)


def _folder_size(folder: Path) -> int:
    size = 0
    with contextlib.suppress(OSError):
        for file in folder.iterdir():
            with contextlib.suppress(OSError):  # deleted meanwhile
                size += file.stat().st_size
    return size
