"""A kernel's stdout and stderr."""

from __future__ import annotations

from ipykernel import iostream


class OutStream(iostream.OutStream):
    """ipykernel flushes six times in each cell, and each time waits for another thread: a sixth of a trivial cell."""

    _writes = _flushed = 0

    def write(self, string: str) -> int | None:  # type: ignore[override]
        try:
            return super().write(string)
        finally:
            self._writes += 1

    def flush(self, *, always: bool = False) -> None:
        """With `always`, it also waits for what else the kernel has published."""
        if (writes := self._writes) != self._flushed or always:
            super().flush()
            self._flushed = writes
