"""Runs in the soak's Ray driver: the batch job, and what Ray knows."""

import os
import random
import signal
import threading
import time

import ray
from ray.util.placement_group import placement_group_table


def nodes():
    return {node["NodeID"]: node["Labels"]["name"] for node in ray.nodes() if node["Alive"]}


def actors():
    living = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [(actor["Name"], actor["Pid"], actor["Address"]["NodeID"]) for actor in living]


def reservations():
    groups = [group for group in placement_group_table().values() if group["state"] != "REMOVED"]
    total, free = ray.cluster_resources(), ray.available_resources()
    held = {name: total[name] - free.get(name, 0) for name in ("CPU", "memory")}
    return [
        *(f"the {group['state']} placement group {group['name']} of {group['bundles']}" for group in groups),
        *(f"{name}={amount:g} held" for name, amount in held.items() if amount > 0.001),
    ]


class Batch(threading.Thread):
    """Tasks that each hold a whole node: more than fit, then for a while none, so that kernels borrow and reserve."""

    def __init__(self, seed, cpus, crunch):
        def task(seconds):
            """Sleeps, except while a kernel wants a fight for the first core. Returns how often it was paused."""
            pauses, cores, end = [], os.sched_getaffinity(0), time.monotonic() + seconds
            signal.signal(signal.SIGCONT, lambda *_: pauses.append(1))
            os.sched_setaffinity(0, {min(cores)})
            while time.monotonic() < end:
                if ray.get_runtime_context().get_node_id() not in os.listdir(crunch):
                    time.sleep(0.1)
            os.sched_setaffinity(0, cores)
            return len(pauses)

        super().__init__(daemon=True)
        self._task = ray.remote(num_cpus=cpus, max_retries=-1)(task)
        self._chance, self._over = random.Random(seed), threading.Event()
        self._queued, self._counts = [], {"finished": 0, "failed": 0, "pauses": 0}

    def run(self):
        began = time.monotonic()
        while not self._over.wait(0.2) or self._queued:
            while len(self._queued) < 5 and (time.monotonic() - began) % 40 < 25 and not self._over.is_set():
                self._queued.append(self._task.remote(self._chance.uniform(0.5, 3)))
            done, self._queued = ray.wait(self._queued, timeout=0)
            for result in done:
                try:
                    self._counts["pauses"] += ray.get(result)
                    self._counts["finished"] += 1
                except ray.exceptions.RayError:
                    self._counts["failed"] += 1

    def finish(self, seconds):
        self._over.set()
        self.join(seconds)
        return {**self._counts, "stuck": len(self._queued)}
