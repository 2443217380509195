"""What a kernel is: the request for one, and what can be said about it."""

from __future__ import annotations

import enum
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from .errors import InvalidRequest
from .tables import table_html
from .units import format_duration, format_resources, format_size, parse_amount, parse_size

RAY_NAMESPACE = "raykernels"
"""The Ray namespace of all our actors."""

Resources = dict[str, float]
Devices = dict[str, list[str]]
"""The ids of accelerators, by the name of their resource."""
Isolation = Literal["process", "sandbox", "node"]
ISOLATIONS: tuple[Isolation, ...] = ("process", "sandbox", "node")  # weakest first

ISOLATED = "isolated"
"""The resource that a single-use node offers."""

MAX_AMOUNT = 2**62
MIN_MEMORY = 64 * 2**20
_NAME = re.compile(r"\w[\w.@+-]{0,62}")
_MISSPELT = {
    **dict.fromkeys(["cpu", "cpus", "num_cpus", "num_cpu"], "CPU"),
    **dict.fromkeys(["gpu", "gpus", "num_gpus", "num_gpu", "nvidia.com/gpu"], "GPU"),
    **dict.fromkeys(["memory", "mem", "ram"], "memory"),
}


class State(str, enum.Enum):
    pending = "pending"
    starting = "starting"
    idle = "idle"
    busy = "busy"
    parked = "parked"
    hibernated = "hibernated"
    dead = "dead"

    def __str__(self) -> str:
        return self.value


class Grant(Struct, frozen=True):
    """What a credential allows, beyond what the config gives every user who has one."""

    credential: str
    profiles: tuple[str, ...] | None = None
    groups: tuple[str, ...] = ()


class Request(Struct, frozen=True, kw_only=True):
    """What a user asked for. It is stored and given to Ray, so it never holds `env`."""

    namespace: str
    name: str = ""
    resources: Resources = {}
    label_selector: dict[str, str] = {}
    runtime_env: dict[str, Any] = {}
    profile: str | None = None
    preload: tuple[str, ...] = ()
    isolation: Isolation | None = None
    kernel_name: str | None = None
    detached: bool = False
    grace: float = 30
    finish_cells: bool = False
    """When the owner exits, running cells finish first."""
    idle_timeout: float | None = None
    timeout: float = 600
    grant: Grant | None = None
    """Set by the service, for a kernel of a user who has only a credential."""
    has_packages: bool = False
    """Whether it or its profile has `packages`. Those may hold credentials, so they go with the Launch."""
    checkpoints: bool | None = None
    """Whether it checkpoints by itself. By default its profile or the cluster decides."""
    worker_of: str | None = None
    """Set by the service: the id of the kernel in whose private Ray this one is a worker."""
    shared_actor: bool | None = None
    """Whether its actor may supervise other kernels too. By default its profile or the cluster decides."""


class Usage(Struct, frozen=True):
    """What a kernel's processes use now: cores, and bytes of private memory."""

    cpu: float = 0
    memory: int = 0


class LinkInfo(Struct, frozen=True):
    """One client's link. The bytes are counted in both directions, before and after compression."""

    address: str
    carrier: str
    round_trip: float | None = None
    bytes_before: int = 0
    bytes_after: int = 0
    reconnects: int = 0


class SandboxInfo(Struct, frozen=True):
    """What a kernel's sandbox is made of, and which of a sandbox's promises it cannot keep there."""

    method: Literal["bubblewrap", "landlock"]
    network: Literal["outbound", "none", "node"]
    debugger: bool
    gaps: dict[str, str] = {}


class FilesLeft(Struct, frozen=True):
    """The mirror of a kernel that has hibernated or ended, if it holds files which may not have come back."""

    node_id: str | None
    path: str


