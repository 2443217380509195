"""Where the soak happens: three nodes, a small scratch disk, a proxy before the relay, and batch work."""

import contextlib
import itertools
import os
import subprocess
import tempfile
from pathlib import Path

from proxy import Network
from support import RayCluster, Threads, until

import raykernels
from raykernels.client.discovery import clusters

WORKERS = ("a", "b")
CPUS, SPARES = 3, 1
CONFIG = """
scratch_dir = "{scratch}"
park_after = 2
[pool]
spares = {spares}
[preemption]
max_pause = "0.5s"
"""
RAY_SETTINGS = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "1000",
    # A new worker costs a second of CPU, so Ray is to start none on speculation, and keep those that batch has had.
    "RAY_num_workers_soft_limit": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "60000",
}


class Site:
    """Only the main thread may use `ray` and what calls it."""

    def __init__(self, logs):
        self._logs, self._serial = logs, itertools.count()
        self.disks = {}
        """Each living node's temporary folder."""
        self.names = {}
        """Of every node that there has been, by id."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rk-", dir="/tmp")))
            self.ledger, self.crunch, self.scratch = (self.folder / name for name in ("ledger", "crunch", "scratch"))
            self.ledger.touch()
            self.crunch.mkdir()
            self.scratch.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "scratch", self.scratch], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", self.scratch])
            self._isolate_from_the_user()
            env = {**RAY_SETTINGS, **self._new_disk("head")}
            self.cluster = stack.enter_context(RayCluster(CPUS, env=env))
            self.ray = self.cluster.ray
            with Threads() as threads:
                joining = threads.submit(lambda: [self._start_node(name) for name in WORKERS])
                self.ray(f"sys.path.insert(0, {str(Path(__file__).parent)!r})\nimport driver\nsys.path.pop(0)")
                joining.result()
            self.names.update(self.ray("driver.nodes()"))
            self.cluster.up(CONFIG.format(scratch=self.scratch, spares=SPARES))
            os.environ.update(self.cluster.env)
            raykernels.list_kernels()
            self.endpoint = clusters.find()
            self.network = stack.enter_context(contextlib.closing(Network(self.endpoint.access.relays[0])))
            os.environ["RAYKERNELS_RELAY"] = self.network.address
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _isolate_from_the_user(self):
        for name in [name for name in os.environ if name.startswith(("RAYKERNELS_", "RAY_ADDRESS", "JUPYTERHUB_"))]:
            del os.environ[name]
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex(), RAY_USAGE_STATS_ENABLED="0")
        os.environ.update(IPYTHONDIR=str(self.folder / "ipython"), RAYKERNELS_TEST_LOGS=str(self._logs))

    def _new_disk(self, name):
        """What a killed node leaves goes with it, as on a machine that is replaced."""
        self.disks[name] = self.folder / f"{name}{next(self._serial)}"
        self.disks[name].mkdir()
        return {"TMPDIR": str(self.disks[name])}

    def _start_node(self, name):
        self.cluster.add_node(name, CPUS, env=self._new_disk(name))

    def add_node(self, name):
        known = set(self.names)
        self._start_node(name)
        until(lambda: name in [label for node, label in self.ray("driver.nodes()").items() if node not in known])
        self.names.update(self.ray("driver.nodes()"))

    def node_id(self, name):
        return next(node for node, label in reversed(self.names.items()) if label == name)

    def actors(self, prefix):
        """The service's living actors whose names start so, as (name, pid, node id)."""
        return sorted(actor for actor in self.ray("driver.actors()") if actor[0].startswith(prefix))

    def start_batch(self, seed):
        self.ray(f"batch = driver.Batch({seed}, {CPUS}, {str(self.crunch)!r})\nbatch.start()")

    def finish_batch(self, seconds):
        return self.ray(f"batch.finish({seconds})")
