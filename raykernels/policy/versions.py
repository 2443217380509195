"""Which releases of Ray the service can run on."""

from __future__ import annotations

import re

from ..errors import ClusterUnreachable

OLDEST_RAY = "2.52"


def release(version: str) -> list[int]:
    """Return the numbers in a version, which compare as the releases do."""
    return [int(number) for number in re.findall(r"\d+", version)]


def ray_problem(version: str, holder: str) -> str | None:
    """Say why this Ray is too old, or return None. `holder` is the subject of the sentence."""
    if release(version) >= release(OLDEST_RAY):
        return None
    return (
        f"{holder} has Ray {version}, and raykernels needs {OLDEST_RAY} or later: older releases lack token "
        "authentication, and the calls by which we find batch work. Upgrade Ray there."
    )


def check_ray(version: str, holder: str) -> None:
    if problem := ray_problem(version, holder):
        raise ClusterUnreachable(problem)
