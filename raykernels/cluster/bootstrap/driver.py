"""What a client learns from the Ray that its own process has initialised."""

from __future__ import annotations

import re
from typing import Any

import ray
from ray.exceptions import RayError

from ...model import RAY_NAMESPACE
from ...wire.calls import Failure, Return, call_of, decode, encode, result_of
from ...wire.service import SERVICE, RelayEndpoint, WhereIsRelay
from .. import actors
from ..private import core


def address() -> str:
    return core.client_address() or str(ray.get_runtime_context().gcs_address)


def session() -> object:
    """Differs after `ray.shutdown()` and another `ray.init()`."""
    return core.connection_identity()


def namespace() -> str | None:
    """The one that the user named, rather than the random one that Ray gives otherwise."""
    name = str(ray.get_runtime_context().namespace)
    anonymous = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", name)
    return None if anonymous or name == RAY_NAMESPACE else name


def runtime_env() -> dict[str, Any]:
    return {key: value for key, value in ray.get_runtime_context().runtime_env.items() if not key.startswith("_")}


def owns_cluster() -> bool:
    """Whether the cluster was started by this process's `ray.init()`, and so ends with it."""
    return core.started_cluster()


def relay_endpoint() -> RelayEndpoint | None:
    """None if the service is not up."""
    op = WhereIsRelay(actor=False)
    if relay := actors.find(actors.RELAY):
        try:
            answer = ray.get(relay.call.remote(encode(call_of(0, op)), encode(SERVICE)), timeout=60)
        except RayError:
            return None
        return result_of(op, decode(answer, Return | Failure))
    return None
