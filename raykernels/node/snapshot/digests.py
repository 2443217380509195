"""A checksum of an object whose state lives in C, which is equal in two processes if that state is."""

from __future__ import annotations

import marshal
import types
import zlib
from collections.abc import Callable
from typing import Any

from . import exempt
from .reducers.base import lineage, qualified_name

ATOMS = frozenset(map(id, (str, int, float, bool, bytes, complex, type(None))))
"""The ids of the types whose values have no parts. A class may be unhashable, so tables of classes hold ids."""
_DEPTH = 6


def is_plain(value: Any) -> bool:
    """Whether a value has no identity that matters: a string, a number, or a tuple of those."""
    if type(value) is tuple:
        return ATOMS.issuperset(map(id, map(type, value))) or all(map(is_plain, value))
    return id(type(value)) in ATOMS


def digest(value: Any) -> int:
    """The state is read through the way in which its object is pickled."""
    return zlib.crc32(repr(_digest(value, _DEPTH)).encode())


def _digest(value: Any, depth: int) -> Any:
    kind = type(value)
    if id(kind) in ATOMS:
        return value if kind is str else marshal.dumps(value, 2)
    if issubclass(kind, type):
        return qualified_name(value)
    if not depth or kind in (types.FunctionType, types.BuiltinFunctionType):
        return qualified_name(kind)
    if kind is tuple or kind is list:
        return [_digest(item, depth - 1) for item in value]
    if kind is dict:
        kept = (item for item in value.items() if not exempt.is_of_process(*item) and not exempt.is_cache(item[0]))
        return sorted(repr(_digest(item, depth)) for item in kept)
    try:
        look = next((_LOOKS[key] for key in lineage(kind) if key in _LOOKS), None)
        if look:
            return look(value)
        reduced = value.__reduce_ex__(2)
        return reduced if type(reduced) is str else _digest(tuple(reduced[1:3]), depth - 1)
    except Exception:
        return None


def _look_at_array(array: Any) -> Any:
    return (
        array.shape,
        str(array.dtype),
        _digest(array.tolist(), 3) if array.dtype.hasobject else zlib.crc32(array.tobytes()),
    )


def _look_at_frame(frame: types.FrameType | None) -> Any:
    return frame and (frame.f_lasti, _digest(dict(frame.f_locals), 2))


_LOOKS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("numpy", "ndarray"): _look_at_array,
    ("torch", "Tensor"): lambda tensor: (_look_at_array(tensor.detach().numpy()), tensor.grad is None),
    ("builtins", "generator"): lambda generator: _look_at_frame(generator.gi_frame),
    ("io", "_IOBase"): lambda file: file.closed or (getattr(file, "name", None), getattr(file, "buffer", file).tell()),
    ("io", "StringIO"): lambda file: (file.getvalue(), file.tell()),
    ("io", "BytesIO"): lambda file: (file.getvalue(), file.tell()),
    ("queue", "SimpleQueue"): lambda queue: queue.qsize(),
    # What a connection holds cannot be told cheaply, so it always counts as changed.
    ("sqlite3", "Connection"): id,
    ("duckdb", "DuckDBPyConnection"): id,
}
