"""Finds or builds the layers that a kernel imports from, and freezes them so that another node can have the same."""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import socket
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..errors import InvalidRequest
from ..wire.packages import MAX_CARRIED, Added, Frozen, Layers, PackageSpec
from . import indexes, installed, store
from .installed import SITE, Distribution
from .installer import Installer
from .overlay import Overlay, links_to_node

BUILT, ADDED = "built", "added"
"""The folders of an archive of wheels."""
_BUILD = "build.msgpack"
_FOR = "-for-"


class Say(Protocol):
    """Gives the user a line of progress, or a warning."""

    def __call__(self, text: str, warning: bool = False) -> None: ...


class Build(Struct, frozen=True):
    """The record that lies beside a built layer."""

    versions: dict[str, str]
    """Those of the layer and of the node, at the time."""
    warning: str
    spec: PackageSpec
    """What was asked for, without credentials."""
    had_secrets: bool
    version: int = 1


_BUILD_DECODER = msgspec.msgpack.Decoder(Build)


class WheelsNeeded(Exception):
    """The node lacks what `%pip` installed, and was not given the archive of wheels."""


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="sorted")).hexdigest()[:16]


class Builder:
    """Makes the layers of one kernel, or of one Ray worker. It must run in the node's own interpreter."""

    def __init__(
        self,
        scratch: Path,
        spec: PackageSpec | None,
        environ: Mapping[str, str],
        say: Say,
        archive: Path | None = None,
    ) -> None:
        self._scratch = scratch
        self._spec = spec
        self._environ = environ
        self._say = say
        self._archive = archive

    def _entry(self, name: str) -> Path:
        return self._scratch / store.ENTRIES / name

    def built(self, frozen: Frozen) -> Path | None:
        """Return the prefix that has the spec's packages, at the versions that `frozen` has if it has any."""
        if (spec := self._spec) is None:
            return None
        node = _node(installed.node_state())
        public = indexes.without_secrets(spec)
        # A new password needs no new build, but a URL's query may also say which file is meant.
        content = replace(public, label="", sources=()), [line.partition("?")[2] for line in spec.requirements]
        name = f"{node}-{digest_of(content)}"
        if frozen.layers.built.startswith(node) and self._has(frozen.layers.built, frozen.versions):
            name = frozen.layers.built
        elif frozen.versions and not self._has(name, frozen.versions):
            name = f"{node}-{digest_of(content, frozen.versions)}"

        def fill(prefix: Path) -> None:
            self._say(f"Installing {spec.label} on {socket.gethostname()}.")
            installer = self._installer()
            with tempfile.TemporaryDirectory() as folder:
                installer.build(prefix, frozen.versions, self._wheels(BUILT, folder))
            versions = installed.versions([prefix / SITE, *installed.node_sites()])
            build = Build(versions, installer.warning, public, public != spec)
            prefix.with_name(_BUILD).write_bytes(msgspec.msgpack.encode(build))

        prefix = self._fill_once(name, fill)
        if warning := build_of(prefix).warning:
            self._say(warning, warning=True)
        return prefix

    def _has(self, name: str, versions: Mapping[str, str]) -> bool:
        """Whether that entry is built, and differs from `versions` in no package that both have."""
        if not store.is_filled(self._entry(name)):
            return False
        built = build_of(self._entry(name) / "prefix").versions
        return all(versions.get(package, version) == version for package, version in built.items())

    def _fill_once(self, name: str, fill: Callable[[Path], None]) -> Path:
        waiting = "Waiting for another kernel that is installing the same packages."
        return store.fill_once(store.hold(self._scratch, name), fill, lambda: self._say(waiting))

    def _installer(self) -> Installer:
        environ = dict(self._environ)
        if environ.get("HOME") == str(self._scratch):  # in a sandbox, where the cache counts against the quota
            environ.setdefault("UV_CACHE_DIR", str(store.hold(self._scratch, "cache") / "uv"))
        return Installer(self._spec or PackageSpec("what %pip had installed"), environ, self._say)

    def _wheels(self, layer: str, folder: str) -> list[Path]:
        if self._archive is None:
            return []
        with zipfile.ZipFile(self._archive) as archive:
            return [Path(archive.extract(name, folder)) for name in archive.namelist() if name.startswith(layer)]

    def usual_overlay(self, built: Path | None, name: str = "") -> Overlay:
        """Return the named overlay, or else the one that the namespace's kernels with these packages share."""
        if name and (self._entry(name) / "overlay").exists() and name.startswith(_own_prefix(built)):
            return Overlay(store.hold(self._scratch, name) / "overlay", built)
        if built:
            return Overlay(built.with_name("overlay"), built)
        return Overlay(self._scratch / ".packages" / _interpreter())

    def installed_by_pip(self, layers: Layers) -> dict[str, str]:
        """Return the versions in the overlay of a kernel that had these layers."""
        built = self._entry(layers.built) / "prefix" if layers.built else None
        return installed.versions([self.usual_overlay(built, layers.overlay).site])

    def overlay(self, kernel: str, frozen: Frozen | None, *, arriving: bool) -> Overlay:
        """Return the kernel's overlay, ready for use.

        The usual overlay is shared, so it is never changed here. If it does not have the versions that this kernel
        must have, the kernel gets one of its own. A kernel that is `arriving` must have those of `frozen.added`. One
        that has `frozen` and is not arriving is restarting, and keeps the overlay that it had.
        """
        restarting = frozen is not None and not arriving
        frozen = frozen or Frozen()
        built = self.built(frozen)
        overlay = self.usual_overlay(built, frozen.layers.overlay)
        if restarting or not (built or arriving) or agrees(overlay, frozen.added):
            return overlay.make()
        own = Overlay(store.hold(self._scratch, _own_prefix(built) + kernel) / "overlay", built)
        if own.python.exists() and agrees(own, frozen.added):
            return own.make()
        if frozen.added:
            if self._archive is None:
                raise WheelsNeeded
            self._say("Installing what %pip had installed.")
        shutil.rmtree(own.root, ignore_errors=True)
        own.make()
        try:
            self._add(own.root, frozen.added)
        except InvalidRequest as error:  # The variables that do not need those packages can still be had.
            self._say(str(error).rpartition("\n")[0], warning=True)
        return own

    def added(self, added: Mapping[str, Added]) -> Path:
        """Return a prefix that holds what `%pip` installed, and that nothing changes afterwards."""
        name = f"{_node(installed.node_state())}-{digest_of(added)}"
        return self._fill_once(name, lambda prefix: self._add(prefix, added))

    def _add(self, prefix: Path, added: Mapping[str, Added]) -> None:
        if added:
            with tempfile.TemporaryDirectory() as folder:
                versions = {name: distribution.version for name, distribution in added.items()}
                self._installer().install_exactly(prefix, versions, self._wheels(ADDED, folder))


