"""Asking how healthy a cluster is, and the reports that come back."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..model import SandboxInfo
from ..tables import table_html, table_text
from ..units import format_size
from .calls import Op

Verdict = Literal["ok", "warn", "fail"]
Platform = Literal["docker", "kubernetes", "jupyterhub", "ecs", "fargate", "host"]

TIMEOUT = 20.0
MAX_TIMEOUT = 300.0
Timeout = Annotated[float, Meta(gt=0, le=MAX_TIMEOUT)]


class NodeShm(Struct, frozen=True, kw_only=True):
    """One node's object store. Sizes are bytes, speeds bytes a second, and None is what could not be measured."""

    node_id: str = ""
    host: str = ""
    verdict: Verdict = "ok"
    advice: str = ""
    """What is wrong, what that costs and the fix, a line for each fault."""
    placement: Literal["memory", "disk"] | None = None
    path: str | None = None
    """The file that Ray's processes have mapped."""
    filesystem: str | None = None
    network: bool = False
    filesystem_free: int | None = None
    capacity: int | None = None
    used: int | None = None
    touched: int | None = None
    """How much of the file has ever been written. Only that takes room on its filesystem."""
    fallback: int = 0
    """The bytes of objects in use that did not fit, and are mapped from disk."""
    spilled: int = 0
    """The bytes of objects that were moved out to disk, and are there now."""
    spilled_total: int | None = None
    shm_size: int | None = None
    shm_free: int | None = None
    memory_limit: int | None = None
    ray_memory: int | None = None
    """The `memory` that Ray offers here, if a cgroup limits the node."""
    platform: Platform = "host"
    probe_size: int = 0
    put_speed: float | None = None
    get_speed: float | None = None
    copy_speed: float | None = None

    @property
    def label(self) -> str:
        return f"{self.host} ({self.node_id[:8]})"

    def _row(self) -> list[str]:
        if self.placement is None:
            return [self.label, self.verdict, "unknown", *["-"] * 5]
        place = "network disk" if self.network else self.placement
        speeds = (self.put_speed, self.get_speed, self.copy_speed)
        return [
            self.label,
            self.verdict,
            f"{place}: {(self.path or '').rpartition('/')[0]} ({self.filesystem})",
            f"{_size(self.used)} of {_size(self.capacity)}",
            _size(self.fallback + self.spilled),
            f"{_size(self.shm_free)} of {_size(self.shm_size)}",
            _size(self.memory_limit),
            " / ".join(f"{(speed or 0) / 2**30:.2f}" for speed in speeds) if self.probe_size else "no room",
        ]


class _Drawn(Struct, frozen=True):
    """The base of the reports, which show themselves as tables in a notebook or a terminal."""

    def _tables(self) -> list[tuple[str, list[str], list[list[str]]]]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return "".join(table_html(*table) for table in self._tables())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        return "\n\n".join(table_text(*table) for table in self._tables())


class ShmReport(_Drawn, frozen=True):
    ok: bool
    """Whether no node has the verdict "fail"."""
    nodes: list[NodeShm]

    def _tables(self) -> list[tuple[str, list[str], list[list[str]]]]:
        headers = ["Node", "Verdict", "Store", "Used", "Overflow", "/dev/shm free", "Memory", "Put / get / copy GiB/s"]
        tables = [("Shared memory", headers, [node._row() for node in self.nodes])]
        # Nodes of one kind have the same fault: say it once.
        nodes_by_advice: dict[str, list[str]] = {}
        for node in self.nodes:
            for line in node.advice.splitlines():
                nodes_by_advice.setdefault(line, []).append(node.label)
        if nodes_by_advice:
            rows = [
                [labels[0] + (f" and {len(labels) - 1} more" if labels[1:] else ""), line]
                for line, labels in nodes_by_advice.items()
            ]
            tables.append(("Advice", ["Node", "What to do"], rows))
        return tables


class Scratch(Struct, frozen=True, kw_only=True):
    path: str
    problem: str | None = None
    """Why the scratch folder cannot be written, if it cannot."""
    filesystem: str | None = None
    in_memory: bool = False
    free: int | None = None


class Versions(Struct, frozen=True):
    python: str
    raykernels: str
    ray: str = ""


class NodeHealth(Struct, frozen=True, kw_only=True):
    """What the doctor's probe found on one node."""

    label: str
    versions: Versions
    scratch: Scratch
    isolation: dict[str, str | None]
    """For each isolation level, the reason why the node cannot give it, or None if it can."""
    sandbox: SandboxInfo | None = None
    relay_problem: str | None = None
    warnings: tuple[str, ...] = ()
    """What else would surprise a user of this node, each with its remedy."""


class Check(Struct, frozen=True):
    name: str
    verdict: Verdict
    detail: str


class Diagnosis(_Drawn, frozen=True):
    ok: bool
    """Whether no check has the verdict "fail"."""
    checks: list[Check]
    shm: ShmReport
    nodes: list[NodeHealth]
    dashboard: str | None = None

    def _tables(self) -> list[tuple[str, list[str], list[list[str]]]]:
        rows = [[check.name, check.verdict, check.detail] for check in self.checks]
        return [("Cluster", ["Check", "Verdict", "Detail"], rows), *self.shm._tables()]


class ProbeShm(Op[ShmReport], frozen=True):
    wire_name = "ProbeShm"
    timeout: Timeout = TIMEOUT
    """How long a node has to answer."""


class Diagnose(Op[Diagnosis], frozen=True):
    wire_name = "Diagnose"
    timeout: Timeout = TIMEOUT
    client: Versions | None = None


def _size(size: int | None) -> str:
    return "?" if size is None else format_size(size)
