"""The routes: those of Jupyter's gateway protocol, the sessions that editors want, and the Hub's exchange."""

from __future__ import annotations

import asyncio
import logging
import re
import uuid
from dataclasses import dataclass
from typing import Any, TypeVar

import jupyter_server
import msgspec
from jupyter_server.auth import IdentityProvider, User
from jupyter_server.base.handlers import APIHandler
from jupyter_server.base.websocket import WebSocketMixin
from msgspec import Struct
from tornado import web
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from .. import __version__, errors
from ..client.discovery import access, hub
from ..errors import InvalidRequest, KernelNotFound, RayKernelsError
from ..units import format_resources
from ..wire import jupyter
from ..wire.calls import ProtocolError
from ..wire.jupyter import BUFFERS, Message
from ..wire.session import Channel
from ..wire.users import Kind
from . import framing
from .accounts import Account, TooFast
from .kernels import PLAIN, Served

log = logging.getLogger(__name__)
T = TypeVar("T")
MAX_SOCKETS = 32
"""The most websockets that one kernel may have."""
MAX_UNSENT = 8 * 2**20
STUCK_AFTER = 60
_STATUS = {
    errors.InvalidRequest: 400,
    errors.AccessDenied: 403,
    errors.QuotaExceeded: 403,
    errors.KernelNotFound: 404,
    errors.Infeasible: 409,
    errors.IsolationUnavailable: 409,
    TooFast: 429,
    errors.ClusterUnreachable: 503,
}
_NO_BUFFERS = (
    "A widget's binary data was dropped: Jupyter's own gateway client cannot carry it. Start the server with "
    "--ServerApp.kernel_websocket_connection_class=raykernels.gateway.WebsocketConnection"
)


@dataclass
class CredentialUser(User):
    account: Account | None = None


class Identities(IdentityProvider):
    """Authenticates by token only. No cookie is set, so another site's page cannot make requests as the user."""

    async def get_user(self, handler: web.RequestHandler) -> CredentialUser:
        token = self.get_token(handler) or ""
        account = await handler.settings["accounts"].identify(token, handler.request.remote_ip)
        return CredentialUser(account.namespace, account=account)

    def is_token_authenticated(self, handler: web.RequestHandler) -> bool:
        return True


def audit(handler: web.RequestHandler, what: str) -> None:
    account = getattr(getattr(handler, "_jupyter_current_user", None), "account", None)
    who = f"user={account.namespace} credential={account.id}" if account else "user=-"
    log.info("%s from=%s %s", who, handler.request.remote_ip, what)


def log_request(handler: web.RequestHandler) -> None:
    """Log a request without its query, which may hold a token. Clients poll, so a GET is logged only if it fails."""
    if handler.request.method != "GET" or handler.get_status() != 200:
        note = getattr(handler, "note", "")
        audit(handler, f"{handler._request_summary()} {handler.get_status()} {note}".rstrip())


class Base(APIHandler):
    """The base of the handlers. Its `prepare` authenticates every request, whatever the route or the method."""

    note = ""

    @property
    def account(self) -> Account:
        return self.current_user.account

    def _request_summary(self) -> str:
        return f"{self.request.method} {self.request.path[:200]!r}"

    def body(self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.request.body or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidRequest(f"The request's body is not as Jupyter sends it: {error}.") from None

    def answer(self, value: object, status: int = 200) -> None:
        self.set_status(status)
        self.finish(None if status == 204 else jupyter.dumps(value))

    def log_exception(self, typ: Any, value: Any, tb: Any) -> None:
        if not isinstance(value, RayKernelsError | web.HTTPError):
            log.error("%s failed", self._request_summary(), exc_info=(typ, value, tb))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", [None, None])[1]
        message = self._reason
        if isinstance(error, RayKernelsError):
            self.set_status(next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500))
            message = str(error)
            self.note = repr(str(error)[:300])
        if isinstance(error, TooFast):
            self.set_header("Retry-After", "1")
        self.finish(jupyter.dumps({"message": message, "reason": self._reason}))

    async def start_kernel(self, name: str | None, env: dict[str, str]) -> Served:
        # The user name comes from the credential, whatever the client sent.
        served = await self.account.start(name, {**env, "KERNEL_USERNAME": self.account.namespace})
        self.note = f"started kernel={served.info.id} profile={served.info.profile or '-'}"
        return served


class Missing(Base):
    async def prepare(self) -> None:  # type: ignore[override]
        await super().prepare()
        raise web.HTTPError(404)


