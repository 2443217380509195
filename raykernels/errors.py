"""The errors that users see. Each message says what failed, the numbers, and the next step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any


class RayKernelsError(Exception):
    """The base of every error that raykernels raises."""


class InvalidRequest(RayKernelsError, ValueError):
    """An argument, option or config value is wrong."""


class Infeasible(RayKernelsError):
    """No node can ever hold the request."""


class QuotaExceeded(RayKernelsError):
    """The request would take a namespace past its quota."""


class StartTimeout(RayKernelsError):
    """The resources did not come in time."""


class ExecutionTimeout(RayKernelsError):
    """A cell ran past its timeout and was interrupted."""

    result: Any = None
    """The cell's `Result`, with its output so far."""


class StateLoss(RayKernelsError):
    """Going on would lose variables. `skipped` maps each to the reason."""

    def __init__(self, message: str, skipped: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.skipped = dict(skipped or {})


class KernelNotFound(RayKernelsError):
    """No living kernel has that name."""


class KernelDied(RayKernelsError):
    """The kernel ended; the message says why."""

    result: Any = None
    """The `Result` of the cell that `execute` was running, with its output so far."""


class ClusterUnreachable(RayKernelsError):
    """The cluster or its relay does not answer."""


class AccessDenied(RayKernelsError):
    """The credential is missing or wrong, or does not allow this."""


class IsolationUnavailable(RayKernelsError):
    """The isolation that was asked for cannot be given."""


class CellError(RayKernelsError):
    """An exception in a cell, raised here by `Result.raise_for_error()`."""

    def __init__(self, ename: str, evalue: str, traceback: list[str]) -> None:
        super().__init__(ename, evalue, traceback)
        self.ename, self.evalue = ename, evalue
        self.traceback = [re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]", "", str(line)) for line in traceback]
        """Its lines, without the codes that colour them in a terminal."""

    def __str__(self) -> str:
        return f"{self.ename}: {self.evalue}"

    def _render_traceback_(self) -> list[str]:
        """IPython draws this in place of the local traceback."""
        return self.args[2] or [str(self)]
