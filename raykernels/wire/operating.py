"""What an operator may ask of the service. A user who has a credential may ask only for `ReadUsage`."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from ..config import Config
from ..model import KernelInfo, Resources
from .calls import Op

# The config.


class ShowConfig(Op[Config], frozen=True):
    wire_name = "ShowConfig"


class PreviewConfig(Op[list[str]], frozen=True):
    """Returns a sentence for each kernel and each namespace that this config would affect, and changes nothing."""

    wire_name = "PreviewConfig"
    config: Config


class IsEmpty(Op[bool], frozen=True):
    """Whether the service has no kernel, no checkpoint and no credential."""

    wire_name = "IsEmpty"


# Moving kernels out of the way.


class Departure(Struct, frozen=True):
    """What has become of one kernel that an operator's command is saving."""

    id: str
    namespace: str
    name: str
    outcome: Literal["waiting", "moved", "hibernated", "ended", "failed"] = "waiting"
    detail: str = ""
    """What it waits for, where it has moved to, or why it has ended or could not be saved."""
    skipped: dict[str, str] = {}
    doubts: dict[str, str] = {}


class DrainStatus(Struct, frozen=True):
    node_id: str
    host: str
    seconds_left: float | None
    """The time until the remaining kernels are interrupted and saved. None means that there is no deadline."""
    kernels: list[Departure] = []


class DrainNode(Op[DrainStatus], frozen=True):
    """Begins to drain a node, or gives its drain a new deadline. `node` is its id or the start of that, or its host."""

    wire_name = "DrainNode"
    node: str
    deadline: float


class DrainProgress(Op[DrainStatus], frozen=True):
    wire_name = "DrainProgress"
    node_id: str


class HibernateAll(Op[list[Departure]], frozen=True):
    """Hibernates every kernel, since the service is about to stop. If all do, none starts or wakes for a minute."""

    wire_name = "HibernateAll"
    by: str
    if_idle: bool = False
    """Give way to a user who comes back, and lose variables only if the config's `hibernation.force` allows that."""
    interrupt: bool = False
    """Interrupt running cells. Otherwise a busy kernel is refused."""


# Removing a user.


class StartedWith(Op[list[KernelInfo]], frozen=True):
    """Lists the living kernels that were started with one of these credentials."""

    wire_name = "StartedWith"
    credentials: list[str]


class Deleted(Struct, frozen=True):
    kernels: int
    checkpoints: int
    nodes: int
    problems: list[str] = []
    """What could not be deleted, and why."""


class DeleteNamespace(Op[Deleted], frozen=True):
    """Ends a namespace's kernels, and deletes their records, outputs and checkpoints, and its scratch on each node."""

    wire_name = "DeleteNamespace"
    namespace: str


class DeleteScratch(Op[None], frozen=True):
    """The controller asks this of a node's template actor."""

    wire_name = "DeleteScratch"
    namespace: str
    scratch_dir: str | None


# Usage.

UsageKey = Literal["namespace", "profile", "day"]


class UsageRow(Struct, kw_only=True):
    """The sums for one group of kernels. A key that they were not grouped by is None. Memory is in GiB."""

    namespace: str | None = None
    profile: str | None = None
    day: str | None = None
    kernel_hours: float = 0
    cpu_hours_reserved: float = 0
    cpu_hours_used: float = 0
    cpu_hours_saved: float = 0
    gpu_hours_reserved: float = 0
    gpu_hours_used: float = 0
    """The part of the reserved hours in which a cell ran."""
    gpu_hours_saved: float = 0
    memory_hours_reserved: float = 0
    memory_hours_used: float = 0
    starts: int = 0
    waits: int = 0
    wait_seconds: float = 0
    deaths: int = 0
    other_hours_reserved: dict[str, float] = {}


class QuotaUse(Struct, frozen=True):
    """What a namespace has now, and the most that it may have. Both also count `kernels` and `checkpoints`."""

    namespace: str
    used: Resources
    limits: Resources


class UsageReport(Struct, frozen=True):
    since: float
    """When the sums begin. They cover whole hours, and further back than a month whole days, in UTC."""
    rows: list[UsageRow]
    quota: QuotaUse | None = None
    """It is given if the report is about one namespace."""
    has_more: bool = False


class ReadUsage(Op[UsageReport], frozen=True):
    wire_name = "ReadUsage"
    since: float
    by: tuple[UsageKey, ...] = ("namespace",)
    namespace: str | None = None
    offset: int = 0
    """How many rows to pass over. One answer holds only so many."""


# The audit log.


class AuditEvent(Struct, frozen=True, omit_defaults=True):
    """One line of the audit log."""

    version: int
    time: str
    event: str
    who: str
    """`administrator`, `user NAMESPACE`, `gateway`, `service`, or `unknown` for a key that was not let in."""
    credential: str = ""
    login: str = ""
    """`user@host`, as the client stated it."""
    address: str = ""
    namespace: str = ""
    """The namespace that was acted on."""
    details: dict[str, str] = {}


class AuditPage(Struct, frozen=True):
    events: list[AuditEvent]
    cursor: tuple[str, int] | None = None
    """Where the next page begins, if there is one."""


class ReadAudit(Op[AuditPage], frozen=True):
    wire_name = "ReadAudit"
    since: float
    namespace: str | None = None
    event: str = ""
    """Only the events whose name begins with this."""
    cursor: tuple[str, int] | None = None
