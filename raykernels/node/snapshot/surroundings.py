"""What surrounds the variables: the folder, paths, environment, imports, extensions and history.

Only differences from how raykernels set the kernel up are kept, because the next kernel may be set up differently.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import linecache
import os
import pickle
import re
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..inkernel.baseline import Baseline
from ..inkernel.transfer import explain
from . import imports
from .graph import without_collection
from .reducers.base import attributes_of, context

# These follow from the node and the grant, even if a cell changed them.
_NOT_CARRIED = re.compile(
    r"\w+_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|\w+_(NUM|MAX|MAXIMUM)_THREADS|\w+_CPU_COUNT|TMPDIR|TMP|TEMP|PWD|OLDPWD"
    r"|ZE_AFFINITY_MASK|(FURIOSA|RBLN)_DEVICES|RAYKERNELS_\w+|RAY_(ADDRESS|AUTH_TOKEN|JOB_ID|RAYLET_PID)"
)
_QUIET = ("ignore", re.compile("|raykernels"), Warning, None, 0)

# How to set each of the few settings that a snapshot of version 1 has: its module, and a function.
_SETTINGS_1: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "random": ("random", lambda m, state: m.setstate(state)),
    "numpy random": ("numpy.random", lambda m, state: m.set_state(state)),
    "torch random": ("torch", lambda m, state: m.set_rng_state(state)),
    "numpy printing": ("numpy", lambda m, given: m.set_printoptions(**given)),
    "plot style": ("matplotlib", lambda m, changed: m.rcParams.update(changed)),
    "pandas": ("pandas", lambda m, changed: [m.set_option(*pair) for pair in changed.items()]),
    "warnings": ("warnings", lambda m, old: (m.resetwarnings(), m.filters.extend(old))),
    "recursion": ("sys", lambda m, limit: m.setrecursionlimit(limit)),
}


def capture(shell: Any, baseline: Baseline) -> dict[str, Any]:
    """Plain data, for `restoring`. `baseline` may be that of release 0.1, which has no limits."""
    try:
        folder = context.place(os.getcwd())
    except FileNotFoundError:
        folder = ".", True
    added = [(index, entry) for index, entry in enumerate(sys.path) if entry not in baseline.path]
    last_stock = max((sys.path.index(entry) for entry in baseline.path if entry in sys.path), default=0)
    history = shell.history_manager
    modules = imports.listed()
    limits: dict[int, Any] = getattr(baseline, "limits", {})
    return {
        "folder": folder,
        "path": [(context.place(str(entry)), index < last_stock) for index, entry in added],
        "environ": {
            name: (baseline.environ.get(name), os.environ.get(name))
            for name in {*os.environ, *baseline.environ}
            if os.environ.get(name) != baseline.environ.get(name) and not _NOT_CARRIED.fullmatch(name)
        },
        "limits": {
            kind: resource.getrlimit(kind) for kind, limit in limits.items() if resource.getrlimit(kind) != limit
        },
        "roots": [context.place(root) for root in imports.former_roots()],
        "sources": imports.local_sources(modules),
        "modules": modules,
        "versions": imports.versions(),
        "extensions": sorted(shell.extension_manager.loaded),
        "autoreload": _autoreload_mode(shell),
        "warned": _warnings_shown(),
        "count": shell.execution_count,
        "inputs": (list(history.input_hist_parsed), list(history.input_hist_raw)),
        "cells": {
            name: (number, linecache.cache[name])
            for name, number in getattr(shell.compile, "_filename_map", {}).items()
            if name in linecache.cache
        },
    }


@contextlib.contextmanager
def restoring(shell: Any, saved: dict[str, Any]) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """Restore first what unpickling depends on, and afterwards the rest. Gives what is lost, and what is in doubt."""
    failures: dict[str, str] = {}
    doubts: dict[str, str] = {}
    copied = saved.get("copied", ())

    def attempt(what: str, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            failures[what] = f"it does not come back ({explain(error)})"

    for name, (before, after) in saved["environ"].items():
        if after is None:
            os.environ.pop(name, None)
        elif before and name.endswith("PATH") and name in os.environ:
            os.environ[name] = after.replace(before, os.environ[name])
        else:
            os.environ[name] = after
    time.tzset()
    for kind, limit in saved.get("limits", {}).items():
        attempt(f"resource limit {kind}", resource.setrlimit, kind, limit)
    for name, source in saved["sources"].items():
        attempt(f"file {name}", _write_if_missing, context.home / name, *source)
        with contextlib.suppress(OSError):
            if (context.home / name).read_bytes() != source[0]:
                is_kept = any(saved["modules"].get(module) == (name, True) for module in copied)
                outcome = "the kernel still has the old version" if is_kept else "the new version has been imported"
                doubts[name] = f"it was edited meanwhile, and {outcome}"
    attempt("working directory", _enter, *saved["folder"])
    sys.path[:0] = [context.locate(*entry) for entry, in_front in saved["path"] if in_front]
    sys.path += [context.locate(*entry) for entry, in_front in saved["path"] if not in_front]
    roots = [context.locate(*root) for root in saved["roots"]]
    sys.path += roots
    importlib.invalidate_caches()
    doubts |= import_again(shell, saved, lambda name, run: name not in copied)
    for name, version in imports.versions().items():
        if saved.get("versions", {}).get(name, version) != version:
            doubts[name] = f"it was version {saved['versions'][name]}, and is now {version}"
    yield failures, doubts
    _finish(shell, saved)
    for root in roots:
        with contextlib.suppress(ValueError):
            sys.path.remove(root)


def import_again(
    shell: Any, saved: dict[str, Any], may_run: Callable[[str, Callable[[], object]], bool]
) -> dict[str, str]:
    """Import the modules and load the extensions. Returns why each that failed did.

    `may_run` is asked before any of the user's own code runs, with a name for that code and a function that runs it.
    """
    modules = saved.get("modules", {})
    with imports.copying(modules, may_run):
        with without_collection():  # Imports make little garbage, and looking for it would take a sixth of their time.
            failures = imports.repeat(modules)
        for name in saved["extensions"]:
            load = functools.partial(shell.extension_manager.load_extension, name)
            try:
                if modules.get(name) is None or may_run(f"extension {name}", load):
                    load()
            except Exception as error:
                failures[f"extension {name}"] = f"it cannot be loaded again ({explain(error)})"
    return failures


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Ignore warnings. No cell is running, so they have nowhere to go, and a user's filter may make errors of them."""
    warnings.filters.insert(0, _QUIET)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(_QUIET)  # type: ignore[attr-defined]


