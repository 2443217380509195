"""Finding out whether code would act on anything outside its process, without letting it.

The code runs in a fork, which Linux ends at the first system call that would write a file, connect, start a process or
the like. So the answer also holds for compiled code, which no audit hook of Python's would see.
"""

from __future__ import annotations

import _thread
import errno
import os
import signal
import sys
from collections.abc import Callable

from ..inkernel import forking
from ..linux.children import libc
from ..sandbox import linux

_SECONDS = 20
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SIGCHLD_BITS = 0xFF  # among the flags of `clone`, where a thread has none

# The numbers of calls on x86-64 and on ARM64, where -1 stands for one that it lacks.
_EFFECTS = [
    *((42, 203), (49, 200), (44, 206), (46, 211), (307, 269)),  # connect, bind, send…
    *((57, -1), (58, -1), (59, 221), (322, 281), (62, 129), (424, 424)),  # fork, exec, kill
    *((85, -1), (133, -1), (259, 33), (76, 45)),  # creat, mknod, truncate
    *((87, -1), (263, 35), (84, -1), (82, -1), (264, 38), (316, 276)),  # unlink, rmdir, rename
    *((86, -1), (265, 37), (88, -1), (266, 36), (73, 32)),  # link, symlink, flock
    *((90, -1), (91, 52), (268, 53), (452, 452), (92, -1), (93, 55), (94, -1), (260, 54)),  # chmod, chown
    *((132, -1), (235, -1), (261, -1), (280, 88)),  # utime
    *((188, 5), (189, 6), (190, 7), (197, 14), (198, 15), (199, 16)),  # setxattr, removexattr
    *((29, 194), (64, 190), (68, 186), (240, 180)),  # shmget, semget, msgget, mq_open
]
_MAKING_FOLDERS = [(83, -1), (258, 34)]
_UNREADABLE = [(435, 435), (437, 437), (425, 425)]  # clone3, openat2, io_uring_setup: callers fall back on older calls


def has_none(action: Callable[[], object]) -> bool:
    """Whether `action` returns, and neither acts outside the process nor leaves a thread that could do so later."""
    verdict, tell = os.pipe()
    if (child := forking.fork_again()) == 0:
        try:
            threads = _thread._count()
            _forbid_effects()
            action()
            if _thread._count() <= threads:
                os.write(tell, b"!")
        finally:
            os._exit(0)
    os.close(tell)
    with open(verdict, "rb") as file:
        is_clean = bool(file.read())
    os.waitpid(child, 0)
    return is_clean


def _forbid_effects() -> None:
    sys.dont_write_bytecode = True
    libc.signal(signal.SIGSYS, libc._exit)  # which leaves no core dump
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS)  # A library may hang in a fork.
    rules: list[linux.Rule] = [(numbers, linux.TRAP, []) for numbers in _EFFECTS]
    rules += [(numbers, errno.ENOSYS, []) for numbers in _UNREADABLE]
    # Code that makes sure of a folder then finds it there, or else raises.
    rules += [(numbers, errno.EEXIST, []) for numbers in _MAKING_FOLDERS]
    rules += [
        ((2, -1), linux.TRAP, [(1, linux.HAS_BITS, _WRITING)]),  # open
        ((257, 56), linux.TRAP, [(2, linux.HAS_BITS, _WRITING)]),  # openat
        ((56, 220), linux.TRAP, [(0, linux.HAS_BITS, _SIGCHLD_BITS)]),  # clone
    ]
    linux.filter_calls(rules)
