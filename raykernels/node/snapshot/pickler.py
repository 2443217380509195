"""Pickling a whole kernel, so that it is the same kernel when it comes back.

cloudpickle sends one object to another program: it gives a function a copy of its globals and turns an open file
into a string. Here an object that belongs to a module is saved as a reference, functions keep their live globals,
and a `Lost` takes the place of what cannot truly come back.
"""

from __future__ import annotations

import enum
import functools
import gc
import importlib
import pickle
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import cloudpickle

from ...errors import RayKernelsError
from ...units import format_size
from ..inkernel import forking
from ..inkernel.transfer import LARGE, explain
from . import classes, exempt
from .changes import Comparison
from .graph import Path
from .lost import Lost
from .reducers import files, language
from .reducers.base import (
    REDUCERS,
    Reducer,
    Reduction,
    Refused,
    attributes_of,
    blank,
    context,
    is_installed,
    is_native,
    lineage,
    module_of,
    named,
    qualified_name,
    refuse_in_fork,
    same,
    set_state,
)

_FUNCTION_FIELDS = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")


class TooLarge(RayKernelsError):
    """The snapshot has passed its limit."""


class Pickler(pickle.Pickler):
    """Writes one value after another, sharing what they share.

    Large buffers are only noted, in `buffers`. `refused` gives each object that was left out, and why, by its id.
    """

    def __init__(
        self, write: Callable[[Any], object], comparison: Comparison, limit: float | None, reserved: int
    ) -> None:
        # The callbacks must not refer to the pickler: a cycle would keep every pickled object alive.
        tally = _Tally(write, limit, reserved)
        super().__init__(tally, 5, buffer_callback=tally.keep_inline)
        self.buffers = tally.buffers
        self.refused: dict[int, tuple[Any, str]] = {}
        self.kept_in_part: set[int] = set()
        """The refused objects of which something is kept."""
        self._comparison = comparison
        self._owned = comparison.owned
        self._references: dict[int, int] = {}
        self._reducers: dict[int, tuple[type, Reducer | None]] = {}
        self._modules: dict[int, Any] = {}

    def paths(self) -> list[Path]:
        """What each persistent id stands for."""
        return [self._comparison.path(node) for node in self._references]

    def persistent_id(self, obj: Any) -> int | None:
        if id(obj) in self._owned:
            return self._references.setdefault(self._owned[id(obj)], len(self._references))
        return None

    def reducer_override(self, obj: Any) -> Any:
        try:
            return self._reduce(obj)
        except RecursionError:
            raise
        except Refused as refusal:
            self.refused[id(obj)] = obj, str(refusal)
            if refusal.instead:
                self.kept_in_part.add(id(obj))
            return refusal.instead or (Lost, (str(refusal),))
        except (Exception, SystemExit) as error:
            if files.is_closed(obj):
                return files.closed_object, (type(obj).__qualname__, repr(obj))
            self.refused[id(obj)] = obj, f"it cannot be pickled ({explain(error)})"
            return Lost, (self.refused[id(obj)][1],)

    def _reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if self._comparison.claim(obj):
            return same, (obj,)  # which is now a reference
        if kind is types.FunctionType:
            return NotImplemented if self._is_importable(obj) else self._reduce_function(obj)
        if issubclass(kind, type):
            return NotImplemented if self._is_importable(obj) else classes.reduce_class(obj)
        if issubclass(kind, types.ModuleType):
            return self._reduce_module(obj)
        if issubclass(kind, enum.Enum) and id(kind) not in self._owned and not self._is_importable(kind):
            return classes.reduce_member(obj)
        if id(kind) not in self._reducers:
            self._reducers[id(kind)] = kind, _reducer_of(kind)
        reducer = self._reducers[id(kind)][1]
        if reducer is language.cached_function and self._is_importable(obj):
            return NotImplemented
        return (reducer and reducer(obj)) or _reduce_instance(obj)

    def _is_importable(self, definition: Any) -> bool:
        """Whether to save by name a class or function that has no match. In a compared module, a cell put it there."""
        module = module_of(definition)
        if module == "__main__" or not named(definition):
            return False
        return module not in self._comparison.modules or (isinstance(definition, type) and is_native(definition))

    def _reduce_function(self, function: types.FunctionType) -> Reduction:
        home = function.__globals__
        if id(home) not in self._owned and "__spec__" in home:  # of a module that is not in `sys.modules`
            if id(home) not in self._modules:
                self._modules[id(home)] = _module_with(home) or home
            home = self._modules[id(home)]
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS if hasattr(function, name)}
        return _function, (function.__code__, home, function.__closure__), (fields, {}), None, None, _fill_function

    def _reduce_module(self, module: types.ModuleType) -> Reduction:
        namespace = attributes_of(module)
        name = namespace.get("__name__", "")
        if sys.modules.get(name) is module:  # It was imported during this save.
            return importlib.import_module, (name,)
        return types.ModuleType, (name,), dict(namespace), None, None, set_state


