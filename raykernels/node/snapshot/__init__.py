"""Saving a kernel's state to a file, and restoring it in a fresh kernel. This runs inside the kernel.

To save, a fresh process (`trial`) imports what the kernel has imported, and the two are compared (`graph`, `changes`,
`settings`). The variables and the changes are pickled together (`pickler`, `reducers`) into one file (`archive`), and
the fresh process loads it. What fails is lost if it is a variable, and in doubt if it is a change.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

# A kernel of release 0.1 imports this file late, after an upgrade, and needs this before any other of our modules.
from ... import compat  # noqa: F401
from ..inkernel.transfer import explain
from . import lost, reducers, surroundings  # noqa: F401
from .archive import Archive
from .reducers.base import context
from .saving import Saving

if TYPE_CHECKING:
    from ..inkernel.baseline import Baseline

_RESULT = re.compile(r"Out\[(\d+)\]")


def save(shell: Any, baseline: Baseline, path: str, max_size: int | None = None, force: bool = False) -> dict[str, Any]:
    """Write the snapshot, unless something would be lost and `force` is off. The kernel is not changed either way."""
    context.begin(baseline.folder)
    saving = Saving(shell, surroundings.capture(shell, baseline), max_size, force)
    try:
        with surroundings.quietly():
            size = saving.write(path)
    finally:
        context.notes.clear()
    report = {"saved": saving.saved(), "skipped": saving.skipped, "doubts": saving.doubts, "size": size or 0}
    return {"written": size is not None, **report}


def restore(shell: Any, baseline: Baseline, path: str) -> dict[str, Any]:
    """Load a snapshot. Gives what did not come back, and what is in doubt besides what `save` reported."""
    context.begin(baseline.folder)
    with open(path, "rb") as file, surroundings.quietly():
        snapshot = Archive(file)
        index = snapshot.index
        with surroundings.restoring(shell, index.surroundings) as (skipped, doubts):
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
