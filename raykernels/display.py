"""How kernels, results and reports are drawn: as HTML in a notebook, and as text in a terminal."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from html import escape
from typing import Any, Protocol

from . import compat  # noqa: F401  (a running process of release 0.1 imports this file late)
from .model import Checkpoint, KernelInfo, Report, facts_of
from .tables import box_html, table_html, table_text
from .units import format_duration, format_size

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_LISTING = ("Name", "Namespace", "Owner", "State", "Profile", "Notebook", "Run", "Node", "Grant", "Use", "Idle", "Age")
_ONLY_IF_ANY = ("Profile", "Notebook", "Run", "Reason")
_CHECKPOINTS = ("Id", "Name", "After cell", "Age", "Size", "Without")
_MOST_TEXT = 20_000


class Ran(Protocol):
    """A cell and its outputs, as `raykernels.Result` has them."""

    @property
    def code(self) -> str: ...
    @property
    def outputs(self) -> list[dict[str, Any]]: ...
    @property
    def execution_count(self) -> int | None: ...
    @property
    def running(self) -> bool: ...
    @property
    def ok(self) -> bool: ...


def info_html(info: KernelInfo) -> str:
    return info._repr_html_()


def info_text(info: KernelInfo) -> str:
    return table_text(f"Kernel {info.name}", (), facts_of(info).items())


def listing_html(infos: Sequence[KernelInfo]) -> str:
    return table_html("", *_listed(infos)) if infos else box_html("", "No kernels.")


def listing_text(infos: Sequence[KernelInfo]) -> str:
    columns, rows = _listed(infos)
    return table_text("", [name.upper() for name in columns], rows) if infos else "No kernels."


def hibernation_text(name: str, report: Report) -> str:
    """The report of a kernel that was hibernated already is empty."""
    return f"{name} is hibernated. {report_text(report) if report.size or report.skipped else ''}".rstrip()


def checkpoint_text(checkpoint: Checkpoint) -> str:
    """Say that a checkpoint has been saved, and what it lacks."""
    title = f"Saved the checkpoint {checkpoint.name or checkpoint.id} ({format_size(checkpoint.size)})."
    return _shortfalls_text(title, Report(skipped=checkpoint.skipped, doubts=checkpoint.doubts))


def checkpoints_html(checkpoints: Sequence[Checkpoint]) -> str:
    return table_html("", _CHECKPOINTS, map(_row, checkpoints)) if checkpoints else box_html("", "No checkpoints.")


def checkpoints_text(checkpoints: Sequence[Checkpoint]) -> str:
    columns = [name.upper() for name in _CHECKPOINTS]
    return table_text("", columns, map(_row, checkpoints)) if checkpoints else "No checkpoints."


def _row(checkpoint: Checkpoint) -> Sequence[object]:
    age = format_duration(max(round(time.time() - checkpoint.created), 0))
    lacking = ", ".join(checkpoint.skipped)
    return checkpoint.id, checkpoint.name or "", checkpoint.execution_count, age, format_size(checkpoint.size), lacking


def report_html(report: Report, verb: str = "Saved") -> str:
    lost = table_html(_summary(report, verb), ("Not kept", "Why") if report.skipped else (), report.skipped.items())
    return lost + (table_html("", ("May differ", "Why"), report.doubts.items()) if report.doubts else "")


def report_text(report: Report, verb: str = "Saved") -> str:
    return _shortfalls_text(_summary(report, verb), report)


def _shortfalls_text(title: str, report: Report) -> str:
    lost = table_text(title, ("NOT KEPT", "WHY") if report.skipped else (), report.skipped.items())
    return lost + ("\n" + table_text("", ("MAY DIFFER", "WHY"), report.doubts.items()) if report.doubts else "")


def result_html(result: Ran) -> str:
    """Draw a cell and its outputs. HTML or script from the kernel is not passed on: its plain text is shown."""
    return box_html(_outcome(result), "".join([_block(_plain(result.code), "#8882"), *map(_output, result.outputs)]))


def result_text(result: Ran) -> str:
    code = "".join(f">>> {line}\n" for line in _plain(result.code).splitlines())
    printed = "".join(_plain(output_text(output)).rstrip("\n") + "\n" for output in result.outputs)
    return f"{_outcome(result)}\n{code}{printed}"


def output_text(output: dict[str, Any]) -> str:
    """Return an nbformat output's text, with its colours. An output that has no text is named by its types."""
    if output["output_type"] == "stream":
        return str(output.get("text", ""))
    if output["output_type"] == "error":
        return "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}"
    data = output.get("data", {})
    return str(data.get("text/plain", f"<{', '.join(data)}>" if data else ""))


def progress_html(what: str, done: int, total: int) -> str:
    bar = f'<progress value="{done}" max="{total}" style="width:16em;vertical-align:middle"></progress>'
    return box_html("", f"{bar} {escape(progress_text(what, done, total))}")


def progress_text(what: str, done: int, total: int) -> str:
    return f"{what}: {format_size(done)} of {format_size(total)}"


def _output(output: dict[str, Any]) -> str:
    data = output.get("data", {})
    for kind in ("image/png", "image/jpeg"):
        if isinstance(data.get(kind), str):
            return f'<img src="data:{kind};base64,{escape(data[kind])}" style="display:block;max-width:100%">'
    is_error = output["output_type"] == "error" or output.get("name") == "stderr"
    return _block(_plain(output_text(output)), "#e5534b22" if is_error else "none")


def _outcome(result: Ran) -> str:
    count = "" if result.execution_count is None else f" {result.execution_count}"
    return f"Cell{count} {'is running' if result.running else 'finished' if result.ok else 'failed'}"


def _plain(text: str) -> str:
    """Strip colours, text that a progress bar has overwritten, and the middle of a very long text."""
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _ESCAPES.sub("", text).split("\n"))
    if (extra := len(text) - _MOST_TEXT) > 0:
        return f"{text[: _MOST_TEXT // 2]}\n… {extra:,} more characters …\n{text[-_MOST_TEXT // 2 :]}"
    return text


def _block(text: str, tint: str) -> str:
    return f'<pre style="margin:0;padding:2px 4px;background:{tint};white-space:pre-wrap">{escape(text)}</pre>'


def _summary(report: Report, verb: str) -> str:
    if not (report.moved or report.size or report.saved or report.skipped):
        return "Done in place: every variable is kept."
    count = len(report.saved)
    kept = f"{count} variable{'' if count == 1 else 's'} ({format_size(report.size)})"
    return f"Moved with {kept}." if report.moved else f"{verb} {kept}."


def _listed(infos: Sequence[KernelInfo]) -> tuple[Sequence[str], list[Sequence[object]]]:
    """The columns and the rows. If a kernel waits, stays awake or has died, a last column says why."""
    facts = [{"Name": info.name, **facts_of(info)} for info in infos]
    for known in facts:
        known["Notebook"] = re.split(r"[/\\]", str(known.get("Notebook", "")))[-1]
    columns = [
        name for name in (*_LISTING, "Reason") if name not in _ONLY_IF_ANY or any(known.get(name) for known in facts)
    ]
    return columns, [[known.get(column, "") for column in columns] for known in facts]
