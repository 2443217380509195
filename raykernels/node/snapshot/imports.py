"""Importing in a fresh process all that a kernel had imported, in the same order."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
import io
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from ..inkernel.transfer import explain
from .reducers.base import attributes_of, context, is_installed

_LARGEST_MODULE = 4 * 2**20
_NEVER = ("raykernels", "__main__", "__mp_main__", "debugpy", "pydev", "_pydev")

Listed = dict[str, tuple[str, bool] | None]
"""The place of each module's source, if it is no library's. A module that no import made has an empty path."""


def listed() -> Listed:
    modules: Listed = {}
    for name, module in sys.modules.copy().items():
        namespace = attributes_of(module)
        if name.startswith(_NEVER) or name.endswith(".__main__") or type(module).__name__ == "_LazyModule":
            continue
        file = namespace.get("__file__")
        if type(file) is str and not is_installed(file):
            modules[name] = context.place(os.path.abspath(file))
        elif namespace.get("__spec__") or not issubclass(type(module), types.ModuleType):
            modules[name] = None
        elif namespace.get("__name__") == name:
            modules[name] = "", False
    return modules


def repeat(modules: Listed) -> dict[str, str]:
    """Import the modules. Returns why each one of a user's, or each library, that failed did."""
    failures: dict[str, str] = {}
    folder = os.getcwd()
    for place in (context.home, folder):  # A module may read a file, and have been imported before a `%cd`.
        os.chdir(place)
        failures = {}
        for name, source in modules.items():
            if name not in sys.modules and source != ("", False) and name.partition(".")[0] not in failures:
                try:
                    _import(name, source)
                except (Exception, SystemExit) as error:
                    failures[name] = f"it cannot be imported again ({explain(error)})"
    for name, source in modules.items():
        if source == ("", False):
            sys.modules.setdefault(name, types.ModuleType(name))
    return {
        name: why for name, why in failures.items() if name not in sys.modules and (modules[name] or "." not in name)
    }


def _import(name: str, source: tuple[str, bool] | None) -> None:
    if source is None:
        importlib.import_module(name)
        return
    file = context.locate(*source)
    with _keeping_files():
        if "." in name or importlib.util.find_spec(name) or not os.path.exists(file):
            importlib.import_module(name)
        else:  # It was loaded by its file's path.
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec and spec.loader
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)


@contextlib.contextmanager
def _keeping_files() -> Iterator[None]:
    """A user's module may write a file as it is imported. It has done that once, so now the writes go nowhere."""
    original = builtins.open
    is_importing = True

    def guarded(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if is_importing and set(mode) & set("wax") and isinstance(file, (str, os.PathLike)) and os.path.isfile(file):
            return original(os.devnull, mode.replace("x", "w"), *arguments, **options)
        return original(file, mode, *arguments, **options)

    builtins.open = io.open = guarded
    try:
        yield
    finally:
        is_importing = False
        builtins.open = io.open = original


def former_roots() -> list[str]:
    """Folders that modules came from and that `import` no longer searches, as after `%cd`."""
    roots: dict[str, None] = {}
    for name, module in sys.modules.copy().items():
        spec: Any = attributes_of(module).get("__spec__")
        # A compiled submodule may also enter itself under its last name alone.
        if getattr(spec, "name", None) == name and "." not in name and not name.startswith(_NEVER):
            with contextlib.suppress(Exception):
                places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
                roots |= {os.path.dirname(place): None for place in places}
    return [root for root in roots if root not in sys.path and not os.path.exists(f"{root}/__init__.py")]


def local_sources(modules: Listed) -> dict[str, tuple[bytes, int]]:
    """The modules that lie beside the notebook, with the time of their last change."""
    sources = {}
    for path, is_inside in filter(None, modules.values()):
        if is_inside and path.endswith(".py"):
            with contextlib.suppress(OSError):
                status = (context.home / path).stat()
                if status.st_size <= _LARGEST_MODULE:
                    sources[path] = (context.home / path).read_bytes(), status.st_mtime_ns
    return sources


def versions() -> dict[str, str]:
    found = {
        name: attributes_of(module).get("__version__") for name, module in sys.modules.copy().items() if "." not in name
    }
    return {name: version for name, version in found.items() if type(version) is str and not name.startswith(_NEVER)}