class KernelInfo(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    namespace: str
    state: State
    resources: Resources = {}
    reserved: bool = False
    profile: str | None = None
    isolation: Isolation = "process"
    sandbox: SandboxInfo | None = None
    node_id: str | None = None
    host: str | None = None
    pid: int | None = None
    actor_name: str | None = None
    scratch: str | None = None
    usage: Usage = Usage()
    link: LinkInfo | None = None
    reason: str | None = None
    """Why it waits, stays awake, or died."""
    owner: str | None = None
    """`user@host`, or None when it is detached."""
    created: float = 0
    idle_since: float | None = None
    workdir: str | None = None
    """The folder on its node in which it started."""
    files_left: FilesLeft | None = None
    packages: str | None = None
    """The file or the requirements that its `packages` came from."""
    python: str | None = None
    """The version of its Python, once an IPython kernel has started."""
    checkpoints: bool = False
    """Whether it checkpoints by itself."""
    notebook: str | None = None
    """The path of the notebook that it was started for, as Jupyter gave it."""
    run: tuple[int, int] | None = None
    """For `run --no-wait`, until its result is fetched: how many cells have finished, and how many there are."""

    def _repr_html_(self) -> str:
        return table_html(f"Kernel {self.name}", (), facts_of(self).items())


class Report(Struct, frozen=True):
    """What `resize`, `hibernate` or `restore` did: the variables that were kept, and why each other one was not."""

    saved: tuple[str, ...] = ()
    skipped: dict[str, str] = {}
    size: int = 0
    moved: bool = False
    doubts: dict[str, str] = {}
    """Why each of these modules or settings may differ afterwards. They raise nothing."""


class Checkpoint(Struct, frozen=True):
    """A kernel's state between two cells. `skipped` and `doubts` are as in a `Report`."""

    id: str
    name: str | None = None
    created: float = 0
    execution_count: int = 0
    """The last cell whose effects it has."""
    size: int = 0
    skipped: dict[str, str] = {}
    doubts: dict[str, str] = {}


def check_name(value: object, what: str) -> str:
    """Return `value` if it may name a kernel or a namespace. Those become folder names, so they are kept plain."""
    if not isinstance(value, str) or not _NAME.fullmatch(value) or ".." in value or len(value.encode()) > 200:
        raise InvalidRequest(
            f"{what} {value!r} is not usable. Use up to 63 letters, digits and . _ - @ +, "
            "starting with a letter or digit."
        )
    return value


def parse_resources(given: object) -> Resources:
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"resources must be a map such as {{'CPU': 2, 'memory': '4Gi'}}, not {given!r}.")
    resources: Resources = {}
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^\s]{1,200}", name):
            raise InvalidRequest(f"{name!r} is not a resource name. Use CPU, GPU, memory or a custom name.")
        if (meant := _MISSPELT.get(name.lower(), name)) != name:
            raise InvalidRequest(f"There is no resource {name!r}. Did you mean {meant!r}?")
        if name in ("object_store_memory", "bundle"):
            raise InvalidRequest(f"Ray does not let {name} be reserved. Leave it out.")
        amount = parse_size(value, name) if name == "memory" else parse_amount(value, name)
        if name == "memory" and 0 < amount < MIN_MEMORY:
            raise InvalidRequest(
                f"memory={value!r} is {format_size(amount)}, and a kernel needs {format_size(MIN_MEMORY)} or more. "
                "Give a unit, as in 4Gi."
            )
        if amount > MAX_AMOUNT:
            raise InvalidRequest(f"{name}={value!r} is more than Ray can count. Ask for what a node has.")
        if 0 < amount < 0.0001:
            raise InvalidRequest(f"{name}={value!r} is finer than Ray can count. Ask for 0.0001 or more.")
        if name == "GPU" and amount > 1 and amount % 1:
            raise InvalidRequest(f"GPU={value!r} is not possible. Ask for a fraction of one GPU, or whole ones.")
        resources[name] = amount
    return resources


def _since(moment: float | None) -> str:
    return format_duration(max(round(time.time() - moment), 0)) if moment else ""


def _node(info: KernelInfo) -> str:
    short = (info.node_id or "")[:8]
    return f"{info.host} ({short})" if info.host and short else info.host or short


def _grant(info: KernelInfo) -> str:
    borrowed = not info.reserved and info.state in (State.idle, State.busy)
    return format_resources(info.resources) + (" (borrowed)" if borrowed else "")


def _use(info: KernelInfo) -> str:
    if info.state not in (State.idle, State.busy, State.parked):
        return ""
    return format_resources({"CPU": round(info.usage.cpu, 2), "memory": info.usage.memory})


def facts_of(info: KernelInfo) -> dict[str, object]:
    """What a user is shown about a kernel, by heading. A heading with nothing to say is left out."""
    facts = {
        "State": info.state,
        "Reason": info.reason,
        "Namespace": info.namespace,
        "Owner": info.owner or "detached",
        "Profile": info.profile,
        "Notebook": getattr(info, "notebook", None),
        "Run": "{} of {} cells".format(*run) if (run := getattr(info, "run", None)) else None,
        "Node": _node(info),
        "Grant": _grant(info),
        "Use": _use(info),
        "Isolation": f"{info.isolation}, by {info.sandbox.method}" if info.sandbox else info.isolation,
        "Gaps": info.sandbox and "; ".join(info.sandbox.gaps.values()),
        "Packages": getattr(info, "packages", None),  # a running client of release 0.1 draws its own infos with this
        "Scratch": info.scratch,
        "Idle": _since(info.idle_since),
        "Age": _since(info.created),
    }
    if link := info.link:
        delay = "" if link.round_trip is None else f", {link.round_trip * 1000:.1f} ms round trip"
        facts["Link"] = (
            f"{link.address}{delay}, {format_size(link.bytes_before)} carried as {format_size(link.bytes_after)}"
        )
    return {name: value for name, value in facts.items() if value}
