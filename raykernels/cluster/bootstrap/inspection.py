"""Finds out what a node lacks of raykernels. This imports none of our dependencies, since they may be missing."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[2]


def requirements() -> list[str]:
    """Return what this raykernels depends on, or nothing if it runs without having been installed."""
    try:
        return importlib.metadata.requires("raykernels") or []
    except importlib.metadata.PackageNotFoundError:
        return []


def inspector() -> Any:
    """A function that is pickled by value, so it runs on nodes that lack raykernels."""

    def inspect(requirements: list[str], folder: str | None = None) -> tuple[str | None, list[str]]:
        """The fingerprint of the raykernels here, and the requirements that are not met."""
        import hashlib
        import importlib.metadata
        import importlib.util
        import pathlib

        from packaging.requirements import Requirement

        def met(requirement: Requirement) -> bool:
            try:
                return requirement.specifier.contains(importlib.metadata.version(requirement.name), prereleases=True)
            except importlib.metadata.PackageNotFoundError:
                return False

        needed = [r for r in map(Requirement, requirements) if not r.marker or r.marker.evaluate({"extra": ""})]
        missing = [f"{r.name}{r.specifier}" for r in needed if r.name != "ray" and not met(r)]
        if folder is None and (spec := importlib.util.find_spec("raykernels")) and spec.origin:
            folder = str(pathlib.Path(spec.origin).parent)
        if folder is None:
            return None, missing
        sources = b"".join(file.read_bytes() for file in sorted(pathlib.Path(folder).rglob("*.py")))
        return hashlib.sha256(sources).hexdigest()[:12], missing

    return inspect
