"""The gateway's server. It keeps nothing of its own, so it may be restarted, and ends no kernel when it stops."""

from __future__ import annotations

import asyncio
import logging
import signal

from jupyter_server.auth import AllowAllAuthorizer
from tornado import web
from tornado.httpserver import HTTPServer

from ..client import loop
from ..client.discovery.clusters import Endpoint
from ..errors import AccessDenied, InvalidRequest
from ..net.tasks import TaskGroup, within
from ..wire.users import WhoAmI
from . import handlers
from .accounts import Accounts
from .hub import Hub
from .relay_client import RelayClient
from .settings import Settings

log = logging.getLogger(__name__)
MAX_BODY = 2**20
CLOSE_WITHIN = 1
"""For how many seconds a stopping gateway waits for a client to confirm that its websocket is closed."""


def application(settings: Settings, accounts: Accounts) -> web.Application:
    identities = handlers.Identities(token="")
    return web.Application(
        handlers.routes(settings.base_url),
        default_handler_class=handlers.Missing,
        log_function=handlers.log_request,
        identity_provider=identities,
        authorizer=AllowAllAuthorizer(identity_provider=identities),  # the cluster authorises
        allow_remote_access=True,
        base_url=settings.base_url,
        websocket_max_message_size=settings.max_message,
        accounts=accounts,
        gateway=settings,
        websockets=set(),
    )


async def serve(endpoint: Endpoint, settings: Settings, stop: asyncio.Event) -> None:
    own = RelayClient(endpoint)
    hub = None
    credential = await own.ask(WhoAmI())
    if settings.hub:
        if credential and credential.namespace:
            raise AccessDenied("For JupyterHub the gateway needs a token from `raykernels token create --gateway`.")
        hub = Hub(settings.hub, own, credential.id if credential else None)
    accounts = Accounts(settings, own, hub)
    app = application(settings, accounts)
    server = HTTPServer(
        app,
        ssl_options=settings.tls,
        max_body_size=MAX_BODY,
        max_buffer_size=settings.max_message + MAX_BODY,
        idle_connection_timeout=120,
        body_timeout=30,
    )
    try:
        server.listen(settings.port, settings.ip)
    except OSError as error:
        raise InvalidRequest(f"Cannot listen on {settings.url}: {error.strerror}. Change --ip or --port.") from None
    tasks = TaskGroup()
    tasks.spawn(accounts.forget_silent())
    if hub:
        tasks.spawn(hub.watch())
    log.info("The gateway to %s is at %s", endpoint.title, settings.url)
    await stop.wait()
    server.stop()
    tasks.cancel()
    accounts.close()
    own.close()
    await asyncio.gather(*(within(CLOSE_WITHIN, socket.closed) for socket in app.settings["websockets"]))
    log.info("Stopped. Its kernels run on.")


def run(endpoint: Endpoint, settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("raykernels").setLevel(logging.INFO)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.get().call_soon_threadsafe(stop.set))
    loop.run(serve(endpoint, settings, stop))
