"""Folding a cell's iopub messages into its outputs."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

from ..units import format_size

OUTPUTS = frozenset({"stream", "display_data", "update_display_data", "execute_result", "error", "clear_output"})
Displays = dict[str, list[dict[str, Any]]]
"""The outputs that each display id stands for. Cells that share this can update each other's outputs."""


class Outputs:
    """Folds iopub messages into nbformat outputs, as a notebook does."""

    def __init__(self, displays: Displays | None = None) -> None:
        self._outputs: list[dict[str, Any]] = []
        self._displays = {} if displays is None else displays
        self._clear = False

    def add(self, msg_type: str, content: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the output that this message stands for, if any."""
        if msg_type not in OUTPUTS:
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


class CappedOutputs:
    """A cell's outputs, of which the first and the last half of `most` characters are kept. Its error always is."""

    def __init__(self, most: int | None, displays: Displays | None = None) -> None:
        self._first = Outputs(displays)
        self._half = self._room = None if most is None else most // 2
        self._last: deque[tuple[str, dict[str, Any], int]] = deque()
        self._last_size = 0
        self.cut = 0

    def add(self, msg_type: str, content: dict[str, Any]) -> dict[str, Any] | None:
        """Return the whole output that this message stands for, if any."""
        if self._room is None:
            return self._first.add(msg_type, content)
        output = Outputs().add(msg_type, content)
        if msg_type == "stream" and self._room > 0:
            text, room = content["text"], self._room
            self._first.add(msg_type, {**content, "text": text[:room]})
            self._room -= len(text[:room])
            if text[room:]:
                self._add_last(msg_type, {**content, "text": text[room:]})
        elif output or msg_type == "clear_output":
            if self._last or self.cut or _size(msg_type, content) > self._room:
                self._room = 0
                self._add_last(msg_type, content)
            else:
                self._room -= _size(msg_type, content)
                self._first.add(msg_type, content)
        return output

    def _add_last(self, msg_type: str, content: dict[str, Any]) -> None:
        assert self._half is not None
        if (size := _size(msg_type, content)) > self._half and msg_type != "stream":
            self.cut += size
            return
        self._last.append((msg_type, content, size))
        self._last_size += size
        while (excess := self._last_size - self._half) > 0:
            kind, oldest, size = self._last.popleft()
            if kind == "stream" and size > excess:
                self._last.appendleft((kind, {**oldest, "text": oldest["text"][excess:]}, size - excess))
                size = excess
            self._last_size -= size
            self.cut += size

    def result(self) -> list[dict[str, Any]]:
        note = {"name": "stderr", "text": f"\n[raykernels] {format_size(self.cut)} of output was cut here.\n"}
        whole = copy.deepcopy(self._first) if self.cut or self._last else self._first
        for msg_type, content, _ in [*([("stream", note, 0)] if self.cut else []), *self._last]:
            whole.add(msg_type, content)
        return whole.result()


def _size(msg_type: str, content: dict[str, Any]) -> int:
    """An error counts as nothing, so that it is kept. Every other message counts, so that their number is bounded."""
    if msg_type == "stream":
        return len(content["text"])
    return 0 if msg_type == "error" else 1 + sum(len(str(value)) for value in content.get("data", {}).values())
