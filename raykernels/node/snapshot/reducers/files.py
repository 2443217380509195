"""Reducers for files, for what reads and writes them, and for mapped memory."""

from __future__ import annotations

import contextlib
import csv
import ctypes
import gc
import io
import itertools
import mmap
import os
import socket
import stat
import sys
import types
from typing import Any

from ...inkernel import forking
from .base import (
    Call,
    Reduction,
    Refused,
    attributes_of,
    blank,
    context,
    copied,
    is_native,
    reduces,
    refuse,
    refuse_in_fork,
    set_state,
)

_PIECE = 2**20
_LONGEST_SCAN = 2**28
_DIALECT = (
    "delimiter",
    "doublequote",
    "escapechar",
    "lineterminator",
    "quotechar",
    "quoting",
    "skipinitialspace",
    "strict",
)

refuse("shared memory", "multiprocessing", "SharedMemory", "Arena")


def is_closed(obj: Any) -> bool:
    """Whether an object of any library says that it has been closed. Then nothing is lost with it."""
    try:
        return obj.closed is True
    except Exception:
        return False


@reduces("io", "_IOBase")
def _stream(stream: Any) -> Reduction | None:
    """A stream that is written in Python, such as a `GzipFile`. Once it is closed, its compressor does not matter."""
    if is_native(type(stream)) or not stream.closed:
        return None
    plain = (str, bytes, int, float, bool, type(None))
    state = {name: value if type(value) in plain else None for name, value in attributes_of(stream).items()}
    return blank, (type(stream),), state, None, None, set_state


@reduces("io", "BytesIO", "StringIO")
def _memory_file(file: Any) -> Reduction | None:
    return (closed, (type(file),)) if file.closed else None


@reduces("io", "FileIO")
def _raw_file(file: io.FileIO) -> Reduction:
    if file.closed:
        return closed_file, (getattr(file, "name", None), file.mode, 0)
    path, status, flags, is_locked, is_drained = forking.describe(file.fileno())
    flags &= os.O_ACCMODE | os.O_APPEND
    if is_drained:
        return reopen, ((os.devnull, False), flags, file.mode, file.name, 0, 0)
    if not stat.S_ISREG(status.st_mode) and path != os.devnull:
        raise Refused("it is or holds an open pipe or device")
    if not status.st_nlink:
        raise Refused("it is or holds an open file that has been deleted")
    if is_locked:
        raise Refused("it is or holds a locked file")
    if not path:
        refuse_in_fork("an open file that it may not read")
    return reopen, (context.place(path), flags, file.mode, file.name, file.tell(), status.st_size)


class _Unwritten:
    """In a fork, this takes the place of a file's `write`. What the kernel has not flushed goes into the snapshot."""

    def __init__(self, raw: io.FileIO) -> None:
        self._raw = raw
        self._described = forking.describe(raw.fileno())
        self.pieces: list[tuple[int, bytes]] = []

    def __call__(self, data: memoryview) -> int:
        if self._described.flags & os.O_APPEND:
            self._raw.seek(self._described.status.st_size + sum(len(piece) for _, piece in self.pieces))
        self.pieces.append((self._raw.tell(), bytes(data)))
        self._raw.seek(len(data), os.SEEK_CUR)
        return len(data)


def _flush(file: Any, buffer: Any) -> Call | None:
    """Flush a file, or in a fork return the call that does so when the snapshot is loaded."""
    raw = getattr(buffer, "raw", buffer)
    if not forking.is_forked() or type(raw) is not io.FileIO or not raw.writable():
        if file.writable():
            file.flush()
        return None
    unwritten = vars(raw).setdefault("write", _Unwritten(raw))
    file.flush()
    return Call(write_pieces, raw, list(unwritten.pieces))


@reduces("io", "BufferedReader", "BufferedWriter", "BufferedRandom")
def _buffered_file(file: Any) -> Reduction | None:
    if not is_native(type(file)):
        return _stream(file)
    if file.closed:
        return closed_file, (getattr(file, "name", None), _mode(file, "rb"))
    flushing = _flush(file, file)
    if file.seekable():
        return buffered, (type(file), file.raw, file.tell(), flushing)
    if not isinstance(file.raw, io.FileIO) or not forking.describe(file.fileno()).is_drained or file.peek():
        raise Refused("it is or holds an open pipe or device")
    return buffered, (type(file), file.raw, 0)