class Health(web.RequestHandler):
    """Answers health probes without a token. JupyterHub probes a service's root."""

    def _request_summary(self) -> str:
        return f"{self.request.method} {self.request.path!r}"

    def get(self) -> None:
        self.finish({"status": "ok"})


class Version(Base):
    def get(self) -> None:
        self.answer({"version": jupyter_server.__version__, "gateway_version": __version__})


class Exchange(Base):
    def post(self) -> None:
        ours = self.account.relay.access
        relays = self.settings["gateway"].relays
        self.set_header("Cache-Control", "no-store")
        self.answer({"token": access.to_token(relays or ours.relays, ours.keys, ours.namespace)})


def _kernelspec(name: str, kind: Kind) -> dict[str, Any]:
    language = {None: "python", "python3": "python", "ir": "R"}.get(kind.kernel_name, kind.kernel_name)
    title = kind.description or kind.profile or "Python"
    spec = {
        "argv": ["raykernels", "launch", *([f"--profile={kind.profile}"] if kind.profile else [])],
        "display_name": f"{title} (Ray: {format_resources(kind.resources)})",
        "language": language,
        "interrupt_mode": "message",
        "env": {},
        "metadata": {"debugger": not kind.kernel_name},
    }
    return {"name": name, "spec": spec, "resources": {}}


class Kernelspecs(Base):
    async def get(self, name: str | None = None) -> None:
        specs = {title: _kernelspec(title, kind) for title, kind in (await self.account.kinds()).items()}
        if name is None:
            return self.answer({"default": next(iter(specs), PLAIN), "kernelspecs": specs})
        if name not in specs:
            raise KernelNotFound(f"You have no kernelspec {name[:80]!r}. You have: {', '.join(specs) or 'none'}.")
        self.answer(specs[name])


class _Start(Struct):
    name: str | None = None
    env: dict[str, str] | None = None


class Kernels(Base):
    async def get(self) -> None:
        self.answer([served.model() for served in await self.account.listing()])

    async def post(self) -> None:
        asked = self.body(_Start)
        model = (await self.start_kernel(asked.name, asked.env or {})).model()
        self.set_header("Location", f"{self.base_url}api/kernels/{model['id']}")
        self.answer(model, 201)


class Kernel(Base):
    async def get(self, kernel: str) -> None:
        self.answer((await self.account.find(kernel)).model())

    async def delete(self, kernel: str) -> None:
        await (await self.account.find(kernel)).shut_down()
        self.answer(None, 204)


class Action(Base):
    async def post(self, kernel: str, action: str) -> None:
        served = await self.account.find(kernel)
        if action == "interrupt":
            await served.reach(5)
            served.interrupt()
            return self.answer(None, 204)
        await served.begin_again()
        self.answer(served.model())


class _Choice(Struct):
    id: str | None = None
    name: str | None = None


class _Session(Struct):
    path: str | None = None
    name: str | None = None
    type: str | None = None
    kernel: _Choice | None = None


class _SessionBase(Base):
    def model(self, session: dict[str, Any]) -> dict[str, Any]:
        notebook = {"path": session["path"], "name": session["name"]}
        return {**session, "kernel": self.account.kernels[session["kernel"]].model(), "notebook": notebook}

    async def fill(self, session: dict[str, Any], asked: _Session) -> dict[str, Any]:
        given = {field: value for field in ("path", "name", "type") if (value := getattr(asked, field)) is not None}
        if any(len(value) > 4096 for value in given.values()):
            raise InvalidRequest("A session's path, name and type may each hold 4096 characters.")
        session = {**session, **given}
        if choice := asked.kernel:
            if choice.id:
                served = await self.account.find(choice.id)
            else:
                served = await self.start_kernel(choice.name, {"JPY_SESSION_NAME": session["path"]})
            old = self.account.kernels.get(session.get("kernel", ""))
            session["kernel"] = served.info.id
            if old and old is not served:
                await old.shut_down()
        self.account.sessions[session["id"]] = session
        return self.model(session)


class Sessions(_SessionBase):
    async def get(self) -> None:
        self.account.prune()
        self.answer(list(map(self.model, self.account.sessions.values())))

    async def post(self) -> None:
        asked = self.body(_Session)
        sessions = self.account.prune().sessions
        if not asked.path:
            raise InvalidRequest("A session needs a path.")
        if same := next((session for session in sessions.values() if session["path"] == asked.path), None):
            return self.answer(self.model(same), 201)
        if len(sessions) >= 1000:
            raise errors.QuotaExceeded("You have 1000 sessions, which is the limit. Shut some kernels down.")
        asked.kernel = asked.kernel or _Choice()
        self.answer(await self.fill({"id": str(uuid.uuid4()), "name": "", "type": "notebook"}, asked), 201)


