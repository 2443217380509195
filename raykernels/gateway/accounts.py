"""Who is asking. The gateway acts with each user's own credential, so the cluster decides what they may do."""

from __future__ import annotations

import asyncio
import hashlib
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any

from ..client.discovery import access
from ..client.discovery.access import Access
from ..client.discovery.clusters import Endpoint
from ..errors import AccessDenied, InvalidRequest, KernelNotFound, RayKernelsError
from ..model import KernelInfo, State
from ..net.connection import Keys
from ..wire.ops import Find, ListKernels
from ..wire.users import Credential, Kind, Offer, WhoAmI
from .hub import Hub
from .kernels import PLAIN, Served
from .line import Line
from .settings import Settings

FORGET_AFTER = 600
"""A user who is silent for this long is let go of, so that their kernels see a silent owner."""
BURST = 5
"""Seconds' worth of requests that may come at once."""
MAX_STRANGERS = 10_000


class TooFast(RayKernelsError):
    pass


class Bucket:
    def __init__(self, rate: float) -> None:
        self._rate, self._size = rate, max(1, rate * BURST)
        self._left, self._at = self._size, time.monotonic()

    def take(self) -> None:
        now = time.monotonic()
        self._left, self._at = min(self._size, self._left + (now - self._at) * self._rate), now
        if self._left < 1:
            raise TooFast(f"The gateway allows {self._rate:g} requests a second. Wait a moment, and try again.")
        self._left -= 1

    def give_back(self) -> None:
        self._left += 1


class Account:
    """One credential's kernels and sessions. All but the sessions' names can be rebuilt from the cluster."""

    def __init__(self, line: Line, credential: Credential) -> None:
        assert credential.namespace
        self.line, self.id, self.namespace = line, credential.id, credential.namespace
        self.kernels: dict[str, Served] = {}
        self.sessions: dict[str, dict[str, Any]] = {}
        self.heard = time.monotonic()

    async def kinds(self) -> dict[str, Kind]:
        return {kind.profile or PLAIN: kind for kind in await self.line.ask(Offer())}

    async def start(self, name: str | None, env: Mapping[str, str]) -> Served:
        if name == PLAIN:
            name = kind.profile if (kind := (await self.kinds()).get(PLAIN)) else None
        kernel_id, arguments = uuid.uuid4().hex, {"profile": name or None, "env": env}
        served = self.kernels[kernel_id] = Served.plan(self.line.endpoint, self.id, kernel_id, arguments)
        try:
            await served.begin()
        except BaseException:
            self.kernels.pop(kernel_id, None)
            raise
        return served

    def _adopt(self, info: KernelInfo) -> None:
        """One that was started before the gateway's restart. Kernels from elsewhere have shorter ids."""
        if info.id not in self.kernels and len(info.id) == 32 and info.state != State.dead:
            self.kernels[info.id] = Served.adopt(self.line.endpoint, self.id, info)

    async def find(self, text: str) -> Served:
        kernel_id = text.replace("-", "")
        self.prune()
        if kernel_id not in self.kernels and re.fullmatch(r"[0-9a-f]{32}", kernel_id):
            self._adopt(await self.line.ask(Find(self.namespace, kernel_id)))
        if kernel_id not in self.kernels:
            raise KernelNotFound(f"You have no kernel {text[:40]!r}. Start another.")
        return self.kernels[kernel_id]

    async def listing(self) -> list[Served]:
        self.prune()
        for info in await self.line.ask(ListKernels(self.namespace)):
            self._adopt(info)
        return [served for served in self.kernels.values() if not served.closed]

    def prune(self) -> Account:
        """A dead kernel is kept for a while, for its notebook's next cell to revive."""
        dead = [served for served in self.kernels.values() if served.error and not served.sockets]
        for served in dead[:-10]:
            served.let_go()
        self.kernels = {key: served for key, served in self.kernels.items() if not served.closed}
        self.sessions = {key: each for key, each in self.sessions.items() if each["kernel"] in self.kernels}
        return self

    def close(self) -> None:
        for served in self.kernels.values():
            served.let_go()
        self.line.close()


class Accounts:
    def __init__(self, settings: Settings, own: Line, hub: Hub | None) -> None:
        self._settings, self._own, self._hub = settings, own, hub
        self._known: dict[bytes, Account] = {}
        self._users: dict[str, Bucket] = {}
        self._strangers: dict[str, Bucket] = {}

    async def identify(self, token: str, address: str) -> Account:
        """The cluster is asked each time, so a revocation holds from the next request on."""
        key = hashlib.sha256(token.encode()).digest()
        if account := self._known.get(key):
            self._users[account.namespace].take()
            try:
                await account.line.ask(WhoAmI())
            except AccessDenied:
                self._forget(key)
                raise
        else:
            if len(self._strangers) > MAX_STRANGERS:
                self._strangers.clear()
            (stranger := self._strangers.setdefault(address, Bucket(self._settings.rate))).take()
            account = await self._open(token)
            stranger.give_back()
            # Two requests may have come at once, or one key in two spellings.
            if twin := next((other for other in self._known.values() if other.id == account.id), None):
                account.close()
                account = twin
            else:
                self._known[key] = account
            self._users.setdefault(account.namespace, Bucket(self._settings.rate)).take()
        account.heard = time.monotonic()
        return account

    async def _open(self, token: str) -> Account:
        ours = access.is_token(token)
        if ours and self._settings.tokens:
            try:
                secret = access.from_token(token).keys.secret  # and never its addresses: those are the principal's word
            except InvalidRequest as error:
                raise AccessDenied(str(error)) from None
        elif not ours and self._hub and re.fullmatch(r"[!-~]{8,512}", token):
            secret = await self._hub.exchange(token)
        else:
            wanted = ["one from `raykernels token create`"] * self._settings.tokens + ["JupyterHub's"] * bool(self._hub)
            raise AccessDenied(f"This gateway needs a token: {' or '.join(wanted)}. Send `Authorization: token ...`.")
        own = self._own.access
        line = Line(Endpoint("the cluster", Access(relays=own.relays, keys=Keys(own.keys.relay, secret))))
        try:
            credential = await line.ask(WhoAmI())
            if credential is None or credential.namespace is None:
                raise AccessDenied("That is not a user's token. Issue one with `raykernels token create NAMESPACE`.")
        except BaseException:
            line.close()
            raise
        line.endpoint.access = Access(relays=own.relays, keys=line.access.keys, namespace=credential.namespace)
        return Account(line, credential)

    def _forget(self, key: bytes) -> None:
        if account := self._known.pop(key, None):
            account.close()

    async def tend(self) -> None:
        while True:
            await asyncio.sleep(FORGET_AFTER / 10)
            for key, account in list(self._known.items()):
                if any(served.sockets for served in account.kernels.values()):
                    account.heard = time.monotonic()
                elif time.monotonic() > account.heard + FORGET_AFTER:
                    self._forget(key)

    def close(self) -> None:
        for key in list(self._known):
            self._forget(key)
