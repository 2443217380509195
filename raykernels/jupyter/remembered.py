"""What this user has chosen for a notebook: the size that they have agreed to, and a kernel that was left running.

A notebook's own metadata names its size, and may have been written by anybody. So a kernel starts with that size
only if this user's record agrees with it.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from .. import logs, paths
from ..model import Resources


class Size(Struct, frozen=True):
    """As it stands in a notebook's metadata, under `raykernels`."""

    resources: Resources
    profile: str | None = None
    version: int = 1


class Remembered(Struct, frozen=True):
    kernelspec: str = ""
    """The kernelspec that the rest is about."""
    size: Size | None = None
    declined: Size | None = None
    kernel: str | None = None
    """The id of its detached kernel."""
    version: int = 1


class _Metadata(Struct):
    raykernels: Size | None = None


class _Notebook(Struct):
    metadata: _Metadata


def _file(notebook: str) -> Path:
    return paths.home() / "notebooks" / f"{hashlib.sha256(os.fsencode(notebook)).hexdigest()[:32]}.json"


def load(notebook: str, kernelspec: str) -> Remembered:
    if notebook and (file := _file(notebook)).exists():
        with logs.ignoring(f"read {file}", OSError, msgspec.DecodeError):
            if (found := msgspec.json.decode(file.read_bytes(), type=Remembered)).kernelspec == kernelspec:
                return found
    return Remembered(kernelspec)


def update(notebook: str, kernelspec: str, **changes: object) -> None:
    if notebook:
        with logs.ignoring(f"remember the choices for {notebook}", OSError):
            changed = msgspec.structs.replace(load(notebook, kernelspec), **changes)
            paths.write_private(_file(notebook), msgspec.json.encode(changed))


def agreed_size(notebook: str, remembered: Remembered) -> Size | None:
    if remembered.size:
        with logs.ignoring(f"read the size in {notebook}", OSError, msgspec.DecodeError):
            if msgspec.json.decode(Path(notebook).read_bytes(), type=_Notebook).metadata.raykernels == remembered.size:
                return remembered.size
    return None
