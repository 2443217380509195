"""Reads the tables in a cell's HTML output."""

from __future__ import annotations

from html.parser import HTMLParser

Table = list[list[str]]
_MOST_SPANNED = 1000


class _Reader(HTMLParser):
    """A cell that spans several rows or columns, as in a grouped DataFrame, is repeated in each."""

    def __init__(self) -> None:
        super().__init__()
        self.tables: list[dict[tuple[int, int], list[str]]] = []
        self._row = -1
        self._text: list[str] | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table":
            self.tables.append({})
            self._row = -1
        elif tag == "tr":
            self._row += 1
        elif tag in ("td", "th") and self.tables:
            cells, column = self.tables[-1], 0
            while (self._row, column) in cells:
                column += 1
            spans = {name: min(int(value), _MOST_SPANNED) for name, value in attrs if value and value.isdecimal()}
            self._text = []
            for down in range(spans.get("rowspan") or 1):
                for right in range(spans.get("colspan") or 1):
                    cells[self._row + down, column + right] = self._text

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th"):
            self._text = None

    def handle_data(self, data: str) -> None:
        if self._text is not None:
            self._text.append(data)


def tables_in(page: str) -> list[Table]:
    reader = _Reader()
    reader.feed(page)
    tables = []
    for cells in reader.tables:
        rows: dict[int, list[str]] = {}
        for (row, _), text in sorted(cells.items()):
            rows.setdefault(row, []).append("".join(text).strip())
        tables.append(list(rows.values()))
    return tables
