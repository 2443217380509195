"""Where local state lives, and how private files are written."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import platformdirs


def home() -> Path:
    """This user's local state: saved clusters, keys, the embedded cluster."""
    return private_dir(Path(os.environ.get("RAYKERNELS_HOME") or platformdirs.user_data_dir("raykernels")))


def private_dir(path: Path) -> Path:
    path = path.expanduser().absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def write_private(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Replace `path` at once, readable by this user alone."""
    descriptor, draft = tempfile.mkstemp(dir=private_dir(path.parent), prefix=".draft-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder outlast a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
