"""The addresses and keys that reach a cluster's relay, and the files and tokens in which they are saved."""

from __future__ import annotations

import base64
import hashlib
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from ... import paths
from ...errors import InvalidRequest
from ...model import check_name
from ...net.connection import Keys
from ...wire.service import RelayEndpoint

DEFAULT = "default"
MAX_TOKEN = 4096
_TOKEN = "rk1."


class Access(Struct, frozen=True, kw_only=True):
    version: int = 1
    relays: tuple[str, ...]
    """Addresses of one relay; whichever answers is used."""
    keys: Keys
    cluster: str = ""
    """Ray's address as the relay states it. It shows whether another cluster has since taken the relay's port."""
    ray: str | None = None
    """Ray's address as we reach it, to ask again where the relay is."""
    namespace: str | None = None
    """The namespace that the keys are bound to."""
    advice: str = ""
    """Advice that is shown to the user when the relay does not answer."""
    state_dir: str | None = None
    """The `state_dir` that the cluster's config names. A head that has lost its own disk is told it by `up`."""

    @classmethod
    def of(cls, relay_endpoint: RelayEndpoint, ray: str, state_dir: str | None = None) -> Access:
        host = re.sub(r":\d+$", "", ray.split("://")[-1].partition("/")[0])
        relays = [relay_endpoint.advertised]
        # The head's own address may not be routed from here.
        if relay_endpoint.advertised == relay_endpoint.address and host:
            relays.append(f"{host}:{relay_endpoint.address.rpartition(':')[2]}")
        keys, cluster = relay_endpoint.keys, relay_endpoint.cluster
        return cls(relays=tuple(dict.fromkeys(relays)), keys=keys, cluster=cluster, ray=ray, state_dir=state_dir)


def check_relay(address: str) -> str:
    if not re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):\d{1,5}", address, re.A):
        raise InvalidRequest(f"{address[:80]!r} is not a relay's address. Write it as host:port.")
    return address


def to_token(relays: tuple[str, ...], keys: Keys, namespace: str | None) -> str:
    """Pack all that a credential's user needs into one word that is safe in a URL, a header or a shell."""
    packed = msgspec.msgpack.encode([relays, keys.relay, keys.secret, namespace])
    return _TOKEN + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def is_token(text: str) -> bool:
    return text.startswith(_TOKEN)


def from_token(text: str) -> Access:
    """Unpack a token. Its namespace is only a hint, since the cluster goes by the key."""
    if len(text) <= MAX_TOKEN and is_token(text := "".join(text.split())):  # mail wraps long lines
        try:
            packed = base64.urlsafe_b64decode(text.removeprefix(_TOKEN) + "==")
            relays, relay, secret, namespace = msgspec.msgpack.decode(
                packed, type=tuple[tuple[str, ...], str, str, str | None]
            )
            if relays and all(re.fullmatch(r"[!-~]{40}", key) for key in (relay, secret)):
                return Access(relays=tuple(map(check_relay, relays)), keys=Keys(relay, secret), namespace=namespace)
        except (ValueError, msgspec.DecodeError):
            pass
    raise InvalidRequest(f"That is not a whole token. Copy all that `raykernels token create` printed, from {_TOKEN}")


def named(name: str) -> Path:
    return paths.home() / "clusters" / f"{check_name(name, 'The cluster')}.json"


def remembered(address: str) -> Path:
    """Return the file that caches the access to a Ray address. Asking Ray again would take seconds."""
    return paths.home() / "addresses" / f"{hashlib.sha256(address.encode()).hexdigest()[:16]}.json"


def saved_names() -> list[str]:
    return sorted(file.stem for file in paths.home().glob("clusters/*.json"))


def load(file: Path) -> Access | None:
    try:
        access = msgspec.json.decode(file.read_bytes(), type=Access)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise InvalidRequest(f"{file} cannot be read: {error}. Delete it, and run `raykernels up` again.") from None
    if access.version > 1:
        raise InvalidRequest(f"{file} was written by a newer raykernels. Upgrade this one.")
    return access


def save(file: Path, access: Access) -> None:
    paths.write_private(file, msgspec.json.format(msgspec.json.encode(access)))
