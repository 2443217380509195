"""The controller's Ray metrics. Prometheus shows each with the prefix `ray_`."""

from __future__ import annotations

from collections import Counter as Tally

from ray.util.metrics import Counter, Gauge, Histogram

from ...model import State
from ...policy.capacity import Capacity, shortfall
from ...policy.registry import Record


class Metrics:
    def __init__(self) -> None:
        self.starts = Counter("raykernels_starts_total", "Kernels started.")
        self.deaths = Counter("raykernels_deaths_total", "Kernels ended, for any reason.")
        self.waits = Histogram(
            "raykernels_wait_seconds", "How long requests waited for resources.", [0.01, 0.1, 1, 10, 60, 600]
        )
        self._kernels = Gauge("raykernels_kernels", "Living kernels.", ("state",))
        self._parked = Gauge("raykernels_parked_resources", "What parked kernels have given back.", ("resource",))

    def survey(self, records: list[Record], capacity: Capacity) -> None:
        # The controller does not hear of each cell, so it cannot tell busy from idle.
        states = Tally("running" if r.state in (State.idle, State.busy) else r.state.value for r in records)
        for state in ("pending", "starting", "running", "parked", "hibernated"):
            self._kernels.set(states[state], {"state": state})
        parked = [
            shortfall(record.request.resources, node.held.get(record.id, {}))
            for record in records
            if record.state == State.parked and (node := capacity.nodes.get(record.info.node_id or ""))
        ]
        for resource in ("CPU", "GPU"):
            self._parked.set(sum(given.get(resource, 0) for given in parked), {"resource": resource})
