"""The relay actor: the service's only listening port."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import time

import msgspec
import ray
import zmq
from ray.util.metrics import Counter
from zmq.utils import z85

from ... import paths
from ...errors import AccessDenied, InvalidRequest
from ...net.blobs import PIECE
from ...net.connection import MAX_QUEUED, Keys
from ...net.rpc import Dispatcher, handler, spawn
from ...net.sockets import AsyncSocket, new_socket
from ...net.tasks import within
from ...wire import frames
from ...wire.calls import Call, Failure, Return
from ...wire.frames import Kind, Refused
from ...wire.journal import Part
from ...wire.ops import BlobSize, GetBlob, PutBlob
from ...wire.service import SERVICE, DropActor, HolderExited, Principal, RelayEndpoint, WhereIsRelay
from .. import actors, service
from ..store import Store
from .credentials import Credentials, check_allowed
from .router import REVOKED, Peer, Router

DEFAULT_PORT = 10070
MAX_PACKAGE = 500 * 2**20
_PRINCIPALS = {"administrator": Principal(), "actors": SERVICE}


class _Port(msgspec.Struct):
    port: int
    session: str
    version: int = 1


class _Mailbox:
    """Frames for a client that reaches us through actor calls."""

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        self.filled = asyncio.Event()

    def put(self, frame: Part) -> bool:
        if len(self.frames) >= MAX_QUEUED:
            return False
        self.frames.append(bytes(frame))
        self.filled.set()
        return True


class Relay(actors.Served):
    def __init__(self, build: str) -> None:
        self._build = build
        self._controller = actors.Lasting(actors.CONTROLLER)
        self._mailboxes: dict[str, _Mailbox] = {}
        self._blobs = Blobs()
        self._local = Dispatcher(self._blobs)
        self.dispatcher = Dispatcher(self)
        self._started = service.start_on_loop(self._start)

    async def _start(self) -> None:
        settings = service.settings()
        assert settings and settings.state_dir
        self._store = self._blobs.store = Store(settings.state_dir)
        self._secrets = secrets = self._store.secrets()
        self._roles = {zmq.curve_public(getattr(secrets, role).encode()): role for role in _PRINCIPALS}
        self._router = Router(ray.get_runtime_context().gcs_address, self._answer)
        self._credentials = Credentials(self._store.folder / "credentials", self._router.cut, self._holder_exited)
        self._local.add(self._credentials)
        self._zap = AsyncSocket(new_socket(zmq.ROUTER), self._authenticate)
        self._zap.socket.bind("inproc://zeromq.zap.01")

        wanted, ip = settings.config.relay, ray.util.get_node_ip_address()
        local = settings.embedded or ipaddress.ip_address(ip).is_loopback
        host = wanted.host or (ip if local else "*")
        socket = new_socket(
            zmq.ROUTER,
            curve_server=True,
            curve_secretkey=secrets.relay.encode(),
            zap_domain=b"raykernels",
            router_mandatory=True,
            maxmsgsize=frames.MAX_FRAME + 64,
            sndhwm=MAX_QUEUED,
            rcvhwm=32,
            handshake_ivl=10_000,
            backlog=1024,
            tcp_keepalive=1,
            tcp_keepalive_idle=120,
            ipv6=":" in ip,
        )
        port = await self._bind(socket, _bracketed(host), wanted.port)
        self._stream = AsyncSocket(socket, self._on_frames, raw=True)
        self._address = f"{_bracketed(ip if host in ('*', '0.0.0.0', '::') else host)}:{port}"
        self._advertised = wanted.advertise or self._address
        spawn(service.keep_alive(actors.CONTROLLER, self._build))
        spawn(self._tend())

    async def _bind(self, socket: zmq.Socket[bytes], host: str, configured: int | None) -> int:
        file, session = self._store.folder / "relay.json", ray.get_runtime_context().get_session_name()
        last = msgspec.json.decode(file.read_bytes(), type=_Port) if file.exists() else _Port(DEFAULT_PORT, "")
        # Clients hold the port that this cluster has used, so a successor waits for it rather than take another.
        attempts = [configured or last.port] * (100 if last.session == session else 1) + ([] if configured else [0])
        for port in attempts:
            try:
                socket.bind(f"tcp://{host}:{port or '*'}")
                break
            except zmq.ZMQError as error:
                problem = f"The relay cannot listen on {host}:{port}: {error.strerror}. Change [relay] in the config."
                await asyncio.sleep(0.1)
        else:
            raise InvalidRequest(problem)
        port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        paths.write_private(file, msgspec.json.encode(_Port(port, session)))
        return port

    def _authenticate(self, request: list[bytes]) -> None:
        """ZMQ asks about each handshake (RFC 27). A peer that is refused never gets to send a frame."""
        envelope, (version, number, *_, mechanism, key) = request[:2], request[2:]
        key = z85.encode(key) if mechanism == b"CURVE" else b""
        role = self._roles.get(key) or self._credentials.admit(key)
        verdict = [b"200", b"OK", role.encode()] if role else [b"400", b"Unknown key", b""]
        self._zap.send([*envelope, version, number, *verdict, b""])

    def _on_frames(self, message: list[zmq.Frame]) -> None:
        identity, role = message[0].bytes, str(message[1].get("User-Id"))
        key = (identity, role)  # a peer chooses its identity, but not its role
        if (peer := self._router.peers.get(key)) is None:
            # A connection outlives its credential, since a ROUTER cannot hang up.
            if (principal := _PRINCIPALS.get(role) or self._credentials.principal(role)) is None:
                self._send(identity, frames.pack(Kind.REFUSED, REVOKED))
                return
            peer = Peer(key, functools.partial(self._send, identity), principal)
        if len(message) == 2:
            self._router.receive(peer, message[1].buffer)
        else:
            self._router.drop(peer, Refused("The relay received a message of several frames."))

    def _send(self, identity: bytes, frame: Part) -> bool:
        try:
            self._stream.send([identity, frame])
        except zmq.ZMQError:
            return False
        return True

    async def _answer(self, call: Call, principal: Principal) -> Return | Failure:
        if principal.grant:  # as it is now: groups change, and a connection may last for weeks
            if (current := self._credentials.principal(principal.grant.credential)) is None:
                raise AccessDenied(REVOKED.reason)
            check_allowed(call.name, principal := current)
        if call.name in self._local:
            return await self._local.answer(call, principal)
        return await self._controller.forward(call, principal)

    async def _holder_exited(self, credential: str) -> None:
        await self._controller.call(HolderExited(credential))

    async def _tend(self) -> None:
        carried = Counter("raykernels_link_bytes_total", "Bytes that the relay carried, after compression.")
        swept = time.monotonic()
        while True:
            await asyncio.sleep(2)
            self._credentials.expire()
            if self._router.bytes:
                carried.inc(self._router.bytes)
                self._router.bytes = 0
            if time.monotonic() > swept + 20:
                swept = time.monotonic()
                self._router.sweep()
                self._mailboxes = {key: box for key, box in self._mailboxes.items() if key in self._router.peers}

    @handler
    async def where(self, op: WhereIsRelay) -> RelayEndpoint:
        await self._started()
        secrets = self._secrets
        keys = Keys(
            zmq.curve_public(secrets.relay.encode()).decode(), secrets.actors if op.actor else secrets.administrator
        )
        return RelayEndpoint(self._address, self._advertised, keys, ray.get_runtime_context().gcs_address)

    @handler
    async def drop_actor(self, op: DropActor) -> None:
        await self._started()
        self._router.drop_actor(op.name)

    # The transport for clients that can reach only Ray Client's port. They hold Ray's token, so they are trusted.

    async def carry(self, client: str, batch: list[bytes]) -> None:
        await self._started()
        mailbox = self._mailboxes.setdefault(client, _Mailbox())
        for frame in batch:
            self._router.receive(self._router.peers.get(client) or Peer(client, mailbox.put, Principal()), frame)

    async def collect(self, client: str) -> list[bytes]:
        mailbox = self._mailboxes.setdefault(client, _Mailbox())
        await within(2, mailbox.filled)
        mailbox.filled.clear()
        batch, mailbox.frames = mailbox.frames, []
        return batch


class Blobs:
    store: Store

    @staticmethod
    def _check(name: str, principal: Principal) -> None:
        if not principal.service and not name.startswith("packages/"):
            raise AccessDenied("A client may store and read only packages on the head.")

    @handler
    async def size(self, op: BlobSize, principal: Principal) -> int | None:
        self._check(op.name, principal)
        with contextlib.suppress(OSError):
            return self.store.blob(op.name).stat().st_size
        return None

    @handler
    async def put(self, op: PutBlob, principal: Principal) -> None:
        self._check(op.name, principal)
        if op.offset < 0 or (not principal.service and op.offset + len(op.data) > MAX_PACKAGE):
            raise InvalidRequest(f"A package may hold {MAX_PACKAGE // 2**20} MiB. Use `excludes` in the runtime_env.")
        await asyncio.to_thread(self.store.put, op.name, op.upload, op.offset, op.data, op.last)

    @handler
    async def get(self, op: GetBlob, principal: Principal) -> bytes:
        self._check(op.name, principal)
        return await asyncio.to_thread(self.store.get, op.name, op.offset, PIECE)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
