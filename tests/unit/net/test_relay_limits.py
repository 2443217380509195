"""What one namespace's credentials may use of the relay: the real router on a real socket, beside another user."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest
import zmq
from msgspec import Raw

from raykernels.cluster.relay import router
from raykernels.cluster.relay.connections import Connection
from raykernels.model import Grant
from raykernels.net.sockets import AsyncSocket, new_socket
from raykernels.net.tasks import TaskGroup
from raykernels.policy import allowance
from raykernels.wire import frames
from raykernels.wire.calls import Return, call_of, encode
from raykernels.wire.frames import Hello, Kind
from raykernels.wire.ops import ListKernels
from raykernels.wire.service import Principal

HELLO = frames.pack(Kind.HELLO, Hello(frames.VERSIONS))
CALL = bytes([Kind.CALL]) + encode(call_of(1, ListKernels()))


def principal(namespace):
    return Principal(namespace=namespace, grant=Grant(namespace)) if namespace else Principal()


class Relay:
    def __init__(self, answer=b""):
        self.router, self.answered, self._answer = router.Router("", self.answer, TaskGroup()), [], answer
        self.hung_up = set()

    async def answer(self, call, who):
        self.answered.append(who.namespace)
        return Return(call.number, Raw(encode(self._answer)))

    def connect(self, namespace):
        peer = router.Peer(object(), lambda frame: True, principal(namespace))
        peer.hang_up = lambda: self.hung_up.add(peer)
        self.router.receive(peer, HELLO)
        return peer


def in_loop(test):
    def run(monkeypatch):
        asyncio.run(test(monkeypatch))

    return run


@pytest.fixture(autouse=True)
def frozen_clock(monkeypatch):
    monkeypatch.setattr(router, "time", SimpleNamespace(monotonic=lambda: 0))


@pytest.mark.parametrize(
    ("frame", "count"),
    [(frames.pack(Kind.PING), allowance.FRAMES_AT_ONCE), (frames.prefix(Kind.DATA, 7) + bytes(2**20), 40)],
    ids=["small", "large"],
)
def test_a_flood_of_frames_shuts_out_only_its_own_namespace(frame, count):
    relay = Relay()
    flooder, sibling, other, administrator = map(relay.connect, ["eve", "eve", "ann", None])
    for _ in range(count):
        relay.router.receive(administrator, frame)
        relay.router.receive(flooder, frame)
    relay.router.receive(other, frame)
    assert relay.hung_up == {flooder}
    assert sibling.welcomed
    assert [relay.router.is_shut_out(name) for name in ("eve", "ann", None)] == [True, False, False]


def test_connections_are_limited_and_one_that_has_gone_makes_room():
    relay = Relay()
    peers = [relay.connect("eve") for _ in range(allowance.MAX_CONNECTIONS + 1)]
    assert relay.hung_up == {peers[-1]}
    assert relay.connect("ann").welcomed
    relay.router.drop(peers[0])
    assert relay.connect("eve").welcomed


@in_loop
async def test_calls_past_the_allowance_wait_while_other_users_are_answered(monkeypatch):
    monkeypatch.setattr(allowance, "CALLS_A_SECOND", 0.001)
    relay = Relay()
    eve, ann = relay.connect("eve"), relay.connect("ann")
    for _ in range(allowance.CALLS_AT_ONCE + 10):
        relay.router.receive(eve, CALL)
        await asyncio.sleep(0)
    relay.router.receive(ann, CALL)
    await asyncio.sleep(0)
    assert relay.answered == ["eve"] * allowance.CALLS_AT_ONCE + ["ann"]
    assert not relay.hung_up


@in_loop
async def test_a_client_that_reads_nothing_is_hung_up_on_and_its_bytes_are_freed(monkeypatch):
    monkeypatch.setattr(allowance, "MAX_BUFFERED", 8 * 2**20)
    relay, connections, held = Relay(bytes(2**20)), [], []

    def on_frames(message):
        if not connections:
            connections.append(connection := Connection(stream, message[0].bytes, message[1], port))
            held.append(router.Peer("key", connection.send, principal("eve"), connection.buffered, connection.hang_up))
        relay.router.receive(held[0], message[1].buffer)

    async def until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            await asyncio.sleep(0.005)

    stream = AsyncSocket(new_socket(zmq.ROUTER, router_mandatory=True), on_frames, raw=True)
    port = stream.socket.bind_to_random_port("tcp://127.0.0.1")
    with contextlib.closing(stream), new_socket(zmq.DEALER, rcvhwm=1, rcvbuf=4096, reconnect_ivl=-1) as client:
        client.connect(f"tcp://127.0.0.1:{port}")
        client.send(HELLO)
        most = 0
        for sent in range(1, 60):
            client.send(CALL)
            await until(lambda sent=sent: len(relay.answered) == sent)
            most = max(most, connections[0].buffered())
            if relay.router.is_shut_out("eve"):
                break
        assert 7 * 2**20 < most < 10 * 2**20
        await until(lambda: connections[0].buffered() == 0)
