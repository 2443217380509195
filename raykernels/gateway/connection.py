"""A replacement for Jupyter's websocket class, for a user's server that runs in gateway mode."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

from jupyter_server.gateway.gateway_client import GatewayClient
from jupyter_server.services.kernels.connection.base import BaseKernelWebsocketConnection
from jupyter_server.utils import url_escape, url_path_join
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import WebSocketClientConnection, WebSocketError, websocket_connect
from traitlets import Float

from .. import logs
from ..net.retry import Backoff
from ..wire.codec import MAX_MESSAGE


class WebsocketConnection(BaseKernelWebsocketConnection):
    """Passes frames on untouched, binary and large ones too, and keeps what is sent while the gateway restarts."""

    patience = Float(600, config=True, help="For how many seconds to try to reach the gateway again.")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._gateway: WebSocketClientConnection | None = None
        self._outbox: deque[str | bytes] = deque()
        self._task: asyncio.Future[None] | None = None

    async def connect(self) -> None:
        self._task = asyncio.ensure_future(self._run())

    async def _dial(self) -> WebSocketClientConnection:
        client = GatewayClient.instance()
        protocol = self.websocket_handler.selected_subprotocol
        url = url_path_join(client.ws_url or "", client.kernels_endpoint, url_escape(self.kernel_id), "channels")
        options = client.load_connection_args(user_agent="raykernels")
        request = HTTPRequest(f"{url}?session_id={url_escape(self.session_id)}", **options)
        protocols = [protocol] if protocol else None
        return await websocket_connect(request, max_message_size=MAX_MESSAGE, subprotocols=protocols)

    async def _run(self) -> None:
        browser = self.websocket_handler
        backoff = self._backoff()
        while True:
            try:
                gateway = self._gateway = await self._dial()
            except (OSError, HTTPClientError, WebSocketError) as error:
                if isinstance(error, HTTPClientError) and error.code in (401, 403, 404):
                    self.log.warning("The gateway no longer serves the kernel %s: %s", self.kernel_id, error)
                    break
                cause = str(error)
            else:
                self._flush()
                with logs.ignoring("pass a message to the browser", WebSocketError):
                    while (frame := await gateway.read_message()) is not None:
                        await browser.write_message(frame, binary=isinstance(frame, bytes))
                gateway.close()
                self._gateway = None
                backoff = self._backoff()  # Each outage gets the whole timeout.
                cause = "the websocket closed"
            if not await backoff.wait(cause):
                break
        browser.close()

    def _backoff(self) -> Backoff:
        return Backoff("reach the gateway", 0.1, 2, timeout=self.patience)

    def _flush(self) -> None:
        with logs.ignoring("pass a message to the gateway", WebSocketError):
            while self._outbox and self._gateway:
                written = self._gateway.write_message(self._outbox[0], binary=isinstance(self._outbox[0], bytes))
                written.add_done_callback(lambda done: done.cancelled() or done.exception())
                self._outbox.popleft()

    def handle_incoming_message(self, incoming_msg: str | bytes) -> None:
        self._outbox.append(incoming_msg)
        self._flush()

    def disconnect(self) -> None:  # type: ignore[override]
        if self._task:
            self._task.cancel()
        if self._gateway:
            self._gateway.close()
