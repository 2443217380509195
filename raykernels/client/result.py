"""The result of running a cell."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..errors import CellError


@dataclass(frozen=True, repr=False)
class Result:
    code: str
    outputs: list[dict[str, Any]] = field(default_factory=list)
    """The cell's outputs, in nbformat."""
    error: CellError | None = None
    """The cell's exception, if it raised one. It has `ename`, `evalue` and `traceback`."""
    execution_count: int | None = None
    running: bool = False
    """Whether the cell is still running. Only `Kernel.outputs()` returns such results."""

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def stdout(self) -> str:
        return self._stream("stdout")

    @property
    def stderr(self) -> str:
        return self._stream("stderr")

    def _stream(self, name: str) -> str:
        return "".join(o["text"] for o in self.outputs if o["output_type"] == "stream" and o["name"] == name)

    @property
    def text(self) -> str | None:
        """The cell's value as plain text."""
        values = [o["data"].get("text/plain") for o in self.outputs if o["output_type"] == "execute_result"]
        return values[-1] if values else None

    def raise_for_error(self) -> Result:
        if self.error:
            raise self.error
        return self

    def __repr__(self) -> str:
        parts = {name: value for name in ("stdout", "stderr", "text") if (value := getattr(self, name))}
        parts |= {"error": str(self.error)} if self.error else {}
        return f"Result({', '.join([f'ok={self.ok}', *(f'{name}={value!r}' for name, value in parts.items())])})"

    def _repr_html_(self) -> str:
        from ..display import result_html

        return result_html(self)


def error_of(content: dict[str, Any]) -> CellError:
    return CellError(content.get("ename", "Aborted"), content.get("evalue", ""), content.get("traceback", []))
