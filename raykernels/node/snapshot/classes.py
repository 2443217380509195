"""Classes that are saved by value, such as those of cells.

A class comes back without its metaclass, `__init_subclass__` or `__set_name__` running again. What those did the
first time is in the class's namespace, or is a change to some other object, and is restored as that.
"""

from __future__ import annotations

import _abc
import abc
import contextlib
import enum
import gc
import types
from collections.abc import Iterator
from typing import Any

from .reducers.base import Call, Reduction, Refused, copied, is_native, qualified_name, set_state

REGISTERED = "register("
"""A virtual subclass is compared and assigned like an attribute of its abstract class, whose name begins so."""
_MADE_BY_TYPE = (types.MemberDescriptorType, types.GetSetDescriptorType)
_NEEDED_AT_CREATION = ("__module__", "__slots__", "_type_", "_length_")  # the last two by ctypes


def reduce_class(cls: type) -> Reduction:
    if is_native(cls):
        raise Refused(f"it is or holds {qualified_name(cls)}, a compiled class that cannot be imported by name")
    namespace = {
        name: value
        for name, value in vars(cls).items()
        if not (type(value) in _MADE_BY_TYPE and value.__objclass__ is cls)
        and name not in ("_abc_impl", "__slotnames__")
        and type(value).__name__ != "CField"
    }
    first = {name: namespace.pop(name) for name in _NEEDED_AT_CREATION if name in namespace}
    first["__qualname__"] = cls.__qualname__
    # An attribute may hold an instance of the class, whose unpickling needs the methods. So those are set first.
    methods = {name: value for name, value in namespace.items() if hasattr(type(value), "__get__")}
    registrations = [(cls, virtual) for virtual in registered(cls)]
    state = Call(fill, cls, methods), namespace, list(vars(cls)), registrations
    # A compiled metaclass may have no name by which to import it.
    metaclass = Call(type, cls.__base__) if type(cls.__base__) is type(cls) else type(cls)
    return create, (metaclass, cls.__name__, cls.__bases__, first, cls.__basicsize__), state, None, None, finish


def reduce_member(member: enum.Enum) -> Reduction:
    """A member of an enumeration that is saved by value. Its class cannot look it up yet."""
    base = next(filter(is_native, type(member).__mro__))
    arguments = base.__getnewargs__(member) if hasattr(base, "__getnewargs__") else ()
    if base is not object and not arguments:
        arguments = base.__reduce__(member)[1]  # type: ignore[call-arg]
    return base.__new__, (type(member), *arguments), vars(member), None, None, set_state


def reduce_named_instance(obj: Any) -> Reduction:
    """An object from a cell that pickles as its name, such as a `NewType` or a `ParamSpec`."""
    if is_native(type(obj)):
        raise Refused(f"it is or holds a {qualified_name(type(obj))}, which pickles only as a name")
    return copied(obj)


def registered(base: type) -> list[type]:
    return [ref() for ref in _abc._get_dump(base)[0] if ref()] if "_abc_impl" in vars(base) else []


def _namespace(cls: type) -> dict[str, Any]:
    return gc.get_referents(type.__dict__["__dict__"].__get__(cls))[0]


def _native(metaclass: type, method: str) -> Any:
    """The method of `type`, or of a compiled metaclass, beneath any that Python code overrides it with."""
    found = (vars(base).get(method) for base in metaclass.__mro__)
    return next(one for one in found if type(one) in (types.BuiltinFunctionType, types.WrapperDescriptorType))


def assign(cls: type, name: str, *value: Any) -> None:
    """Set an entry of a class's namespace, or without a value delete it."""
    if name.startswith(REGISTERED):
        for virtual in value:
            abc.ABCMeta.register(cls, virtual)  # type: ignore[arg-type]
        return
    metaclass = type(cls)
    set_natively = _native(metaclass, "__setattr__")
    shadow = next((vars(base)[name] for base in metaclass.__mro__ if name in vars(base)), None)
    if not value:
        if name in vars(cls):
            _native(metaclass, "__delattr__")(cls, name)
    elif hasattr(type(shadow), "__set__") and name != "__abstractmethods__":
        _namespace(cls)[name] = value[0]
        set_natively(cls, "__module__", cls.__module__)  # which empties the interpreter's caches for this class
    elif vars(cls).get(name, assign) is not value[0]:
        set_natively(cls, name, value[0])


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    parents = (parent for base in bases for parent in base.__mro__ if not is_native(parent))
    hooks = [(parent, vars(parent)["__init_subclass__"]) for parent in parents if "__init_subclass__" in vars(parent)]
    for parent, _ in hooks:
        assign(parent, "__init_subclass__", classmethod(lambda cls: None))
    try:
        yield
    finally:
        for parent, hook in hooks:
            assign(parent, "__init_subclass__", hook)


# Snapshots name the functions below.


def create(metaclass: type, name: str, bases: tuple[type, ...], namespace: dict[str, Any], size: int) -> type:
    with _without_subclass_hooks(bases):
        cls = _native(metaclass, "__new__")(metaclass, name, bases, dict(namespace))
        _native(metaclass, "__init__")(cls, name, bases, dict(namespace))
    if cls.__basicsize__ != size:
        raise TypeError(f"the compiled metaclass {qualified_name(metaclass)} cannot make {name} again")
    if issubclass(metaclass, abc.ABCMeta):
        _abc._abc_init(cls)
    return cls


def fill(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        assign(cls, name, value)


def finish(cls: type, state: tuple[None, dict[str, Any], list[str], list[tuple[Any, type]]]) -> None:
    _, attributes, order, registrations = state
    fill(cls, attributes)
    namespace = _namespace(cls)
    for name in order:
        if name in namespace:
            namespace[name] = namespace.pop(name)
    for base, virtual in registrations:
        abc.ABCMeta.register(base, virtual)
