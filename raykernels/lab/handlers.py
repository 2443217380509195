"""The server extension's routes. They need the same login and permission as Jupyter's own routes for kernels."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import importlib.util
import os
from collections.abc import Awaitable, Coroutine
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import msgspec
from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from jupyter_server.utils import url_path_join
from msgspec import Struct
from tornado import web, websocket

from ..client import arguments, loop
from ..client.discovery import clusters
from ..errors import InvalidRequest, KernelNotFound, RayKernelsError, StateLoss
from ..jupyter import options
from ..jupyter.provisioner import RayProvisioner
from ..net.tasks import R
from ..wire import jupyter, ops
from .actions import AnyAction, Hibernate, Site, Stop, site_of
from .watching import Send, Watcher

_watchers: WeakKeyDictionary[RayProvisioner, Watcher] = WeakKeyDictionary()


def _on_loop(work: Coroutine[Any, Any, R]) -> Awaitable[R]:
    return asyncio.wrap_future(loop.submit(work))


def _encode(value: object) -> bytes:
    return jupyter.dumps(msgspec.to_builtins(value))


class _Base(JupyterHandler):
    auth_resource = "kernels"

    def provisioner(self, kernel: str) -> RayProvisioner | None:
        manager = self.kernel_manager.get_kernel(kernel) if kernel in self.kernel_manager else None
        provisioner = getattr(manager, "provisioner", None)
        return provisioner if isinstance(provisioner, RayProvisioner) and provisioner.session else None

    def watcher(self, kernel: str) -> Watcher | None:
        """Return the watcher of the kernel that Jupyter knows by this id, if that is a Ray kernel."""
        if (provisioner := self.provisioner(kernel)) is None:
            return None
        assert provisioner.session
        if provisioner not in _watchers or _watchers[provisioner].session is not provisioner.session:
            _watchers[provisioner] = Watcher(provisioner.session)
        return _watchers[provisioner]


class _Api(_Base, APIHandler):
    def body(self, kind: Any) -> Any:
        try:
            return msgspec.json.decode(self.request.body, type=kind)
        except msgspec.DecodeError as error:
            raise InvalidRequest(f"The request is not valid: {error}.") from None

    async def answer(self, work: Awaitable[object]) -> None:
        try:
            self.finish(_encode({"value": await work}))
        except RayKernelsError as error:
            self.set_status(409)
            skipped = error.skipped if isinstance(error, StateLoss) else {}
            self.finish(_encode({"error": type(error).__name__, "message": str(error), "skipped": skipped}))


class KernelHandler(_Api):
    @web.authenticated
    @authorized("execute")
    async def post(self, kernel: str) -> None:
        await self.answer(self._perform(kernel))

    async def _perform(self, kernel: str) -> object:
        watcher, provisioner = self.watcher(kernel), self.provisioner(kernel)
        if not (watcher and provisioner):
            raise KernelNotFound("This notebook has no Ray kernel.")
        return await _on_loop(self.body(AnyAction).perform(watcher, provisioner.spec_name))


class ClusterHandler(_Api):
    """The cluster is that of the notebook's kernel in `?kernel=`, or else that of the server's Ray kernelspecs."""

    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.answer(self._describe())

    @web.authenticated
    @authorized
    async def post(self) -> None:
        await self.answer(self._perform())

    async def _perform(self) -> object:
        return await _on_loop(self.body(Hibernate | Stop).perform(await self._site()))

    async def _site(self) -> Site:
        if watcher := self.watcher(self.get_argument("kernel", "")):
            return site_of(watcher)
        specs = await ensure_async(self.kernel_spec_manager.get_all_specs())
        names = [self.kernel_manager.default_kernel_name, *sorted(specs)]
        ours = (specs[name]["spec"] for name in names if name in specs and "raykernels" in specs[name]["spec"]["argv"])
        values = options.parse_launch(spec["argv"]) if (spec := next(ours, None)) else {}
        endpoint = await asyncio.to_thread(clusters.find, values.get("cluster"))
        return Site(endpoint, arguments.namespace_of(values.get("namespace"), endpoint))

    async def _describe(self) -> object:
        site = await self._site()
        if site.endpoint.access is None:
            return None
        watchers = {kernel: self.watcher(kernel) for kernel in self.kernel_manager.list_kernel_ids()}
        # A session follows its notebook through a change of name.
        sessions: list[Any] = await ensure_async(self.session_manager.list_sessions())
        opened = [(watchers.get((each["kernel"] or {}).get("id", "")), each["path"]) for each in sessions]
        paths = {watcher.bridge.info.id: path for watcher, path in opened if watcher}
        current = self.watcher(self.get_argument("kernel", ""))

        async def describe() -> dict[str, Any]:
            overview, infos = await asyncio.gather(site.survey(), site.ask(ops.ListKernels(site.namespace)))
            bridge = current.bridge if current else None
            return {
                "overview": overview,
                "kernels": [{"info": info, "path": paths.get(info.id) or self._path(info.notebook)} for info in infos],
                "files": bridge.workdir.status() if bridge and bridge.workdir else None,
                "ports": list(bridge.forwarder.ports.items()) if bridge else [],
                "has_proxy": bool(importlib.util.find_spec("jupyter_server_proxy")),
            }

        return await _on_loop(describe())

    def _path(self, notebook: str | None) -> str | None:
        """Return the path by which this server opens a notebook, if it has that file."""
        root = Path(getattr(self.contents_manager, "root_dir", os.devnull))
        is_here = notebook and Path(notebook).is_relative_to(root) and os.path.isfile(notebook)
        return Path(notebook or "").relative_to(root).as_posix() if is_here else None


class _Order(Struct):
    """`key` is the browser's own name for the notebook that it asks for, and is in each answer."""

    order: Literal["watch", "follow", "stop"]
    key: str
    kernel: str = ""