def _module_with(namespace: dict[str, Any]) -> types.ModuleType | None:
    if forking.is_forked():
        gc.unfreeze()  # or it would not be searched
    holders = gc.get_referrers(namespace)
    if forking.is_forked():
        gc.freeze()
    return next((one for one in holders if issubclass(type(one), types.ModuleType)), None)


def _reducer_of(kind: type) -> Reducer | None:
    if ours := next((REDUCERS[key] for key in lineage(kind) if key in REDUCERS), None):
        return ours
    if exempt.is_opaque(kind) and "Comm" not in kind.__name__ and not module_of(kind).startswith("raykernels"):
        return _refuse_machinery
    return cloudpickle.Pickler.dispatch_table.get(kind) if isinstance(kind, Hashable) else None


def _refuse_machinery(obj: Any) -> None:
    raise Refused(f"it is or holds a {qualified_name(type(obj))}, which belongs to this process")


def _reduce_instance(obj: Any) -> Any:
    """Reduce an object as pickle would, but keep what that would change in silence."""
    kind: Any = type(obj)
    is_shared = kind.__dictoffset__ and sys.getrefcount(attributes_of(obj)) > 2
    reduced = kind.__reduce_ex__(obj, 5)
    if type(reduced) is str:
        # A fresh kernel has nothing under the name of a `NewType` from a cell or a copied module.
        is_missing = module_of(obj) in ("__main__", *context.notes["copied"])
        return classes.reduce_named_instance(obj) if is_missing else reduced
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return _with_assigned(obj, reduced)
    function, arguments, state, items, entries = reduced
    if len(arguments) == 1 and _needs_arguments(kind.__new__):
        function = blank
    has_setter = hasattr(kind, "__setstate__")
    if getattr(kind, "__getstate__", None) is getattr(object, "__getstate__", None):
        if not has_setter and (items is not None or entries is not None):
            # Pickle would add them with the subclass's own methods, before the attributes that those may need.
            contents = list.copy(obj) if entries is None else list(dict.items(obj))
            return function, arguments, (contents, attributes_of(obj) if is_shared else None, state), None, None, _fill
        # Pickle would copy a dictionary that something else shares, and ask `__getattr__` for `__setstate__`.
        if not has_setter and type(state) is not tuple and (is_shared or (state and hasattr(kind, "__getattr__"))):
            return function, arguments, attributes_of(obj), items, entries, _set_dictionary
    elif type(state) is dict and _is_users(kind) and (dropped := _dropped(obj, state, has_setter)):
        return function, arguments, (state, dropped), items, entries, _set_whole_state
    else:
        return _with_assigned(obj, (function, arguments, state, items, entries))
    return function, arguments, state, items, entries


def _needs_arguments(new: Any) -> bool:
    return type(new) is types.FunctionType and new.__code__.co_argcount - len(new.__defaults__ or ()) > 1


def _with_assigned(obj: Any, reduced: Reduction) -> Reduction:
    """Add what the user's code may have assigned, as in `frame.note = 1`, where the class has a state of its own."""
    attributes = attributes_of(obj)
    names = attributes.keys() & context.notes["assigned"]
    if not names:
        return reduced
    function, arguments, state, items, entries, setter = (*reduced, None, None, None, None)[:6]
    names -= state.keys() if type(state) is dict else set()
    added = {name: value for name, value in attributes.items() if name in names and _pickles(value)}
    return (function, arguments, (state, setter, added), items, entries, _set_state_and_add) if added else reduced


