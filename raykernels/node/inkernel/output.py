"""A kernel's stdout and stderr."""

from __future__ import annotations

from ipykernel import iostream

MOST_BUFFERED = 2**20
"""How many characters may wait to be sent."""


class OutStream(iostream.OutStream):
    """Skips a flush when nothing was written. ipykernel's six flushes in each cell take a sixth of a trivial one."""

    _writes = _flushed = _buffered = 0

    def write(self, string: str) -> int | None:  # type: ignore[override]
        """Flush by size as well as by time, since a fast writer would otherwise make a message too large to send."""
        if isinstance(string, str) and len(string) > MOST_BUFFERED:
            for start in range(0, len(string), MOST_BUFFERED):
                self.write(string[start : start + MOST_BUFFERED])
            return len(string)
        try:
            written = super().write(string)
        finally:
            self._writes += 1
        self._buffered += len(string)
        if self._buffered >= MOST_BUFFERED:
            self.flush()
        return written

    def flush(self, *, always: bool = False) -> None:
        """With `always`, this flushes in any case, and so waits for whatever else the kernel has published."""
        if (writes := self._writes) != self._flushed or always:
            self._buffered = 0
            super().flush()
            self._flushed = writes
