"""Pickling a whole namespace, so that it is the same namespace when it comes back.

cloudpickle sends one object to another program: it gives a function a copy of its globals and turns an open file
into a string. Here functions keep their live globals, and what cannot truly come back is refused.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import cloudpickle

from ...errors import RayKernelsError
from ...units import format_size
from ..inkernel.transfer import LARGE, explain

WIDGET = "a live widget"

_TIED = {
    ("ray", "ObjectRef"): "a Ray object reference",
    ("ray", "ObjectRefGenerator"): "a Ray object reference",
    ("ray", "ActorHandle"): "a Ray actor handle",
    ("ray", "ClientActorHandle"): "a Ray actor handle",
    ("ray", "PlacementGroup"): "a Ray placement group",
    ("tempfile", "TemporaryDirectory"): "a temporary directory",
    ("multiprocessing", "SharedMemory"): "shared memory",
    ("multiprocessing", "_ConnectionBase"): "a pipe",
    ("socket", "socket"): "a socket",
    ("numpy", "memmap"): "a memory-mapped file",
    ("ipywidgets", "Widget"): WIDGET,
}
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_CACHED = type(functools.lru_cache(len))
_FUNCTION_FIELDS = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")


class Refused(RayKernelsError):
    """An object must not be saved; the message is the reason."""


class Pickler(cloudpickle.Pickler):
    """Writes one value after another, sharing what they share. Large buffers are only noted, in `buffers`."""

    memo: Any

    def __init__(
        self,
        write: Callable[[Any], object],
        values: Iterable[Any],
        limit: float | None = None,
        reserved: int = 0,
        broken: Mapping[int, str] | None = None,
    ) -> None:
        # The callbacks must not refer to the pickler: a cycle would keep every pickled object alive.
        self._tally = tally = _Tally(write, limit, reserved)
        super().__init__(tally, 5, tally.keep_inline)
        self.buffers = tally.buffers
        self._broken = broken or {}
        self._views = _shared_views(values)
        self._standard = _standard_objects()
        # Dictionaries never reach `reducer_override`, so the namespace is entered as if it had been written already.
        stand_in = _Namespace()
        self.dump(stand_in)
        memo = self.memo.copy()
        namespace = vars(sys.modules["__main__"])
        memo[id(namespace)] = memo.pop(id(stand_in))[0], namespace
        self.memo = memo

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if id(obj) in self._broken:
            raise Refused(self._broken[id(obj)])
        if id(obj) in self._standard:
            return self._standard[id(obj)]
        if id(obj) in self._views:
            return _reduce_view(obj, self._views[id(obj)])
        if (tie := _tie(kind)) and not _is_released(obj):
            raise Refused(f"it is or holds {tie}")
        if kind in _FILES:
            if not obj.closed:
                raise Refused("it is or holds an open file")
            return _closed_file, (getattr(obj, "name", None), getattr(obj, "mode", "r"))
        if kind is types.CodeType:  # cloudpickle drops the file's name, which leads a traceback to the cell.
            return marshal.loads, (marshal.dumps(obj),)
        if kind is _CACHED and obj.__module__ == "__main__":
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if kind is functools.cached_property:
            return kind, (obj.func,), {"attrname": obj.attrname}
        reduced = super().reducer_override(obj)
        if kind is types.FunctionType and reduced is not NotImplemented:
            return _reduce_function(obj) or reduced
        return reduced


def survey(
    entries: Mapping[str, Any], limit: float | None = None, reserved: int = 0, broken: Mapping[int, str] | None = None
) -> dict[str, str]:
    """Why each entry that cannot be pickled cannot. Sizes are exact only if the answer is empty."""
    failures = {}
    pickler = None
    for name, value in entries.items():
        try:
            pickler = pickler or Pickler(id, entries.values(), limit, reserved, broken)
            pickler.dump(value)
        except (Exception, SystemExit) as error:
            failures[name] = str(error) if isinstance(error, Refused) else f"it cannot be pickled ({explain(error)})"
            pickler = None  # It remembers objects that it did not finish.
    return failures


class _Tally:
    def __init__(self, write: Callable[[Any], object], limit: float | None, reserved: int) -> None:
        self._write, self._limit, self._size = write, limit, reserved
        self.buffers: list[memoryview] = []

    def write(self, data: Any) -> None:
        self._count(memoryview(data).nbytes)
        self._write(data)

    def keep_inline(self, buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < LARGE:
            return True
        self._count(raw.nbytes)
        self.buffers.append(raw)
        return False

    def _count(self, size: int) -> None:
        self._size += size
        if self._limit is not None and self._size > self._limit:
            raise Refused(f"it takes the snapshot past its limit of {format_size(self._limit)}")


class _Namespace:
    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (sys.modules["__main__"],)


@functools.lru_cache(maxsize=1024)
def _tie_of(lineage: tuple[type, ...]) -> str | None:
    keys = ((str(base.__module__).partition(".")[0], base.__name__) for base in lineage)
    return next((_TIED[key] for key in keys if key in _TIED), None)


def _tie(kind: type) -> str | None:
    try:
        return _tie_of(kind.__mro__)
    except TypeError:  # A metaclass can make its classes unhashable.
        return None


def _is_released(obj: Any) -> bool:
    """A closed widget, or an array that was computed from a mapped one and only kept its type."""
    return getattr(obj, "comm", True) is None or getattr(obj, "_mmap", True) is None


def _standard_objects() -> dict[int, tuple[Any, ...]]:
    """What every kernel has its own of."""
    standard: dict[int, tuple[Any, ...]] = {id(os.environ): (getattr, (os, "environ"))}
    for name in ("stdin", "stdout", "stderr", "__stdout__", "__stderr__"):
        standard[id(getattr(sys, name))] = getattr, (sys, name)
    if "IPython" in sys.modules:
        standard[id(_shell())] = _shell, ()
    return standard


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _closed_file(name: Any, mode: str) -> Any:
    """What `with open(...) as f` leaves behind."""
    with open(os.devnull, mode.replace("x", "w")) as file:
        buffered: Any = getattr(file, "buffer", file)
        getattr(buffered, "raw", buffered).name = name
    return file


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_function(function: types.FunctionType) -> tuple[Any, ...] | None:
    home = function.__globals__.get("__name__", "")
    if getattr(sys.modules.get(home), "__dict__", None) is not function.__globals__:
        return None
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS if hasattr(function, name)}
    cells = tuple(map(_Cell.of, function.__closure__ or ()))
    contents = {}
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # It is empty.
            contents[index] = cell.original.cell_contents
    return _function, (function.__code__, home, cells), (fields, contents), None, None, _fill_function


class _Cell:
    """A closure's cell, without its contents, which may lead back to the function. Shared cells stay shared."""

    _known: ClassVar[weakref.WeakValueDictionary[int, _Cell]] = weakref.WeakValueDictionary()

    def __init__(self, original: types.CellType) -> None:
        self.original = original

    @classmethod
    def of(cls, cell: types.CellType) -> _Cell:
        return cls._known.setdefault(id(cell), cls(cell))

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_cell, ()


