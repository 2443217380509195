"""Reducers for Python's own objects: descriptors, views, weak references, exceptions and the like."""

from __future__ import annotations

import contextlib
import contextvars
import decimal
import functools
import gc
import itertools
import logging
import marshal
import re
import struct
import types
import typing
import weakref
from typing import Any

import cloudpickle

from .base import Reduction, Refused, attributes_of, context, copied, is_native, reduces, same, set_state


@reduces("builtins", "code")
def _code(code: types.CodeType) -> Reduction:
    """cloudpickle drops the file's name, which leads a traceback to the cell."""
    return marshal.loads, (marshal.dumps(code),)


@reduces("builtins", "cell")
def _cell(cell: types.CellType) -> Reduction:
    try:
        return empty_cell, (), (cell.cell_contents,), None, None, fill_cell
    except ValueError:
        return empty_cell, ()


@reduces("builtins", "property")
def _property(obj: property) -> Reduction:
    return descriptor, (type(obj), property, obj.fget, obj.fset, obj.fdel, obj.__doc__), *_with_attributes(obj)


@reduces("builtins", "classmethod", "staticmethod")
def _wrapped_method(obj: Any) -> Reduction:
    base = classmethod if isinstance(obj, classmethod) else staticmethod
    return descriptor, (type(obj), base, obj.__func__), *_with_attributes(obj)


def _with_attributes(obj: Any) -> Reduction:
    return attributes_of(obj) or None, None, None, set_state


@reduces("builtins", "mappingproxy")
def _proxy(proxy: Any) -> Reduction:
    return types.MappingProxyType, (gc.get_referents(proxy)[0],)


@reduces("builtins", "dict_keys", "dict_values", "dict_items")
def _dictionary_view(view: Any) -> Reduction:
    return view_of, (gc.get_referents(view)[0], type(view).__name__.partition("_")[2])


@reduces("builtins", "generator", "coroutine", "async_generator")
def _generator(generator: Any) -> Reduction:
    kind = type(generator).__name__
    if any(getattr(generator, frame, None) for frame in ("gi_frame", "cr_frame", "ag_frame")):
        raise Refused(f"it is or holds a {kind.replace('async_', '')} that has not finished")
    return finished, (kind, generator.__name__, generator.__qualname__)


@reduces("builtins", "BaseException")
def _exception(error: BaseException) -> Reduction | None:
    """Pickle would call `__init__` with the arguments that it passed on, which are often not the ones that it takes."""
    base: Any = next(filter(is_native, type(error).__mro__))
    if type(error).__reduce__ is not base.__reduce__ or type(error).__reduce_ex__ is not base.__reduce_ex__:
        return None
    reduced: Any = base.__reduce__(error)
    _, arguments, *state = reduced
    attributes = {name: getattr(error, name) for name in ("__cause__", "__context__", "__suppress_context__")}
    return exception, (type(error), base, arguments), (dict(*state), attributes), None, None, fill_exception


@reduces("builtins", "traceback")
def _traceback(traceback: types.TracebackType) -> Reduction:
    """A traceback's frames have finished, as in `sys.exc_info()`. Like an exception's own, it is not kept."""
    return same, (None,)


@reduces("weakref", "ReferenceType")
@reduces("builtins", "weakref")  # its name in Python 3.10
def _weak_reference(reference: Any) -> Reduction:
    target = reference()
    if target is None:
        return dead_reference, ()
    return (weakref.WeakMethod if isinstance(reference, weakref.WeakMethod) else weakref.ref), (target,)


@reduces("weakref", "ProxyType", "CallableProxyType")
def _weak_proxy(proxy: Any) -> Reduction:
    try:
        return weakref.proxy, (proxy.__repr__.__self__,)
    except ReferenceError:
        return weakref.proxy, (set(),)  # which dies with the unpickler


@reduces("weakref", "WeakKeyDictionary", "WeakValueDictionary")
def _weak_dictionary(mapping: Any) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


@reduces("weakref", "finalize")
def _finalizer(finalizer: weakref.finalize[Any, Any]) -> Reduction:
    return finalize, (finalizer.peek(), finalizer.atexit)


@reduces("re", "Match")
def _match(match: re.Match[Any]) -> Reduction:
    for start, method in itertools.product((match.pos, match.start()), ("match", "fullmatch", "search")):
        if method != "search" or match.start() - start < 1000:  # or a list of matches would take quadratic time
            again = getattr(match.re, method)(match.string, start, match.endpos)
            if again and again.regs == match.regs:
                return getattr(match.re, method), (match.string, start, match.endpos)
    raise Refused("it is or holds a match that cannot be found again")


@reduces("typing", "TypeVar")
def _type_variable(variable: Any) -> Reduction:
    """cloudpickle would look up by name that of a module which is saved by value."""
    if variable.__module__ not in context.notes["copied"]:
        return cloudpickle.Pickler.dispatch_table[typing.TypeVar](variable)
    options = {name: getattr(variable, f"__{name}__") for name in ("bound", "covariant", "contravariant")}
    make = functools.partial(typing.TypeVar, variable.__name__, *variable.__constraints__, **options)
    return make, (), (None, {"__module__": variable.__module__})


@reduces("random", "SystemRandom")
def _system_random(generator: Any) -> Reduction:
    """It has no state, and its own pickling fails for that reason."""
    return copied(generator)


