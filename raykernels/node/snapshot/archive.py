"""The snapshot file.

    "raykernels snapshot 2 python 3.11\\n"
    a pickle for each entry, all sharing one memo
    the large buffers that they refer to
    the index: a pickle of plain data, with the CRC-32 of the pickles and of each buffer
    the index's CRC-32, in four bytes, and its offset, in eight

In a checkpoint the large buffers are not in this file. They are chunks in a folder, which the index names.

Version 1 has no checksums and no references, and its first pickle is the namespace of `__main__`.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pathlib
import pickle
import sys
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, BinaryIO, Literal, NamedTuple

from ...errors import RayKernelsError
from ..inkernel.transfer import PYTHON, explain
from . import chunked, lost
from .changes import Change
from .graph import Path, Reader
from .lost import Holdings, Lost, Salvager

VERSION = 2
HEADER = f"raykernels snapshot {VERSION} python {PYTHON}\n".encode()
_HEADER_1 = f"raykernels snapshot 1 python {PYTHON}\n".encode()
_ALIGNMENT = 64
_PIECE = 2**20
_DAMAGED = "its data in the snapshot is damaged"

Kind = Literal["variable", "change", "optional change", "extra"]
"""An extra is a cell's result, or what a startup file defined. It is kept only if it can be."""

_abandoned: list[Any] = []
"""Unpicklers that gave up, with what they had made. Its finalizers would close or remove what its twins use."""


class Index(NamedTuple):
    """Plain data about a snapshot. In the file it is a dictionary."""

    kinds: dict[str, Kind]
    """The entries, in their order."""
    surroundings: dict[str, Any]
    paths: list[Path] = []
    """What each persistent id stands for."""
    stream: tuple[int, int] | None = None
    """The size and the checksum of the pickles."""
    buffers: list[tuple[int, int, int | None]] = []
    """The offset, the size and the checksum of each."""
    chunks: list[list[str]] = []
    """The chunks of each buffer of a checkpoint."""


def finish(file: BinaryIO, buffers: Iterable[memoryview], index: Index) -> None:
    """Add the buffers and the index to a file that has the header and the pickles."""
    size = file.tell() - len(HEADER)
    file.seek(len(HEADER))
    stream = size, _checksum(file, size)
    places = []
    for buffer in buffers:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        places.append((file.tell(), buffer.nbytes, zlib.crc32(buffer)))
        file.write(buffer)
    offset = file.tell()
    data = pickle.dumps(index._asdict() | {"stream": stream, "buffers": places}, 5)
    file.write(data + zlib.crc32(data).to_bytes(4, "big") + offset.to_bytes(8, "big"))
    file.flush()


def _checksum(file: BinaryIO, size: int) -> int:
    total = 0
    for start in range(0, size, _PIECE):
        total = zlib.crc32(file.read(min(_PIECE, size - start)), total)
    return total


