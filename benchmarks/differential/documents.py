"""The cells of a notebook or a script, and a cell's outputs in a form that two runs can be compared in."""

from __future__ import annotations

import ast
import hashlib
import json
import re
from pathlib import Path
from typing import Any

_CELL_MARK = re.compile(r"^(?:# ?%%.*|#{20,})$", re.M)
_ACCIDENTS = re.compile(
    r"0x[0-9a-fA-F]{6,}"  # an address
    r"|(?<=stopped )\d{12,}"  # the id of a thread
    r"|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(_\d+_\d+)?"  # a random id, or that of a message
    r"|ipykernel_\d+"  # the folder in the name of a cell's file
    r"|(?<=[\"#])[mp][0-9a-f]{10}\b|(?<=T_)[0-9a-f]{5}"  # the random ids of Matplotlib's SVG, and of pandas' Styler
)


def cells_of(path: Path) -> list[str]:
    """A script is split where it has `# %%` or a line of `#`, and without those at blank lines between statements."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    elif _CELL_MARK.search(text):
        cells = _CELL_MARK.split(text)
    else:
        lines = text.splitlines()
        ends = [node.end_lineno or 0 for node in ast.parse(text).body]
        ends = [end for end in ends if not "".join(lines[end : end + 1]).strip()]
        cells = ["\n".join(lines[start:end]) for start, end in zip([0, *ends], [*ends, None], strict=True)]
    return [cell.strip() for cell in cells if _has_code(cell)]


def _has_code(cell: str) -> bool:
    try:
        body = ast.parse(cell).body
    except SyntaxError:  # It may have a magic.
        return True
    return not all(isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) for node in body)


def outputs_of(messages: list[dict[str, Any]]) -> list[str]:
    """The lines of streams, results, images, errors and widgets' messages, without addresses and random ids."""
    streams: dict[str, str] = {}
    outputs = []
    for message in messages:
        kind = message["msg_type"]
        content = message["content"]
        if kind == "stream":
            streams[content["name"]] = streams.get(content["name"], "") + content["text"]
        elif kind == "error":
            outputs.append((kind, f"{content['ename']}: {content['evalue']}"))
        elif kind.startswith("comm"):
            outputs.append((kind, json.dumps(content.get("data"), sort_keys=True)))
        elif "data" in content:
            for mime, data in sorted(content["data"].items()):
                text = data if isinstance(data, str) else json.dumps(data, sort_keys=True)
                is_binary = mime in ("image/png", "image/jpeg")
                outputs.append((f"{kind} {mime}", hashlib.sha1(text.encode()).hexdigest()[:16] if is_binary else text))
    outputs[:0] = sorted(streams.items())
    return [f"{kind}: {line}" for kind, text in outputs for line in _ACCIDENTS.sub("…", text).split("\n")]