def _empty_cell() -> types.CellType:
    return types.CellType()


def _function(code: types.CodeType, home: str, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    return types.FunctionType(code, vars(importlib.import_module(home)), None, None, cells)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    fields, contents = state
    for name, value in fields.items():
        setattr(function, name, value)
    for index, value in contents.items():
        (function.__closure__ or ())[index].cell_contents = value


def _shared_views(values: Iterable[Any]) -> dict[int, Any]:
    """The array behind each variable that looks at the same memory as another variable, by the view's id."""
    if (numpy := sys.modules.get("numpy")) is None:
        return {}
    groups: dict[int, dict[int, Any]] = collections.defaultdict(dict)
    for value in values:
        if type(value) is numpy.ndarray and value.size:
            root = value
            while type(root.base) is numpy.ndarray:
                root = root.base
            if root.flags.forc and not root.dtype.hasobject:
                groups[id(root)][id(value)] = root
    shared = (group for group in groups.values() if len(group) > 1)
    return {view: root for group in shared for view, root in group.items() if view != id(root)}


def _reduce_view(view: Any, root: Any) -> tuple[Any, ...]:
    offset = view.ctypes.data - root.ctypes.data
    return _view, (root, view.shape, view.dtype, offset, view.strides, view.flags.writeable)


def _view(root: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    view = type(root)(shape, dtype, root, offset, strides)
    view.flags.writeable &= writeable
    return view
