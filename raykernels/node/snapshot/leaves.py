"""Tokens for the leaves of a `graph`: numbers, strings, and the functions and descriptors that have no state.

Two leaves are taken for the same if their tokens are equal. Anything that is no leaf has the token None.
"""

from __future__ import annotations

import collections
import functools
import marshal
import struct
import types
from collections.abc import Callable
from typing import Any

from . import exempt
from .digests import is_plain
from .reducers.base import is_native, lineage


class Tokenizer:
    """Remembers how to treat each class. Instances of `nodes` are never leaves, though they are compiled."""

    def __init__(self, nodes: tuple[type, ...]) -> None:
        self._nodes = nodes
        self._tokenizers = {id(kind): tokenizer for kind, tokenizer in _TOKENIZERS.items()}

    def tokens(self, values: list[Any]) -> list[Any]:
        known = self._tokenizers.get
        unknown = self._first_token
        return [known(id(type(value)), unknown)(value) for value in values]

    def _first_token(self, value: Any) -> Any:
        """Decide whether the instances of a class are leaves. The compiled functions of any library are."""
        kind = type(value)
        tokenizer: Callable[[Any], Any] = _no_token
        if not issubclass(kind, (type, *self._nodes)) and is_native(kind):
            if any("__call__" in vars(base) or "__get__" in vars(base) for base in kind.__mro__):
                tokenizer = _token_of_compiled
            elif ("numpy", "number") in lineage(kind):
                tokenizer = kind.tobytes
        elif lineage(kind)[0] == ("inspect", "Signature"):
            tokenizer = bool
        self._tokenizers[id(kind)] = tokenizer
        return tokenizer(value)


def _no_token(value: Any) -> None:
    return None


def _token_of_function(function: types.FunctionType) -> tuple[Any, ...] | None:
    """A library's function is a leaf if it has no state: no attributes, no closure and only plain defaults."""
    code = function.__code__
    file = code.co_filename
    if function.__dict__ or (function.__closure__ and code.co_freevars != ("__class__",)) or not _is_librarys(file):
        return None
    if not (function.__defaults__ or function.__kwdefaults__):
        return file, code.co_firstlineno
    try:
        return file, code.co_firstlineno, marshal.dumps((function.__defaults__, function.__kwdefaults__), 2)
    except ValueError:
        return None


@functools.cache
def _is_librarys(file: str) -> bool:
    """The functions of raykernels are nodes, so that lists can leave them out."""
    return not exempt.is_local_file(file) and "/raykernels/node/" not in file and "/raykernels/jupyter/" not in file


def _token_of_property(descriptor: Any) -> tuple[Any, ...] | None:
    """A property that only has a simple getter."""
    is_simple = type(descriptor.fget) is types.FunctionType and descriptor.fset is descriptor.fdel is None
    return _token_of_function(descriptor.fget) if is_simple else None


def _token_of_builtin(function: Any) -> tuple[str, str] | None:
    owner = function.__self__
    is_method = owner is not None and not issubclass(type(owner), (type, types.ModuleType))
    return None if is_method and type(owner).__name__ != "PyCapsule" else (function.__module__, function.__name__)


def _token_of_compiled(function: Any) -> tuple[str, str] | None:
    name = getattr(function, "__name__", None) if type(function).__name__ != "CallableProxyType" else None
    return (type(function).__name__, name) if type(name) is str else None


_TOKENIZERS: dict[type, Callable[[Any], Any]] = {
    str: str,
    int: int,
    bool: {True: b"True", False: b"False"}.get,
    type(None): {None: b"None"}.get,
    float: struct.Struct("d").pack,
    complex: repr,
    bytes: bytes,
    tuple: lambda items: marshal.dumps(items, 2) if is_plain(items) else None,
    types.FunctionType: _token_of_function,
    types.BuiltinFunctionType: _token_of_builtin,
    property: _token_of_property,
    range: repr,
    type(collections.namedtuple("Pair", "first").first): bool,  # type: ignore[attr-defined]
    types.GetSetDescriptorType: bool,
    types.MemberDescriptorType: bool,
}
