"""JupyterHub's side: whose a token is, and whether its server still runs."""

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

from ..errors import AccessDenied, ClusterUnreachable, RayKernelsError
from ..policy.credentials import namespace_for
from ..wire.users import Credential, HubToken, Issue, ListCredentials, Revoke
from .line import Line
from .settings import HubSettings

log = logging.getLogger(__name__)
SCOPES = ("read:tokens", "read:users:groups")


class Hub:
    def __init__(self, settings: HubSettings, line: Line, issuer: str | None) -> None:
        self._settings, self._line, self._issuer = settings, line, issuer

    async def _get(self, path: str, token: str | None = None) -> Any:
        """None if the Hub says that there is no such thing, or that it does not know a user's `token`."""
        api, headers = self._settings.api, {"Authorization": f"token {token or self._settings.token}"}
        try:
            response = await AsyncHTTPClient().fetch(api + path, headers=headers, follow_redirects=False)
            return json.loads(response.body)
        except HTTPClientError as error:
            # A proxy's 404 is not the Hub's word, and must not end anybody's kernels.
            by_hub = error.response is not None and "X-JupyterHub-Version" in error.response.headers
            if by_hub and error.code in ((401, 403) if token else (404,)):
                return None
            advice = f" Give the service the scopes {' and '.join(SCOPES)}." if error.code == 403 else ""
            raise ClusterUnreachable(f"JupyterHub at {api} answered {error}.{advice}") from None
        except (OSError, ValueError) as error:
            raise ClusterUnreachable(f"JupyterHub does not answer at {api}: {error}.") from None

    async def _check_scopes(self) -> None:
        """To a service that may see only some users, the Hub says of the others that they do not exist."""
        held = (await self._get("/user") or {}).get("scopes", ())
        if missing := [scope for scope in SCOPES if scope not in held]:
            raise ClusterUnreachable(f"The gateway's Hub token lacks {' and '.join(missing)}. Add that to its role.")

    def _may_use(self, user: dict[str, Any]) -> bool:
        """Not every token that names a user speaks for them: other services get one when the user logs in there."""
        name, service = user["name"], self._settings.service
        enough = {"access:servers", f"access:servers!user={name}", "access:services"}
        enough.add(f"access:services!service={service}")
        return any(scope in enough or scope.startswith(f"access:servers!server={name}/") for scope in user["scopes"])

    async def _token(self, user: str, token_id: str) -> HubToken | None:
        found = await self._get(f"/users/{quote(user, safe='')}/tokens/{token_id}")
        return found and HubToken(user, token_id, found["created"])

    async def exchange(self, token: str) -> str:
        """The secret key of this token's credential. It is derived, so neither it nor the token is ever stored."""
        user = await self._get("/user", token)
        if not user or user.get("kind") != "user":
            raise AccessDenied("JupyterHub knows no user by this token. It ends when the user's server stops.")
        if not self._may_use(user):
            raise AccessDenied("This Hub token may reach neither its user's server nor this service. Use another.")
        await self._check_scopes()
        if (named := await self._token(user["name"], user["token_id"])) is None:
            raise AccessDenied("This Hub token has just been deleted.")
        secret = z85.encode(hmac.digest(self._line.access.keys.secret.encode(), token.encode(), "sha256"))
        wanted = Credential(
            key=zmq.curve_public(secret).decode(),
            namespace=namespace_for(named.user),
            groups=tuple(sorted(user.get("groups", ()))),
            label=f"JupyterHub: {named.user}",
            hub_token=named,
        )
        await self._line.ask(Issue(wanted))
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
        """The Hub deletes a server's token when the server stops, or is found dead."""
        await self._check_scopes()
        for credential in await self._line.ask(ListCredentials()):
            if (named := credential.hub_token) is None or credential.issuer != self._issuer:
                continue
            if await self._token(named.user, named.id) != named:
                await self._line.ask(Revoke(credential.id, holder_exited=True))
                log.info("user=%s credential=%s ended with its Hub token", credential.namespace, credential.id)
            elif not credential.revoked:
                await self._follow_groups(credential, named.user)

    async def _follow_groups(self, credential: Credential, name: str) -> None:
        user = await self._get(f"/users/{quote(name, safe='')}")
        if user and (groups := tuple(sorted(user["groups"]))) != credential.groups:
            await self._line.ask(Issue(replace(credential, groups=groups)))
            log.info("user=%s credential=%s now has the groups %r", credential.namespace, credential.id, groups)
