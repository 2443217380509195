"""The controller's Ray metrics. Prometheus shows each with the prefix `ray_`."""

from __future__ import annotations

from collections import defaultdict

from ray.util.metrics import Counter, Gauge, Histogram

from ...model import KernelInfo, State
from ...policy.capacity import Capacity, shortfall
from ...policy.registry import Record

MOST_VALUES = {"namespace": 100, "profile": 20}
"""How many values a label may have in one controller's life. Later ones are counted together, as `OTHER`."""
OTHER, NONE = "(other)", "(none)"
_WHOSE = ("namespace", "profile")
_STATES = ("pending", "starting", "running", "parked", "hibernated")
_RESOURCES = ("CPU", "GPU", "memory")


class _Levels:
    """A gauge whose series are all set at once. One that is no longer given falls to zero."""

    def __init__(self, name: str, description: str, label: str, values: tuple[str, ...]) -> None:
        self._labels = (*_WHOSE, label)
        self._gauge = Gauge(name, description, self._labels)
        self._always = dict.fromkeys(((NONE, NONE, value) for value in values), 0.0)
        self._last: dict[tuple[str, str, str], float] = {}

    def set(self, levels: dict[tuple[str, str, str], float]) -> None:
        for values, level in {**self._always, **dict.fromkeys(self._last, 0.0), **levels}.items():
            self._gauge.set(level, dict(zip(self._labels, values, strict=True)))
        self._last = levels


class Metrics:
    def __init__(self) -> None:
        self._starts = Counter("raykernels_starts_total", "Kernels started.", _WHOSE)
        self._deaths = Counter("raykernels_deaths_total", "Kernels ended, for any reason.", (*_WHOSE, "cause"))
        self._waits = Histogram(
            "raykernels_wait_seconds", "How long requests waited for resources.", [0.01, 0.1, 1, 10, 60, 600], _WHOSE
        )
        self._kernels = _Levels("raykernels_kernels", "Living kernels.", "state", _STATES)
        self._held = _Levels("raykernels_reserved_resources", "What kernels hold.", "resource", _RESOURCES)
        self._parked = _Levels(
            "raykernels_parked_resources", "What parked kernels have given back.", "resource", ("CPU", "GPU")
        )
        self._free = Gauge("raykernels_state_dir_free_bytes", "The free space on the disk of state_dir.")
        self._failing = Gauge("raykernels_state_dir_failing", "1 while the service cannot write to state_dir.")
        self._seen: dict[str, set[str]] = {label: set() for label in MOST_VALUES}

    def _bounded(self, label: str, value: str) -> str:
        if len(seen := self._seen[label]) < MOST_VALUES[label]:
            seen.add(value)
        return value if value in seen else OTHER

    def _whose(self, info: KernelInfo) -> dict[str, str]:
        profile = self._bounded("profile", info.profile) if info.profile else NONE
        return {"namespace": self._bounded("namespace", info.namespace), "profile": profile}

    def note_start(self, info: KernelInfo) -> None:
        self._starts.inc(tags=self._whose(info))

    def note_wait(self, info: KernelInfo, seconds: float) -> None:
        self._waits.observe(seconds, self._whose(info))

    def note_end(self, info: KernelInfo, cause: str) -> None:
        self._deaths.inc(tags={**self._whose(info), "cause": cause})

    def note_state_dir(self, free: int, *, is_failing: bool) -> None:
        self._free.set(free)
        self._failing.set(int(is_failing))

    def survey(self, records: list[Record], capacity: Capacity) -> None:
        states, held, parked = (defaultdict[tuple[str, str, str], float](float) for _ in range(3))
        for record in records:
            namespace, profile = self._whose(record.info).values()
            # The controller does not hear of each cell, so it cannot tell busy from idle.
            state = "running" if record.state in (State.idle, State.busy) else record.state.value
            states[namespace, profile, state] += 1
            node = capacity.nodes.get(record.info.node_id or "")
            holding = node.held.get(record.id, {}) if node else {}
            for resource in holding.keys() & _RESOURCES:
                held[namespace, profile, resource] += holding[resource]
            given_back = shortfall(record.request.resources, holding) if record.state == State.parked else {}
            for resource in given_back.keys() & _RESOURCES:
                parked[namespace, profile, resource] += given_back[resource]
        self._kernels.set(states)
        self._held.set(held)
        self._parked.set(parked)
