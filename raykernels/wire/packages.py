"""What a kernel is to install over its node's environment, and what it has installed."""

from __future__ import annotations

from msgspec import Struct

LOCK_FILE = "uv.lock"
PYPROJECT = "pyproject.toml"
MAX_CARRIED = 100 * 2**20
"""How many bytes of installed files go to another node as they are. Larger packages come from the index."""


class PackageSpec(Struct, frozen=True, omit_defaults=True):
    """The `packages` of `start`, read on the user's machine. It may hold credentials, so only `Launch` carries it."""

    label: str
    """What the user calls it: a file's name, or the first few requirements."""
    requirements: tuple[str, ...] = ()
    """Lines of a requirements file that refer to no other file."""
    constraints: tuple[str, ...] = ()
    files: dict[str, bytes] = {}
    """A lock file, a pyproject.toml and local wheels, by their paths from the folder in which uv runs."""
    options: tuple[str, ...] = ()
    """Arguments for uv that hold no secret."""
    index: dict[str, str] = {}
    """The user's index settings, as `packages.indexes` describes them."""
    sources: tuple[str, ...] = ()
    """The project's own source folders, as paths from the working directory. They go on the import path."""
    version: int = 1


class Layers(Struct, frozen=True):
    """The names of the two folders in scratch that a kernel imports from. An empty name means the usual one."""

    built: str = ""
    """The folder that holds what `packages` asked for."""
    overlay: str = ""
    """The folder that holds what `%pip` installs."""


class Added(Struct, frozen=True):
    """A distribution that `%pip` installed. The digest tells two builds of one version apart."""

    version: str
    digest: str


class Frozen(Struct, frozen=True):
    """A kernel's packages at one moment, from which another node gets the same ones."""

    layers: Layers = Layers()
    versions: dict[str, str] = {}
    """Every version that the kernel saw when its `packages` were built, the node's own included."""
    added: dict[str, Added] = {}
    version: int = 1


class Installed(Struct, frozen=True):
    """What a kernel can import, and the values by which a requirement's marker is judged there."""

    versions: dict[str, str]
    markers: dict[str, str]
