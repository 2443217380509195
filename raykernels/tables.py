"""Tables, drawn as HTML for a notebook and as text for a terminal.

The HTML takes its colours from the page, so it suits light and dark themes. Its styles are inline, because a
style sheet would reach other outputs.
"""

from __future__ import annotations

import enum
import unicodedata
from collections.abc import Iterable, Sequence
from html import escape

Rows = Iterable[Sequence[object]]
_CELL = "text-align:left;vertical-align:top;padding:3px 16px 3px 0;border-bottom:1px solid #8884;white-space:pre-wrap"
_STATE_COLOURS = {"idle": "#2da44e", "busy": "#e08600", "parked": "#3b8eea", "dead": "#e5534b"}


def table_html(title: str, headers: Sequence[str], rows: Rows) -> str:
    """Draw a table as HTML. Every value is shown as text; the title and the headers may be empty."""
    head = [_row("th", headers)] if headers else []
    body = "".join([*head, *(_row("td", row) for row in rows)])
    table = f'<table style="border-collapse:collapse;margin:0;table-layout:auto;color:inherit">{body}</table>'
    return box_html(title, table if body else "")


def table_text(title: str, headers: Sequence[str], rows: Rows) -> str:
    lines = [[_one_line(cell) for cell in row] for row in ([headers, *rows] if headers else rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    body = [
        "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    ]
    return "\n".join([_one_line(title), *body] if title else body)


def box_html(title: str, content: str) -> str:
    heading = f'<div style="font-weight:600;margin:4px 0">{escape(title)}</div>' if title else ""
    # The classes keep MathJax away from dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{heading}{content}</div>'


def _row(tag: str, cells: Sequence[object]) -> str:
    drawn = "".join(f'<{tag} style="{_CELL}">{_cell(cell)}</{tag}>' for cell in cells)
    return f'<tr style="background:none">{drawn}</tr>'


def _cell(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f'<span style="color:{_STATE_COLOURS.get(value.value, "#888")}">●</span>&nbsp;{value}'
    return "" if value is None else escape(str(value))


def _one_line(value: object) -> str:
    return "" if value is None else "".join(c if c.isprintable() else " " for c in str(value))


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)
