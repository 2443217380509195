"""Which isolation this node can give."""

from __future__ import annotations

from msgspec.structs import replace

from ...config import Sandbox
from ...errors import IsolationUnavailable
from ...model import ISOLATIONS, SandboxInfo
from .. import sandbox
from ..linux import cgroup_limit
from ..protocol import SandboxSpec

_POLLED = "no cgroup can be made, so memory is polled: a burst can pass the limit, and shared memory is not counted"


def completed(info: SandboxInfo, *, ray: bool = False) -> SandboxInfo:
    """Return `info` with the gaps added that do not depend on the sandbox's method."""
    gaps = {"ray": "it holds Ray's token, and so controls the cluster"} if ray else {}
    gaps |= {} if cgroup_limit.possible("memory") else {"memory": _POLLED}
    return replace(info, gaps={**gaps, **info.gaps})


def describe(settings: Sandbox, *, alone: bool = False) -> SandboxInfo:
    """Describe the sandbox that this node would make, or raise IsolationUnavailable. See `SandboxSpec.alone`."""
    spec = SandboxSpec("", settings.method, settings.network, alone=alone)
    return completed(sandbox.choose(settings.method, alone).describe(spec))


def available(settings: Sandbox | None = None) -> dict[str, str | None]:
    """Map each isolation level to the reason why this node cannot give it, or to None if it can."""
    settings = settings or Sandbox()
    levels: dict[str, str | None] = dict.fromkeys(ISOLATIONS)
    for level in ("sandbox", "node") if settings.on_single_use_nodes else ("sandbox",):
        try:
            describe(settings, alone=level == "node")
        except IsolationUnavailable as error:
            levels[level] = str(error)
    return levels
