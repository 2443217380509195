"""What cells change besides variables: the folder, paths, environment, imports, history and libraries' settings.

Only differences from how raykernels set the kernel up are kept, because the next kernel may be set up differently.
"""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..inkernel.baseline import Baseline
from ..inkernel.transfer import explain

# These follow from the node and the grant, even if a cell changed them.
_NOT_CARRIED = re.compile(
    r"\w+_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|\w+_(NUM|MAX|MAXIMUM)_THREADS|TMPDIR|TMP|TEMP|PWD|OLDPWD"
    r"|RAYKERNELS_\w+|RAY_(ADDRESS|AUTH_TOKEN|JOB_ID|RAYLET_PID)"
)
_LARGEST_MODULE = 4 * 2**20


def capture(shell: Any, baseline: Baseline, values: Iterable[Any]) -> dict[str, Any]:
    """Plain data, for `restoring`."""
    home = Path(baseline.folder)
    try:
        folder = _portable(os.getcwd(), home)
    except FileNotFoundError:
        folder = ".", True
    added = [(index, entry) for index, entry in enumerate(sys.path) if entry not in baseline.path]
    last_stock = max((sys.path.index(entry) for entry in baseline.path if entry in sys.path), default=0)
    history = shell.history_manager
    return {
        "folder": folder,
        "path": [(_portable(str(entry), home), index < last_stock) for index, entry in added],
        "environ": {
            name: (baseline.environ.get(name), os.environ.get(name))
            for name in {*os.environ, *baseline.environ}
            if os.environ.get(name) != baseline.environ.get(name) and not _NOT_CARRIED.fullmatch(name)
        },
        "roots": [_portable(root, home) for root in former_roots()],
        "sources": _local_sources(home),
        "submodules": _submodules(values),
        "extensions": sorted(shell.extension_manager.loaded),
        "autoreload": _autoreload_mode(shell),
        "settings": _settings(),
        "count": shell.execution_count,
        "inputs": (list(history.input_hist_parsed), list(history.input_hist_raw)),
        "cells": {
            name: (number, linecache.cache[name])
            for name, number in getattr(shell.compile, "_filename_map", {}).items()
            if name in linecache.cache
        },
    }


