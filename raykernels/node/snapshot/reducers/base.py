"""What reducers are written with, and ways to look at an object without running its code."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import sysconfig
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ....errors import RayKernelsError
from ...inkernel import forking

Reduction = tuple[Any, ...]
Reducer = Callable[[Any], Reduction | None]
_R = TypeVar("_R", bound=Reducer)

REDUCERS: dict[tuple[str, str], Reducer] = {}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_OURS = str(Path(__file__).parents[3]) + os.sep


class Refused(RayKernelsError):
    """An object cannot be saved. The message is the reason, and `instead` is what a forced save keeps of it."""

    def __init__(self, reason: str, instead: Reduction | None = None) -> None:
        super().__init__(reason)
        self.instead = instead


def refuse_in_fork(what: str) -> None:
    """Refuse what only the kernel itself can look at, if this is the fork that writes an automatic checkpoint."""
    if forking.is_forked():
        raise Refused(f"it is or holds {what}, which an automatic checkpoint cannot save")


class Call:
    """Pickles as a call of a function, at its place in the stream."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Reduction:
        return self._call


@dataclasses.dataclass
class Context:
    """What reducers, and the functions that they name, share during one save or one load."""

    home: Path = Path()
    is_trial: bool = False
    """A trial loads beside the living kernel, so it must start nothing and lock nothing."""
    afterwards: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    """What to start once everything has been loaded."""
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What a reducer remembers about other objects of this save."""

    def begin(self, home: str, is_trial: bool = False) -> None:
        vars(self).update(vars(Context(Path(home), is_trial)))

    def place(self, path: str) -> tuple[str, bool]:
        """A path, and whether it is relative to the kernel's first folder, which the next node puts elsewhere."""
        is_inside = Path(path).is_relative_to(self.home)
        return str(Path(path).relative_to(self.home)) if is_inside else path, is_inside

    def locate(self, path: str, is_inside: bool) -> str:
        return str(self.home / path) if is_inside else path


context = Context()


def reduces(package: str, *classes: str) -> Callable[[_R], _R]:
    """Register a reducer for these classes and their subclasses. It returns None to leave an object to pickle."""

    def register(reducer: _R) -> _R:
        REDUCERS.update({(package, name): reducer for name in classes})
        return reducer

    return register


def refuse(what: str, package: str, *classes: str) -> None:
    """Register classes whose instances would pickle, or fail obscurely, but cannot truly come back."""

    @reduces(package, *classes)
    def reducer(obj: Any) -> None:
        raise Refused(f"it is or holds {what}")


def lineage(kind: type) -> list[tuple[str, str]]:
    """The package and name of a class and of each of its bases. `_io` counts as `io`."""
    return [(module_of(base).partition(".")[0].lstrip("_"), base.__name__) for base in kind.__mro__]


def attributes_of(obj: Any) -> dict[str, Any]:
    """An object's own `__dict__`, without waking a lazy module or following a proxy."""
    kind = type(obj)
    if kind is types.ModuleType or issubclass(kind, threading.local):
        return obj.__dict__
    if kind.__dictoffset__ and not issubclass(kind, type):
        for base in kind.__mro__:
            if type(descriptor := base.__dict__.get("__dict__")) in (
                types.GetSetDescriptorType,
                types.MemberDescriptorType,
            ):
                found = descriptor.__get__(obj)  # type: ignore[union-attr]
                return found if issubclass(type(found), dict) else {}
    return {}


def module_of(definition: Any) -> str:
    """The name of the module that defines a class or a function."""
    is_class = issubclass(type(definition), type)
    try:
        name = type.__dict__["__module__"].__get__(definition) if is_class else definition.__module__
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def qualified_name(cls: type) -> str:
    return f"{module_of(cls)}.{type.__dict__['__qualname__'].__get__(cls)}"


def named(definition: Any) -> bool:
    """Whether a class or a function is found under its own name."""
    found: Any = sys.modules.get(module_of(definition))
    for name in str(getattr(definition, "__qualname__", "")).split("."):
        found = (vars(found) if issubclass(type(found), type) else attributes_of(found)).get(name)
    return (found.__func__ if type(found) is staticmethod else found) is definition


def is_native(cls: type) -> bool:
    """Whether a class is written in C, or the like, and not in Python."""
    if cls.__flags__ & (1 << 8) or not cls.__flags__ & (1 << 9):  # an immutable type, or a static one
        return True
    namespace = vars(cls)
    if getattr(namespace.get("__new__"), "__self__", None) is cls:
        return True
    compiled = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return any(type(value) in compiled and value.__objclass__ is cls for value in namespace.values())


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to a library, and not to the user's own project."""
    is_package = f"{os.sep}site-packages{os.sep}" in file or f"{os.sep}dist-packages{os.sep}" in file
    return is_package or file.startswith((_STANDARD_LIBRARY, _OURS, "<frozen "))


def copied(obj: Any, **replaced: Any) -> Reduction:
    """A reduction that copies an object's attributes, past its own `__new__`, `__getstate__` and `__setstate__`."""
    state = attributes_of(obj) | replaced
    return blank, (type(obj),), state, None, None, set_state


# Snapshots name the functions below.


def blank(cls: type) -> Any:
    return next(filter(is_native, cls.__mro__)).__new__(cls)  # type: ignore[call-overload]


def set_state(obj: Any, state: dict[str, Any]) -> None:
    attributes_of(obj).update(state)


def same(obj: Any, *made_first: Any) -> Any:
    return obj