def _finish(shell: Any, saved: dict[str, Any]) -> None:
    for name in saved.get("submodules", ()):
        if name.partition(".")[0] in sys.modules:
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
    for name, value in saved.get("settings", {}).items():
        with contextlib.suppress(Exception):
            module, apply = _SETTINGS_1[name]
            apply(importlib.import_module(module), pickle.loads(value))
    if reloader := _reloader(shell):
        vars(reloader).update(saved["autoreload"])
        # It reloads a module when it is newer than at the last look, so it must look now.
        with contextlib.suppress(Exception):
            reloader.check(check_all=True, do_reload=False)
    sys.modules["logging"].root.manager._clear_cache()  # Each logger remembers which levels are enabled.
    warnings._filters_mutated()  # type: ignore[attr-defined]
    for name, shown in saved.get("warned", {}).items():
        with contextlib.suppress(Exception):
            vars(sys.modules[name])["__warningregistry__"] = pickle.loads(shown) | {"version": _filters_version()}
    shell.execution_count = max(shell.execution_count, saved["count"])
    shell.history_manager.input_hist_parsed[:], shell.history_manager.input_hist_raw[:] = saved["inputs"]
    # Tracebacks and `inspect.getsource` show the cell in which a function was defined.
    for name, (number, lines) in saved["cells"].items():
        linecache.cache[name] = lines
        shell.compile._filename_map[name] = number


def _filters_version() -> int:
    """The number that Python raises at each change of the filters. It then forgets which warnings it has shown."""
    registry: dict[Any, Any] = {}
    with quietly():
        warnings.warn_explicit("", Warning, "", 0, registry=registry)
    return registry["version"]


def _warnings_shown() -> dict[str, bytes]:
    """The warnings that are shown only once, and have been, by module."""
    version = _filters_version()
    shown = {}
    for name, module in sys.modules.copy().items():
        registry = attributes_of(module).get("__warningregistry__", {})
        if len(registry) > 1 and registry.get("version") == version:
            with contextlib.suppress(Exception):
                shown[name] = pickle.dumps(registry)
    return shown


def _enter(path: str, is_inside: bool) -> None:
    if is_inside:
        (context.home / path).mkdir(parents=True, exist_ok=True)
    os.chdir(context.locate(path, is_inside))


def _write_if_missing(path: Path, source: bytes, changed: int) -> None:
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
        os.utime(path, ns=(changed, changed))


def _reloader(shell: Any) -> Any:
    return getattr(shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)


def _autoreload_mode(shell: Any) -> dict[str, Any]:
    state = getattr(_reloader(shell), "__dict__", {})
    return {name: state[name] for name in ("enabled", "check_all", "autoload_obj", "modules") if name in state}