@reduces("io", "TextIOWrapper")
def _text_file(file: io.TextIOWrapper) -> Reduction:
    if file.closed:
        return closed_file, (getattr(file, "name", None), _mode(file, "r"))
    options = {name: getattr(file, name) for name in ("encoding", "errors", "line_buffering", "write_through")}
    options["newline"] = _newline(file)
    flushing = _flush(file, file.buffer)
    if file.seekable():
        position = _position(file, options)
    else:
        position = 0  # Its buffer is refused, unless that is a drained pipe.
        if any(type(part) is str and part not in options.values() for part in gc.get_referents(file) if part):
            raise Refused("it is or holds a pipe with unread text")
    return text, (file.buffer, options, position, flushing), attributes_of(file), None, None, set_state


def _mode(file: Any, default: str) -> str:
    mode = getattr(file, "mode", None)
    return mode if type(mode) is str else default


def _newline(file: io.TextIOWrapper) -> str | None:
    """The `newline` that a file was opened with. It is no attribute, but the file refers to it, after its encoding."""
    strings = [part for part in gc.get_referents(file) if type(part) is str]
    return strings[1] if strings[1] in ("", "\n", "\r", "\r\n") else None


def _position(file: io.TextIOWrapper, options: dict[str, Any]) -> int:
    """A file refuses `tell` in the middle of a `for` loop. Then the position follows from how much text is left."""
    with contextlib.suppress(OSError):
        return file.tell()
    if type(getattr(file.buffer, "raw", None)) is not io.FileIO or os.fstat(file.fileno()).st_size > _LONGEST_SCAN:
        raise Refused("it is or holds a large or compressed file that a loop has read in part")

    def length(source: Any) -> int:
        return sum(map(len, iter(lambda: source.read(_PIECE), "")))

    with open(
        f"/proc/self/fd/{file.fileno()}", encoding=file.encoding, errors=file.errors, newline=options["newline"]
    ) as twin:
        total = length(twin)  # If the text does not decode, this raises before the user's file has moved.
        done = total - length(file)
        twin.seek(0)
        while done:
            done -= len(twin.read(min(done, _PIECE)))
        file.flush()  # which ends the loop's ban on `tell`
        return file.seek(twin.tell())


@reduces("csv", "Dialect")
def _dialect(dialect: Any) -> Reduction | None:
    return (make_dialect, ({name: getattr(dialect, name) for name in _DIALECT},)) if is_native(type(dialect)) else None


@reduces("csv", "writer")
def _csv_writer(writer: Any) -> Reduction:
    write = next(part for part in gc.get_referents(writer) if callable(part) and not isinstance(part, type))
    return csv.writer, (types.SimpleNamespace(write=write), writer.dialect)


@reduces("csv", "reader")
def _csv_reader(reader: Any) -> Reduction:
    lines = next(part for part in gc.get_referents(reader) if hasattr(part, "__next__") and not isinstance(part, type))
    return csv_reader, (lines, reader.dialect, reader.line_num)


@reduces("socket", "socket")
def _socket(connection: socket.socket) -> Reduction:
    if connection.fileno() != -1:
        raise Refused("it is or holds an open socket")
    return closed, (socket.socket, connection.family, connection.type)


@reduces("multiprocessing", "_ConnectionBase")
def _connection(connection: Any) -> Reduction:
    if not connection.closed:
        raise Refused("it is or holds an open pipe")
    return copied(connection)


@reduces("mmap", "mmap")
def _mapping(mapping: mmap.mmap) -> Reduction:
    if mapping.closed:
        return closed, (mmap.mmap, -1, 1)
    start = address_of(mapping)
    first, _, rights, offset, path = next(one for one in forking.mappings() if one.start <= start < one.end)
    if not path or path.startswith("/dev/zero"):
        if rights[3] == "s":
            refuse_in_fork("shared memory")
        return anonymous_mapping, (mapping[:], mapping.tell())
    if path.endswith(" (deleted)"):
        raise Refused("it is or holds a mapped file that has been deleted")
    if rights[1] == "w" and rights[3] == "p":
        raise Refused("it is or holds a file that is mapped copy-on-write")
    return map_file, (context.place(path), len(mapping), offset + start - first, rights[1] == "w", mapping.tell())


def address_of(buffer: Any) -> int:
    address = ctypes.c_void_p()
    ctypes.pythonapi.PyObject_AsReadBuffer(
        ctypes.py_object(buffer), ctypes.byref(address), ctypes.byref(ctypes.c_ssize_t())
    )
    return address.value or 0


