"""Verdicts, advice and the reports' drawing, from given measurements."""

import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from raykernels.config import Config, Profile
from raykernels.policy import health
from raykernels.units import parse_size
from raykernels.wire.health import NodeHealth, NodeShm, Scratch, ShmReport, Versions

MiB, GiB = 2**20, 2**30

HEALTHY = NodeShm(
    node_id="0123456789",
    host="a",
    placement="memory",
    path="/dev/shm/plasmaAAAAAA",
    filesystem="tmpfs",
    filesystem_free=8 * GiB,
    capacity=4 * GiB,
    used=0,
    touched=0,
    shm_size=8 * GiB,
    shm_free=8 * GiB,
    memory_limit=16 * GiB,
)
ON_DISK = replace(HEALTHY, placement="disk", path="/tmp/ray/plasmaAAAAAA", filesystem="ext4")
TINY_SHM = replace(ON_DISK, shm_size=64 * MiB, shm_free=64 * MiB)
VERSIONS = Versions("3.12.1", "1.0", "2.61.0")


def node(label="a", *, versions=VERSIONS, isolation=None, relay_problem=None, **scratch):
    return NodeHealth(
        label=label,
        versions=versions,
        scratch=Scratch(**{"path": "/s", "filesystem": "ext4", "free": 50 * GiB, **scratch}),
        isolation={"process": None, "sandbox": None, **(isolation or {})},
        relay_problem=relay_problem,
    )


def test_a_healthy_store_needs_no_advice():
    assert health.judge_store(HEALTHY) == ("ok", "")
    assert health.judge_store(replace(HEALTHY, spilled_total=GiB, used=4 * GiB)) == ("ok", "")


@pytest.mark.parametrize(
    ("platform", "fix"),
    [
        ("docker", "--shm-size=6g"),
        ("kubernetes", "emptyDir: {medium: Memory, sizeLimit: 6Gi}"),
        ("jupyterhub", "singleuser.storage"),
        ("ecs", '"sharedMemorySize": 6144'),
        ("fargate", "on EC2"),
        ("host", "mount -o remount,size=6G /dev/shm"),
    ],
)
def test_the_fix_is_the_platforms_own(platform, fix):
    verdict, advice = health.judge_store(replace(TINY_SHM, platform=platform))
    assert verdict == "fail"
    assert "/dev/shm is only 64 MiB" in advice
    assert fix in advice


