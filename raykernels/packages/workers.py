"""Gives a kernel's Ray tasks and actors the kernel's packages, on whichever node they run.

`stage` writes a folder for `py_modules`. It is a package called `sitecustomize`, so a worker's interpreter imports it
before anything else, Ray included. The first worker on a node then runs this module, which builds the layers there.
No credential is in the folder, since Ray stores it.
"""

from __future__ import annotations

import io
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct

from ..errors import InvalidRequest
from ..wire.packages import Frozen, PackageSpec
from . import layers
from .installed import SITE, node_sites
from .overlay import Overlay

PIECE = 8 * 2**20
"""Ray advises users to exclude any file of 10 MiB, so the archive of wheels is cut into smaller ones."""


class _Order(Struct, frozen=True):
    scratch: str
    spec: PackageSpec | None
    frozen: Frozen


def stage(folder: Path, scratch: Path, overlay: Overlay) -> list[str]:
    """Fill `folder`. Return the names of the packages that other nodes must fetch without the user's credentials."""
    build = layers.build_of(overlay.built) if overlay.built else None
    has_secrets = bool(build and build.had_secrets)
    archive = io.BytesIO()
    left_out = layers.write_wheels(overlay, archive, [layers.ADDED, *([layers.BUILT] if has_secrets else [])])
    folder.mkdir()
    for number, start in enumerate(range(0, archive.tell(), PIECE)):
        (folder / f"wheels-{number:03}").write_bytes(archive.getbuffer()[start : start + PIECE])
    order = _Order(str(scratch), build.spec if build else None, layers.freeze(overlay))
    (folder / "order").write_bytes(msgspec.msgpack.encode(order))
    below = [site for site in node_sites() if Path(site) not in overlay.sites]
    shutil.copyfile(Path(__file__).with_name("worker_start.py"), folder / "__init__.py")
    (folder / "kernel").write_text(json.dumps({"python": sys.version_info[:2], "sites": below}))
    return left_out if has_secrets else []


def _build(folder: Path) -> list[Path]:
    """Return the prefixes that a worker on this node imports from."""
    order = msgspec.msgpack.decode((folder / "order").read_bytes(), type=_Order)
    scratch = Path(order.scratch)
    try:
        scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # this node is laid out differently
        scratch = folder
    with tempfile.NamedTemporaryFile() as archive:
        for piece in sorted(folder.glob("wheels-*")):
            archive.write(piece.read_bytes())
        archive.flush()
        builder = layers.Builder(scratch, order.spec, os.environ, lambda text, warning=False: None, Path(archive.name))
        built = builder.built(order.frozen)
        prefixes = [built] if built else []
        if order.frozen.added:
            usual = builder.usual_overlay(built, order.frozen.layers.overlay)
            is_same = layers.agrees(usual, order.frozen.added)
            prefixes.insert(0, usual.root if is_same else builder.added(order.frozen.added))
    return prefixes


def main(folder: Path, answer: Path) -> None:
    try:
        prefixes = _build(folder)
    except (InvalidRequest, OSError) as error:
        sys.exit(str(error))
    draft = answer.with_name(f"{answer.name}.{os.getpid()}")
    draft.write_text(json.dumps([[str(prefix), str(prefix / SITE)] for prefix in prefixes]))
    draft.replace(answer)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