@contextlib.contextmanager
def restoring(shell: Any, baseline: Baseline, saved: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Restores first what unpickling depends on, and afterwards the rest. Gives what could not be, and why."""
    home = Path(baseline.folder)
    failures: dict[str, str] = {}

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
    for name, source in saved["sources"].items():
        attempt(f"file {name}", _write_if_missing, home / name, *source)
    attempt("working directory", _enter, home, *saved["folder"])
    sys.path[:0] = [_located(home, *entry) for entry, in_front in saved["path"] if in_front]
    sys.path += [_located(home, *entry) for entry, in_front in saved["path"] if not in_front]
    roots = [_located(home, *root) for root in saved["roots"]]
    sys.path += roots
    importlib.invalidate_caches()
    for name in saved["extensions"]:
        attempt(f"extension {name}", shell.extension_manager.load_extension, name)
    yield failures
    _finish(shell, saved)
    for root in roots:
        with contextlib.suppress(ValueError):
            sys.path.remove(root)


def former_roots() -> list[str]:
    """Folders that modules came from and that `import` no longer searches, as after `%cd`."""
    roots: dict[str, None] = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and (spec := _peek(module).get("__spec__")):
            with contextlib.suppress(Exception):
                places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
                roots |= {os.path.dirname(place): None for place in places}
    return [root for root in roots if root not in sys.path]


def _finish(shell: Any, saved: dict[str, Any]) -> None:
    """None of this is worth failing for."""
    for name in saved["submodules"]:
        if name.partition(".")[0] in sys.modules:
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
    for name, value in saved["settings"].items():
        with contextlib.suppress(Exception):
            setting = _SETTINGS[name]
            setting.set(importlib.import_module(setting.module), pickle.loads(value))
    if reloader := _reloader(shell):
        vars(reloader).update(saved["autoreload"])
        # It reloads a module when it is newer than at the last look, so it must look now.
        with contextlib.suppress(Exception):
            reloader.check(check_all=True, do_reload=False)
    shell.execution_count = max(shell.execution_count, saved["count"])
    shell.history_manager.input_hist_parsed[:], shell.history_manager.input_hist_raw[:] = saved["inputs"]
    # Tracebacks and `inspect.getsource` show the cell in which a function was defined.
    for name, (number, lines) in saved["cells"].items():
        linecache.cache[name] = lines
        shell.compile._filename_map[name] = number


def _portable(path: str, home: Path) -> tuple[str, bool]:
    """The path, and whether it is given relative to the kernel's first folder, which the next node puts elsewhere."""
    inside = Path(path).is_relative_to(home)
    return str(Path(path).relative_to(home)) if inside else path, inside


def _located(home: Path, path: str, inside: bool) -> str:
    return str(home / path) if inside else path


def _enter(home: Path, path: str, inside: bool) -> None:
    if inside:
        (home / path).mkdir(parents=True, exist_ok=True)
    os.chdir(_located(home, path, inside))


def _local_sources(home: Path) -> dict[str, tuple[bytes, int]]:
    """The imported modules that lie beside the notebook, with the time of their last change."""
    sources = {}
    for module in list(sys.modules.values()):
        file = _peek(module).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or not file.startswith(str(home)):
            continue
        path = Path(os.path.normpath(file))
        if path.is_relative_to(home) and "site-packages" not in path.parts and not path.is_relative_to(sys.base_prefix):
            with contextlib.suppress(OSError):
                if (stat := path.stat()).st_size <= _LARGEST_MODULE:
                    sources[str(path.relative_to(home))] = path.read_bytes(), stat.st_mtime_ns
    return sources


def _write_if_missing(path: Path, source: bytes, changed: int) -> None:
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
        os.utime(path, ns=(changed, changed))


def _peek(module: object) -> dict[str, Any]:
    """A module's attributes, without waking a lazy one."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def _submodules(values: Iterable[Any]) -> list[str]:
    """`import xml.dom.minidom` binds only `xml`."""
    packages = {f"{name}." for value in values if (name := _peek(value).get("__name__"))}
    return [
        name
        for name, module in list(sys.modules.items())
        if name.startswith(tuple(packages)) and _peek(module).get("__spec__") and not name.endswith(".__main__")
    ]


def _reloader(shell: Any) -> Any:
    return getattr(shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)


def _autoreload_mode(shell: Any) -> dict[str, Any]:
    state = getattr(_reloader(shell), "__dict__", {})
    return {name: state[name] for name in ("enabled", "check_all", "autoload_obj", "modules") if name in state}


class _Setting(NamedTuple):
    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _plot_style(matplotlib: Any) -> dict[str, Any]:
    # Reading "backend" through the mapping would choose one.
    return {
        name: value
        for name, value in dict.items(matplotlib.rcParams)
        if name not in ("backend", "interactive") and value != dict.get(matplotlib.rcParamsOrig, name)
    }


def _table_options(pandas: Any) -> dict[str, Any]:
    config = pandas._config.config
    current = {name: config._get_root(name) for name in config._registered_options}
    values = {name: group[key] for name, (group, key) in current.items()}
    return {name: value for name, value in values.items() if value != config._registered_options[name].defval}


_SETTINGS = {
    "random": _Setting("random", lambda m: m.getstate(), lambda m, state: m.setstate(state)),
    "numpy random": _Setting("numpy.random", lambda m: m.get_state(), lambda m, state: m.set_state(state)),
    "torch random": _Setting("torch", lambda m: m.get_rng_state(), lambda m, state: m.set_rng_state(state)),
    "numpy printing": _Setting("numpy", lambda m: m.get_printoptions(), lambda m, given: m.set_printoptions(**given)),
    "plot style": _Setting("matplotlib", _plot_style, lambda m, changed: m.rcParams.update(changed)),
    "pandas": _Setting("pandas", _table_options, lambda m, changed: [m.set_option(*pair) for pair in changed.items()]),
    "warnings": _Setting("warnings", lambda m: m.filters, lambda m, old: (m.resetwarnings(), m.filters.extend(old))),
    "recursion": _Setting("sys", lambda m: m.getrecursionlimit(), lambda m, limit: m.setrecursionlimit(limit)),
}


def _settings() -> dict[str, bytes]:
    found = {}
    for name, setting in _SETTINGS.items():
        if setting.module in sys.modules:
            with contextlib.suppress(Exception):
                found[name] = pickle.dumps(setting.get(sys.modules[setting.module]))
    return found
