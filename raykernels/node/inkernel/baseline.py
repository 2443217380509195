"""The state of a kernel's process before any cell ran."""

from typing import NamedTuple


class Baseline(NamedTuple):
    """How raykernels set the kernel up. Only what the user changed since then belongs in a snapshot."""

    folder: str
    path: list[str]
    environ: dict[str, str]
