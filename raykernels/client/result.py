"""The result of running a cell."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import CellError
from ..units import format_size
from ..wire.ops import Cell

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml")


class Image(NamedTuple):
    mime_type: str
    data: bytes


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
    cut: int = 0
    """How many characters of its output were not kept."""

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

    @property
    def images(self) -> list[Image]:
        """One image for each output that shows any."""
        images = []
        for data in (output.get("data", {}) for output in self.outputs):
            if kind := next((kind for kind in _IMAGES if kind in data), None):
                images.append(Image(kind, data[kind].encode() if "svg" in kind else base64.b64decode(data[kind])))
        return images

    @property
    def tables(self) -> list[list[list[str]]]:
        """The text of each HTML table that the cell showed, by row and column. A long one is cut as it was shown."""
        from .html_tables import tables_in

        pages = (output.get("data", {}).get("text/html", "") for output in self.outputs)
        return [table for page in pages for table in tables_in(page)]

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


def result_of(cell: Cell) -> Result:
    errors = [error_of(output) for output in cell.outputs if output["output_type"] == "error"]
    text = f"[raykernels] {format_size(cell.cut)} of this cell's output was not kept.\n"
    note = [{"output_type": "stream", "name": "stderr", "text": text}] if cell.cut else []
    error = errors[-1] if errors else None
    return Result(cell.code, note + cell.outputs, error, cell.execution_count, cell.running, cell.cut)
