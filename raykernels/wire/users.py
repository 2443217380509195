"""Credentials, and what may be asked about them. The relay answers these."""

from __future__ import annotations

from msgspec import Struct

from ..model import Grant, Resources
from .calls import Op


class HubToken(Struct, frozen=True):
    """Names a JupyterHub token, without its secret. The Hub reuses ids, so the time of its making is part of that."""

    user: str
    id: str
    created: str
    server: tuple[str, str] | None = None
    """For a server's own token: that server's name, and when it started."""


class Credential(Struct, frozen=True, kw_only=True):
    """The public half of a Curve key, and what its holder may do. Stored as JSON, one file each."""

    version: int = 1
    id: str = ""
    key: str
    namespace: str | None
    """None for a gateway's, which touches no kernel but may issue credentials to users."""
    profiles: tuple[str, ...] | None = None
    groups: tuple[str, ...] = ()
    label: str = ""
    created: float = 0
    expires: float | None = None
    issuer: str | None = None
    """The gateway's credential that issued it."""
    hub_token: HubToken | None = None
    revoked: bool = False
    """Kept while its Hub token lives, which could otherwise be exchanged for it again."""

    @property
    def grant(self) -> Grant:
        return Grant(self.id, self.profiles, self.groups)


class Issue(Op[Credential], frozen=True):
    """Repeated with the same key, it changes what that key allows."""

    wire_name = "Issue"
    credential: Credential
    lifetime: float | None = None


class ListCredentials(Op[list[Credential]], frozen=True):
    """A gateway sees those that it issued."""

    wire_name = "ListCredentials"


class Revoke(Op[list[Credential]], frozen=True):
    """Returns what was revoked: with a gateway's credential go all that it issued."""

    wire_name = "Revoke"
    id: str
    holder_exited: bool = False
    """Its Hub token is gone, so the kernels that it owned end as when their owner exits."""


class WhoAmI(Op[Credential | None], frozen=True):
    """None for the administrator."""

    wire_name = "WhoAmI"


class Kind(Struct, frozen=True):
    """A kind of kernel that can be started: a profile, or without one the cluster's defaults."""

    profile: str | None
    description: str = ""
    resources: Resources = {}
    kernel_name: str | None = None


class Offer(Op[list[Kind]], frozen=True):
    """What the principal may start, the default first. The controller answers this."""

    wire_name = "Offer"
