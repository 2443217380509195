"""What the boot process is asked, and answers. A client imports this, so it imports no Ray."""

from __future__ import annotations

from msgspec import Struct

from ...config import Config
from ...wire.calls import Failure
from ...wire.operating import Departure
from ...wire.service import RelayEndpoint

EMBEDDED_LABEL = "raykernels.io/embedded"
QUIET = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
"""Keeps an embedded Ray on loopback, and stops it from routing toward a public address to learn its own."""


class Order(Struct, frozen=True):
    address: str
    config: Config | None = None
    upgrade: bool = False
    warm: bool = False
    down: bool = False
    force: bool = False
    hibernate: bool = False
    dry_run: bool = False
    only_find: bool = False
    """Say where the relay is if the service is up, and do not put it up."""
    last_state_dir: str | None = None
    by: str = ""


class Outcome(Struct, frozen=True, rename={"relay_endpoint": "door"}):
    relay_endpoint: RelayEndpoint | None = None
    config: Config | None = None
    notes: list[str] = []
    failure: Failure | None = None
    changes: list[str] = []
    """Each setting that the order's config changes."""
    effects: list[str] = []
    kernels: list[Departure] = []
