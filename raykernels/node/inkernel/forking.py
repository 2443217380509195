"""Forking a kernel, so that the child can save it while the kernel goes on.

A fork is no exact copy: it has no threads and no children, and it shares descriptors and some memory with the kernel.
So `fork` notes what would be lost, for the reducers to ask about, and cuts the child off from all that it shares.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import gc
import mmap
import os
import random
import select
import stat
import sys
import warnings
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p
from typing import NamedTuple

from ...errors import RayKernelsError
from ..linux.children import libc
from . import running

_NO_WARNING = ("ignore", None, Warning, None, 0)
_stock_fork = os.fork
"""A debugger replaces `os.fork`, so that it can attach to the child."""


class Unsafe(RayKernelsError):
    """A fork could hang the kernel."""


class Descriptor(NamedTuple):
    """What a file descriptor of the kernel refers to."""

    path: str
    status: os.stat_result
    flags: int
    is_locked: bool
    is_drained: bool
    """Whether it is an empty pipe whose writer has gone."""


class Mapping(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    rights: str
    offset: int
    path: str


_descriptors: dict[int, Descriptor] = {}
_mappings: list[Mapping] = []


def fork() -> int:
    """Like `os.fork`. The kernel must wait until the child has returned from this, since they share files' offsets."""
    activity = running.Activity.now()
    if activity.threads and _has_blas_threads():
        raise Unsafe(f"{activity.threads[0].name} is running, and a fork could hang if that is using NumPy")
    loop = asyncio.get_event_loop()
    with contextlib.nullcontext() if activity.threads else _without_stderr():
        pid = _fork()
    if pid:
        return pid
    gc.freeze()  # The kernel's garbage may have finalizers that remove its files.
    running.at_fork = activity
    asyncio.set_event_loop(loop)
    _replace_descriptors()
    return 0


def fork_again() -> int:
    """Fork the child of `fork`. Only a child of this may run the user's code, as pickling does."""
    if pid := _fork():
        return pid
    if not _mappings:
        _protect_shared_memory()
        _silence()
    return 0


def is_forked() -> bool:
    return running.at_fork is not None


def describe(descriptor: int) -> Descriptor:
    """What a descriptor refers to, or in a fork what it referred to in the kernel."""
    if descriptor in _descriptors:
        return _descriptors[descriptor]
    status = os.fstat(descriptor)
    is_locked = is_drained = False
    if stat.S_ISREG(status.st_mode):
        with open(f"/proc/self/fdinfo/{descriptor}", "rb", 0) as details:
            is_locked = b"lock:" in details.read()
    elif stat.S_ISFIFO(status.st_mode):
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        is_drained = poller.poll(0) == [(descriptor, select.POLLHUP)]
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    return Descriptor(path, status, fcntl.fcntl(descriptor, fcntl.F_GETFL), is_locked, is_drained)


def mappings() -> list[Mapping]:
    """The memory of this process, or in a fork that of the kernel."""
    if _mappings:
        return _mappings
    found = []
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            span, rights, offset, _, _, *path = line.rstrip("\n").split(maxsplit=5)
            start, _, end = span.partition("-")
            found.append(Mapping(int(start, 16), int(end, 16), rights, int(offset, 16), "".join(path)))
    return found


def shared_memory() -> list[range]:
    """The addresses whose contents the kernel may change while its fork reads them."""
    return [range(one.start, one.end) for one in _mappings if one.rights[1::2] == "ws"]


def _has_blas_threads() -> bool:
    """Before a fork OpenBLAS waits for its threads, and they never end if another thread has just given them work."""
    count = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
    return "numpy" in sys.modules and count != "1"


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Libraries such as tokenizers and gRPC write there about every fork, and the notebook would show that."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb", 0) as nothing:
            os.dup2(nothing.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _fork() -> int:
    """`os.fork` would seed `random` anew in the child. Python 3.12, JAX and polars would warn about threads."""
    state = random.getstate()
    warnings.filters.insert(0, _NO_WARNING)  # type: ignore[attr-defined]
    try:
        pid = _stock_fork()
    finally:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(_NO_WARNING)  # type: ignore[attr-defined]
    if not pid:
        sys.settrace(None)
        random.setstate(state)
    return pid


def _replace_descriptors() -> None:
    """A regular file is opened again, read-only and at the same offset. Anything else becomes /dev/null."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own has been closed.
            _descriptors[descriptor] = describe(descriptor)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor, described in list(_descriptors.items()):
        substitute = nothing
        if stat.S_ISREG(described.status.st_mode) and descriptor > 2:
            try:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                substitute = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
                os.lseek(substitute, offset, os.SEEK_SET)
            except OSError:
                _descriptors[descriptor] = described._replace(path="")
        os.dup2(substitute, descriptor, inheritable=descriptor <= 2)
        if substitute != nothing:
            os.close(substitute)
    os.close(nothing)


def _protect_shared_memory() -> None:
    _mappings.extend(mappings())
    for addresses in shared_memory():
        libc.mprotect(c_void_p(addresses.start), c_size_t(len(addresses)), mmap.PROT_READ)


def _silence() -> None:
    """ipykernel would send a child's output to the notebook, through a connection that it opens for that."""
    stream = sys.modules["ipykernel.iostream"].OutStream
    stream.write = lambda self, text: len(text)
    stream.flush = lambda self: None
    sys.modules["jupyter_client.session"].Session.send = lambda *_, **__: None
