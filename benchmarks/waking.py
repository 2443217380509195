"""Runs notebooks and scripts on a stock ipykernel and on a kernel that hibernates after every cell, and compares.

    python benchmarks/waking.py [--preload numpy,pandas] [--most N] NOTEBOOK_OR_SCRIPT...

Each run has a copy of the document's folder. The random generators of Python, NumPy and PyTorch are seeded first, and
a last cell prints every variable. To hibernate is to save, kill the process, start another and restore; if the save
is refused, the kernel goes on. The exit status is 1 if a cell differed and nothing had warned of it.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import itertools
import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from differential.documents import cells_of, outputs_of
from differential.kernels import Launcher, launching

_REPEATS = 3
_SEED = "__import__('{0}', fromlist=['_']).{1}(0)"
_SEEDED = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
_LAST_CELL = """
for _name, _value in sorted(globals().items()):
    if _name not in get_ipython().user_ns_hidden and not _name.startswith("_"):
        try:
            print(_name, type(_value).__qualname__, repr(_value)[:2000])
        except Exception as _error:
            print(_name, repr(_error))
"""


@dataclasses.dataclass
class Run:
    """What each cell put out, and what was said at the hibernation after it."""

    outputs: list[list[str]] = dataclasses.field(default_factory=list)
    refusals: dict[int, object] = dataclasses.field(default_factory=dict)
    warnings: dict[int, object] = dataclasses.field(default_factory=dict)


def run(launcher: Launcher, document: Path, cells: list[str], room: Path, stops: Collection[int] = ()) -> Run:
    """Run the cells, and hibernate after each whose number is in `stops`."""
    folder = room / "work"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(document.parent, folder, ignore=shutil.ignore_patterns("*.ipynb", ".*"))
    snapshot = str(room / "snapshot")
    result = Run()
    kernel = launcher.start(folder)
    try:
        for module, function in _SEEDED.items():
            if module != "torch" or any("torch" in cell for cell in cells):
                kernel.execute(_SEED.format(module, function), silent=True)
        for number, cell in enumerate(cells, 1):
            result.outputs.append(outputs_of(kernel.execute(cell)))
            if number in stops:
                saved = kernel.request("save", path=snapshot)
                if not saved.get("written"):
                    result.refusals[number] = saved.get("skipped") or saved["evalue"]
                    continue
                kernel.close()
                kernel = launcher.start(folder)
                woken = kernel.request("restore", path=snapshot)
                if said := woken.get("evalue") or saved["doubts"] | woken["skipped"] | woken["doubts"]:
                    result.warnings[number] = said
        result.outputs.append(outputs_of(kernel.execute(_LAST_CELL)))
    finally:
        kernel.close()
    return result


def compare(launcher: Launcher, document: Path, most: int | None) -> collections.Counter[str]:
    """Run one document, print what is of note, and return the counts."""
    cells = cells_of(document)
    count = min(len(cells), most or len(cells))
    stops = {int(len(cells) * stop / (count + 0.5)) for stop in range(1, count + 1)}
    stops = stops if count < len(cells) else set(range(1, count + 1))
    with tempfile.TemporaryDirectory() as room:
        stock = run(launcher, document, cells, Path(room))
        woken = run(launcher, document, cells, Path(room), stops)
        wrong = _differences(stock, woken)
        # An output such as a time, or the order of a hash table, differs between two stock kernels too.
        unsteady: set[tuple[int, int]] = set()
        for _ in range(_REPEATS):
            if wrong - unsteady:
                unsteady |= _differences(stock, run(launcher, document, cells, Path(room)))
    counts = collections.Counter(documents=1, hibernations=len(stops), cells=len(stock.outputs))
    counts.update({"refused": len(woken.refusals), "in doubt": len(woken.warnings)})
    counts["cells that raise on a stock kernel"] = sum(
        any(line.startswith("error:") for line in lines) for lines in stock.outputs
    )
    notes = [f"refused after cell {number}: {why}" for number, why in woken.refusals.items()]
    notes += [f"in doubt after cell {number}: {why}" for number, why in woken.warnings.items()]
    for index in sorted({index for index, _ in wrong}):
        lines = sorted(line for cell, line in wrong - unsteady if cell == index)
        if not lines:
            counts["cells that differ only where stock kernels do"] += 1
            continue
        is_warned = any(number <= index for number in woken.warnings)
        counts["cells that differ after a warning" if is_warned else "cells that differ with no warning"] += 1
        pair = ["".join(one.outputs[index][lines[0] : lines[0] + 1]) for one in (stock, woken)]
        start = max(next((at for at, (a, b) in enumerate(zip(*pair, strict=False)) if a != b), 0) - 80, 0)
        notes.append(
            f"cell {index + 1} differs: {pair[0][start : start + 240]!r} became {pair[1][start : start + 240]!r}"
        )
    print(f"{document.name}: {len(cells)} cells, {len(stops)} hibernations", *notes, sep="\n    ", flush=True)
    return counts


def _differences(one: Run, other: Run) -> set[tuple[int, int]]:
    """The cell and the line of each difference."""
    return {
        (cell, line)
        for cell, outputs in enumerate(zip(one.outputs, other.outputs, strict=True))
        for line, (ours, theirs) in enumerate(itertools.zip_longest(*outputs))
        if ours != theirs
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("documents", nargs="+", type=Path)
    parser.add_argument("--preload", help="fork every process from a template that has imported these modules")
    parser.add_argument("--most", type=int, help="hibernate only so often in each document, at even distances")
    options = parser.parse_args()
    total: collections.Counter[str] = collections.Counter({"cells that differ with no warning": 0})
    with launching(None if options.preload is None else list(filter(None, options.preload.split(",")))) as launcher:
        for document in options.documents:
            total.update(compare(launcher, document.resolve(), options.most))
    for what, count in total.items():
        print(f"{count:6} {what}")
    return int(total["cells that differ with no warning"] > 0)


if __name__ == "__main__":
    sys.exit(main())