class EventsHandler(WebSocketMixin, _Base, websocket.WebSocketHandler):
    """One websocket tells a browser of all its notebooks' kernels."""

    @web.authenticated
    @authorized("execute")
    async def get(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        self._running: dict[tuple[str, str], concurrent.futures.Future[None]] = {}
        self._here = asyncio.get_running_loop()
        await websocket.WebSocketHandler.get(self, *args, **kwargs)

    async def on_message(self, message: str | bytes) -> None:
        try:
            order = msgspec.json.decode(message, type=_Order)
        except msgspec.DecodeError:
            return self.close(1008)
        for kind in ("watch", "follow") if order.order == "stop" else (order.order,):
            if running := self._running.pop((kind, order.key), None):
                running.cancel()
        send: Send = functools.partial(self._send, order.key)
        if order.order == "stop":
            return
        if order.kernel in self.kernel_manager and not self.provisioner(order.kernel):  # It may still be starting.
            with contextlib.suppress(Exception):
                await asyncio.wrap_future(self.kernel_manager.get_kernel(order.kernel).ready)
        if (watcher := self.watcher(order.kernel)) is None:
            send({"type": "status", "status": None})
        elif self.ws_connection:
            report = functools.partial(watcher.report, lambda status: send({"type": "status", "status": status}))
            work = report() if order.order == "watch" else watcher.follow_cells(send)
            self._running[order.order, order.key] = loop.submit(work)

    def _send(self, key: str, event: dict[str, Any]) -> None:
        def write(data: bytes) -> None:
            with contextlib.suppress(websocket.WebSocketClosedError):
                self.write_message(data).add_done_callback(lambda sent: sent.cancelled() or sent.exception())

        self._here.call_soon_threadsafe(write, _encode({**event, "key": key}))

    def on_close(self) -> None:
        while self._running:
            self._running.popitem()[1].cancel()


def routes(base_url: str) -> list[tuple[str, type[web.RequestHandler]]]:
    handlers = {"events": EventsHandler, "cluster": ClusterHandler, r"kernels/([\w-]+)": KernelHandler}
    return [(url_path_join(base_url, "raykernels", path), handler) for path, handler in handlers.items()]
