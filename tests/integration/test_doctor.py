"""The probe and the doctor on real nodes: a healthy one that then overflows, a 64 MB /dev/shm, and a store on disk."""

import json
import re

import psutil
import pytest
from configuring import configure
from support import cli, until, value
from ward import CPUS, ward  # noqa: F401

import raykernels
from raykernels.bench import shm as shm_bench
from raykernels.bench.harness import Bench
from raykernels.node.linux import cgroups
from raykernels.units import parse_size

# ruff: noqa: F811

MiB = 2**20
STORE = 200 * MiB
HOARDER = f"""
import os, pickle

@ray.remote(num_cpus={CPUS}, label_selector=dict(name="head"))
class Hoarder:
    def hold(self, count):
        self.objects = self.references = None
        self.references = [ray.put(pickle.PickleBuffer(bytes(50 * 2**20))) for _ in range(count)]
        self.objects = ray.get(self.references)
        return os.getpid()

hoarder = Hoarder.remote()
None
"""


def probe(ward, timeout=120):
    names = ward.ray("{node['NodeID']: node['Labels']['name'] for node in ray.nodes()}")
    return {names[node.node_id]: node for node in raykernels.probe_shm(ward.address, timeout=timeout).nodes}


@pytest.fixture(scope="module")
def nodes(ward):
    """As they are before any test has filled a store."""
    return probe(ward)


@pytest.fixture
def hold(ward, nodes):
    """Keeps that many objects of 50 MiB on the head, in an actor that also has all of its CPUs. Gives its pid."""
    ward.ray(HOARDER)
    yield lambda count: ward.ray(f"ray.get(hoarder.hold.remote({count}))")
    ward.ray("ray.kill(hoarder)")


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


def test_the_probe_evicts_nothing_sees_an_overflow_and_is_not_held_up_by_a_paused_worker(ward, hold):
    worker = psutil.Process(hold(3))  # just below the mark at which Ray spills
    node = probe(ward)["head"]
    assert (node.verdict, node.probe_size) == ("ok", MiB)
    assert 150 * MiB <= node.used < 151 * MiB
    assert probe(ward)["head"].spilled_total == 0

    hold(4)
    node = probe(ward)["head"]
    assert (node.verdict, node.placement, node.put_speed) == ("warn", "memory", None)
    assert node.fallback >= 50 * MiB
    assert node.spilled_total >= 50 * MiB
    assert node.spilled >= 50 * MiB
    assert node.used <= STORE
    assert "--object-store-memory=" in node.advice

    hold(0)
    until(lambda: probe(ward)["head"].verdict == "ok")

    worker.suspend()
    try:
        node = probe(ward)["head"]
    finally:
        worker.resume()
    assert (node.placement, node.capacity, node.used) == ("memory", STORE, None)


def test_a_silent_node_is_reported_with_the_others(ward, nodes):
    family = psutil.Process(ward.nodes["disk"].process.pid).children(recursive=True)
    (raylet,) = (process for process in family if process.name() == "raylet")
    raylet.suspend()
    try:
        found = probe(ward, timeout=3)
    finally:
        raylet.resume()
    assert (found["disk"].verdict, found["disk"].placement) == ("fail", None)
    assert "did not answer within 3s" in found["disk"].advice
    assert found.keys() == nodes.keys()


def test_the_command_fails_for_a_store_on_disk_or_unwritable_scratch_and_names_the_dashboard(ward, tmp_path):
    (tmp_path / "file").touch()
    # What Ray's head records when it serves a dashboard, under the names that Ray itself reads.
    ward.ray("ray.experimental.internal_kv._internal_kv_put('webui:url', '127.0.0.1:8265', namespace='dashboard')")
    configure(ward, re.sub(r"(?<=scratch_dir = ').*'", f"{tmp_path}/file/scratch'", ward.config))
    try:
        done = cli("doctor", "--timeout=2m", env=ward.env, check=False)
    finally:
        configure(ward, ward.config)
    assert done.returncode == 1
    for check in ("nodes", "versions", "relay", "isolation"):
        assert re.search(rf"^{check} +ok ", done.stdout, re.MULTILINE), done.stdout + done.stderr
    for check in ("scratch", "shared memory"):
        assert re.search(rf"^{check} +fail ", done.stdout, re.MULTILINE)
    said = " ".join(done.stdout.split())
    assert "without `--plasma-directory`" in said and "http://127.0.0.1:8265" in said
    assert "file/scratch cannot be written (Not a directory)" in said


def test_the_command_passes_a_healthy_cluster(cluster):
    report = json.loads(cli("doctor", "--json", "--timeout=2m", env=cluster.env).stdout)
    assert report["ok"]
    assert {node["placement"] for node in report["shm"]["nodes"]} == {"memory"}
    assert all(node["isolation"]["process"] is None and node["scratch"]["free"] for node in report["nodes"])
    assert report["dashboard"] is None


def test_a_kernel_on_a_slow_node_warns_once_and_can_run_the_probe(ward, starter, capfd):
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
