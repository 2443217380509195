"""The state of a kernel's process before any cell ran."""

import os
import resource
import sys
from typing import NamedTuple


class Baseline(NamedTuple):
    """How raykernels set the kernel up. Only what the user changed since then belongs in a snapshot."""

    folder: str
    path: list[str]
    environ: dict[str, str]
    limits: dict[int, tuple[int, int]]
    """The soft and hard value of each resource limit. A kernel of release 0.1 has a baseline without them."""

    @classmethod
    def now(cls) -> "Baseline":
        kinds = (value for name, value in vars(resource).items() if name.startswith("RLIMIT_"))
        return cls(os.getcwd(), list(sys.path), dict(os.environ), {kind: resource.getrlimit(kind) for kind in kinds})
