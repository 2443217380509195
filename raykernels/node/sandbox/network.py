"""A sandbox's own network: the way out through pasta, and the ways in for forwarded ports and a private Ray."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import ipaddress
import os
import re
import shutil
import socket
import struct
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from ...errors import IsolationUnavailable
from ..linux import children
from ..protocol import SandboxSpec
from . import linux

RESOLVER = Path("/etc/resolv.conf")
_DNS_FORWARDER = "192.0.2.53"
"""pasta passes what is sent here to the node's name server."""
_NS_GET_USERNS = 0xB701
RAY_NETWORK = ipaddress.ip_network("198.18.0.0/16")
"""The addresses of a private Ray's nodes. This range is set aside for tests of networks, and is never routed."""
MTU = 65535
_INTERFACE = b"ray0"
_FOR_SOCKETS = bytes(4)


def kind(spec: SandboxSpec) -> Literal["outbound", "none", "node"]:
    if spec.ray:
        return "node"
    if spec.network == "none":
        return "none"
    if not shutil.which("pasta") or not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "node"
    return "outbound" if _has_default_route() else "none"


def _has_default_route() -> bool:
    for table, default in (("route", r"^\S+\t0{8}\t"), ("ipv6_route", r"^0{32} 00 .* (?!lo$)\S+$")):
        with contextlib.suppress(OSError):
            if re.search(default, Path("/proc/net", table).read_text(), re.MULTILINE):
                return True
    return False


def resolver(spec: SandboxSpec, home: Path) -> Path | None:
    """Write and return a resolv.conf for the sandbox, if the node's own names a server that it cannot reach."""
    closed = [ipaddress.ip_network(network) for network in (*spec.block, "127.0.0.0/8")]

    def reachable(line: re.Match[str]) -> str:
        return (
            f"nameserver {_DNS_FORWARDER}" if any(ipaddress.ip_address(line[1]) in net for net in closed) else line[0]
        )

    with contextlib.suppress(OSError, ValueError):
        text = RESOLVER.read_text()
        if (changed := re.sub(r"(?m)^nameserver\s+([\d.]+)\s*$", reachable, text)) != text:
            (file := home / RESOLVER.name).write_text(changed)
            return file
    return None


class Network:
    """The network namespace of a process, handled from outside."""

    def __init__(self, pid: int) -> None:
        self._path = f"/proc/{pid}/ns/net"
        self._network = os.open(self._path, os.O_RDONLY)
        self._owner = fcntl.ioctl(self._network, _NS_GET_USERNS)

    def close(self) -> None:
        os.close(self._network)
        os.close(self._owner)

    def _within(self, run: Callable[[], object]) -> bool:
        def joined() -> None:
            linux.join(self._owner, linux.NEW_USER)
            linux.join(self._network, linux.NEW_NET)
            run()

        return os.waitpid(children.fork(joined), 0)[1] == 0

    def connect_outbound(self, block: Iterable[str]) -> None:
        command = ["pasta", "--config-net", "--quiet", "--runas", "0:0", "--no-netns-quit"]
        # By default it would join the sandbox's loopback and ports to the node's, in both directions.
        command += [
            "--no-map-gw",
            "-t",
            "none",
            "-u",
            "none",
            "-T",
            "none",
            "-U",
            "none",
            "--dns-forward",
            _DNS_FORWARDER,
        ]
        command += ["--netns", self._path, "--netns-only"]
        # It is root only of the user namespace that it starts in. Once ready it goes into the background.
        join = functools.partial(linux.join, self._owner, linux.NEW_USER)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, preexec_fn=join)
        if done.returncode:
            said = [line for line in done.stderr.splitlines() if line.strip() and "syslog" not in line]
            raise IsolationUnavailable(
                f"pasta could not give the sandbox a network: {' '.join(said[-2:]) or f'code {done.returncode}'}. "
                'Repair or remove passt on the node, or use network = "none".'
            )
        if not self._within(lambda: _prohibit(block)):
            raise IsolationUnavailable("The sandbox's routes could not be set. Check [sandbox] block in the config.")

    def answer(self, connection: socket.socket) -> None:
        """Make what the actor asks for: an interface with the address that it sends, or else two sockets."""
        address = connection.recv(4, socket.MSG_WAITALL)

        def give() -> None:
            made = _sockets() if address == _FOR_SOCKETS else [_interface(address)]
            socket.send_fds(connection, [b"!"], made)

        self._within(give)


