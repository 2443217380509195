"""Importing in a fresh process all that a kernel had imported, in the same order.

A user's module is not run again if that would repeat an effect outside the process, or would fail. It is *copied*: its
import gives an empty module, so all that it holds counts as a change, and is saved by value.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterator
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
    # Libraries come first, so that what they do as they are imported is not taken for an effect of the user's module.
    ordered = sorted(modules.items(), key=lambda item: item[1] is not None)
    for place in (context.home, folder):  # A module may read a file, and have been imported before a `%cd`.
        os.chdir(place)
        failures = {}
        for name, source in ordered:
            if name not in sys.modules and source != ("", False) and name.partition(".")[0] not in failures:
                try:
                    importlib.import_module(name)
                except (Exception, SystemExit) as error:
                    failures[name] = f"it cannot be imported again ({explain(error)})"
    for name, source in modules.items():
        if source == ("", False):
            sys.modules.setdefault(name, types.ModuleType(name))
    return {
        name: why for name, why in failures.items() if name not in sys.modules and (modules[name] or "." not in name)
    }


@contextlib.contextmanager
def copying(modules: Listed, may_run: Callable[[str, Callable[[], object]], bool]) -> Iterator[None]:
    """Copy each of the user's modules for which `may_run(name, run)` is false, whoever imports it."""
    finder: Any = _Finder(modules, may_run)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, modules: Listed, may_run: Callable[[str, Callable[[], object]], bool]) -> None:
        self._files = {name: context.locate(*source) for name, source in modules.items() if source and source[0]}
        self._may_run = may_run

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if type(finder) is not _Finder)
        spec = next(filter(None, others), None)
        if spec is None and os.path.exists(self._files[name]):  # It was loaded by its file's path.
            spec = importlib.util.spec_from_file_location(name, self._files[name])
        if spec and not self._may_run(name, lambda: self._run(spec)):
            if not str(spec.origin).endswith(".py"):
                raise ImportError("its compiled code fails, or acts outside the process")
            spec.loader = _EmptyLoader(spec.loader)  # type: ignore[assignment]
        return spec

    def _run(self, spec: Any) -> None:
        """Import a module and those that it imports, with no more questions. Only a fork does this."""
        self._files = {}
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


class _EmptyLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader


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