def _dropped(obj: Any, state: dict[str, Any], has_setter: bool) -> dict[str, Any]:
    """The attributes that a user's `__getstate__` leaves out. `__setstate__` may make those that do not pickle."""
    left_out = {name: value for name, value in attributes_of(obj).items() if state.get(name) is None}
    return {
        name: value for name, value in left_out.items() if value is not None and (not has_setter or _pickles(value))
    }


def _is_users(kind: type) -> bool:
    """Whether a class has its `__getstate__` from a cell or a local module."""
    code = getattr(getattr(kind, "__getstate__", None), "__code__", None)
    return code is not None and not is_installed(code.co_filename)


def _pickles(value: Any) -> bool:
    try:
        cloudpickle.Pickler(types.SimpleNamespace(write=id), 5, lambda buffer: False).dump(value)
    except Exception:
        return False
    return not hasattr(value, "fileno")  # cloudpickle takes a file for its text


class _Tally:
    """Counts what is written, and keeps large buffers out of the stream."""

    def __init__(self, write: Callable[[Any], object], limit: float | None, reserved: int) -> None:
        self._write = write
        self._limit = limit
        self._size = reserved
        self._shared = forking.shared_memory()
        self.buffers: list[memoryview] = []

    def write(self, data: Any) -> None:
        self._count(memoryview(data).nbytes)
        self._write(data)

    def keep_inline(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if self._shared and raw.nbytes:
            address = files.address_of(raw)
            if any(address in addresses for addresses in self._shared):
                refuse_in_fork("shared memory")
        if raw.nbytes < LARGE:
            return True
        self._count(raw.nbytes)
        self.buffers.append(raw)
        return False

    def _count(self, size: int) -> None:
        self._size += size
        if self._limit is not None and self._size > self._limit:
            raise TooLarge(f"it takes the snapshot past its limit of {format_size(self._limit)}")


# Snapshots name the functions below.


def _set_dictionary(obj: Any, state: dict[str, Any]) -> None:
    try:
        object.__setattr__(obj, "__dict__", state)
    except (AttributeError, TypeError):  # The class is compiled, or hides its dictionary.
        set_state(obj, state)


def _set_whole_state(obj: Any, states: tuple[dict[str, Any], dict[str, Any]]) -> None:
    state, dropped = states
    getattr(type(obj), "__setstate__", set_state)(obj, state)
    set_state(obj, dropped)


def _fill(container: Any, parts: tuple[list[Any], dict[str, Any] | None, Any]) -> None:
    contents, shared, state = parts
    (list.extend if isinstance(container, list) else dict.update)(container, contents)
    _set_state_and_add(container, (state, None, {}))
    if shared is not None:
        _set_dictionary(container, shared)


def _set_state_and_add(obj: Any, states: tuple[Any, Any, dict[str, Any]]) -> None:
    state, setter, added = states
    setter = setter or getattr(type(obj), "__setstate__", None)
    if state is not None and setter:
        setter(obj, state)
    elif state is not None:
        attributes, slots = state if type(state) is tuple else (state, None)
        set_state(obj, attributes or {})
        for name, value in (slots or {}).items():
            object.__setattr__(obj, name, value)
    set_state(obj, added | attributes_of(obj))


def _function(code: types.CodeType, home: Any, cells: tuple[types.CellType, ...] | None) -> types.FunctionType:
    """`home` is the function's globals, their module, or in version 1 that module's name."""
    module = importlib.import_module(home) if type(home) is str else home
    return types.FunctionType(code, module if isinstance(module, dict) else vars(module), None, None, cells)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    fields, contents = state
    for name, value in fields.items():
        setattr(function, name, value)
    for index, value in contents.items():  # in version 1
        (function.__closure__ or ())[index].cell_contents = value


# Only snapshots of version 1 name these.

_closed_file = files.closed_file
_empty_cell = language.empty_cell


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _view(root: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    view = type(root)(shape, dtype, root, offset, strides)
    view.flags.writeable &= writeable
    return view
