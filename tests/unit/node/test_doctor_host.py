"""Reading cgroups, mounts and the platform, from trees laid out as Linux lays them out."""

import os
from pathlib import Path

import psutil
import pytest

from raykernels.node.linux import cgroups, mounts, shm

MiB = 2**20
UNLIMITED = 9223372036854771712


def proc(tmp_path, mountinfo, cgroup=""):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/mountinfo").write_text("".join(f"{line}\n" for line in mountinfo))
    (tmp_path / "proc/self/cgroup").write_text(cgroup)
    return tmp_path / "proc"


def group(folder, files, **stat):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / f"memory.{name}").write_text(f"{value}\n")
    (folder / "memory.stat").write_text("".join(f"{key} {value}\n" for key, value in stat.items()))


def test_v2_the_level_with_least_room_counts_and_cache_does_not(tmp_path):
    top = tmp_path / "cg"
    group(top, {})
    group(top / "slurm", {"max": 500 * MiB, "current": 490 * MiB}, inactive_file=30 * MiB, active_file=10 * MiB)
    group(top / "slurm/job", {"max": 300 * MiB, "current": 100 * MiB}, shmem=50 * MiB)
    group(top / "slurm/job/step", {"max": "max", "current": 100 * MiB})
    tree = proc(tmp_path, [f"30 1 0:26 / {top} rw shared:4 - cgroup2 cgroup2 rw"], "0::/slurm/job/step\n")
    assert cgroups.memory(tree) == (450 * MiB, 500 * MiB)
    assert cgroups.limit(tree) == 300 * MiB


@pytest.mark.parametrize("mounted", ["/docker/abc", "/elsewhere"])
def test_v1_in_a_container_that_sees_only_its_own_group(tmp_path, mounted):
    files = {"limit_in_bytes": UNLIMITED, "usage_in_bytes": 200 * MiB}
    group(tmp_path / "memory", files, hierarchical_memory_limit=256 * MiB, total_inactive_file=50 * MiB)
    mountinfo = [
        f"31 1 0:27 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu",
        f"32 1 0:28 {mounted} {tmp_path}/memory rw - cgroup cgroup rw,memory",
        f"33 1 0:29 / {tmp_path}/unified rw - cgroup2 cgroup2 rw",
    ]
    tree = proc(tmp_path, mountinfo, "4:memory:/docker/abc\n1:cpu:/other\n0::/\n")
    assert cgroups.memory(tree) == (150 * MiB, 256 * MiB)


def test_without_a_limit_it_is_the_host(tmp_path):
    group(tmp_path / "memory", {"limit_in_bytes": UNLIMITED, "usage_in_bytes": MiB})
    tree = proc(tmp_path, [f"32 1 0:28 / {tmp_path}/memory rw - cgroup cgroup rw,memory"], "4:memory:/\n")
    total = psutil.virtual_memory().total
    assert cgroups.memory(tree)[1] == cgroups.limit(tree) == cgroups.limit(tmp_path / "no-proc") == total


def test_this_process_is_inside_its_limit():
    used, limit = cgroups.memory()
    assert psutil.Process().memory_info().rss / 4 < used < limit <= psutil.virtual_memory().total


def test_a_file_is_placed_by_its_mount_and_not_by_its_name(tmp_path):
    mountinfo = [
        "1 0 0:40 / / rw - overlay overlay rw,lowerdir=/a",
        "2 1 0:41 / /dev/shm rw shared:1 master:2 - tmpfs shm rw,size=65536k",
        "3 2 8:1 /shm /dev/shm rw - ext4 /dev/sda1 rw",
        r"4 1 0:42 / /mnt/a\040-\040b rw - nfs4 files:/a\040b rw",
        "5 1 0:43 / /run rw - tmpfs  rw",
    ]
    tree = proc(tmp_path, mountinfo)

    def filesystem(path, device=None):
        return mounts.holding(Path(path), device, tree).filesystem

    assert filesystem("/dev/shm/plasma") == "ext4"
    assert filesystem("/dev/shm/plasma", os.makedev(0, 41)) == "tmpfs"
    assert filesystem("/dev/shm2/plasma", os.makedev(8, 2)) == "overlay"
    assert filesystem("/mnt/a - b/plasma") == "nfs4"
    assert filesystem("/run/plasma") == "tmpfs"


@pytest.mark.parametrize(
    ("environ", "platform"),
    [
        ({}, "docker"),
        ({"JUPYTERHUB_API_URL": "x"}, "docker"),
        ({"KUBERNETES_SERVICE_HOST": "x"}, "kubernetes"),
        ({"KUBERNETES_SERVICE_HOST": "x", "JUPYTERHUB_API_URL": "x"}, "jupyterhub"),
        ({"ECS_CONTAINER_METADATA_URI_V4": "x"}, "ecs"),
        ({"ECS_CONTAINER_METADATA_URI_V4": "x", "AWS_EXECUTION_ENV": "AWS_ECS_FARGATE"}, "fargate"),
    ],
)
def test_the_platform(tmp_path, environ, platform):
    assert shm.platform({}, tmp_path) == "host"
    (tmp_path / ".dockerenv").touch()
    assert shm.platform(environ, tmp_path) == platform
