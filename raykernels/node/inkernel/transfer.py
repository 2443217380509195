"""Variables in pieces: the format that `push` and `pull` share, and the kernel's end of both.

A parcel is one pickle stream followed by the large buffers that it refers to. The sender reads those from where
they lie and the receiver writes them where they will stay, so an array is never held twice.
"""

from __future__ import annotations

import asyncio
import bisect
import itertools
import mmap
import pickle
import sys
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS as _SHARED_CLASSES

from ...errors import InvalidRequest, RayKernelsError

PIECE = 2 * 2**20
LARGE = 2**16
"""A smaller buffer stays inside the pickle stream."""
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_ABANDONED_AFTER = 600

_arrived: weakref.WeakSet[type] = weakref.WeakSet()


def explain(error: BaseException) -> str:
    text = str(error) if isinstance(error, RayKernelsError) else f"{type(error).__name__}: {error}"
    return text if len(text) <= 300 else text[:299] + "…"


class _Parts:
    """Several stretches of memory, addressed as one."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self._parts = [memoryview(part) for part in parts]
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]
        self.size = self._starts[-1]

    def piece(self, offset: int, length: int = PIECE) -> list[memoryview]:
        end = min(offset + length, self.size)
        first, last = bisect.bisect_right(self._starts, offset) - 1, bisect.bisect_left(self._starts, end)
        return [self._parts[i][max(offset - self._starts[i], 0) : end - self._starts[i]] for i in range(first, last)]


class _Packer(cloudpickle.Pickler):
    has_code = False

    def reducer_override(self, obj: Any) -> Any:
        self.has_code |= type(obj) is types.CodeType
        return super().reducer_override(obj)


class Outgoing(_Parts):
    """Pickled variables. `label` tells the other side how to receive them."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        stream: list[bytes] = []
        buffers: list[memoryview] = []

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= LARGE:
                buffers.append(raw)
            return raw.nbytes < LARGE

        packer = _Packer(types.SimpleNamespace(write=stream.append), 5, keep_inline)
        with_code = []
        for name, value in variables.items():
            packer.has_code = False
            try:
                packer.dump(value)
            except Exception as error:
                raise InvalidRequest(
                    f"{name!r} cannot be pickled ({explain(error)}), so nothing was sent. "
                    "Send the data that it is made from, and make it on the other side."
                ) from None
            if packer.has_code:
                with_code.append(name)
        super().__init__([*stream, *buffers])
        self.label = {
            "names": list(variables),
            "sizes": [sum(map(len, stream)), *map(len, buffers)],
            "python": PYTHON,
            "with_code": with_code,
        }


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: Any, buffers: Iterable[Any]) -> None:
        super().__init__(file, buffers=buffers)
        self._native = set(_SHARED_CLASSES) - set(_arrived)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module, name) != ("cloudpickle.cloudpickle", "_class_setstate"):
            return found
        native = self._native

        # When a class comes home, cloudpickle would replace its methods by copies that no longer see the notebook.
        def fill(cls: type, state: Any) -> None:
            if cls not in native:
                _arrived.add(cls)
                found(cls, state)

        return fill


class Incoming(_Parts):
    """Room for what an `Outgoing` holds."""

    def __init__(self, label: Mapping[str, Any]) -> None:
        # Bytecode of another Python can crash the interpreter that loads it.
        if label["with_code"] and label["python"] != PYTHON:
            raise InvalidRequest(
                f"{label['with_code'][0]!r} holds code of Python {label['python']}, which Python {PYTHON} cannot "
                "run. Define the function or class in a module that both sides import, or send plain data."
            )
        self._names = label["names"]
        self._stream = mmap.mmap(-1, label["sizes"][0])
        self._buffers = [bytearray(size) for size in label["sizes"][1:]]
        super().__init__([self._stream, *self._buffers])
        self.received = 0

    def add(self, chunks: Iterable[Any]) -> None:
        for chunk in [memoryview(chunk) for chunk in chunks]:
            for room in self.piece(self.received, len(chunk)):
                room[:], chunk = chunk[: len(room)], chunk[len(room) :]
                self.received += len(room)

    def load(self) -> dict[str, Any]:
        unpacker = _Unpacker(self._stream, self._buffers)
        variables = {}
        for name in self._names:
            try:
                variables[name] = unpacker.load()
            except (Exception, SystemExit) as error:
                raise InvalidRequest(
                    f"{name!r} arrived but cannot be unpickled ({explain(error)}), so nothing was changed. "
                    "Install the same packages on both sides, or send plain data."
                ) from None
        return variables


class Transfers:
    """The kernel's pushes and pulls that are under way, by a key that the client chose."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._open: dict[str, tuple[Any, asyncio.TimerHandle]] = {}

    def push(self, chunks: Sequence[memoryview], key: str, label: Mapping[str, Any] | None = None) -> dict[str, Any]:
        parcel = Incoming(label) if label else self._take(key)
        parcel.add(chunks)
        if parcel.received < parcel.size:
            self._keep(key, parcel)
        else:
            self._namespace.update(parcel.load())
        return {}

    def pull(self, key: str, name: str) -> dict[str, Any]:
        if name not in self._namespace:
            raise InvalidRequest(f"The kernel has no variable {name!r}. Run `%who` there to see what it has.")
        parcel = Outgoing({name: self._namespace[name]})
        self._keep(key, parcel)
        return {"label": parcel.label, **self.piece(key, 0)}

    def piece(self, key: str, offset: int) -> dict[str, Any]:
        parcel = self._take(key)
        if offset + PIECE < parcel.size:
            self._keep(key, parcel)
        return {"buffers": parcel.piece(offset)}

    def drop(self, key: str) -> dict[str, Any]:
        if key in self._open:
            self._take(key)
        return {}

    def _keep(self, key: str, parcel: Incoming | Outgoing) -> None:
        self._open[key] = parcel, asyncio.get_running_loop().call_later(_ABANDONED_AFTER, self.drop, key)

    def _take(self, key: str) -> Any:
        if key not in self._open:
            raise InvalidRequest("The kernel restarted or gave up waiting in the middle of the transfer. Try again.")
        parcel, expiry = self._open.pop(key)
        expiry.cancel()
        return parcel