@reduces("struct", "Struct")
def _struct(layout: struct.Struct) -> Reduction | None:
    return (struct.Struct, (layout.format,)) if type(layout) is struct.Struct else None


@reduces("contextvars", "ContextVar")
def _context_variable(variable: contextvars.ContextVar[Any]) -> Reduction:
    options = {}
    with contextlib.suppress(LookupError):
        options["default"] = contextvars.Context().run(variable.get)
    values = [variable.get()] if variable in contextvars.copy_context() else []
    return context_variable, (variable.name, options, values)


@reduces("decimal", "Context")
def _decimal_context(obj: decimal.Context) -> Reduction | None:
    return (decimal.getcontext, ()) if obj is decimal.getcontext() else None


@reduces("logging", "Logger")
def _logger(logger: logging.Logger) -> Reduction:
    """Pickle would keep only its name."""
    reduction = copied(logger, _cache={})
    is_registered = logging.Logger.manager.loggerDict.get(logger.name) is logger
    return (logging.getLogger, (logger.name,), *reduction[2:]) if is_registered else reduction


@reduces("logging", "Handler")
def _handler(handler: logging.Handler) -> Reduction:
    return copied(handler)


@reduces("functools", "_lru_cache_wrapper")
def cached_function(wrapper: Any) -> Reduction:
    """The results are kept, since computing them again may give others, or print."""
    parameters = wrapper.cache_parameters()
    hits, misses, _, size = wrapper.cache_info()
    referents = gc.get_referents(wrapper)
    if parameters["maxsize"] is None:
        table = next(one for one in referents if type(one) is dict and one is not vars(wrapper))
        results = list(table.items())
    else:  # The wrapper visits its type, and then the key, result and type of each link from the oldest on.
        width = 3 if size and getattr(referents[3], "__name__", "") == "_lru_list_elem" else 2
        results = [(referents[1 + link * width], referents[2 + link * width]) for link in range(size)]
    mark = next(one for one in reversed(referents) if type(one) is object)
    calls = [(*_arguments_of(key, mark, parameters["typed"]), result) for key, result in results]
    attributes = {name: value for name, value in vars(wrapper).items() if name != "cache_parameters"}
    return cached, (parameters,), (attributes, calls, hits, misses), None, None, fill_cache


def _arguments_of(key: Any, mark: object, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if type(key) is not tuple:
        return (key,), {}
    at = next((index for index, part in enumerate(key) if part is mark), None)
    if at is None:
        return key[: len(key) // 2] if is_typed else key, {}
    count = (len(key) - 2 * at - 1) // 3 if is_typed else (len(key) - at - 1) // 2
    pairs = key[at + 1 : at + 1 + 2 * count]
    return key[:at], dict(zip(pairs[::2], pairs[1::2], strict=True))


# Snapshots name the functions below.


def empty_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def descriptor(kind: type, base: Any, *arguments: Any) -> Any:
    made = base.__new__(kind)
    base.__init__(made, *arguments)
    return made


def view_of(mapping: Any, method: str) -> Any:
    return getattr(mapping, method)()


def finished(kind: str, name: str, qualified: str) -> Any:
    async def coroutine() -> None: ...

    async def asynchronous() -> Any:
        yield

    made: Any
    if kind == "async_generator":
        made = asynchronous()
        with contextlib.suppress(StopIteration):
            made.aclose().send(None)
    else:
        made = coroutine() if kind == "coroutine" else (item for item in "")
        made.close()
    made.__name__ = name
    made.__qualname__ = qualified
    return made


def exception(kind: type, base: Any, arguments: tuple[Any, ...]) -> BaseException:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def fill_exception(error: BaseException, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, value in (state[0] | state[1]).items():
        BaseException.__setattr__(error, name, value)


def dead_reference() -> weakref.ref[Any]:
    return weakref.ref(set())


def finalize(call: Any, at_exit: bool) -> weakref.finalize[Any, Any]:
    if call is None:
        return weakref.finalize(set(), int)
    target, function, arguments, options = call
    finalizer = weakref.finalize(target, function, *arguments, **options)
    finalizer.atexit = at_exit
    return finalizer


def context_variable(name: str, options: dict[str, Any], values: list[Any]) -> contextvars.ContextVar[Any]:
    variable: contextvars.ContextVar[Any] = contextvars.ContextVar(name, **options)
    for value in values:
        variable.set(value)
    return variable


def cached(parameters: dict[str, Any]) -> Any:
    """A cache around a `partial`, whose function can be exchanged later."""
    return functools.lru_cache(**parameters)(functools.partial(int))


def fill_cache(wrapper: Any, state: tuple[dict[str, Any], list[Any], int, int]) -> None:
    """Fill a cache by repeating its calls, with a function that only gives each stored result."""
    attributes, calls, hits, misses = state
    inner = wrapper.__wrapped__
    for _ in range(misses - len(calls)):  # a call that raises counts as a miss, and stores nothing
        with contextlib.suppress(TypeError):
            wrapper(fill_cache)
    for arguments, options, result in calls:
        inner.__setstate__((lambda *_, _result=result, **__: _result, (), {}, None))
        wrapper(*arguments, **options)
    for arguments, options, _ in calls[-1:] * min(hits, 10**6):
        wrapper(*arguments, **options)
    inner.__setstate__((attributes["__wrapped__"], (), {}, None))
    vars(wrapper).update(attributes)
