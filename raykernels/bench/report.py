"""The results of a run, as JSON, as tables and as a chart."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from .harness import Figure, Row

COLUMNS = ("Measure", "Ours", "Beside", "Ratio")
_OPPOSITES = {
    "times faster": "times slower",
    "times as fast": "times slower",
    "times as long": "times faster",
    "times fewer bytes": "times more bytes",
}


def _machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("ray", "ipykernel"))
    memory = round(psutil.virtual_memory().total / 2**30)
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return f"{os.cpu_count()} cores, {memory} GiB, {system}, {packages}"


class Report(Struct, kw_only=True):
    version: int = 1
    date: str = msgspec.field(default_factory=lambda: time.strftime("%Y-%m-%d"))
    machine: str = msgspec.field(default_factory=_machine)
    results: dict[str, list[Row]] = {}
    notes: list[str] = []


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if abs(value) >= 0.001 else "0"


def _figure(figure: Figure, unit: str) -> str:
    spread = f" ({number(figure.low)} to {number(figure.high)})" if figure.samples > 1 else ""
    return f"{figure.label}: {number(figure.median)} {unit}{spread}"


def in_words(row: Row) -> str:
    """Say "1.6 times slower", and not "0.63 times faster"."""
    if 0 < row.ratio < 1 and row.meaning in _OPPOSITES:
        return f"{number(1 / row.ratio)} {_OPPOSITES[row.meaning]}"
    if row.ratio < 0 and row.meaning.endswith(" more"):
        return f"{number(-row.ratio)} {row.meaning.removesuffix('more')}less"
    if row.meaning == "of it" or (row.ratio < 1 and row.meaning == "times as much"):
        return f"{number(100 * row.ratio)}% of it"
    return f"{number(row.ratio)}{'' if row.meaning.startswith('%') else ' '}{row.meaning}"


def cells(row: Row) -> tuple[str, ...]:
    ours = _figure(row.ours, row.unit).removeprefix("raykernels: ")
    return row.measure, ours, _figure(row.baseline, row.unit), in_words(row)


def show(report: Report, as_json: bool) -> None:
    if as_json:
        return print(msgspec.json.format(msgspec.json.encode(report)).decode())
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 170
    for name, rows in report.results.items():
        table = Table(*COLUMNS, title=name, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*cells(row))
        console.print(table)
    console.print(f"Medians, with quartiles in brackets. This machine: {report.machine}.", *report.notes, sep="\n")


def advantage(row: Row) -> float:
    """Return how many times better ours is. More is better only for rates, and for a cell's share of a CPU."""
    ratio = row.ours.median / row.baseline.median
    return ratio if row.unit.endswith("/s") or row.unit == "%" else 1 / ratio


def plot(rows: Sequence[Row], file: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    rows = [row for row in rows if min(row.ours.median, row.baseline.median) > 0]
    values = [advantage(row) for row in rows]
    canvas = Canvas(figsize=(10, 1 + 0.3 * len(rows)), layout="constrained")
    axes = canvas.subplots()
    colours = ["#2a7ab0" if value >= 1 else "#d9822b" for value in values]
    bars = axes.barh(range(len(rows)), [value - 1 for value in values], left=1, color=colours)
    labels = [number(value) if value >= 1 else f"{number(1 / value)} worse" for value in values]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), [f"{row.measure}, beside {row.baseline.label}" for row in rows], fontsize=9)
    axes.set(xscale="log", xlim=(min([1, *values]) / 4, max([1, *values]) * 2), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("How many times better raykernels is, or worse")
    axes.xaxis.set_major_formatter(lambda value, _: f"{max(value, 1 / value):g}")
    axes.xaxis.set_minor_formatter("")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(file, dpi=110)