class Session(_SessionBase):
    def find(self, name: str) -> dict[str, Any]:
        if (session := self.account.prune().sessions.get(name)) is None:
            raise KernelNotFound(f"You have no session {name[:40]!r}.")
        return session

    async def get(self, name: str) -> None:
        self.answer(self.model(self.find(name)))

    async def patch(self, name: str) -> None:
        self.answer(await self.fill(self.find(name), self.body(_Session)))

    async def delete(self, name: str) -> None:
        await self.account.kernels[self.find(name)["kernel"]].shut_down()
        self.answer(None, 204)


class Channels(WebSocketMixin, WebSocketHandler, Base):
    _served: Served | None = None
    _unsent = 0
    _stuck: asyncio.TimerHandle | None = None
    _warned = False

    async def prepare(self) -> None:  # type: ignore[override]
        await Base.prepare(self)

    def log_exception(self, typ: Any, value: Any, tb: Any) -> None:
        Base.log_exception(self, typ, value, tb)

    async def get(self, kernel: str) -> None:
        self._served = await self.account.find(kernel)
        if len(self._served.sockets) >= MAX_SOCKETS:
            raise TooFast(f"A kernel may have {MAX_SOCKETS} websockets. Close some.")
        self.session = self.get_argument("session_id", "")[:100] or uuid.uuid4().hex
        await super().get(kernel)

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        return framing.V1 if framing.V1 in subprotocols else None

    def open(self, *args: Any, **kwargs: Any) -> None:
        super().open()
        assert self._served
        self.set_nodelay(True)
        self._v1 = self.selected_subprotocol == framing.V1
        self._stock = not self._v1 and self.request.headers.get("User-Agent", "").startswith("Tornado/")
        self.closed = asyncio.Event()
        self.settings["websockets"].add(self)
        self._served.join(self)

    async def on_message(self, message: str | bytes) -> None:
        served = self._served
        try:
            channel, parts = framing.read(message, v1=self._v1)
        except ProtocolError as error:
            return self.close(1007, str(error))
        if served and self in served.sockets:
            served.receive(self, channel, parts)
            # Until this returns, nothing more is read from the socket.
            await served.until_room(self, self.settings["gateway"].max_message)

    def deliver(self, channel: Channel, message: Message) -> None:
        assert self._served
        if self._stock and len(message) > BUFFERS:  # a binary frame would hang that client for good
            message = message[:BUFFERS]
            if not self._warned:
                self._warned = True
                self._served.notice(_NO_BUFFERS)
        data = framing.write(channel, message, v1=self._v1)
        try:
            written = self.write_message(data, binary=isinstance(data, bytes))
        except WebSocketClosedError:
            log.debug("A message was dropped, since its websocket has closed.")
            return
        self._count(size := len(data))
        written.add_done_callback(lambda done: done.cancelled() or done.exception())  # `on_close` handles a failure
        written.add_done_callback(lambda done: self._count(-size))

    def _count(self, change: int) -> None:
        assert self._served
        self._unsent += change
        slow = self._unsent > MAX_UNSENT and self in self._served.sockets
        self._served.set_slow(self, slow)
        if self._stuck and (change < 0 or not slow):
            self._stuck.cancel()
            self._stuck = None
        if slow and not self._stuck:
            self._stuck = asyncio.get_running_loop().call_later(STUCK_AFTER, self._give_up)

    def _give_up(self) -> None:
        self.close(1008, "This client has stopped reading.")
        self.on_close()

    def on_close(self) -> None:
        if self._served:
            self._served.leave(self)
        if self in self.settings["websockets"]:
            self.settings["websockets"].remove(self)
            self.closed.set()


def routes(base_url: str) -> list[tuple[str, type[web.RequestHandler]]]:
    table: list[tuple[str, type[web.RequestHandler]]] = [
        ("(?:health)?", Health),
        ("api", Version),
        (hub.ROUTE, Exchange),
        ("api/kernelspecs", Kernelspecs),
        ("api/kernelspecs/([^/]+)", Kernelspecs),
        ("api/kernels", Kernels),
        ("api/kernels/([^/]+)", Kernel),
        ("api/kernels/([^/]+)/(restart|interrupt)", Action),
        ("api/kernels/([^/]+)/channels", Channels),
        ("api/sessions", Sessions),
        ("api/sessions/([^/]+)", Session),
    ]
    return [(f"{re.escape(base_url)}{path}/?", kind) for path, kind in table]
