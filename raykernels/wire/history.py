"""A kernel's recent cells and their outputs, within a fixed amount of memory."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from . import jupyter
from .calls import encode_lossy
from .journal import Part
from .jupyter import CONTENT, PARENT, Message
from .ops import Cell
from .outputs import OUTPUTS, Outputs

MAX_CELLS = 1000
MAX_CELL = 2 * 2**20
MAX_CODE = MAX_CELL // 8
MAX_TOTAL = 16 * 2**20
MAX_ANSWER = 3 * 2**20
"""How much of a history fits in one answer of the relay."""


@dataclass
class _Cell:
    request: Part
    cell_id: str
    messages: deque[tuple[str, Part]] = field(default_factory=deque)
    size: int = 0
    """The bytes of `messages`."""
    cut: int = 0
    ended: float | None = None


class History:
    """A kernel's recent cells. Their messages are stored unparsed, and become outputs only when they are asked for.

    When it is full, the oldest cells lose their outputs, and say how much they have lost.
    """

    def __init__(self, earlier: list[Cell] | None = None) -> None:
        self._cells: dict[str, _Cell] = {}
        self._with_outputs: dict[str, _Cell] = {}
        self._size = 0
        for cell in earlier or []:
            request = jupyter.dumps({"code": cell.code, "execution_count": cell.execution_count})
            kept = self._begin(cell.id, request, cell.cell_id)
            for output in cell.outputs:
                self._keep(cell.id, output["output_type"], jupyter.dumps(output))
            kept.cut += cell.cut
            kept.ended = cell.ended

    def add(self, msg_type: str, message: Message, cell_id: str = "") -> None:
        """Record an iopub message. `cell_id` is given with an `execute_input`, if its notebook has named the cell."""
        if msg_type == "execute_input":
            self._begin(jupyter.header_of(message[PARENT]).msg_id, message[CONTENT], cell_id)
        elif msg_type in OUTPUTS:
            self._keep(jupyter.header_of(message[PARENT]).msg_id, msg_type, message[CONTENT])

    def add_fatal(self, request: Message) -> None:
        """Record the cell that a process died in, which it may not have announced on iopub yet."""
        header, content = jupyter.header_of(request[jupyter.HEADER]), jupyter.loads(request[CONTENT])
        if header.msg_type == "execute_request" and header.msg_id not in self._cells and not content.get("silent"):
            self._begin(header.msg_id, jupyter.dumps({"code": content.get("code", "")}), jupyter.cell_id_of(request))

    def finish(self, msg_id: str, now: float) -> None:
        if cell := self._cells.get(msg_id):
            cell.ended = now

    def finish_all(self, now: float) -> None:
        for cell in self._cells.values():
            cell.ended = now if cell.ended is None else cell.ended

    def _begin(self, msg_id: str, request: Part, cell_id: str) -> _Cell:
        if len(request) > MAX_CODE:
            content = jupyter.loads(request)
            request = jupyter.dumps({**content, "code": str(content.get("code"))[: MAX_CODE // 16] + "..."})
        self._forget(msg_id)
        cell = self._cells[msg_id] = _Cell(request, cell_id)
        self._size += len(request)
        self._make_room()
        return cell

    def _keep(self, msg_id: str, msg_type: str, content: Part) -> None:
        if (cell := self._cells.get(msg_id)) is None:
            return
        if len(content) > MAX_CELL:
            # Of one long print, the end is kept; a large picture is not.
            whole = jupyter.loads(content) if msg_type == "stream" else {}
            tail = jupyter.dumps({**whole, "text": whole.get("text", "")[-MAX_CELL // 16 :]})
            cell.cut += len(content) - len(tail)
            if not whole:
                return
            content = tail
        self._with_outputs[msg_id] = cell
        cell.messages.append((msg_type, content))
        cell.size += len(content)
        self._size += len(content)
        self._shorten(cell, MAX_CELL)
        self._make_room()

    def _shorten(self, cell: _Cell, most: int) -> None:
        while cell.size > most:
            cut = len(cell.messages.popleft()[1])
            cell.cut += cut
            cell.size -= cut
            self._size -= cut

    def _make_room(self) -> None:
        while self._size > MAX_TOTAL and self._with_outputs:
            self._shorten(self._with_outputs.pop(next(iter(self._with_outputs))), 0)
        while len(self._cells) > MAX_CELLS or self._size > MAX_TOTAL:
            self._forget(next(iter(self._cells)))

    def _forget(self, msg_id: str) -> None:
        if cell := self._cells.pop(msg_id, None):
            self._with_outputs.pop(msg_id, None)
            self._size -= cell.size + len(cell.request)

    def last_count(self) -> int:
        """The execution count of the last cell that began, or zero."""
        counts = (jupyter.loads(cell.request).get("execution_count") for cell in reversed(self._cells.values()))
        return next((count for count in counts if isinstance(count, int)), 0)

    def messages(self, msg_id: str) -> list[tuple[str, dict[str, Any]]]:
        """The type and the content of each message that is kept of a cell."""
        return [(msg_type, jupyter.loads(content)) for msg_type, content in self._cells[msg_id].messages]

    def cells(self) -> list[Cell]:
        cells = []
        for msg_id, cell in self._cells.items():
            outputs, request = Outputs(), jupyter.loads(cell.request)
            for msg_type, content in self.messages(msg_id):
                outputs.add(msg_type, content)
            code, count = str(request.get("code", "")), request.get("execution_count")
            is_running = cell.ended is None
            cells.append(
                Cell(msg_id, code, count, outputs.result(), is_running, cell.cut, cell.cell_id, cell.ended or 0)
            )
        return cells


def shortened(cells: list[Cell]) -> list[Cell]:
    """Return the newest cells that fit in one answer. One whose outputs do not fit says how much it has lost."""
    kept: list[Cell] = []
    room = MAX_ANSWER
    for cell in reversed(cells):
        if (size := len(encode_lossy(cell))) > room:
            cell = replace(cell, outputs=[], cut=cell.cut + len(encode_lossy(cell.outputs)) * bool(cell.outputs))
            size = len(encode_lossy(cell))
        if (room := room - size) < 0:
            break
        kept.append(cell)
    return kept[::-1]