def test_the_charts_values_can_be_pasted():
    _, advice = health.judge_store(replace(TINY_SHM, platform="jupyterhub"))
    assert yaml.safe_load("\n".join(re.findall(r"`(extra.*?)`", advice))) == {
        "extraVolumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "6Gi"}}],
        "extraVolumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }


@pytest.mark.parametrize(
    ("store", "verdict", "words"),
    [
        (ON_DISK, "fail", "without `--plasma-directory`"),
        (replace(ON_DISK, network=True, filesystem="nfs4"), "fail", "on a network disk (/tmp/ray, nfs4)"),
        (replace(ON_DISK, shm_free=GiB), "fail", "Deleting 3 GiB from /dev/shm"),
        (replace(ON_DISK, shm_size=None, shm_free=None), "fail", "no room in /dev/shm"),
        (replace(HEALTHY, filesystem_free=GiB, shm_free=GiB), "warn", "SIGBUS. Run `mount -o remount,size=13G"),
        (replace(HEALTHY, path="/ram/plasmaAAAAAA", filesystem_free=GiB), "warn", "Enlarge /ram"),
        (replace(HEALTHY, memory_limit=64 * GiB), "warn", "under 30% of the 64 GiB"),
        (replace(HEALTHY, spilled=GiB), "warn", f"--object-store-memory={6400 * MiB}"),
        (replace(HEALTHY, fallback=8 * GiB), "warn", "use nodes with 50 GiB"),
        (replace(HEALTHY, ray_memory=100 * GiB), "warn", "a cgroup holds it to 16 GiB"),
    ],
)
def test_each_fault_has_its_own_advice(store, verdict, words):
    found, advice = health.judge_store(store)
    assert found == verdict
    assert words in advice


def test_what_the_store_already_holds_is_not_counted_as_missing():
    assert health.judge_store(replace(HEALTHY, touched=4 * GiB, filesystem_free=0, shm_free=0))[0] == "ok"


def test_kuberay_offering_the_whole_limit_is_no_fault():
    assert health.judge_store(replace(HEALTHY, ray_memory=16 * GiB))[0] == "ok"


@settings(derandomize=True, deadline=None)
@given(limit=st.integers(512 * MiB, 4096 * GiB), share=st.floats(0.15, 0.9), others=st.integers(0, 64 * MiB))
def test_following_the_advice_cures_the_node(limit, share, others):
    sick = replace(TINY_SHM, platform="docker", memory_limit=limit, capacity=int(limit * share))
    _, advice = health.judge_store(replace(sick, shm_free=64 * MiB - others))
    size = parse_size(re.search(r"--shm-size=(\w+)", advice)[1])
    cured = replace(sick, placement="memory", shm_size=size, shm_free=size - others, filesystem_free=size - others)
    assert health.judge_store(cured) == ("ok", "")
    assert size <= 1.1 * max(share, 0.3) * limit + others + GiB


@settings(derandomize=True, deadline=None)
@given(capacity=st.integers(75 * MiB, GiB), fill=st.floats(0, 1), free=st.integers(0, 100 * MiB), counted=st.booleans())
def test_the_speed_probe_never_makes_a_store_spill_or_fills_its_filesystem(capacity, fill, free, counted):
    used = int(capacity * fill)
    store = replace(HEALTHY, capacity=capacity, used=used if counted else None, touched=used, filesystem_free=free)
    total = health.probe_size(store) * health.PROBE_ROUNDS
    assert total == 0 or (used + total < 0.8 * capacity and total < free)
    assert total or fill > 0.7 or free < 6 * MiB


@pytest.mark.parametrize(
    ("filesystem", "source", "network"),
    [
        ("nfs4", "files:/home", True),
        ("fuse.gcsfuse", "bucket", True),
        ("ext4", "/dev/rbd0", True),
        ("ext4", "/dev/nvme0n1", False),
        ("fuse.fuse-overlayfs", "fuse-overlayfs", False),
    ],
)
def test_network_disks(filesystem, source, network):
    assert health.on_network(filesystem, source) == network


@pytest.mark.parametrize(
    ("other", "client", "verdict", "words"),
    [
        (VERSIONS, Versions("3.12.9", "1.0"), "ok", "Python 3.12.1, Ray 2.61.0, raykernels 1.0 on every node"),
        (replace(VERSIONS, python="3.12.2"), None, "warn", "Python 3.12.2, Ray 2.61.0, raykernels 1.0 on b"),
        (replace(VERSIONS, python="3.11.2"), None, "fail", "3.11.2"),
        (replace(VERSIONS, ray="2.62.0"), None, "fail", "2.62.0"),
        (replace(VERSIONS, raykernels="0.9"), None, "fail", "raykernels 0.9 on b"),
        (VERSIONS, Versions("3.12.1", "1.1"), "warn", "raykernels up"),
        (VERSIONS, Versions("3.10.1", "1.0"), "warn", "use Python 3.12 here"),
    ],
)
def test_versions(other, client, verdict, words):
    found, detail = health.judge_versions([node(), node("b", versions=other)], client)
    assert found == verdict
    assert words in detail


def test_a_node_cut_off_from_the_relay_fails():
    verdict, detail = health.judge_relay([node(), node("b", relay_problem="timed out")], "head:10070")
    assert verdict == "fail"
    assert "from b (timed out)" in detail
    assert "port 10070" in detail


@pytest.mark.parametrize(
    ("scratch", "autoscaling", "verdict", "words"),
    [
        ({}, False, "ok", "50 GiB free"),
        ({}, True, "warn", "Scratch is per node"),
        ({"filesystem": "nfs4"}, True, "ok", "50 GiB free"),
        ({"free": 100 * MiB}, False, "warn", "100 MiB free on a"),
        ({"in_memory": True}, False, "warn", "use up RAM"),
        ({"problem": "Permission denied"}, False, "fail", "/s cannot be written (Permission denied) on a"),
    ],
)
def test_scratch(scratch, autoscaling, verdict, words):
    found, detail = health.judge_scratch([node(**scratch), node("b", filesystem="nfs4")], autoscaling)
    assert found == verdict
    assert words in detail


def test_missing_isolation_is_a_fault_only_if_it_is_the_default():
    bare = node("b", isolation={"sandbox": "no bubblewrap"})
    assert health.judge_isolation([node(), bare], "process") == (
        "ok",
        "process: every node. sandbox: 1 of 2 nodes (not b: no bubblewrap).",
    )
    assert health.judge_isolation([node(), bare], "sandbox")[0] == "warn"
    assert health.judge_isolation([bare], "sandbox")[0] == "fail"


def test_a_report_gives_shared_advice_once_and_keeps_text_as_text():
    sick = replace(TINY_SHM, verdict="fail", advice="Do <b>this</b>.", host="<script>\x1b[2J")
    report = ShmReport(False, [HEALTHY, *[sick] * 30, NodeShm(host="silent", verdict="fail", advice="No answer.")])
    text, html = str(report), report._repr_html_()
    assert text.count("Do <b>this</b>.") == 1
    assert "and 29 more" in text
    assert "No answer." in text
    assert "\x1b" not in text
    assert "Do &lt;b&gt;this" in html
    assert "<script>" not in html


def test_the_operator_hears_who_would_get_no_kernel():
    levels = {"process": None, "sandbox": "no bubblewrap", "node": None}
    node = NodeHealth(label="a", versions=VERSIONS, scratch=Scratch(path="/s"), isolation=levels)
    verdict, text = health.judge_isolation([node], "process", Config())
    assert verdict == "warn"
    assert "On a no kernel starts for a user with a credential" in text


def test_the_operator_hears_that_single_use_nodes_will_fail_before_one_has_joined():
    levels = {"process": None, "sandbox": "Landlock is off", "node": "Landlock is off"}
    node = NodeHealth(label="a", versions=VERSIONS, scratch=Scratch(path="/s"), isolation=levels)
    _, text = health.judge_isolation([node], "process", Config(profiles={"private": Profile(isolation="node")}))
    assert "On a single-use node like a no kernel starts for the profile private" in text
