"""Asks JupyterHub which user a token belongs to, and whether that user's server still runs."""

from __future__ import annotations

import asyncio
import hmac
import json
import logging
from typing import Any
from urllib.parse import quote

import zmq
from msgspec.structs import replace
from tornado.httpclient import AsyncHTTPClient, HTTPClientError
from zmq.utils import z85

from .. import logs
from ..errors import AccessDenied, ClusterUnreachable, RayKernelsError
from ..policy.credentials import namespace_for
from ..wire.users import Credential, HubToken, Issue, ListCredentials, Revoke
from .relay_client import RelayClient
from .settings import HubSettings

log = logging.getLogger(__name__)
SCOPES = ("read:servers", "read:tokens", "read:users:groups")
_OF_A_SERVER = "Server at "


class Hub:
    def __init__(self, settings: HubSettings, relay: RelayClient, issuer: str | None) -> None:
        self._settings = settings
        self._relay = relay
        self._issuer = issuer

    async def _get(self, path: str, token: str | None = None) -> Any:
        """Call the Hub's API. Return None if it says that there is no such thing, or does not know `token`."""
        api = self._settings.api
        headers = {"Authorization": f"token {token or self._settings.token}"}
        try:
            response = await AsyncHTTPClient().fetch(api + path, headers=headers, follow_redirects=False)
            return json.loads(response.body)
        except HTTPClientError as error:
            # A proxy's 404 does not come from the Hub, and must not end anybody's kernels.
            by_hub = error.response is not None and "X-JupyterHub-Version" in error.response.headers
            if by_hub and error.code in ((401, 403) if token else (404,)):
                return None
            advice = f" Give the service the scopes {', '.join(SCOPES)}." if error.code == 403 else ""
            raise ClusterUnreachable(f"JupyterHub at {api} answered {error}.{advice}") from None
        except (OSError, ValueError) as error:
            raise ClusterUnreachable(f"JupyterHub does not answer at {api}: {error}.") from None

    async def _check_scopes(self) -> None:
        """Raise unless our token may read every user. The Hub reports users that we may not see as not existing."""
        held = (await self._get("/user") or {}).get("scopes", ())
        if missing := [scope for scope in SCOPES if scope not in held]:
            raise ClusterUnreachable(f"The gateway's Hub token lacks {' and '.join(missing)}. Add that to its role.")

    def _may_use(self, user: dict[str, Any]) -> bool:
        """Return whether a token may act for its user. Other services' login tokens name a user too, and may not."""
        name = user["name"]
        service = self._settings.service
        enough = {"access:servers", f"access:servers!user={name}", "access:services"}
        enough.add(f"access:services!service={service}")
        return any(scope in enough or scope.startswith(f"access:servers!server={name}/") for scope in user["scopes"])

    async def _look_up(self, name: str, token_id: str) -> tuple[HubToken | None, tuple[str, ...]]:
        """Return the token, or None if it is no longer in use, and its user's groups."""
        path = f"/users/{quote(name, safe='')}"
        if not (token := await self._get(f"{path}/tokens/{token_id}")) or not (user := await self._get(path)):
            return None, ()
        server = None
        note = token.get("note") or ""
        # The Hub deletes the token of a server that it stops, but may keep that of one that it finds dead.
        if note.startswith(_OF_A_SERVER):
            url = note.removeprefix(_OF_A_SERVER)
            running = user.get("servers", {}).items()
            server = next(((key, each["started"] or "") for key, each in running if each["url"].endswith(url)), None)
            if server is None:
                return None, ()
        return HubToken(name, token_id, token["created"], server), tuple(sorted(user["groups"]))

    async def exchange(self, token: str) -> str:
        """Return the secret key of this token's credential. It is derived, so neither it nor the token is stored."""
        user = await self._get("/user", token)
        if not user or user.get("kind") != "user":
            raise AccessDenied("JupyterHub knows no user by this token. It ends when the user's server stops.")
        if not self._may_use(user):
            raise AccessDenied("This Hub token may reach neither its user's server nor this service. Use another.")
        await self._check_scopes()
        named, groups = await self._look_up(user["name"], user["token_id"])
        if named is None:
            raise AccessDenied("This Hub token is that of a server that has stopped. Start another.")
        secret = z85.encode(hmac.digest(self._relay.access.keys.secret.encode(), token.encode(), "sha256"))
        wanted = Credential(
            key=zmq.curve_public(secret).decode(),
            namespace=namespace_for(named.user),
            groups=groups,
            label=f"JupyterHub: {named.user}",
            hub_token=named,
        )
        await self._relay.ask(Issue(wanted))
        return str(secret.decode())

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(self._settings.poll)
            try:
                await self._reconcile()
            except RayKernelsError as error:
                log.warning("No credential is checked until this is mended: %s", error)
            except Exception:
                log.exception("Checking credentials with the Hub failed, and will be tried again")

    async def _reconcile(self) -> None:
        await self._check_scopes()
        for credential in await self._relay.ask(ListCredentials()):
            if (named := credential.hub_token) is None or credential.issuer != self._issuer:
                continue
            current, groups = await self._look_up(named.user, named.id)
            if current != named:
                await self._relay.ask(Revoke(credential.id, holder_exited=True))
                log.info("user=%s credential=%s ended with its Hub token", credential.namespace, credential.id)
            elif groups != credential.groups and not credential.revoked:
                with logs.ignoring(f"change the groups of {credential.id}", AccessDenied):  # it was revoked meanwhile
                    await self._relay.ask(Issue(replace(credential, groups=groups)))
                    log.info("user=%s credential=%s has the groups %r", credential.namespace, credential.id, groups)
