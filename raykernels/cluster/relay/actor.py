"""The relay actor: the service's only listening port."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import time

import msgspec
import ray
import zmq
from msgspec.structs import replace
from ray.util.metrics import Counter
from zmq.utils import z85

from ... import logs
from ...errors import AccessDenied, InvalidRequest, RayKernelsError
from ...net.connection import MAX_QUEUED, Keys
from ...net.retry import Backoff
from ...net.rpc import Dispatcher, handler
from ...net.sockets import AsyncSocket, new_socket
from ...net.tasks import within
from ...policy import advice
from ...policy.allowance import Bucket
from ...wire import frames
from ...wire.calls import Call, Failure, Return
from ...wire.frames import Kind, Refused
from ...wire.journal import Part
from ...wire.service import SERVICE, DropActor, HolderExited, Principal, RelayEndpoint, WhereIsRelay
from .. import actors, service
from ..audit import Audit
from ..private import core
from ..store import Store
from .blobs import Blobs
from .connections import Connection
from .credentials import Credentials, check_allowed, id_of
from .router import REVOKED, Peer, Router

log = logging.getLogger(__name__)

DEFAULT_PORT = 10070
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
        super().__init__()
        actors.run_ahead_of_batch()
        self._build = build
        self._controller = actors.successors(actors.CONTROLLER)
        self._mailboxes: dict[str, _Mailbox] = {}
        self._revoked = Bucket(100, 1000)
        """Limits the frames that are answered on connections whose credentials have been revoked."""
        self.dispatcher = Dispatcher(self)
        self._starting = self.tasks.spawn(self._start())  # at once, since a restarted actor may never be called

    async def _started(self) -> None:
        await asyncio.shield(self._starting)

    async def _start(self) -> None:
        settings = service.settings()
        assert settings and settings.state_dir
        self._store = Store(settings.state_dir)
        self._secrets = secrets = self._store.secrets()
        self._roles = {zmq.curve_public(getattr(secrets, role).encode()): role for role in _PRINCIPALS}
        self._router = Router(ray.get_runtime_context().gcs_address, self._answer, self.tasks)
        self._audit = Audit(self._store.folder)
        self._credentials = Credentials(self._store, self._audit, self._router.cut, self._holder_exited)
        self._local = Dispatcher(Blobs(self._store), self._credentials)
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
        port = self._port = await self._bind(socket, _bracketed(host), wanted.port)
        self._stream = AsyncSocket(socket, self._on_frames, raw=True)
        self._address = f"{_bracketed(ip if host in ('*', '0.0.0.0', '::') else host)}:{port}"
        self._advertised = wanted.advertise or self._address
        self.tasks.spawn(service.keep_alive(actors.CONTROLLER, self._build))
        self.tasks.spawn(self._tend())

    async def _bind(self, socket: zmq.Socket[bytes], host: str, configured: int | None) -> int:
        async def bind(port: int) -> None:
            socket.bind(f"tcp://{host}:{port or '*'}")

        file, session = self._store.folder / "relay.json", core.session_name()
        last = _Port(DEFAULT_PORT, "")
        with logs.ignoring(f"read the relay's last port from {file}", OSError, ValueError):
            last = msgspec.json.decode(file.read_bytes(), type=_Port)
        # Clients know the port that this cluster has used, so a successor waits for it rather than take another.
        wanted = configured or last.port
        backoff = Backoff(f"listen on {host}:{wanted}", 0.1, 0.1, timeout=10 if last.session == session else 0)
        try:
            try:
                await backoff.retry(lambda: bind(wanted), zmq.ZMQError)
            except zmq.ZMQError:
                await bind(configured or 0)
        except zmq.ZMQError as error:
            raise InvalidRequest(
                f"The relay cannot listen on {host}:{configured or 0}: {error.strerror}. Change [relay] in the config."
            ) from None
        port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        for failure in self._store.replace({file.name: msgspec.json.encode(_Port(port, session))}).values():
            log.warning("%s", failure)
        return port

    def _authenticate(self, request: list[bytes]) -> None:
        """ZMQ asks about each handshake (RFC 27). A peer that is refused never gets to send a frame."""
        envelope, (version, number, _, address, _, mechanism, key) = request[:2], request[2:]
        key = z85.encode(key) if mechanism == b"CURVE" else b""
        role = self._roles.get(key) or self._credentials.admit(key)
        if not role:
            log.info("A connection is refused, since its key is unknown, revoked or expired.")
            self._audit.record("refused.key", None, id=id_of(key), address=address.decode(errors="replace"))
        verdict = [b"200", b"OK", role.encode()] if role else [b"400", b"Unknown key", b""]
        if role and (principal := self._credentials.principal(role)) and self._router.is_shut_out(principal.namespace):
            verdict = [b"300", b"Try again", b""]  # the client is not answered, and dials again
        self._zap.send([*envelope, version, number, *verdict, b""])

    def _on_frames(self, message: list[zmq.Frame]) -> None:
        identity, role = message[0].bytes, str(message[1].get("User-Id"))
        key = (identity, role)  # a peer chooses its identity, but not its role
        if (peer := self._router.peers.get(key)) is None:
            connection = Connection(self._stream, identity, message[1], self._port)
            # A connection outlives its credential, so that it can be told why it is refused.
            if (principal := _PRINCIPALS.get(role) or self._credentials.principal(role)) is None:
                if not connection.send(frames.pack(Kind.REFUSED, REVOKED)) or self._revoked.take(1, time.monotonic()):
                    connection.hang_up()
                return
            principal = replace(principal, address=str(message[1].get("Peer-Address")))
            peer = Peer(key, connection.send, principal, connection.buffered, connection.hang_up)
        if len(message) == 2:
            self._router.receive(peer, message[1].buffer)
        else:
            self._router.drop(peer, Refused("The relay received a message of several frames."))

    async def _answer(self, call: Call, principal: Principal) -> Return | Failure:
        try:
            if principal.grant:  # as it is now: groups change, and a connection may last for weeks
                if (current := self._credentials.principal(principal.grant.credential)) is None:
                    raise AccessDenied(REVOKED.reason)
                principal = replace(principal, grant=current.grant)
                check_allowed(call.name, principal)
            if call.name in self._local:
                answer = await self._local.answer(call, principal)
                self._audit.record_refusal(call.name, principal, answer)
            else:  # the controller records its own refusals
                answer = await self._controller.forward(call, principal)
        except RayKernelsError as error:
            answer = Failure.of(call.number, error)
            self._audit.record_refusal(call.name, principal, answer)
        if principal.namespace and isinstance(answer, Failure):
            return replace(answer, message=advice.for_user(answer.message))
        return answer

    async def _holder_exited(self, credential: str) -> None:
        await self._controller.call(HolderExited(credential))

    async def _tend(self) -> None:
        carried = Counter("raykernels_link_bytes_total", "Bytes that the relay carried, after compression.")
        swept = time.monotonic()
        while True:
            await asyncio.sleep(2)
            self._credentials.expire()
            self._audit.count_omitted()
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


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
