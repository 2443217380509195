"""The network of one private Ray: IP packets, carried between its sandboxes by their actors.

Each sandbox has a tun interface, whose other end its actor holds. The workers' actors dial the kernel's, which passes
each packet to its destination. So Ray's ports exist only inside these sandboxes, and a node gains one listening port.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable

import zmq

from ...net.sockets import AsyncSocket, new_socket
from ...wire.calls import decode, encode
from ...wire.journal import Part
from ..sandbox.network import MTU, RAY_NETWORK

HEAD = str(RAY_NETWORK[1])
_GREETING = b"\0"
"""A worker sends this, and the answer begins with it. No IP packet does."""
_QUEUED = 512
"""How many packets may wait for a peer. Later ones are dropped, and TCP sends them again."""
_DESTINATION = slice(16, 20)
_HEAD_PACKED = socket.inet_aton(HEAD)


class Interface:
    """The actor's end of a sandbox's tun interface, which disappears when this is closed."""

    def __init__(self, descriptor: int) -> None:
        self.on_packet: Callable[[bytes], None] = lambda packet: None
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(64):
                packet = os.read(self._descriptor, MTU)
                if packet[0] >> 4 == 4:  # Linux also looks for IPv6 routers on a new interface
                    self.on_packet(packet)

    def write(self, packet: Part) -> None:
        with contextlib.suppress(OSError):  # Linux refuses a malformed packet
            os.write(self._descriptor, packet)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)


def _checksum(data: bytes) -> bytes:
    return (0xFFFF - int.from_bytes(data, "big") % 0xFFFF).to_bytes(2, "big")


def reset_for(packet: bytes) -> bytes | None:
    """The TCP reset with which a machine answers a packet for a closed port (RFC 9293), if this packet gets one."""
    syn, rst, ack = 0x02, 0x04, 0x10
    if len(packet) < 40 or packet[0] != 0x45 or packet[9] != socket.IPPROTO_TCP or packet[33] & rst:
        return None
    source, target, sequence, acknowledged = struct.unpack_from("!HHII", packet, 20)
    numbers = (0, (sequence + 1) % 2**32, rst | ack) if packet[33] & syn else (acknowledged, 0, rst)
    addresses = packet[16:20] + packet[12:16]
    tcp = struct.pack("!HHIIBBH", target, source, *numbers[:2], 5 << 4, numbers[2], 0)
    tcp += _checksum(addresses + struct.pack("!HH", socket.IPPROTO_TCP, 20) + tcp) + bytes(2)
    ip = struct.pack("!BBHIBB", 0x45, 0, 40, 0, 64, socket.IPPROTO_TCP)
    return ip + _checksum(ip + addresses) + addresses + tcp


class Hub:
    """The kernel's end. Only a peer that knows `key` completes a handshake, and it is then sent `variables`."""

    def __init__(self, interface: Interface, ip: str, variables: dict[str, str]) -> None:
        self._interface, self._variables = interface, variables
        self._workers: set[bytes] = set()
        public, secret = zmq.curve_keypair()
        self.key = public.decode()
        options = {"router_handover": True, "sndhwm": _QUEUED, "rcvhwm": _QUEUED, "maxmsgsize": 2 * MTU}
        listener = new_socket(zmq.ROUTER, curve_server=True, curve_secretkey=secret, ipv6=":" in ip, **options)
        listener.bind(f"tcp://[{ip}]:*" if ":" in ip else f"tcp://{ip}:*")
        self.endpoint = listener.getsockopt_string(zmq.LAST_ENDPOINT)
        self._socket = AsyncSocket(listener, self._on_message)
        interface.on_packet = self._route

    def _on_message(self, message: list[Part]) -> None:
        if message[-1] == _GREETING:
            self._socket.send([message[0], _GREETING + encode(self._variables)])
        else:
            self._route(message[-1])

    def _route(self, packet: Part) -> None:
        if (destination := bytes(packet[_DESTINATION])) == _HEAD_PACKED:
            self._interface.write(packet)
        elif destination in self._workers:
            self._socket.send([destination, packet])
        elif reset := reset_for(bytes(packet[:40])):  # Ray would otherwise wait a minute for a worker that has gone
            self._route(reset)

    def add(self, address: str) -> None:
        self._workers.add(socket.inet_aton(address))

    def remove(self, address: str) -> None:
        self._workers.discard(socket.inet_aton(address))

    def close(self) -> None:
        self._socket.close()


class Spoke:
    """A worker's end. `variables` resolves to the environment variables that the hub has sent."""

    def __init__(self, endpoint: str, key: str, address: str) -> None:
        self.variables: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()
        self._interface: Interface | None = None
        public, secret = zmq.curve_keypair()
        keys = {"curve_serverkey": key.encode(), "curve_publickey": public, "curve_secretkey": secret}
        options = {"sndhwm": _QUEUED, "rcvhwm": _QUEUED, "heartbeat_ivl": 5000, "heartbeat_timeout": 20_000}
        dialer = new_socket(zmq.DEALER, routing_id=socket.inet_aton(address), ipv6="[" in endpoint, **keys, **options)
        dialer.connect(endpoint)
        self._socket = AsyncSocket(dialer, self._on_message)
        self._socket.send([_GREETING])

    def attach(self, interface: Interface) -> None:
        self._interface = interface
        interface.on_packet = self._send

    def _send(self, packet: bytes) -> None:
        with contextlib.suppress(zmq.Again):
            self._socket.send([packet])

    def _on_message(self, message: list[Part]) -> None:
        if self._interface:
            self._interface.write(message[0])
        elif message[0][:1] == _GREETING and not self.variables.done():
            self.variables.set_result(decode(message[0][1:], dict[str, str]))

    def close(self) -> None:
        self._socket.close()
        if self._interface:
            self._interface.close()
