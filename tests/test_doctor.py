"""The probe and the doctor on real nodes: a healthy head, a 64 MB /dev/shm, a store on disk, and one that overflows."""

import json
import re
import subprocess
import tempfile

import psutil
import pytest
from support import RayCluster, cli, until, value

import raykernels
from raykernels.bench import shm as shm_bench
from raykernels.bench.harness import Bench
from raykernels.client.doctor import diagnose
from raykernels.node import cgroups, mounts
from raykernels.units import parse_size

MiB = 2**20
STORE = 200 * MiB
CONFIG = "[pool]\nspares = 0\n"
MOUNT = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
SMALL_SHM = [
    "unshare",
    "--mount",
    *(["--map-root-user"] if psutil.Process().uids().real else []),
    "sh",
    "-c",
    MOUNT,
    "sh",
]
HOARDER = """
import os, pickle

@ray.remote(num_cpus=1, label_selector={"name": "full"})
class Hoarder:
    def hold(self, count):
        self.objects = self.references = None
        self.references = [ray.put(pickle.PickleBuffer(bytes(50 * 2**20))) for _ in range(count)]
        self.objects = ray.get(self.references)
        return os.getpid()

hoarder = Hoarder.remote()
None
"""


@pytest.fixture(scope="module")
def ward():
    with tempfile.TemporaryDirectory(prefix="a store ", dir="/var/tmp") as disk, RayCluster(cpus=1) as cluster:
        cluster.add_node("disk", 1, arguments=[f"--plasma-directory={disk}"])
        cluster.add_node("full", 1)
        # Ray falls back to its temporary folder, so that has to be a disk.
        on_disk = mounts.holding(cluster.folder).filesystem != "tmpfs"
        if on_disk and subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode == 0:
            cluster.add_node("small", 1, prefix=SMALL_SHM, env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
        cluster.up(CONFIG)
        cluster.names = cluster.ray("{node['NodeID']: node['Labels']['name'] for node in ray.nodes()}")
        cluster.ray(HOARDER)
        yield cluster


def probe(ward, timeout=120):
    return {ward.names[node.node_id]: node for node in raykernels.probe_shm(ward.address, timeout=timeout).nodes}


def hold(ward, count):
    """The hoarder also has its node's only CPU."""
    return ward.ray(f"ray.get(hoarder.hold.remote({count}))")


@pytest.fixture(scope="module")
def nodes(ward):
    hold(ward, 0)
    return probe(ward)


def test_a_healthy_node(nodes):
    head = nodes["head"]
    assert (head.verdict, head.advice, head.placement, head.filesystem) == ("ok", "", "memory", "tmpfs")
    assert head.path.startswith("/dev/shm/plasma")
    assert (head.capacity, head.fallback, head.spilled) == (STORE, 0, 0)
    assert head.shm_size == psutil.disk_usage("/dev/shm").total
    assert head.memory_limit == cgroups.limit()
    assert min(head.put_speed, head.get_speed, head.copy_speed) > 0


def test_a_64_mb_shm_gets_the_size_the_consequence_and_the_fix(nodes):
    if "small" not in nodes:
        pytest.skip("needs mount namespaces, and /tmp on a disk")
    small = nodes["small"]
    assert (small.verdict, small.placement, small.shm_size) == ("fail", "disk", 64 * MiB)
    assert "/dev/shm is only 64 MiB" in small.advice
    assert "are slow" in small.advice
    assert parse_size(re.search(r"medium: Memory, sizeLimit: (\w+)", small.advice)[1]) > 0.3 * small.memory_limit


def test_a_store_that_was_put_on_disk(nodes):
    disk = nodes["disk"]
    assert (disk.verdict, disk.placement, disk.network) == ("fail", "disk", False)
    assert disk.path.startswith("/var/tmp/a store ")
    assert "without `--plasma-directory`" in disk.advice


def test_the_probe_evicts_nothing_and_sees_an_overflow(ward):
    hold(ward, 3)  # just below the mark at which Ray spills
    node = probe(ward)["full"]
    assert (node.verdict, node.probe_size) == ("ok", MiB)
    assert 150 * MiB <= node.used < 151 * MiB
    assert probe(ward)["full"].spilled_total == 0

    hold(ward, 4)
    node = probe(ward)["full"]
    assert (node.verdict, node.placement, node.put_speed) == ("warn", "memory", None)
    assert node.fallback >= 50 * MiB
    assert node.spilled_total >= 50 * MiB
    assert node.spilled >= 50 * MiB
    assert node.used <= STORE
    assert "--object-store-memory=" in node.advice

    hold(ward, 0)
    until(lambda: probe(ward)["full"].verdict == "ok")


def test_a_paused_worker_does_not_hold_up_the_probe(ward):
    worker = psutil.Process(hold(ward, 0))
    worker.suspend()
    try:
        node = probe(ward)["full"]
    finally:
        worker.resume()
    assert (node.placement, node.capacity, node.used) == ("memory", STORE, None)


def test_a_silent_node_is_reported_with_the_others(ward, nodes):
    family = psutil.Process(ward.nodes["disk"].process.pid).children(recursive=True)
    (raylet,) = (process for process in family if process.name() == "raylet")
    raylet.suspend()
    try:
        found = probe(ward, timeout=5)
    finally:
        raylet.resume()
    assert (found["disk"].verdict, found["disk"].placement) == ("fail", None)
    assert "did not answer within 5s" in found["disk"].advice
    assert found.keys() == nodes.keys()


def test_the_command_fails_when_a_check_does(ward):
    done = cli("doctor", "--timeout=2m", env=ward.env, check=False)
    assert done.returncode == 1
    for check in ("nodes", "versions", "relay", "isolation"):
        assert re.search(rf"^{check} +ok ", done.stdout, re.MULTILINE), done.stdout + done.stderr
    assert re.search(r"^shared memory +fail ", done.stdout, re.MULTILINE)
    assert "without `--plasma-directory`" in done.stdout


def test_the_command_passes_a_healthy_cluster(cluster):
    report = json.loads(cli("doctor", "--json", "--timeout=2m", env=cluster.env).stdout)
    assert report["ok"]
    assert {node["placement"] for node in report["shm"]["nodes"]} == {"memory"}
    assert all(node["isolation"]["process"] is None and node["scratch"]["free"] for node in report["nodes"])
    assert report["dashboard"] is None


def test_scratch_that_cannot_be_written_and_the_dashboards_address(ward, tmp_path):
    (tmp_path / "file").touch()
    ward.up(f'scratch_dir = "{tmp_path}/file/scratch"\n{CONFIG}')
    # What Ray's head records when it serves a dashboard, under the names that Ray itself reads.
    ward.ray("ray.experimental.internal_kv._internal_kv_put('webui:url', '127.0.0.1:8265', namespace='dashboard')")
    try:
        diagnosis = diagnose(ward.address, timeout=120)
    finally:
        ward.up(CONFIG)
    checks = {check.name: check for check in diagnosis.checks}
    assert checks["scratch"].verdict == "fail"
    assert "file/scratch cannot be written (Not a directory)" in checks["scratch"].detail
    assert "http://127.0.0.1:8265" in str(diagnosis)


def test_a_kernel_on_a_slow_node_warns_once_and_can_run_the_probe(ward, starter, capfd):
    starter(cluster=ward.address, label_selector={"name": "head"}).execute("1")
    assert "object store" not in capfd.readouterr().err

    kernel = starter(cluster=ward.address, label_selector={"name": "disk"})
    kernel.execute("1")
    kernel.restart()
    assert value(kernel, "import raykernels\nlen(raykernels.probe_shm(timeout=120).nodes)") == len(ward.nodes)
    assert capfd.readouterr().err.count("object store is on disk") == 1


@pytest.mark.parametrize("timeout", [0, "1h", "soon"])
def test_a_bad_timeout_is_refused_before_any_cluster_is_sought(timeout):
    with pytest.raises(raykernels.InvalidRequest, match="timeout must be"):
        raykernels.probe_shm(timeout=timeout)


def test_the_benchmark_compares_memory_with_disk():
    put, get = shm_bench.measure(Bench(runs=1))
    assert put.ours.label == "in memory (tmpfs)"
    assert "tmpfs" not in put.baseline.label
    assert min(put.ratio, get.ratio) > 0
