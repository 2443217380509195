"""Reading a notebook that is to be run, giving it parameters, and saving it."""

from __future__ import annotations

import contextlib
import keyword
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat

from ..errors import InvalidRequest
from ..sync.rules import OURS

INJECTED = "injected-parameters"


def prepare(path: Path, parameters: Sequence[tuple[str, str]], kernel_name: str | None) -> Any:
    """Return the notebook with its parameters, and without the outputs of earlier runs."""
    try:
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InvalidRequest(f"{path} is not a notebook: {str(error)[:200]}") from None
    if parameters and kernel_name and "python" not in kernel_name:
        raise InvalidRequest(f"-p writes Python, and this is a {kernel_name} kernel. Pass values with --env.")
    if parameters:
        _inject(notebook, parameters)
    for cell in notebook.cells:
        if cell.cell_type == "code" and not has_tag(cell, "skip-execution"):
            cell.outputs = []
            cell.execution_count = None
    return notebook


def has_tag(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def runnable(notebook: Any) -> list[Any]:
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return [cell for cell in code if cell.source.strip() and not has_tag(cell, "skip-execution")]


def _inject(notebook: Any, parameters: Sequence[tuple[str, str]]) -> None:
    """Add a cell as papermill does: in place of an earlier one, else after the one tagged `parameters`, else first."""
    for name, _ in parameters:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise InvalidRequest(f"-p takes a variable's name and then its value, and {name!r} is not such a name.")
    source = "".join(f"{name} = {_literal(text)}\n" for name, text in dict(parameters).items())
    cell = nbformat.v4.new_code_cell(f"# Parameters\n{source}", metadata={"tags": [INJECTED]})
    if notebook.nbformat_minor < 5:
        del cell["id"]
    cells = notebook.cells
    earlier = next((at for at, other in enumerate(cells) if has_tag(other, INJECTED)), None)
    if earlier is None:
        cells.insert(next((at + 1 for at, other in enumerate(cells) if has_tag(other, "parameters")), 0), cell)
    else:
        cells[earlier] = cell


def _literal(text: str) -> str:
    if text in ("True", "False", "None"):
        return text
    with contextlib.suppress(ValueError):
        return repr(int(text))
    with contextlib.suppress(ValueError):
        return repr(number) if math.isfinite(number := float(text)) else f"float('{number}')"
    return repr(text)


def check_output(output: Path | None) -> None:
    if output and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise InvalidRequest(f"Cannot write {output}. Name a file in a folder that exists.")


def as_bytes(notebook: Any) -> bytes:
    return f"{nbformat.v4.writes(notebook)}\n".encode(errors="replace")


def save(notebook: Any, output: Path) -> None:
    """Replace the file at once, so that a reader, or a kill, never finds half of it."""
    target = output.resolve()
    draft = target.with_name(f"{OURS}-{os.urandom(8).hex()}")
    try:
        draft.write_bytes(as_bytes(notebook))
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InvalidRequest(f"Cannot write {output}: {error.strerror}.") from None
