"""A sandbox of namespaces. Bubblewrap sets them up and holds them open; a fork of the template joins them."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from ...errors import IsolationUnavailable
from ...model import SandboxInfo
from ..linux import children
from ..protocol import KEEP_SANDBOX_OPEN, SandboxSpec
from . import device_files, landlock, linux, network, view
from .box import SHARED_NETWORK, Box

_KEEP_OPEN = ["/bin/sh", "-c", KEEP_SANDBOX_OPEN]
_ALWAYS = ["--unshare-user", "--unshare-ipc", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]


def _program() -> str:
    return shutil.which("bwrap") or ""


@functools.cache
def _can_size() -> bool:
    return "--size" in subprocess.run([_program(), "--help"], capture_output=True, text=True).stdout


class Bubblewrap(Box):
    @staticmethod
    def problem(alone: bool = False) -> str | None:
        if not _program():
            return "bubblewrap is not installed"
        if linux.version() < (5, 8):
            return "joining bubblewrap's namespaces needs Linux 5.8"
        trial = [_program(), *_ALWAYS, "--unshare-pid", "--unshare-net", "--ro-bind", "/", "/", "--proc", "/proc"]
        done = subprocess.run([*trial, "--dev", "/dev", "/bin/sh", "-c", ":"], capture_output=True, text=True, env={})
        _can_size()
        return f"bubblewrap fails here ({done.stderr.strip().rstrip('.')[-200:]})" if done.returncode else None

    @staticmethod
    def describe(spec: SandboxSpec) -> SandboxInfo:
        kind = network.kind(spec)
        gaps = {}
        if kind == "node":
            gaps["network"] = SHARED_NETWORK + ("" if spec.ray else "; install passt, and provide /dev/net/tun")
        if not _can_size():
            gaps["shm"] = "the size of its /dev/shm is not limited, which needs bubblewrap 0.7"
        return SandboxInfo("bubblewrap", kind, kind != "node", gaps)

    def __init__(self, spec: SandboxSpec, home: Path) -> None:
        super().__init__(spec, home)
        self.variables["TMPDIR"] = "/tmp"
        own_network = self.info.network != "node"
        # A Ray driver gives the raylet its pid, which must mean the same to both.
        self._namespaces = linux.NEW_USER | linux.NEW_MOUNTS | linux.NEW_IPC
        self._namespaces |= (0 if spec.ray else linux.NEW_PID) | (linux.NEW_NET if own_network else 0)
        resolver = network.resolver(spec, home) if self.info.network == "outbound" else None
        self._resources = contextlib.ExitStack()
        inner = self._start_bubblewrap(self._arguments(resolver))
        self._resources.callback(os.close, descriptor := linux.open_process(inner))
        self._process = descriptor
        if own_network:
            self._network = self._resources.enter_context(contextlib.closing(network.Network(inner)))
            if self.info.network == "outbound":
                self._network.connect_outbound(spec.block)
            self.dialer = self._resources.enter_context(socket.socket(socket.AF_UNIX))
            self.dialer.bind(str(home / "dial"))
            self.dialer.listen(256)

    def _arguments(self, resolver: Path | None) -> list[str]:
        arguments = [_program(), *_ALWAYS]
        arguments += ["--unshare-pid"] if self._namespaces & linux.NEW_PID else []
        arguments += ["--unshare-net"] if self._namespaces & linux.NEW_NET else []
        arguments += ["--bind", str(self.tmp), "/tmp", "--proc", "/proc", "--dev", "/dev"]
        arguments += [*(["--size", str(self.spec.shm)] if _can_size() else []), "--tmpfs", "/dev/shm"]
        mounts = dict.fromkeys(view.readable(self.spec), "--ro-bind")
        mounts |= dict.fromkeys([*view.writable(self.spec), self.folder], "--bind")
        mounts |= {Path(path): "--dev-bind" for path in device_files.with_shared(self.spec.gpus)}
        for path, how in sorted(mounts.items()):
            source = resolver if resolver and path == network.RESOLVER else path
            arguments += [how, str(source), str(path)]
        return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/"]

    def _start_bubblewrap(self, arguments: list[str]) -> int:
        """Start bubblewrap, and return the pid of a process inside the sandbox once everything is mounted."""
        with tempfile.TemporaryFile() as rules:
            # The kernel could take over the processes that keep its sandbox open, so they get its filter.
            rules.write(linux.filter_program())
            rules.seek(0)
            command = [*arguments, "--seccomp", str(rules.fileno()), *_KEEP_OPEN]
            pipe = subprocess.PIPE
            self._bwrap = bwrap = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env={}, pass_fds=[rules.fileno()]
            )
        assert bwrap.stdin and bwrap.stdout
        self._resources.enter_context(bwrap.stdin)
        with bwrap.stdout:
            if (said := bwrap.stdout.readline()) != b"\n":
                raise IsolationUnavailable(
                    f"The sandbox could not be set up: {said.decode(errors='replace').strip().rstrip('.')}. "
                    "Check the mounts in the cluster's config."
                )
        return children.children_of(bwrap.pid)[0]

    def fork(self, run: Callable[[], object], close: Collection[children.Closable]) -> int:
        # Only a child of the process that joins is in the new pid namespace. The nanny then adopts that child.
        ours, theirs = socket.socketpair()

        def inside() -> None:
            if self.spec.processes and linux.version() >= (5, 14):  # from then on it counts this sandbox alone
                linux.lower_limit(resource.RLIMIT_NPROC, self.spec.processes)
            self._confine()
            if self.info.network == "node" and not self.spec.ray:
                landlock.hide_abstract_sockets()
            run()

        def go_between() -> None:
            linux.join(self._process, self._namespaces)
            self._resources.close()
            theirs.sendall(b"%d" % children.fork(inside, [theirs]))

        with ours:
            with theirs:
                os.waitpid(children.fork(go_between, [*close, ours]), 0)
            if not (pid := ours.recv(20)):
                raise IsolationUnavailable("The kernel could not join its sandbox. See the node's worker logs.")
        return int(pid)

    def answer_dial(self) -> None:
        assert self.dialer
        with self.dialer.accept()[0] as connection:
            self._network.answer(connection)
