"""How kernels, results and reports are drawn: as HTML in a notebook, and as text in a terminal.

The HTML takes its colours from the page, so it suits light and dark themes. Its styles are inline, because a
style sheet would reach other outputs.
"""

from __future__ import annotations

import re
import time
import unicodedata
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from .model import KernelInfo, Report, State
from .units import format_duration, format_resources, format_size

if TYPE_CHECKING:
    from .client.result import Result

Rows = Iterable[Sequence[object]]

_CELL = "text-align:left;vertical-align:top;padding:3px 16px 3px 0;border-bottom:1px solid #8884;white-space:pre-wrap"
_STATE_COLOURS = {State.idle: "#2da44e", State.busy: "#e08600", State.parked: "#3b8eea", State.dead: "#e5534b"}
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_LISTING = ("Name", "Namespace", "Owner", "State", "Node", "Grant", "Use", "Idle", "Age")
_MOST_TEXT = 20_000


def table_html(title: str, headers: Sequence[str], rows: Rows) -> str:
    """A titled table. Every value is shown as text; the title and the headers may be empty."""
    head = [_row("th", headers)] if headers else []
    body = "".join([*head, *(_row("td", row) for row in rows)])
    table = f'<table style="border-collapse:collapse;margin:0;table-layout:auto;color:inherit">{body}</table>'
    return _box(title, table if body else "")


