"""Every kernel's record, with the two rules that span records: unique names, and quotas."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..config import Profile, Quota
from ..errors import InvalidRequest, KernelNotFound, QuotaExceeded
from ..model import KernelInfo, Request, Resources, State, Usage
from ..units import format_amount
from .admission import EPSILON

MAX_DEAD = 500
MAX_STORY = 200


def size_of(request: Request) -> dict[str, Any]:
    """The fields of a request that a resize may change."""
    return {
        name: getattr(request, name) for name in ("resources", "label_selector", "profile", "idle_timeout", "grant")
    }


class Record(Struct, kw_only=True, rename={"incarnation": "life"}):
    """What the controller stores about one kernel, as a JSON file."""

    version: int = 1
    request: Request
    info: KernelInfo
    owner: str | None = None
    """The id of the client that owns the kernel. The kernel ends when that client exits or stays away."""
    incarnation: int = 0
    actor: str | None = None
    """Its actor's name. Unlike `info.actor_name`, this is kept while a dead kernel's last output is being read."""
    group: str | None = None
    behind: list[str] = []
    """Clients for whom a hibernated kernel has unread output."""
    lost: str | None = None
    """What a forced hibernation lost, until the user has been told."""
    since: float = 0
    """When it hibernated or died."""
    story: list[tuple[float, str]] = []
    """What `raykernels explain` shows."""
    snapshot: dict[str, int] = {}
    """The size in bytes of each part of a hibernated kernel's snapshot."""
    notice: str | None = None
    """What its clients are to be told once its new actor serves them. For a hibernated kernel, why it hibernated."""
    lineage: str = ""
    """The lineage of its present checkpoints, which a recovery may use."""
    is_closed: bool = False
    """Whether it has been told to end for good, so that only its named checkpoints are kept."""
    local_copy: tuple[str, str] | None = None
    """The id of the node that has its checkpoints, and the scratch folder there."""
    profile: Profile | None = None
    """Its profile, if that has been removed from the config. The kernel keeps it until it ends."""

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def state(self) -> State:
        return self.info.state

    def update(self, **changes: object) -> None:
        self.info = replace(self.info, **changes)

    def hibernate(self, behind: list[str], lost: str | None, snapshot: dict[str, int], now: float) -> None:
        self.behind = behind
        self.lost = lost
        self.snapshot = snapshot
        self.since = now
        self.actor = self.group = None
        self.update(state=State.hibernated, node_id=None, host=None, pid=None, actor_name=None, usage=Usage())
        self.update(reserved=False, reason=None)

    def wake(self, new: Request, notice: str | None) -> None:
        """Note that the kernel has arrived at a new actor, with the size and the labels of `new`."""
        grant = new.grant or self.request.grant
        self.request = replace(self.request, **{**size_of(new), "grant": grant})
        self.notice = notice
        self.behind = []
        self.lost = None
        self.snapshot = {}

    def die(self, reason: str, now: float) -> None:
        self.update(state=State.dead, reason=reason, reserved=False, actor_name=None, idle_since=None)
        self.since = now
        self.tell(now, f"Ended: {reason}.")

    def tell(self, now: float, text: str) -> None:
        self.story.append((now, text))
        del self.story[1 : -MAX_STORY + 1]


class Registry:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.living: dict[tuple[str, str], Record] = {}
        self._dead: dict[str, Record] = {}
        self._charged: dict[str, Resources] = {}
        self._used: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._count: Counter[str] = Counter()

    def add(self, record: Record, quota: Quota) -> None:
        """Add a new or revived kernel, or one read back from disk. Nothing changes if this raises."""
        key = (record.info.namespace, record.info.name)
        if record.state != State.dead:
            if key in self.living:
                raise InvalidRequest(
                    f"The name {key[1]!r} is in use in the namespace {key[0]!r}. Choose another, use that kernel "
                    f"(`raykernels attach {key[1]}`, or raykernels.get({key[1]!r}) in Python), or end it with "
                    f"`raykernels stop {key[1]}`."
                )
            if record.state != State.hibernated:
                self.charge(record, record.request.resources, quota)
            self.living[key] = record
            self._dead.pop(record.id, None)
        else:
            self._dead[record.id] = record
        self.records[record.id] = record

    def charge(self, record: Record, resources: Resources, quota: Quota) -> None:
        """Count `resources` against the namespace, in place of what this kernel was charged before."""
        namespace, before = record.info.namespace, self._charged.get(record.id)
        used = self._used[namespace]
        if before is None and quota.kernels is not None and self._count[namespace] >= quota.kernels:
            raise QuotaExceeded(
                f"The namespace {namespace!r} may run {quota.kernels} kernels, and runs {self._count[namespace]}. "
                "See them with `raykernels ls`, and stop one."
            )
        for name, limit in quota.resources.items():
            had, wanted = (before or {}).get(name, 0), resources.get(name, 0)
            if wanted > had and used[name] - had + wanted > limit + EPSILON:
                raise QuotaExceeded(
                    f"The namespace {namespace!r} may hold {name}={format_amount(name, limit)}; its other kernels "
                    f"hold {format_amount(name, max(0, round(used[name] - had, 4)))}, and the request is for "
                    f"{format_amount(name, wanted)}. Ask for less, or stop a kernel."
                )
        self.refund(record)
        self._charged[record.id] = resources
        self._count[namespace] += 1
        for name, amount in resources.items():
            used[name] += amount

    def refund(self, record: Record) -> None:
        if (resources := self._charged.pop(record.id, None)) is not None:
            self._count[record.info.namespace] -= 1
            for name, amount in resources.items():
                self._used[record.info.namespace][name] -= amount

    def mark_dead(self, record: Record, reason: str, now: float) -> list[Record]:
        """Mark a kernel dead. Return the oldest dead records, which are forgotten to make room for it."""
        self.refund(record)
        del self.living[record.info.namespace, record.info.name]
        record.die(reason, now)
        self._dead[record.id] = record
        fetched = (dead for dead in self._dead.values() if not dead.info.run and dead is not record)
        forgotten = list(itertools.islice(fetched, max(0, len(self._dead) - MAX_DEAD)))
        for dead in forgotten:
            self.forget(dead)
        return forgotten

    def unfetched(self) -> list[Record]:
        """The dead kernels that are kept until the results of their notebooks have been fetched."""
        return [record for record in self._dead.values() if record.info.run]

    def forget(self, record: Record) -> None:
        """Forget a dead kernel."""
        del self._dead[record.id], self.records[record.id]

    def find(self, namespace: str, name: str) -> Record:
        """Find a kernel by its name or its id. A dead one is returned only if no living one matches."""
        if record := self.living.get((namespace, name)):
            return record
        for record in (*filter(None, [self.records.get(name)]), *reversed(self._dead.values())):
            if record.info.namespace == namespace and name in (record.id, record.info.name):
                return record
        names = sorted(known for space, known in self.living if space == namespace)
        there = f"It has: {', '.join(names[:20])}." if names else "It has none; see all with `raykernels ls --all`."
        raise KernelNotFound(f"There is no kernel {name!r} in the namespace {namespace!r}. {there}")