def look_ahead() -> None:
    """Do what is the same for all of a node's kernels. A template calls this, so that none of their starts has to."""
    _node(installed.node_state())
    links_to_node()


@functools.lru_cache(maxsize=1)
def _node(state: tuple[tuple[str, int], ...]) -> str:
    """Return the start of the names of entries that were built over this very environment."""
    infos = sorted(name for site, _ in state for name in os.listdir(site) if name.endswith("-info"))
    return digest_of(_interpreter(), infos)[:8]


def _interpreter() -> str:
    return hashlib.sha256(f"{sys.prefix} {os.path.realpath(sys.executable)}".encode()).hexdigest()[:12]


def _own_prefix(built: Path | None) -> str:
    """Return the start of the names of the overlays that single kernels have over this layer."""
    return f"{built.parent.name if built else _interpreter()}{_FOR}"


def build_of(prefix: Path) -> Build:
    return _BUILD_DECODER.decode(prefix.with_name(_BUILD).read_bytes())


def agrees(overlay: Overlay, added: Mapping[str, Added]) -> bool:
    """Whether the overlay has all of `added`, and nothing else that hides a package of the layers below."""
    found = installed.distributions([overlay.site])
    if any(name not in found or _described(found[name]) != wanted for name, wanted in added.items()):
        return False
    others = found.keys() - added.keys()
    below = installed.versions([*overlay.sites[1:], *installed.node_sites()]) if others else {}
    return all(below.get(name, found[name].version) == found[name].version for name in others)


def _described(distribution: Distribution) -> Added:
    return Added(distribution.version, installed.digest(distribution))


def names_of(overlay: Overlay) -> Layers:
    is_own = _FOR in overlay.root.parent.name
    return Layers(overlay.built.parent.name if overlay.built else "", overlay.root.parent.name if is_own else "")


def freeze(overlay: Overlay) -> Frozen:
    added = {name: _described(found) for name, found in installed.distributions([overlay.site]).items()}
    return Frozen(names_of(overlay), build_of(overlay.built).versions if overlay.built else {}, added)


def write_wheels(overlay: Overlay, file: IO[bytes], layers: Iterable[str] = (ADDED,)) -> list[str]:
    """Write an archive of wheels of these layers, and return the names of the packages that did not fit in it.

    Those that no index has come first, and then the smallest.
    """
    sites = dict(zip((ADDED, BUILT), overlay.sites, strict=False))
    candidates = []
    for layer in sites.keys() & set(layers):
        for name, distribution in installed.distributions([sites[layer]]).items():
            sizes = [path.stat().st_size for path in installed.contents(distribution).values()]
            on_index = not os.path.exists(f"{distribution.info}/direct_url.json")
            candidates.append((on_index, sum(sizes) if sizes else MAX_CARRIED + 1, name, layer, distribution))
    room, left_out = MAX_CARRIED, []
    with zipfile.ZipFile(file, "w") as archive:
        for _, size, name, layer, distribution in sorted(candidates):
            if size > room:
                left_out.append(name)
                continue
            room -= size
            wheel, data = installed.pack(distribution)
            archive.writestr(zipfile.ZipInfo(f"{layer}/{wheel}"), data)
    return left_out
