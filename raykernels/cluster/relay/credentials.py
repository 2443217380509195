"""The relay's register of credentials. Only public keys are kept, so a copy of it lets nobody in."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from ... import paths
from ...errors import AccessDenied, InvalidRequest
from ...model import check_name
from ...net.rpc import handler
from ...wire.service import SERVICE, Principal
from ...wire.users import Credential, Issue, ListCredentials, Revoke, WhoAmI
from ..audit import Audit
from ..store import Store

log = logging.getLogger(__name__)
_ANYONE = frozenset({"WhoAmI"})
_GATEWAYS = _ANYONE | {"Issue", "ListCredentials", "Revoke"}
_USERS = _ANYONE | {"Connect", "Wake", "Find", "ListKernels", "ListProfiles", "StopKernel", "OwnerExited", "Explain"}
_USERS |= {"DetachKernel", "ResizeKernel", "CancelResize", "HibernateKernel", "KernelHistory", "Offer"}
_USERS |= {"ListCheckpoints", "RemoveCheckpoint", "ReadUsage", "Survey", "ReadStored", "StoreRun", "ReleaseRun"}
_HINTS = {
    **dict.fromkeys(["BlobSize", "PutBlob", "GetBlob"], "files on the head, as a runtime_env of one's own needs"),
    **dict.fromkeys(["Diagnose", "ProbeShm"], "examining the cluster"),
    **dict.fromkeys(["Issue", "ListCredentials", "Revoke"], "managing credentials"),
    **dict.fromkeys(["DrainNode", "DrainProgress"], "draining a node"),
    "ShowConfig": "reading the cluster's config",
    "ReadAudit": "reading the audit log",
}


def check_allowed(name: str, principal: Principal) -> None:
    """Raise unless `principal` may call the operation `name`. One that is not listed is for the administrator only."""
    if principal.grant and name not in (_USERS if principal.namespace else _GATEWAYS):
        whose = "user's" if principal.namespace else "gateway's"
        raise AccessDenied(f"A {whose} credential does not allow {_HINTS.get(name, name[:80])}. Ask the operator.")


def id_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:16]


class Credentials:
    def __init__(
        self, store: Store, audit: Audit, disconnect: Callable[[str], None], exited: Callable[[str], Awaitable[None]]
    ) -> None:
        """`disconnect` ends a credential's connections, and `exited` the kernels that it owns."""
        self._folder = store.folder / "credentials"
        self._audit = audit
        self._disconnect = disconnect
        self._exited = exited
        self._known: dict[str, Credential] = {}
        for credential in store.credentials():
            if credential.version == 1:  # a later one may have limits that this release would not see
                self._known[credential.id] = credential
            else:
                log.warning("The credential %s was issued by a newer raykernels, and lets nobody in.", credential.id)

    def _valid(self, name: str) -> Credential | None:
        found = self._known.get(name)
        return None if not found or found.revoked or (found.expires and found.expires <= time.time()) else found

    def admit(self, key: bytes) -> str | None:
        found = self._valid(id_of(key))
        return found.id if found and found.key.encode() == key else None

    def principal(self, name: str) -> Principal | None:
        found = self._valid(name)
        return Principal(namespace=found.namespace, grant=found.grant) if found else None

    def expire(self) -> None:
        for credential in list(self._known.values()):
            if credential.expires and credential.expires <= time.time():
                self._disconnect(credential.id)
                try:
                    for each in self._withdraw(credential, for_good=True):
                        self._record("credential.expired", SERVICE, each)
                except InvalidRequest as error:
                    log.warning("%s", error)

    def _record(self, event: str, principal: Principal, credential: Credential) -> None:
        details = {
            "id": credential.id,
            "label": credential.label,
            "profiles": ", ".join(credential.profiles or ()),
            "groups": ", ".join(credential.groups),
            "expires": credential.expires and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(credential.expires)),
        }
        self._audit.record(event, principal, credential.namespace, **details)

    def _put(self, name: str, credential: Credential | None) -> None:
        """Save a credential, or delete it if None. The file is written first, so that the change survives a restart."""
        file = self._folder / f"{name}.json"
        try:
            paths.write_private(file, msgspec.json.encode(credential)) if credential else file.unlink(missing_ok=True)
        except OSError as error:
            raise InvalidRequest(f"The head could not write {file}: {error.strerror}. Mend that, and retry.") from None
        if credential:
            self._known[name] = credential
        else:
            self._known.pop(name, None)

    def _withdraw(self, credential: Credential, *, for_good: bool) -> list[Credential]:
        issued = [other for other in self._known.values() if other.issuer == credential.id]
        for other in issued:
            self._withdraw(other, for_good=True)
        remembered = credential.hub_token and not for_good
        self._put(credential.id, replace(credential, revoked=True) if remembered else None)
        self._disconnect(credential.id)
        return [credential, *issued]

    def _managed_by(self, principal: Principal) -> dict[str, Credential]:
        grant = principal.grant
        return {name: each for name, each in self._known.items() if grant is None or each.issuer == grant.credential}

    @handler
    async def issue(self, op: Issue, principal: Principal) -> Credential:
        wanted = op.credential
        issuer = principal.grant and principal.grant.credential
        now = time.time()
        if issuer and (wanted.namespace is None or wanted.profiles is not None):
            raise AccessDenied("A gateway may issue only a user's credential, with the profiles of their groups.")
        if wanted.namespace is not None:
            check_name(wanted.namespace, "The namespace")
        if len(wanted.key) != 40 or not wanted.key.isascii():
            raise InvalidRequest("A credential's key must be a public Curve key, as 40 characters of Z85.")
        if op.lifetime is not None and not 0 < op.lifetime < 1e10:
            raise InvalidRequest(f"A credential cannot last {op.lifetime:g}s. Leave that out for one that stays.")
        name = id_of(wanted.key.encode())
        old = self._known.get(name)
        if old and (old.revoked or (old.issuer, old.namespace) != (issuer, wanted.namespace)):
            raise AccessDenied("This credential has been revoked. Ask the cluster's operator.")
        new = replace(wanted, version=1, id=name, label=wanted.label[:200], issuer=issuer, revoked=False)
        new = replace(new, created=old.created if old else now, expires=op.lifetime and now + op.lifetime)
        if new != old:
            self._put(name, new)
            self._record("credential.changed" if old else "credential.issued", principal, new)
        return new

    @handler
    async def list_credentials(self, op: ListCredentials, principal: Principal) -> list[Credential]:
        return sorted(self._managed_by(principal).values(), key=lambda credential: credential.created)

    @handler
    async def revoke(self, op: Revoke, principal: Principal) -> list[Credential]:
        if (credential := self._managed_by(principal).get(op.id)) is None:
            raise InvalidRequest(f"There is no credential {op.id[:64]!r}. See them with `raykernels token ls`.")
        revoked = self._withdraw(credential, for_good=False)
        for each in revoked:
            if not each.revoked:
                self._record("credential.revoked", principal, each)
        if op.holder_exited:  # it is forgotten only afterwards, so that a gateway tries again if this is cut short
            await self._exited(credential.id)
            self._withdraw(credential, for_good=True)
        return revoked

    @handler
    async def who_am_i(self, op: WhoAmI, principal: Principal) -> Credential | None:
        if principal.grant and (found := self._valid(principal.grant.credential)) is None:
            raise AccessDenied("This credential has been revoked. Ask the cluster's operator.")
        return found if principal.grant else None