class Archive:
    """A snapshot, opened for reading. Opening it checks all but the buffers, and changes nothing.

    A checkpoint's chunks are in `folder`, which by default is the file's. They are whole, except the `damaged` ones.
    """

    def __init__(self, file: BinaryIO, folder: pathlib.Path | None = None, damaged: Collection[str] = ()) -> None:
        self._file = file
        self._folder = folder or pathlib.Path(file.name).parent
        self._damaged = set(damaged)
        header = file.readline(100)
        if header not in (HEADER, _HEADER_1):
            raise RayKernelsError(
                f"The snapshot begins {header.decode(errors='replace').strip()!r}, and this kernel reads "
                f"{HEADER.decode().strip()!r}. Unless it is damaged, wake it with the Python and the raykernels "
                "that saved it."
            )
        self._is_version_1 = header == _HEADER_1
        try:
            self.index = self._read_index()
        except Exception as error:
            raise RayKernelsError(f"The snapshot is cut short or damaged ({explain(error)}).") from None

    def _read_index(self) -> Index:
        file = self._file
        end = file.seek(-12, os.SEEK_END)
        checksum = int.from_bytes(file.read(4), "big")
        start = file.seek(int.from_bytes(file.read(8), "big"))
        if self._is_version_1:
            is_variable, places, surroundings = pickle.load(file)
            kinds: dict[str, Kind] = {name: "variable" if flag else "extra" for name, flag in is_variable.items()}
            return Index(kinds, surroundings, buffers=[(offset, size, None) for offset, size in places])
        if not len(HEADER) <= start < end or _checksum(file, end - start) != checksum:
            raise ValueError("its index does not match its checksum")
        file.seek(start)
        index = Index(**pickle.load(file))
        assert index.stream
        file.seek(len(HEADER))
        if _checksum(file, index.stream[0]) != index.stream[1]:
            raise ValueError("its variables do not match their checksum")
        return index

    def load(self, shell: Any, trial: Callable[[str], None] | None = None) -> tuple[dict[str, Any], dict[str, str]]:
        """Put the variables in `__main__` and make the changes. Returns the entries, and why any is not whole.

        A `trial` is told each name in turn. In a trial the buffers are mapped, and take no memory.
        """
        buffers = self._map_buffers() if trial else self._read_buffers()
        buffers += [
            chunked.load_buffer(self._folder, chunks) if self._damaged.isdisjoint(chunks) else Lost(_DAMAGED)
            for chunks in self.index.chunks
        ]
        references = _resolve(shell, self.index.paths)
        failures: dict[str, str] = {}
        entries = None
        if not any(type(one) is Lost for one in (*buffers, *references)):
            unpickler = _Unpickler(self._file, buffers=buffers)
            try:
                entries = self._load(unpickler, references, trial, lambda change: True)
            except (Exception, SystemExit):
                _abandoned.append(unpickler)
        if entries is None:
            entries = self._salvage(shell, buffers, references, trial, failures)
        # Unpickling may have undone a change, for example by drawing a random number.
        for name, entry in entries.items():
            if self.index.kinds[name].endswith("change") and name not in failures:
                try:
                    Change(*entry).apply()
                except Exception as error:
                    failures[name] = f"it does not come back ({explain(error)})"
        return entries, failures

    def _salvage(
        self, shell: Any, buffers: Any, references: Any, trial: Any, failures: dict[str, str]
    ) -> dict[str, Any]:
        salvager = Salvager(self._file, buffers)
        boundary = {id(shell), *(id(one) for one in references if type(one) is not Lost)}

        def is_whole(change: Any) -> bool:
            held = Holdings([change], boundary)
            return not held.lost() and salvager.unfilled.keys().isdisjoint(held.objects)

        entries = self._load(salvager, references, trial, is_whole)
        replaced: dict[int, Any] = dict(salvager.unfilled)
        Holdings([entries], boundary).replace(replaced)
        holdings = Holdings(entries.values(), boundary)
        # What a forced save left out has been reported then.
        failed = [one for one in holdings.lost().values() if lost.can_retry(one) or any(one is b for b in buffers)]
        reasons = holdings.spread({id(one): lost.reason_of(one) for one in failed})
        namespace = vars(sys.modules["__main__"])
        for name, value in entries.items():
            if id(value) in reasons:
                failures[name] = reasons[id(value)]
                if self.index.kinds[name].endswith("change"):
                    lost.missed_changes.append(value)
            if self.index.kinds[name] == "variable":
                namespace[name] = value
                if type(value) is Lost:
                    lost.missing[name] = namespace.pop(name)
        return entries

    def _load(
        self, unpickler: Any, references: list[Any], trial: Any, is_whole: Callable[[Any], bool]
    ) -> dict[str, Any]:
        if trial:
            _abandoned.append(unpickler)
        unpickler.persistent_load = references.__getitem__
        self._file.seek(len(HEADER))
        if self._is_version_1:
            unpickler.load()
        namespace = vars(sys.modules["__main__"])
        entries = {}
        for name, kind in self.index.kinds.items():
            if trial:
                trial(name)
            entries[name] = entry = unpickler.load()
            # A later entry's `__setstate__` may use a variable, or depend on a change.
            if kind == "variable" and type(entry) is not Lost:
                namespace[name] = entry
            elif kind.endswith("change") and is_whole(entry):
                with contextlib.suppress(Exception):  # It is made again at the end, and then reported.
                    Change(*entry).apply()
        return entries

    def _map_buffers(self) -> list[Any]:
        whole = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))
        return [whole[offset : offset + size] for offset, size, _ in self.index.buffers]

    def _read_buffers(self) -> list[Any]:
        buffers: list[Any] = []
        for offset, size, checksum in self.index.buffers:
            buffer = chunked.Buffer(size)
            self._file.seek(offset)
            self._file.readinto(buffer)  # type: ignore[attr-defined]
            is_sound = checksum in (None, zlib.crc32(buffer))
            buffers.append(buffer if is_sound else Lost(_DAMAGED))
        return buffers


class _Unpickler(pickle.Unpickler):
    """Unlike its base, it lets `persistent_load` be set in every version of Python."""


def _resolve(shell: Any, paths: list[Path]) -> list[Any]:
    """The objects at these paths. All are found before any change is made, since a change may replace one."""
    reader = Reader(shell) if paths else None
    found = []
    for path in paths:
        assert reader
        try:
            found.append(reader.find(path))
        except (Exception, SystemExit) as error:
            found.append(lost.deferred(error, find, path))
    return found


def find(path: Path) -> Any:
    return Reader(sys.modules["IPython"].get_ipython()).find(path)
