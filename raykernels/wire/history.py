"""A kernel's recent cells and their outputs, within a fixed amount of memory."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from . import jupyter
from .journal import Part
from .jupyter import CONTENT, PARENT, Message
from .ops import Cell

MAX_CELLS = 100
MAX_CELL = 2**20
MAX_TOTAL = 3 * 2**20
_OUTPUTS = frozenset({"stream", "display_data", "update_display_data", "execute_result", "error", "clear_output"})


class Outputs:
    """Folds iopub messages into nbformat outputs, as a notebook does."""

    def __init__(self) -> None:
        self._outputs: list[dict[str, Any]] = []
        self._displays: dict[str, list[dict[str, Any]]] = {}
        self._clear = False

    def add(self, msg_type: str, content: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the output that this message stands for, if any."""
        if msg_type not in _OUTPUTS:
            return None
        if msg_type == "clear_output":
            self._clear = bool(content.get("wait"))
            if not self._clear:
                self._outputs.clear()
            return None
        output = {"output_type": msg_type, **{key: value for key, value in content.items() if key != "transient"}}
        display_id = (content.get("transient") or {}).get("display_id")
        if msg_type == "update_display_data":
            for shown in self._displays.get(display_id or "", []):
                shown.update(data=content.get("data", {}), metadata=content.get("metadata", {}))
            return {**output, "output_type": "display_data"}
        if self._clear:
            self._outputs.clear()
            self._clear = False
        last = self._outputs[-1] if self._outputs else {}
        if msg_type != "stream":
            self._outputs.append(output)
        elif last.get("output_type") == "stream" and last["name"] == content.get("name"):
            last["text"].append(content.get("text", ""))
        else:
            self._outputs.append(
                {"output_type": "stream", "name": content.get("name"), "text": [content.get("text", "")]}
            )
        if display_id:
            self._displays.setdefault(display_id, []).append(output)
        return output

    def result(self) -> list[dict[str, Any]]:
        return [{**o, "text": "".join(o["text"])} if o["output_type"] == "stream" else o for o in self._outputs]


@dataclass
class _Cell:
    request: Part
    messages: deque[tuple[str, Part]] = field(default_factory=deque)
    size: int = 0
    cut: int = 0
    running: bool = True


class History:
    """A kernel's recent cells. Their messages are stored unparsed, and become outputs only when they are asked for."""

    def __init__(self, earlier: list[Cell] | None = None) -> None:
        self._cells: dict[str, _Cell] = {}
        self._size = 0
        for cell in earlier or []:
            self._begin(cell.id, jupyter.dumps({"code": cell.code, "execution_count": cell.execution_count}))
            for output in cell.outputs:
                self._keep(self._cells[cell.id], output["output_type"], jupyter.dumps(output))
            self._cells[cell.id].cut += cell.cut
        self.finish_all()

    def add(self, msg_type: str, message: Message) -> None:
        if msg_type == "execute_input":
            self._begin(jupyter.header_of(message[PARENT]).msg_id, message[CONTENT])
        elif msg_type in _OUTPUTS and (cell := self._cells.get(jupyter.header_of(message[PARENT]).msg_id)):
            self._keep(cell, msg_type, message[CONTENT])

    def add_fatal(self, request: Message) -> None:
        """Record the cell that a process died in, which it may not have announced on iopub yet."""
        header, content = jupyter.header_of(request[jupyter.HEADER]), jupyter.loads(request[CONTENT])
        if header.msg_type == "execute_request" and header.msg_id not in self._cells and not content.get("silent"):
            self._begin(header.msg_id, jupyter.dumps({"code": content.get("code", "")}))

    def finish(self, msg_id: str) -> None:
        if cell := self._cells.get(msg_id):
            cell.running = False

    def finish_all(self) -> None:
        for cell in self._cells.values():
            cell.running = False

    def _begin(self, msg_id: str, request: Part) -> None:
        if len(request) > MAX_CELL // 16:
            content = jupyter.loads(request)
            request = jupyter.dumps({**content, "code": str(content.get("code"))[: MAX_CELL // 64] + "..."})
        if again := self._cells.pop(msg_id, None):
            self._size -= again.size
        self._cells[msg_id] = _Cell(request, size=len(request))
        self._size += len(request)
        self._forget()

    def _keep(self, cell: _Cell, msg_type: str, content: Part) -> None:
        if len(content) > MAX_CELL // 2:
            # Of one long print, the end is kept; a large picture is not.
            whole = jupyter.loads(content) if msg_type == "stream" else {}
            tail = jupyter.dumps({**whole, "text": whole.get("text", "")[-MAX_CELL // 16 :]})
            cell.cut += len(content) - len(tail)
            if not whole:
                return
            content = tail
        before = cell.size
        cell.messages.append((msg_type, content))
        cell.size += len(content)
        while cell.size > MAX_CELL:
            cut = len(cell.messages.popleft()[1])
            cell.size, cell.cut = cell.size - cut, cell.cut + cut
        self._size += cell.size - before
        self._forget()

    def _forget(self) -> None:
        while len(self._cells) > MAX_CELLS or self._size > MAX_TOTAL:
            self._size -= self._cells.pop(next(iter(self._cells))).size

    def last_count(self) -> int:
        """The execution count of the last cell that began, or zero."""
        counts = (jupyter.loads(cell.request).get("execution_count") for cell in reversed(self._cells.values()))
        return next((count for count in counts if isinstance(count, int)), 0)

    def cells(self) -> list[Cell]:
        cells = []
        for msg_id, cell in self._cells.items():
            outputs, request = Outputs(), jupyter.loads(cell.request)
            for msg_type, content in cell.messages:
                outputs.add(msg_type, jupyter.loads(content))
            code, count = str(request.get("code", "")), request.get("execution_count")
            cells.append(Cell(msg_id, code, count, outputs.result(), cell.running, cell.cut))
        return cells
