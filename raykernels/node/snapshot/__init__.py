"""Saving a kernel's state to a file, and restoring it in a fresh kernel. This runs inside the kernel."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
import tempfile
import types
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ... import compat  # noqa: F401  (a running process of release 0.1 imports this file late)
from ...errors import RayKernelsError
from ..inkernel import running
from . import archive, surroundings, trial
from .pickler import WIDGET, survey

if TYPE_CHECKING:
    from ..inkernel.baseline import Baseline

_OWN = re.compile(r"__(name|doc|package|loader|spec|builtins?|warningregistry)__")
_IPYTHONS = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|In|Out|exit|quit|open|get_ipython")
_UNCOUNTED = 2**19  # of history, settings and local modules, so that a small limit is one on variables
_RESULT = re.compile(r"Out\[(\d+)\]")


def save(shell: Any, baseline: Baseline, path: str, max_size: int | None = None, force: bool = False) -> dict[str, Any]:
    """Write the snapshot, unless something would be lost and `force` is off. The kernel is not changed either way."""
    variables, extras = _entries(shell)
    entries = variables | extras
    skipped = running.unfinished(shell.user_ns)

    def drop(failures: dict[str, str]) -> bool:
        for name, reason in failures.items():
            del entries[name]
            if name in variables:
                skipped[name] = reason
        return bool(failures)

    def refused() -> bool:
        return bool(skipped) and not force

    size = None
    with _quietly():
        around = surroundings.capture(shell, baseline, entries.values())
        reserved = max(len(pickle.dumps(around)) - _UNCOUNTED, 0)
        while drop(survey(entries, max_size, reserved=reserved)) and not refused():
            pass
        if not any(WIDGET in reason for reason in skipped.values()):
            skipped |= _controls()
        while size is None and not refused():
            in_namespace = [name for name in entries if not _RESULT.fullmatch(name)]
            with _draft(path) as (file, draft):
                archive.write(file, entries, in_namespace, around)
                file.flush()
                if not drop(trial.failures(draft) if entries else {}):
                    os.fsync(file.fileno())
                    os.replace(draft, path)
                    size = file.tell()
    saved = sorted(name for name in variables if name in entries)
    return {"written": size is not None, "saved": saved, "skipped": skipped, "size": size or 0}


def restore(shell: Any, baseline: Baseline, path: str) -> dict[str, Any]:
    with open(path, "rb") as file, _quietly():
        snapshot = archive.Archive(file)
        with surroundings.restoring(shell, baseline, snapshot.surroundings) as skipped:
            entries, failures = snapshot.load()
    results = {int(match[1]): value for name, value in entries.items() if (match := _RESULT.fullmatch(name))}
    _restore_results(shell, results)
    return {"skipped": skipped | {name: reason for name, reason in failures.items() if snapshot.is_variable[name]}}


def _entries(shell: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The user's variables, and what is kept only if it can be: cells' results, and what startup files define."""
    variables, extras = {}, {}
    for name, value in list(shell.user_ns.items()):
        if not isinstance(name, str) or _OWN.fullmatch(name):
            continue
        if name not in shell.user_ns_hidden or shell.user_ns_hidden[name] is not value:
            variables[name] = value
        elif not _IPYTHONS.fullmatch(name):
            extras[name] = value
    extras |= {f"Out[{number}]": value for number, value in reversed(shell.history_manager.output_hist.items())}

    # Code that runs while an object is unpickled may use imports, constants and functions, so those come first.
    def rank(name: str) -> int:
        kind = type(variables[name])
        return 0 if kind in (types.ModuleType, types.FunctionType, int, float, bool) else 1

    return {name: variables[name] for name in sorted(variables, key=rank)}, extras


def _restore_results(shell: Any, results: dict[int, Any]) -> None:
    shell.history_manager.output_hist.update(sorted(results.items(), key=lambda item: item[0]))
    names = {f"_{number}": value for number, value in results.items()}
    # A `_` that the user assigned is a variable, and has been restored as one.
    if shell.user_ns.get("_") is shell.user_ns_hidden.get("_"):
        for name, number in zip(("_", "__", "___"), sorted(results, reverse=True), strict=False):
            setattr(shell.displayhook, name, results[number])
            names[name] = results[number]
    shell.push(names, interactive=False)


def _controls() -> dict[str, str]:
    """Buttons and sliders that no variable holds. A progress bar or a label is only a picture of the past."""
    widgets = getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {}).values()
    kinds = sorted({type(widget).__name__ for widget in widgets if not getattr(widget, "disabled", True)})
    return {"live widgets": f"{', '.join(kinds)} would stop responding"} if kinds else {}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Nobody's cell is running, so warnings from pickling have nowhere to go. The filters stay the user's."""
    show, warnings.showwarning = warnings.showwarning, lambda *_, **__: None
    try:
        yield
    finally:
        warnings.showwarning = show


@contextlib.contextmanager
def _draft(path: str) -> Iterator[tuple[Any, str]]:
    """A private file beside `path`, which is removed unless it has been renamed."""
    try:
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(os.path.abspath(path)), prefix=".draft-")
        try:
            with open(descriptor, "wb") as file:
                yield file, draft
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        raise RayKernelsError(
            f"The snapshot could not be written to {path}: {error.strerror or error}. The kernel is as it was."
        ) from None
