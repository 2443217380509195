"""A sandbox without namespaces, for where those are forbidden. It keeps fewer promises, and says which."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import struct
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ...errors import IsolationUnavailable
from ...model import SandboxInfo
from ..linux import children
from ..protocol import SHM_VARIABLE, SandboxSpec
from . import device_files, linux, view
from .box import SHARED_NETWORK, Box

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_TRUNCATE_FROM, _IOCTL_FROM, _SCOPES_FROM, _SOCKETS_FROM = 3, 5, 6, 9
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2
_EXECUTE, _WRITE, _READ, _LIST, _REMOVE, _MAKE_FILE = 1, 2, 4, 8, 1 << 5, 1 << 8
_TRUNCATE, _IOCTL, _CONNECT = 1 << 14, 1 << 15, 1 << 16
_OF_FILES = _EXECUTE | _WRITE | _READ | _TRUNCATE | _IOCTL | _CONNECT
# No terminals: /dev/pts holds everybody's.
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_PROC = ("cpuinfo", "meminfo", "stat", "loadavg", "uptime", "version", "devices", "modules", "sys", "driver")
_PROC_SELF = ("status", "stat", "statm", "maps", "smaps", "cmdline", "fd", "cgroup", "mountinfo", "limits", "auxv")
# Libraries such as Ray read the container's limits from these, and fail on a file that exists and cannot be read.
_CGROUP = ("memory.*", "cpu.*", "cpuset.*", "memory/memory.*", "cpu*/cpu*.*")


def abi() -> int:
    try:
        return linux.call(_CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def _restrict(handled: int, scopes: int, rules: Mapping[Path, int]) -> None:
    attributes = struct.pack("3Q", handled, 0, scopes)
    ruleset = linux.call(_CREATE_RULESET, attributes, len(attributes), 0)
    for path, rights in rules.items():
        try:
            descriptor = os.open(path, os.O_PATH)
        except FileNotFoundError:
            continue
        rights &= handled if stat.S_ISDIR(os.fstat(descriptor).st_mode) else handled & _OF_FILES
        linux.call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
        # A rule holds for an inode, and /proc makes new ones for what is not open.
        if not path.is_relative_to("/proc"):
            os.close(descriptor)
    linux.call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def hide_abstract_sockets() -> None:
    """Block the node's abstract Unix sockets, which a sandbox that shares the node's network could reach."""
    if abi() >= _SCOPES_FROM:
        _restrict(0, _ABSTRACT_SOCKETS, {})


def _listable_shm(scratch: str) -> Path | None:
    """Make a namespace's own folder in /dev/shm. Ray lists the folder of its object store, and /dev/shm is hidden."""
    folder = Path("/dev/shm", f"raykernels-{hashlib.sha256(os.fsencode(scratch)).hexdigest()[:16]}")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if stat.S_ISDIR((found := folder.lstat()).st_mode) and found.st_uid == os.getuid():
            return folder
    return None


class Landlock(Box):
    @staticmethod
    def problem(alone: bool = False) -> str | None:
        if not (found := abi()):
            return "Landlock is off"
        if found < _TRUNCATE_FROM:
            return f"its Landlock (version {found}) cannot stop a kernel from emptying others' files"
        if found < _SCOPES_FROM and not alone:  # on a node of its own, a kernel's signals can end only that kernel
            return f"its Landlock (version {found}) cannot stop a kernel from killing the others"
        return None

    @staticmethod
    def describe(spec: SandboxSpec) -> SandboxInfo:
        gaps = {
            "network": SHARED_NETWORK,
            "processes": "it can see other processes and lower their priority, though not signal or inspect them",
            "files": "it can look up, and change the mode and times of, files that it cannot open",
            "shm": "/dev/shm and System V IPC are the node's: it cannot list /dev/shm, but can open a name it knows",
        }
        if abi() < _SCOPES_FROM:
            gaps["processes"] = "it can see and signal its node's other processes, and reach their abstract sockets"
        if spec.gpus:
            gaps["devices"] = (
                "CUDA may fail with error 304 in the programs that it starts, though not in its own process"
            )
        if abi() < _SOCKETS_FROM:
            gaps["sockets"] = "it can connect to a Unix socket whose path it knows, Ray's among them"
        return SandboxInfo("landlock", "node", False, gaps)

    def __init__(self, spec: SandboxSpec, home: Path) -> None:
        if spec.network == "none":
            raise IsolationUnavailable(
                'This node has only Landlock, which cannot give network = "none". '
                "Allow user namespaces and install bubblewrap, or limit the node's own network."
            )
        super().__init__(spec, home)
        self.variables["RAYKERNELS_TERMINALS"] = "off"
        self._shm = _listable_shm(spec.scratch)
        self.variables[SHM_VARIABLE] = str(self._shm or self.tmp)

    def fork(self, run: Callable[[], object], close: Collection[children.Closable]) -> int:
        knows_sockets = abi() >= _SOCKETS_FROM
        newest = _CONNECT if knows_sockets else _IOCTL if abi() >= _IOCTL_FROM else _TRUNCATE
        everything = 2 * newest - 1
        # Where sockets are open to whoever knows their path, /proc/net/unix must not tell it.
        named = [*(Path("/proc", name) for name in _PROC), *(Path("/proc/self", name) for name in _PROC_SELF)]
        proc = [Path("/proc")] if knows_sockets else named
        limits = [file for pattern in _CGROUP for file in Path("/sys/fs/cgroup").glob(pattern) if file.is_file()]
        rules = dict.fromkeys([*view.readable(self.spec), *proc, *limits], _EXECUTE | _READ | _LIST)
        rules |= dict.fromkeys(map(Path, [*_DEVICES, *device_files.with_shared(self.spec.gpus)]), _OF_FILES)
        rules[Path("/proc/self/task")] = _WRITE | _TRUNCATE  # CUDA names its threads there, and fails if it cannot
        rules[Path("/dev/shm")] = _READ | _WRITE | _TRUNCATE | _MAKE_FILE | _REMOVE  # semaphores need it
        rules |= {self._shm: _LIST} if self._shm else {}
        rules |= dict.fromkeys([*view.writable(self.spec), self.folder, self.tmp], everything)

        def inside() -> None:
            self._confine()
            _restrict(everything, _ABSTRACT_SOCKETS | _SIGNALS if abi() >= _SCOPES_FROM else 0, rules)
            run()

        return children.fork(inside, close)
