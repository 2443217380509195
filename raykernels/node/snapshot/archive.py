"""The snapshot file.

"raykernels snapshot 1 python 3.11\\n"
a pickle for each entry, all sharing one memo
the large buffers that they refer to
the index: a pickle of plain data
the index's offset, in eight bytes
"""

from __future__ import annotations

import mmap
import os
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, BinaryIO

from ...errors import RayKernelsError
from ..inkernel.transfer import PYTHON, explain
from .pickler import Pickler, survey

VERSION = 1
_HEADER = f"raykernels snapshot {VERSION} python {PYTHON}\n".encode()
_ALIGNMENT = 64


def write(file: BinaryIO, entries: Mapping[str, Any], variables: Collection[str], surroundings: Any) -> None:
    """`variables` are the entries that belong in the namespace."""
    file.write(_HEADER)
    pickler = Pickler(file.write, entries.values())
    for value in entries.values():
        pickler.dump(value)
    buffers = []
    for buffer in pickler.buffers:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        buffers.append((file.tell(), buffer.nbytes))
        file.write(buffer)
    offset = file.tell()
    pickle.dump(({name: name in variables for name in entries}, buffers, surroundings), file, 5)
    file.write(offset.to_bytes(8, "big"))


class Archive:
    """A snapshot, opened for reading."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        if (header := file.readline(100)) != _HEADER:
            found = header.decode(errors="replace").strip()
            raise RayKernelsError(
                f"The snapshot begins {found!r}, and this kernel reads only {_HEADER.decode().strip()!r}. "
                "Wake it with the Python and the raykernels that saved it."
            )
        try:
            file.seek(-8, os.SEEK_END)
            file.seek(int.from_bytes(file.read(8), "big"))
            self.is_variable, self._places, self.surroundings = pickle.load(file)
        except Exception as error:
            raise RayKernelsError(f"The snapshot is cut short or damaged ({explain(error)}).") from None
        self._unpicklers: list[Any] = []  # They hold what they made, so that no finalizer runs in a trial.

    def load(self, trial: Callable[[str], None] | None = None) -> tuple[dict[str, Any], dict[str, str]]:
        """Put the variables in `__main__`. Gives every entry that came back, and why each other one did not.

        A `trial` is told each name in turn. In a trial the buffers are mapped, and take no memory.
        """
        buffers = self._map_buffers() if trial else self._read_buffers()
        try:
            return self._load(pickle.Unpickler(self._file, buffers=buffers), trial), {}
        except (Exception, SystemExit):
            if not trial:
                self._unpicklers.clear()
        # The entries share a memo, so one cannot simply be stepped over.
        salvager = _Salvager(self._file, buffers=buffers)
        entries = self._load(salvager, trial)
        failures = survey(entries, broken=salvager.reasons) | salvager.failures
        for name in failures:
            del entries[name]
            if self.is_variable[name]:
                del vars(sys.modules["__main__"])[name]
        return entries, failures

    def _load(self, unpickler: Any, trial: Callable[[str], None] | None) -> dict[str, Any]:
        self._unpicklers.append(unpickler)
        self._file.seek(len(_HEADER))
        namespace = unpickler.load()
        entries = {}
        for name, is_variable in self.is_variable.items():
            if trial:
                trial(name)
            if isinstance(unpickler, _Salvager):
                unpickler.entry = name
            entries[name] = unpickler.load()
            if is_variable:
                namespace[name] = entries[name]  # A later entry's `__setstate__` may use it.
        return entries

    def _map_buffers(self) -> list[Any]:
        whole = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))
        return [whole[offset : offset + size] for offset, size in self._places]

    def _read_buffers(self) -> list[Any]:
        buffers = [bytearray(size) for _, size in self._places]
        for (offset, _), buffer in zip(self._places, buffers, strict=True):
            self._file.seek(offset)
            self._file.readinto(buffer)  # type: ignore[attr-defined]
        return buffers


class _Missing:
    """Stands where an object could not be made."""

    __slots__ = ()


def _making(opcode: bytes, operands: int) -> Callable[[Any], None]:
    """An instruction that replaces its operands by a new object."""

    def step(self: Any) -> None:
        base = len(self.stack) - operands
        used = self.stack[base:]
        try:
            pickle._Unpickler.dispatch[opcode[0]](self)
        except (Exception, SystemExit) as error:
            self.stack[base:] = [self.fail(_Missing(), error, used)]

    return step


def _filling(opcode: bytes) -> Callable[[Any], None]:
    """An instruction that pops its operands, and then puts them into the object below."""

    def step(self: Any) -> None:
        try:
            pickle._Unpickler.dispatch[opcode[0]](self)
        except (Exception, SystemExit) as error:
            self.fail(self.stack[-1], error, self.stack[-1:])

    return step


class _Salvager(pickle._Unpickler):
    """Goes on past objects that cannot be made, and notes them. It is pure Python, so it is the second attempt."""

    stack: list[Any]
    dispatch = {
        **pickle._Unpickler.dispatch,
        **{code[0]: _making(code, 2) for code in (pickle.STACK_GLOBAL, pickle.REDUCE, pickle.NEWOBJ)},
        pickle.NEWOBJ_EX[0]: _making(pickle.NEWOBJ_EX, 3),
        **{
            code[0]: _filling(code)
            for code in (pickle.BUILD, pickle.APPEND, pickle.APPENDS, pickle.SETITEM, pickle.SETITEMS, pickle.ADDITEMS)
        },
    }

    def __init__(self, file: BinaryIO, buffers: list[Any]) -> None:
        super().__init__(file, buffers=buffers)
        self.entry = ""
        self.failures: dict[str, str] = {}
        self.reasons: dict[int, str] = {}
        self._broken: list[Any] = []  # While they live, their ids are theirs.

    def fail(self, obj: Any, error: BaseException, operands: list[Any]) -> Any:
        causes = (self.reasons[id(operand)] for operand in operands if id(operand) in self.reasons)
        self.reasons[id(obj)] = reason = next(causes, f"it does not come back ({explain(error)})")
        self.failures.setdefault(self.entry, reason)
        self._broken.append(obj)
        return obj