def _sockets() -> list[int]:
    """Return an unconnected IPv4 socket and an IPv6 one. A socket stays in the namespace where it was made."""
    made = [socket.socket().detach()]
    with contextlib.suppress(OSError):
        made.append(socket.socket(socket.AF_INET6).detach())
    return made


def _interface(address: bytes) -> int:
    """Make a tun interface on RAY_NETWORK, and return the descriptor on which its packets are read and written."""
    attach, without_header = 0x400454CA, 0x1001
    set_address, set_mask, set_mtu, set_flags, up = 0x8916, 0x891C, 0x8922, 0x8914, 0x41
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, attach, struct.pack("16sH22x", _INTERFACE, without_header))
    with socket.socket() as control:
        for request, value in ((set_address, address), (set_mask, RAY_NETWORK.netmask.packed)):
            fcntl.ioctl(control, request, struct.pack("16sH2x4s16x", _INTERFACE, socket.AF_INET, value))
        fcntl.ioctl(control, set_mtu, struct.pack("16si20x", _INTERFACE, MTU))
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", _INTERFACE, up))
    return descriptor


def _prohibit(networks: Iterable[str]) -> None:
    """Block these networks as `ip route add prohibit` would. Many images lack `ip`."""
    new_route, flags, main_table, static, prohibit, destination = 24, 0x505, 254, 4, 8, 1
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        for network in map(ipaddress.ip_network, networks):
            family = socket.AF_INET if network.version == 4 else socket.AF_INET6
            address = network.network_address.packed
            route = struct.pack("8BI", family, network.prefixlen, 0, 0, main_table, static, 0, prohibit, 0)
            route += struct.pack("HH", 4 + len(address), destination) + address
            netlink.send(struct.pack("IHHII", 16 + len(route), new_route, flags, 0, 0) + route)
            error = -struct.unpack_from("i", netlink.recv(4096), 16)[0]
            if error and (network.version == 4 or os.path.exists("/proc/net/ipv6_route")):
                raise OSError(error, os.strerror(error))


def _ask(dialer: str, address: bytes) -> list[int]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        connection.connect(dialer)
        connection.sendall(address)
        return socket.recv_fds(connection, 1, 2)[1]


def interface_in(dialer: str, address: str) -> int | None:
    """Get the actor its end of a new interface in the sandbox, or None if the node has no tun device. This blocks."""
    return next(iter(_ask(dialer, socket.inet_aton(address))), None)


def socket_in(dialer: str, host: str) -> socket.socket:
    """Get the actor a socket in the sandbox's network, of the family that `host` needs. This blocks."""
    given = [socket.socket(fileno=descriptor) for descriptor in _ask(dialer, _FOR_SOCKETS)]
    wanted = given.pop(":" in host) if len(given) > (":" in host) else None
    for other in given:
        other.close()
    if wanted is None:
        raise ConnectionRefusedError("the sandbox gave no socket")
    return wanted


def listening(pid: int) -> dict[int, str]:
    """Map each listening port in a process's network namespace to its address."""
    ports: dict[int, str] = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{pid}/net/{table}").read_text()
            for address, port in re.findall(r": (\w+):(\w+) \w+:0000 0A ", text):
                words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
                ports.setdefault(int(port, 16), str(ipaddress.ip_address(struct.pack(f"{len(words)}I", *words))))
    return ports
