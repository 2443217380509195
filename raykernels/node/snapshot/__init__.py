"""Saving a kernel's state, and restoring it in a fresh kernel. This runs inside the kernel.

To save, a fresh process (`trial`) imports what the kernel has imported, and the two are compared (`graph`, `changes`,
`settings`). The variables and the changes are pickled together (`pickler`, `reducers`) (`archive`) and stored in chunks
(`chunked`), and the fresh process loads them. What fails is lost if it is a variable, and in doubt if it is a change.
"""

from __future__ import annotations

import contextlib
import gc
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

# A kernel of release 0.1 imports this file late, after an upgrade, and needs this before any other of our modules.
from ... import compat  # noqa: F401
from ...errors import RayKernelsError
from ..inkernel.transfer import explain
from . import chunked, lost, reducers, surroundings  # noqa: F401
from .archive import Archive
from .graph import without_collection
from .reducers.base import context
from .saving import Saving

if TYPE_CHECKING:
    from ..inkernel.baseline import Baseline

_RESULT = re.compile(r"Out\[(\d+)\]")


def save(shell: Any, baseline: Baseline, path: str, max_size: int | None = None, force: bool = False) -> dict[str, Any]:
    """Write the snapshot as one file, as the supervisor of release 0.1 asks. See `save_checkpoint`."""
    with _saving(shell, baseline, max_size, force) as saving:
        size = saving.write(path)
    return {"written": size is not None, "size": size or 0, **_report(saving)}


def save_checkpoint(
    shell: Any,
    baseline: Baseline,
    folder: Path,
    room: int,
    cache: Path,
    *,
    force: bool,
    max_size: int | None = None,
    left_out: dict[str, str] | None = None,
    on_entry: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Write the snapshot as chunks, unless something would be lost and `force` is off. The kernel is not changed.

    With `on_entry`, this runs in a fork, and does not check that the snapshot loads.
    """
    try:
        chunks = chunked.Writer(folder, room)
    except OSError as error:
        raise RayKernelsError(f"The node could not make the folder {folder}: {error.strerror}.") from None
    with _saving(shell, baseline, max_size, force, cache) as saving:
        if on_entry:
            index: object = saving.write_unchecked(chunks, left_out or {}, on_entry)
        else:
            index = saving.write(str(folder / "pickles"), chunks)
    return {"written": index is not None, "index": index, "size": chunks.size, **_report(saving)}


@contextlib.contextmanager
def _saving(
    shell: Any, baseline: Baseline, max_size: int | None, force: bool, cache: Path | None = None
) -> Iterator[Saving]:
    context.begin(baseline.folder)
    context.notes["gc was enabled"] = gc.isenabled()
    saving = Saving(shell, surroundings.capture(shell, baseline), max_size, force, cache)
    try:
        with surroundings.quietly(), without_collection():
            yield saving
    finally:
        context.notes.clear()


def _report(saving: Saving) -> dict[str, Any]:
    return {"saved": saving.saved(), "skipped": saving.skipped, "doubts": saving.doubts}


def restore(shell: Any, baseline: Baseline, path: str) -> dict[str, Any]:
    """Load a snapshot's file. Gives what did not come back, and what is in doubt besides what `save` reported."""
    with open(path, "rb") as file:
        return _restore(shell, baseline, Archive(file))


def load_checkpoint(
    shell: Any, baseline: Baseline, folder: Path, index: str, damaged: list[str], last_cell: int
) -> dict[str, Any]:
    """Load a snapshot's chunks, as `restore` does a file. The next cell's number follows `last_cell`."""
    snapshot = Archive(chunked.open_pickles(folder, index), folder, damaged)
    report = _restore(shell, baseline, snapshot)
    history = shell.history_manager
    while shell.execution_count <= last_cell:  # `In[n]` must stay the cell whose number is n.
        history.input_hist_parsed.append("")
        history.input_hist_raw.append("")
        shell.execution_count += 1
    kinds = snapshot.index.kinds
    return report | {"saved": sorted(name for name in kinds.keys() - report["skipped"] if kinds[name] == "variable")}


def _restore(shell: Any, baseline: Baseline, snapshot: Archive) -> dict[str, Any]:
    context.begin(baseline.folder)
    index = snapshot.index
    with surroundings.quietly(), surroundings.restoring(shell, index.surroundings) as (skipped, doubts):
        entries, failures = snapshot.load(shell)
        doubts |= _start_workers()
    context.notes.clear()
    for name, reason in failures.items():
        if index.kinds[name] == "variable":
            skipped[name] = reason
        elif index.kinds[name] == "change":
            doubts[name.partition(" ")[2]] = f"it had changed, and {reason}"
    lost.missing.update(entries.pop("missing variables", {}))
    _restore_extras(shell, {name: value for name, value in entries.items() if index.kinds[name] == "extra"})
    return {"skipped": skipped, "doubts": doubts}


def retry(shell: Any) -> tuple[list[str], dict[str, str]]:
    """Load again what did not load at a wake. Returns the variables that are now whole, and why any other is not."""
    with surroundings.quietly():
        mended, failures = lost.retry(shell)
        return mended, failures | _start_workers()


def _start_workers() -> dict[str, str]:
    """Start the pools and threads that were loaded. Returns why any did not start."""
    failures = {}
    while context.afterwards:
        try:
            context.afterwards.pop(0)()
        except Exception as error:
            failures["a pool or thread"] = f"it did not start again ({explain(error)})"
    return failures


def _restore_extras(shell: Any, extras: dict[str, Any]) -> None:
    results = {int(match[1]): value for name, value in extras.items() if (match := _RESULT.fullmatch(name))}
    shell.history_manager.output_hist.update(sorted(results.items(), key=lambda item: item[0]))
    names = {name: value for name, value in extras.items() if name.isidentifier() and type(value) is not lost.Lost}
    names |= {f"_{number}": value for number, value in results.items()}
    # A `_` that the user assigned is a variable, and has been restored as one.
    if shell.user_ns.get("_") is shell.user_ns_hidden.get("_"):
        for name, number in zip(("_", "__", "___"), sorted(results, reverse=True), strict=False):
            setattr(shell.displayhook, name, results[number])
            names[name] = results[number]
    shell.push(names, interactive=False)