@reduces("builtins", "memoryview")
def _memory_view(view: memoryview) -> Reduction:
    if not view.c_contiguous:
        raise Refused("it is or holds a memoryview with gaps")
    offset = address_of(view) - address_of(view.obj)
    return memory_view, (view.obj, offset, view.nbytes, view.format, view.shape, view.readonly)


@reduces("ctypes", "_CData")
def _c_data(data: Any) -> Reduction | None:
    """A field of a structure, or what `from_buffer` made, shares its memory."""
    kept = data._objects.values() if type(data._objects) is dict else [data._objects]
    owner = next((one.obj for one in kept if type(one) is memoryview), None) if data._b_base_ is None else data._b_base_
    if data._b_needsfree_ or owner is None or isinstance(owner, ctypes._Pointer):
        return None
    data.__reduce__()  # which fails if it has pointers
    return c_view, (type(data), owner, ctypes.addressof(data) - address_of(owner))


# Snapshots name the functions below.


def c_view(kind: Any, owner: Any, offset: int) -> Any:
    return kind.from_buffer(owner, offset)


def closed(kind: Any, *arguments: Any) -> Any:
    made = kind(*arguments)
    made.close()
    return made


def closed_object(name: str, text: str) -> Any:
    """What stands for a closed object that cannot be pickled."""

    def refuse_use(self: Any, attribute: str) -> None:
        raise AttributeError(f"This {name} was closed when the kernel moved or hibernated, and lost its {attribute}.")

    methods = {"close": lambda self: None, "__repr__": lambda self: text, "__getattr__": refuse_use}
    return type(name, (), {"closed": True, **methods})()


def closed_file(name: Any, mode: str, buffering: int = -1) -> Any:
    """What `with open(...) as f` leaves behind."""
    with open(os.devnull, mode.replace("x", "w"), buffering) as file:
        inner: Any = getattr(file, "buffer", file)
        getattr(inner, "raw", inner).name = name
    return file


def reopen(place: tuple[str, bool], flags: int, mode: str, name: Any, position: int, size: int) -> io.FileIO:
    path = context.locate(*place)
    file = io.FileIO(path, mode, opener=lambda path, _: os.open(path, flags | os.O_CLOEXEC))
    if os.fstat(file.fileno()).st_size < min(size, position):
        raise OSError(f"{path} has become shorter than the position at which it was open")
    file.seek(position)
    file.name = name
    return file


def write_pieces(raw: io.FileIO, pieces: list[tuple[int, bytes]]) -> None:
    """The kernel may have flushed these after its fork, and then they must not be appended again."""
    is_appending = forking.describe(raw.fileno()).flags & os.O_APPEND
    for offset, data in pieces:
        if not context.is_trial and (not is_appending or os.fstat(raw.fileno()).st_size == offset):
            os.pwrite(raw.fileno(), data, offset)


def buffered(kind: Any, raw: Any, position: int, flushed: None = None) -> Any:
    file = kind(raw)
    file.seek(position)
    return file


def text(buffer: Any, options: dict[str, Any], position: int, flushed: None = None) -> io.TextIOWrapper:
    file = io.TextIOWrapper(buffer, **options)
    file.seek(position)
    return file


def make_dialect(options: dict[str, Any]) -> Any:
    return sys.modules["_csv"].Dialect(**options)


def csv_reader(lines: Any, dialect: Any, count: int) -> Any:
    """Blank lines are read first, to bring `line_num` to where it was."""
    reader = csv.reader(_Lines(count, lines), dialect)
    for _ in itertools.islice(reader, count):
        pass
    return reader


class _Lines:
    def __init__(self, blanks: int, lines: Any) -> None:
        self._blanks = blanks
        self._lines = lines

    def __iter__(self) -> _Lines:
        return self

    def __next__(self) -> str:
        self._blanks -= 1
        return "\n" if self._blanks >= 0 else next(self._lines)


def anonymous_mapping(data: bytes, position: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, len(data))
    mapping[:] = data
    mapping.seek(position)
    return mapping


def map_file(place: tuple[str, bool], length: int, offset: int, is_writable: bool, position: int) -> mmap.mmap:
    with open(context.locate(*place), "r+b" if is_writable else "rb") as file:
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        mapping = mmap.mmap(file.fileno(), length, offset=offset, access=access)
    mapping.seek(position)
    return mapping


def memory_view(owner: Any, offset: int, size: int, layout: Any, shape: Any, is_read_only: bool) -> memoryview:
    view = memoryview(owner).cast("B")[offset : offset + size]
    view = view.cast(layout, shape) if size else view
    return view.toreadonly() if is_read_only else view
