"""The system calls that a sandbox is made with, and the ones that it refuses."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import platform
import re
import resource
import socket
import struct
import sys

from ..linux.children import libc

NEW_MOUNTS, NEW_IPC, NEW_USER, NEW_PID, NEW_NET = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_PIDFD_OPEN = 434
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 22, 24, 38
_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)

Rule = tuple[tuple[int, int], int, list[tuple[int, int, int]]]
"""A call's number on each of _MACHINES, its error or `TRAP`, and on what conditions: (argument, test, value)."""
TRAP = 0x30000
"""The caller gets SIGSYS."""
_EQUALS, HAS_BITS = 0x15, 0x45
_REFUSED: list[Rule] = [
    ((248, 217), errno.EPERM, []),  # add_key, request_key, keyctl: keyrings belong to the Unix user
    ((249, 218), errno.EPERM, []),
    ((250, 219), errno.EPERM, []),
    ((103, 116), errno.EPERM, []),  # syslog: the node's kernel log
    ((321, 280), errno.EPERM, []),  # bpf, perf_event_open, userfaultfd: common ways to attack the node's kernel
    ((298, 241), errno.EPERM, []),
    ((323, 282), errno.EPERM, []),
    ((425, 425), errno.ENOSYS, []),  # io_uring_setup: it would bypass this filter
    ((435, 435), errno.ENOSYS, []),  # clone3: its flags cannot be read here, and libc falls back on clone
    ((56, 220), errno.EPERM, [(0, HAS_BITS, NEW_USER)]),  # clone, unshare: these would bring capabilities back
    ((272, 97), errno.EPERM, [(0, HAS_BITS, NEW_USER)]),
    ((302, 261), errno.EPERM, [(0, HAS_BITS, 0xFFFFFFFF)]),  # prlimit, of another process
    ((41, 198), errno.EPERM, [(0, _EQUALS, 16), (2, _EQUALS, 4)]),  # socket: NETLINK_SOCK_DIAG lists others' sockets
    ((41, 198), errno.EPERM, [(0, _EQUALS, 40)]),  # AF_VSOCK belongs to no network namespace
    # setsockopt: a socket that is tied to an interface ignores the routes that block networks.
    *(
        ((54, 208), errno.EPERM, [(1, _EQUALS, level), (2, _EQUALS, option)])
        for level, option in ((1, 25), (1, 62), (0, 50), (41, 76))
    ),
]


def problem() -> str | None:
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return f"it needs Linux on {' or '.join(_MACHINES)}, not {sys.platform} on {platform.machine()}"
    return None


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def call(number: int, *arguments: int | bytes | None) -> int:
    return _checked(libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments))))


def _prctl(option: int, first: int, second: bytes | None = None) -> None:
    _checked(libc.prctl(option, ctypes.c_long(first), second, None, None))


def open_process(pid: int) -> int:
    return call(_PIDFD_OPEN, pid, 0)


def join(descriptor: int, namespaces: int) -> None:
    _checked(libc.setns(descriptor, namespaces))


def lower_limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))


def drop_privileges() -> None:
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    with contextlib.suppress(OSError):  # past the last one, or with none to begin with
        for capability in range(64):
            _prctl(_PR_CAPBSET_DROP, capability)
    _checked(libc.capset(ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24)))


def filter_program(rules: list[Rule] = _REFUSED) -> bytes:
    """Return the seccomp filter: classic BPF over a call's number (at 0), architecture (4) and arguments (16 on)."""
    load, at_least, answer, refuse, allow = 0x20, 0x35, 0x06, 0x50000, 0x7FFF0000
    machine = _MACHINES.index(platform.machine())
    unknown = (answer, 0, 0, refuse | errno.ENOSYS)
    # Calls by another convention, such as i386's or x32's, have other numbers.
    steps = [(load, 0, 0, 4), (_EQUALS, 1, 0, _AUDIT_ARCH[machine]), unknown]
    steps += [(load, 0, 0, 0), (at_least, 0, 1, 0x40000000), unknown]
    for numbers, error, conditions in rules:
        tests = [(0, _EQUALS, numbers[machine]), *((16 + 8 * place, test, value) for place, test, value in conditions)]
        for done, (offset, test, value) in enumerate(tests, 1):
            steps += [(load, 0, 0, offset), (test, 0, 2 * (len(tests) - done) + 1, value & 0xFFFFFFFF)]
        steps.append((answer, 0, 0, TRAP if error == TRAP else refuse | error))
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (answer, 0, 0, allow)])


def filter_calls(rules: list[Rule] = _REFUSED) -> None:
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    program = ctypes.create_string_buffer(code := filter_program(rules))
    _prctl(_PR_SET_SECCOMP, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(program)))


def is_from_a_sandbox(connection: socket.socket) -> bool:
    """Return whether the peer has more seccomp filters than we do. Before Linux 7.1, Landlock lets it connect."""

    def filters(pid: int) -> int:
        with open(f"/proc/{pid}/status", "rb", 0) as file:
            return int((file.read().partition(b"\nSeccomp_filters:")[2].split() or [0])[0])

    if sys.platform != "linux":
        return False
    peer = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    try:
        return filters(peer) > filters(os.getpid())
    except OSError:
        return True
