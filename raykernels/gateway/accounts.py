"""Authenticates requests. The gateway acts with each user's own credential, so the cluster decides what they may do."""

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
from .relay_client import RelayClient
from .settings import Settings

FORGET_AFTER = 600
"""After this many silent seconds the gateway disconnects from a user's kernels, and their `grace` begins."""
BURST = 5
"""How many seconds' worth of requests may come at once."""
MAX_ADDRESSES = 10_000


class TooFast(RayKernelsError):
    pass


class RateLimit:
    """A token bucket that allows `rate` requests a second."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._size = max(1, rate * BURST)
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

    def __init__(self, relay: RelayClient, credential: Credential) -> None:
        assert credential.namespace
        self.relay = relay
        self.id = credential.id
        self.namespace = credential.namespace
        self.kernels: dict[str, Served] = {}
        self.sessions: dict[str, dict[str, Any]] = {}
        self.heard = time.monotonic()

    async def kinds(self) -> dict[str, Kind]:
        return {kind.profile or PLAIN: kind for kind in await self.relay.ask(Offer())}

    async def start(self, name: str | None, env: Mapping[str, str]) -> Served:
        if name == PLAIN:
            name = kind.profile if (kind := (await self.kinds()).get(PLAIN)) else None
        kernel_id = uuid.uuid4().hex
        arguments = {"profile": name or None, "env": env}
        served = self.kernels[kernel_id] = Served.plan(self.relay.endpoint, self.id, kernel_id, arguments)
        try:
            await served.begin()
        except BaseException:
            self.kernels.pop(kernel_id, None)
            raise
        return served

    def _adopt(self, info: KernelInfo) -> None:
        """Take up a kernel that the gateway started before its own restart. Other clients' kernels have shorter ids."""
        if info.id not in self.kernels and len(info.id) == 32 and info.state != State.dead:
            self.kernels[info.id] = Served.adopt(self.relay.endpoint, self.id, info)

    async def find(self, text: str) -> Served:
        kernel_id = text.replace("-", "")
        self.prune()
        if kernel_id not in self.kernels and re.fullmatch(r"[0-9a-f]{32}", kernel_id):
            self._adopt(await self.relay.ask(Find(self.namespace, kernel_id)))
        if kernel_id not in self.kernels:
            raise KernelNotFound(f"You have no kernel {text[:40]!r}. Start another.")
        return self.kernels[kernel_id]

    async def listing(self) -> list[Served]:
        self.prune()
        for info in await self.relay.ask(ListKernels(self.namespace)):
            self._adopt(info)
        return [served for served in self.kernels.values() if not served.closed]

    def prune(self) -> Account:
        """Forget closed kernels and their sessions. The last ten dead ones are kept, for a next cell to revive."""
        dead = [served for served in self.kernels.values() if served.error and not served.sockets]
        for served in dead[:-10]:
            served.let_go()
        self.kernels = {key: served for key, served in self.kernels.items() if not served.closed}
        self.sessions = {key: each for key, each in self.sessions.items() if each["kernel"] in self.kernels}
        return self

    def close(self) -> None:
        for served in self.kernels.values():
            served.let_go()
        self.relay.close()


class Accounts:
    def __init__(self, settings: Settings, own: RelayClient, hub: Hub | None) -> None:
        self._settings = settings
        self._own = own
        self._hub = hub
        self._known: dict[bytes, Account] = {}
        self._user_limits: dict[str, RateLimit] = {}
        self._address_limits: dict[str, RateLimit] = {}

    async def identify(self, token: str, address: str) -> Account:
        """Return a token's account. The cluster is asked each time, so a revocation applies to the next request."""
        key = hashlib.sha256(token.encode()).digest()
        if account := self._known.get(key):
            self._user_limits[account.namespace].take()
            try:
                await account.relay.ask(WhoAmI())
            except AccessDenied:
                self._forget(key)
                raise
        else:
            if len(self._address_limits) > MAX_ADDRESSES:
                self._address_limits.clear()
            (limit := self._address_limits.setdefault(address, RateLimit(self._settings.rate))).take()
            account = await self._open(token)
            limit.give_back()
            # Two requests may have come at once, or one key in two spellings.
            if twin := next((other for other in self._known.values() if other.id == account.id), None):
                account.close()
                account = twin
            else:
                self._known[key] = account
            self._user_limits.setdefault(account.namespace, RateLimit(self._settings.rate)).take()
        account.heard = time.monotonic()
        return account

    async def _open(self, token: str) -> Account:
        ours = access.is_token(token)
        if ours and self._settings.tokens:
            try:
                secret = access.from_token(token).keys.secret  # Its addresses are not trusted, and never dialled.
            except InvalidRequest as error:
                raise AccessDenied(str(error)) from None
        elif not ours and self._hub and re.fullmatch(r"[!-~]{8,512}", token):
            secret = await self._hub.exchange(token)
        else:
            wanted = ["one from `raykernels token create`"] * self._settings.tokens + ["JupyterHub's"] * bool(self._hub)
            raise AccessDenied(f"This gateway needs a token: {' or '.join(wanted)}. Send `Authorization: token ...`.")
        own = self._own.access
        relay = RelayClient(Endpoint("the cluster", Access(relays=own.relays, keys=Keys(own.keys.relay, secret))))
        try:
            credential = await relay.ask(WhoAmI())
            if credential is None or credential.namespace is None:
                raise AccessDenied("That is not a user's token. Issue one with `raykernels token create NAMESPACE`.")
        except BaseException:
            relay.close()
            raise
        relay.endpoint.access = Access(relays=own.relays, keys=relay.access.keys, namespace=credential.namespace)
        return Account(relay, credential)

    def _forget(self, key: bytes) -> None:
        if account := self._known.pop(key, None):
            account.close()

    async def forget_silent(self) -> None:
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
