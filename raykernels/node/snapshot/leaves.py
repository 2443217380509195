"""Tokens for the leaves of a `graph`: numbers, strings, and the functions and descriptors that have no state.

Two leaves are taken for the same if their tokens are equal. Anything that is no leaf has the token None.
"""

from __future__ import annotations

import collections
import functools
import inspect
import marshal
import os
import struct
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from . import exempt
from .digests import is_plain
from .reducers.base import is_native, lineage


class Tokenizer:
    """Remembers how to treat each class. Instances of `nodes` are never leaves, though they are compiled."""

    def __init__(self, nodes: tuple[type, ...]) -> None:
        self._nodes = nodes
        self._tokenizers: dict[int, Callable[[Any], Any] | None] = {id(kind): one for kind, one in _TOKENIZERS.items()}

    def tokens(self, values: Iterable[Any]) -> list[Any]:
        known = self._tokenizers
        tokens = []
        for value in values:
            kind = type(value)
            if kind is str or kind is int:
                tokens.append(value)
                continue
            try:
                tokenizer = known[id(kind)]
            except KeyError:
                tokenizer = known[id(kind)] = self._tokenizer_of(kind)
            tokens.append(None if tokenizer is None else tokenizer(value))
        return tokens

    def _tokenizer_of(self, kind: Any) -> Callable[[Any], Any] | None:
        """Decide whether the instances of a class are leaves. The compiled functions of any library are."""
        if issubclass(kind, (type, *self._nodes)) or not is_native(kind):
            return bool if kind is inspect.Signature else None
        if any("__call__" in vars(base) or "__get__" in vars(base) for base in kind.__mro__):
            return _token_of_compiled
        return kind.tobytes if ("numpy", "number") in lineage(kind) else None


def _token_of_function(function: types.FunctionType) -> tuple[Any, ...] | None:
    """A library's function is a leaf if it has no state: no attributes, no closure and only plain defaults."""
    code = function.__code__
    file = _library_file(code.co_filename)
    if not file or function.__dict__ or (function.__closure__ and code.co_freevars != ("__class__",)):
        return None
    if not (function.__defaults__ or function.__kwdefaults__):
        return file, code.co_firstlineno
    try:
        return file, code.co_firstlineno, marshal.dumps((function.__defaults__, function.__kwdefaults__), 2)
    except ValueError:
        return None


@functools.cache
def _library_file(file: str) -> int:
    """A checksum of the name of a library's file, or else 0. Our own functions are nodes, so lists can omit them."""
    is_ours = "/raykernels/node/" in file or "/raykernels/jupyter/" in file
    return 0 if is_ours or exempt.is_local_file(file) else zlib.crc32(os.fsencode(file)) + 1


def _token_of_property(descriptor: Any) -> tuple[Any, ...] | None:
    """A property that only has a simple getter."""
    is_simple = type(descriptor.fget) is types.FunctionType and descriptor.fset is descriptor.fdel is None
    return _token_of_function(descriptor.fget) if is_simple else None


def _token_of_wrapped(descriptor: Any) -> tuple[Any, ...] | None:
    """A class method or a static method, around a simple function."""
    token = _token_of_function(descriptor.__func__) if type(descriptor.__func__) is types.FunctionType else None
    return token and (type(descriptor).__name__, token)


def _token_of_builtin(function: Any) -> tuple[str, str] | None:
    owner = function.__self__
    is_method = owner is not None and not issubclass(type(owner), (type, types.ModuleType))
    return None if is_method and type(owner).__name__ != "PyCapsule" else (function.__module__, function.__name__)


def _token_of_compiled(function: Any) -> tuple[str, str] | None:
    name = getattr(function, "__name__", None) if type(function).__name__ != "CallableProxyType" else None
    return (type(function).__name__, name) if type(name) is str else None


_TOKENIZERS: dict[type, Callable[[Any], Any]] = {
    bool: {True: b"True", False: b"False"}.get,
    type(None): {None: b"None"}.get,
    float: struct.Struct("d").pack,
    complex: repr,
    bytes: bytes,
    tuple: lambda items: marshal.dumps(items, 2) if is_plain(items) else None,
    types.FunctionType: _token_of_function,
    types.BuiltinFunctionType: _token_of_builtin,
    property: _token_of_property,
    classmethod: _token_of_wrapped,
    staticmethod: _token_of_wrapped,
    range: repr,
    type(collections.namedtuple("Pair", "first").first): bool,  # type: ignore[attr-defined]
    types.GetSetDescriptorType: bool,
    types.MemberDescriptorType: bool,
}