def table_text(title: str, headers: Sequence[str], rows: Rows) -> str:
    lines = [[_one_line(cell) for cell in row] for row in ([headers, *rows] if headers else rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    body = [
        "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    ]
    return "\n".join([_one_line(title), *body] if title else body)


def info_html(info: KernelInfo) -> str:
    return table_html(f"Kernel {info.name}", (), _facts(info))


def info_text(info: KernelInfo) -> str:
    return table_text(f"Kernel {info.name}", (), _facts(info))


def listing_html(infos: Sequence[KernelInfo]) -> str:
    return table_html("", _LISTING, map(_listed, infos)) if infos else _box("", "No kernels.")


def listing_text(infos: Sequence[KernelInfo]) -> str:
    return table_text("", [name.upper() for name in _LISTING], map(_listed, infos)) if infos else "No kernels."


def report_html(report: Report) -> str:
    return table_html(_summary(report), ("Not kept", "Why") if report.skipped else (), report.skipped.items())


def report_text(report: Report) -> str:
    return table_text(_summary(report), ("NOT KEPT", "WHY") if report.skipped else (), report.skipped.items())


def result_html(result: Result) -> str:
    """A cell and its outputs. What the kernel sent as HTML or script is not passed on: its plain text is shown."""
    return _box(_outcome(result), "".join([_block(_plain(result.code), "#8882"), *map(_output, result.outputs)]))


def result_text(result: Result) -> str:
    code = "".join(f">>> {line}\n" for line in _plain(result.code).splitlines())
    printed = "".join(_plain(output_text(output)).rstrip("\n") + "\n" for output in result.outputs)
    return f"{_outcome(result)}\n{code}{printed}"


def output_text(output: dict[str, Any]) -> str:
    """An nbformat output's text, with its colours. One that has no text is named by its types."""
    if output["output_type"] == "stream":
        return str(output.get("text", ""))
    if output["output_type"] == "error":
        return "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}"
    data = output.get("data", {})
    return str(data.get("text/plain", f"<{', '.join(data)}>" if data else ""))


def progress_html(what: str, done: int, total: int) -> str:
    bar = f'<progress value="{done}" max="{total}" style="width:16em;vertical-align:middle"></progress>'
    return _box("", f"{bar} {escape(progress_text(what, done, total))}")


def progress_text(what: str, done: int, total: int) -> str:
    return f"{what}: {format_size(done)} of {format_size(total)}"


def _box(title: str, content: str) -> str:
    heading = f'<div style="font-weight:600;margin:4px 0">{escape(title)}</div>' if title else ""
    # The classes keep MathJax away from dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{heading}{content}</div>'


def _row(tag: str, cells: Sequence[object]) -> str:
    drawn = "".join(f'<{tag} style="{_CELL}">{_cell(cell)}</{tag}>' for cell in cells)
    return f'<tr style="background:none">{drawn}</tr>'


def _cell(value: object) -> str:
    if isinstance(value, State):
        return f'<span style="color:{_STATE_COLOURS.get(value, "#888")}">●</span>&nbsp;{value}'
    return "" if value is None else escape(str(value))


def _one_line(value: object) -> str:
    return "" if value is None else "".join(c if c.isprintable() else " " for c in str(value))


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def _output(output: dict[str, Any]) -> str:
    data = output.get("data", {})
    for kind in ("image/png", "image/jpeg"):
        if isinstance(data.get(kind), str):
            return f'<img src="data:{kind};base64,{escape(data[kind])}" style="display:block;max-width:100%">'
    alarming = output["output_type"] == "error" or output.get("name") == "stderr"
    return _block(_plain(output_text(output)), "#e5534b22" if alarming else "none")


def _outcome(result: Result) -> str:
    count = "" if result.execution_count is None else f" {result.execution_count}"
    return f"Cell{count} {'is running' if result.running else 'finished' if result.ok else 'failed'}"


def _plain(text: str) -> str:
    """Without colours, what a progress bar has overwritten, or the middle of a flood."""
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _ESCAPES.sub("", text).split("\n"))
    if (extra := len(text) - _MOST_TEXT) > 0:
        return f"{text[: _MOST_TEXT // 2]}\n… {extra:,} more characters …\n{text[-_MOST_TEXT // 2 :]}"
    return text


def _block(text: str, tint: str) -> str:
    return f'<pre style="margin:0;padding:2px 4px;background:{tint};white-space:pre-wrap">{escape(text)}</pre>'


def _since(moment: float | None) -> str:
    return format_duration(max(round(time.time() - moment), 0)) if moment else ""


def _node(info: KernelInfo) -> str:
    short = (info.node_id or "")[:8]
    return f"{info.host} ({short})" if info.host and short else info.host or short


def _grant(info: KernelInfo) -> str:
    borrowed = not info.reserved and info.state in (State.idle, State.busy)
    return format_resources(info.resources) + (" (borrowed)" if borrowed else "")


def _use(info: KernelInfo) -> str:
    if info.state not in (State.idle, State.busy, State.parked):
        return ""
    return format_resources({"CPU": round(info.usage.cpu, 2), "memory": info.usage.memory})


def _listed(info: KernelInfo) -> Sequence[object]:
    who = info.name, info.namespace, info.owner or "detached"
    return *who, info.state, _node(info), _grant(info), _use(info), _since(info.idle_since), _since(info.created)


def _facts(info: KernelInfo) -> Rows:
    facts = {
        "State": info.state,
        "Reason": info.reason,
        "Namespace": info.namespace,
        "Owner": info.owner or "detached",
        "Node": _node(info),
        "Grant": _grant(info),
        "Use": _use(info),
        "Isolation": f"{info.isolation}, by {info.sandbox.method}" if info.sandbox else info.isolation,
        "Gaps": info.sandbox and "; ".join(info.sandbox.gaps.values()),
        "Scratch": info.scratch,
        "Idle": _since(info.idle_since),
        "Age": _since(info.created),
    }
    if link := info.link:
        delay = "" if link.round_trip is None else f", {link.round_trip * 1000:.1f} ms round trip"
        facts["Link"] = (
            f"{link.address}{delay}, {format_size(link.bytes_before)} carried as {format_size(link.bytes_after)}"
        )
    return [(name, value) for name, value in facts.items() if value]


def _summary(report: Report) -> str:
    if not (report.moved or report.size or report.saved or report.skipped):
        return "Done in place: every variable is kept."
    count = len(report.saved)
    kept = f"{count} variable{'' if count == 1 else 's'} ({format_size(report.size)})"
    return f"Moved with {kept}." if report.moved else f"Saved {kept}."
