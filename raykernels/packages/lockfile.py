"""The few facts that we need from a uv.lock. uv reads the rest.

uv writes the file in one layout, which patterns read a hundred times faster than a TOML parser does. That matters,
since the file is read at every start.
"""

from __future__ import annotations

import functools
import posixpath
import re
from typing import NamedTuple

from packaging.utils import canonicalize_name

from .text import named_requirements

FOLDERS = ("editable", "directory")
"""The kinds of source that are a project's own code."""
_HEAD = re.compile(r'name = "(.+)"\n(?:version = "(.+)"\n)?source = \{ ([\w-]+) = "(.*?)"')


class Locked(NamedTuple):
    name: str
    version: str
    kind: str
    """The kind of its source, such as "registry", "git" or "editable"."""
    place: str
    local_files: list[str]
    """The paths of its wheels and source archive, if they are on the user's machine."""


def packages(text: str) -> list[Locked]:
    found = []
    for entry in text.split("\n[[package]]\n")[1:]:
        if head := _HEAD.match(entry):
            name, version, kind, place = head.groups("")
            files = [place] if kind == "path" else []
            if kind == "registry" and "://" not in place:
                files = [posixpath.join(place, file) for file in re.findall(r'\{ path = "(.+?)"', entry)]
            found.append(Locked(name, version, kind, place, files))
    return found


@functools.lru_cache(maxsize=4)
def unmet(text: str, dependencies: tuple[str, ...], overrides: tuple[str, ...]) -> tuple[str, ...]:
    """Return the dependencies that no locked version meets. uv may have had cause to pass over one with a marker."""
    locked = packages(text)
    overridden = {canonicalize_name(each.name) for each in named_requirements(overrides)}
    found = []
    for wanted in named_requirements(dependencies):
        name = canonicalize_name(wanted.name)
        versions = [each.version for each in locked if each.name == name]
        is_met = any(not version or wanted.specifier.contains(version, prereleases=True) for version in versions)
        if not (is_met or wanted.marker or name in overridden):
            found.append(f"{wanted.name}{wanted.specifier}")
    return tuple(found)
