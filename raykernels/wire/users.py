"""The operations that issue, list and revoke credentials. The relay answers them."""

from __future__ import annotations

from msgspec import Struct

from ..model import Grant, Resources
from .calls import Op


class HubToken(Struct, frozen=True):
    """Identifies a JupyterHub token, without its secret. The Hub reuses ids, so the creation time is needed too."""

    user: str
    id: str
    created: str
    server: tuple[str, str] | None = None
    """For a server's own token: that server's name, and when it started."""


class Credential(Struct, frozen=True, kw_only=True):
    """The public half of a Curve key, and what its user may do. Stored as JSON, one file each."""

    version: int = 1
    id: str = ""
    key: str
    namespace: str | None
    """The user's namespace. It is None for a gateway's credential, which reaches no kernel but may issue others."""
    profiles: tuple[str, ...] | None = None
    groups: tuple[str, ...] = ()
    label: str = ""
    created: float = 0
    expires: float | None = None
    issuer: str | None = None
    """The id of the gateway's credential that issued this one, if one did."""
    hub_token: HubToken | None = None
    revoked: bool = False
    """A revoked credential is kept while its Hub token lives, or that token could be exchanged for it again."""

    @property
    def grant(self) -> Grant:
        return Grant(self.id, self.profiles, self.groups)


class Issue(Op[Credential], frozen=True):
    """Registers a credential. Repeated with the same key, it changes what that key allows."""

    wire_name = "Issue"
    credential: Credential
    lifetime: float | None = None


class ListCredentials(Op[list[Credential]], frozen=True):
    """Lists the credentials. A gateway sees only those that it issued."""

    wire_name = "ListCredentials"


class Revoke(Op[list[Credential]], frozen=True):
    """Revokes a credential and all that it issued, and returns them."""

    wire_name = "Revoke"
    id: str
    holder_exited: bool = False
    """Whether its Hub token is gone. The kernels that it owned then end as they do when their owner exits."""


class WhoAmI(Op[Credential | None], frozen=True):
    """Returns the caller's credential, or None for the administrator."""

    wire_name = "WhoAmI"


class Kind(Struct, frozen=True):
    """A kind of kernel that can be started: a profile, or without one the cluster's defaults."""

    profile: str | None
    description: str = ""
    resources: Resources = {}
    kernel_name: str | None = None


class Offer(Op[list[Kind]], frozen=True):
    """Lists the kinds of kernel that the caller may start, the default first. The controller answers this."""

    wire_name = "Offer"
