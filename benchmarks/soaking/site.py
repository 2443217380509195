"""Where the soak happens: three nodes, small disks, a proxy before the relay, and batch work."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from installs import Install, unpack_release
from proxy import Network
from support import RayCluster, Threads, until
from wheels import wheel

import raykernels
from raykernels.client.discovery import clusters

WORKERS = ("a", "b")
CPUS, SPARES = 3, 1
CONFIG = """
scratch_dir = "{scratch}"
state_dir = "{store}/state"
park_after = 2
sandbox.network = "none"
preemption.max_pause = "0.5s"
pool.spares = {spares}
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

    def __init__(self, logs, *, from_release):
        """With `from_release` it begins on release 0.1, until `upgrade` is called."""
        self._logs, self._serial = logs, itertools.count()
        self.is_old, self._python = from_release, sys.executable
        self._batch, self._batch_counts = None, Counter()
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
            self.store, self.wheels = self.folder / "store", wheel(self.folder / "wheels", "soaked").parent
            for disk in (self.scratch, self.store):
                disk.mkdir()
                subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", disk.name, disk], check=True)
                stack.callback(subprocess.run, ["umount", "--lazy", disk])
            self._isolate_from_the_user()
            if self.is_old:
                (self.folder / "release").mkdir()
                self.install = Install(self.folder / "install", unpack_release(self.folder / "release"))
                self._python = self.install.python
            env = {**RAY_SETTINGS, **self._new_disk("head")}
            self.cluster = stack.enter_context(RayCluster(CPUS, env=env, python=self._python))
            self.ray = self.cluster.ray
            self._join_workers()
            self._config = CONFIG.format(scratch=self.scratch, store=self.store, spares=SPARES)
            if self.is_old:
                (file := self.folder / "config.toml").write_text(self._config)
                self.install.cli_json("up", "--config", file, env=self.cluster.env)
            else:
                self.up()
            os.environ.update(self.cluster.env)
            raykernels.list_kernels()
            self.endpoint = clusters.find()
            self.network = stack.enter_context(contextlib.closing(Network(self.endpoint.access.relays[0])))
            os.environ["RAYKERNELS_RELAY"] = self.network.address
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _join_workers(self):
        with Threads() as threads:
            joining = threads.submit(lambda: [self._start_node(name) for name in WORKERS])
            self.ray(f"sys.path.insert(0, {str(Path(__file__).parent)!r})\nimport driver\nsys.path.pop(0)")
            joining.result()
        self.names.update(self.ray("driver.nodes()"))

    def up(self):
        self.cluster.up(f"{self._config}pool.burst = 0")

    def upgrade(self):
        self.install.upgrade()
        self.up()
        self.is_old = False

    def replace_head(self):
        """The head loses power, and the other nodes go with it. Only the store is left."""
        self._batch_counts = Counter({**self.finish_batch(0), "stuck": 0})
        for node in self.cluster.nodes.values():
            node.kill()
        self.cluster.start_head(env=self._new_disk("head"))
        self._join_workers()
        self.up()
        self.start_batch(self._batch)

    def _isolate_from_the_user(self):
        for name in [name for name in os.environ if name.startswith(("RAYKERNELS_", "RAY_ADDRESS", "JUPYTERHUB_"))]:
            del os.environ[name]
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex(), RAY_USAGE_STATS_ENABLED="0")
        os.environ.update(IPYTHONDIR=str(self.folder / "ipython"), RAYKERNELS_TEST_LOGS=str(self._logs))
        os.environ["RAYKERNELS_SYNC_ALWAYS"] = "1"

    def _new_disk(self, name):
        """What a killed node leaves goes with it, as on a machine that is replaced."""
        self.disks[name] = self.folder / f"{name}{next(self._serial)}"
        self.disks[name].mkdir()
        return {"TMPDIR": str(self.disks[name])}

    def _start_node(self, name):
        self.cluster.add_node(name, CPUS, env=self._new_disk(name), python=self._python)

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
        self._batch = seed
        self.ray(f"batch = driver.Batch({seed}, {CPUS}, {str(self.crunch)!r})\nbatch.start()")

    def finish_batch(self, seconds):
        counts = self.ray(f"batch.finish({seconds})")
        return {name: count + self._batch_counts[name] for name, count in counts.items()}
