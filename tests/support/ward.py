"""One cluster of unusual nodes, for the tests of files and of the doctor.

`head` is healthy, and `disk` has its object store on disk. Neither can see the folder `projects`, nor the other's
scratch. `small` has a /dev/shm of 64 MB. Without mount namespaces nothing is hidden, and there is no `small`.
"""

import os
import subprocess
import tempfile

import pytest
from support import SHARED, RayCluster

from raykernels.node.linux import mounts

UNSHARE = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
HIDE = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"'
SHRINK = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
CPUS = 2

_ward = []


@pytest.fixture(scope="session")
def ward(tmp_path_factory):
    """Each module that imports a fixture gets its own, so the cluster is kept here."""
    if not _ward:
        _ward.append(build(SHARED, tmp_path_factory.mktemp("projects"), tmp_path_factory.mktemp("scratch")))
    return _ward[0]


def build(stack, projects, scratch):
    blind = subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    prefix = [*UNSHARE, "sh", "-c", HIDE, "sh", str(projects), str(scratch)] if blind else []
    disk = stack.enter_context(tempfile.TemporaryDirectory(prefix="a store ", dir="/var/tmp"))
    env = {"RAY_idle_worker_killing_time_threshold_ms": "600000"}  # so that each probe finds a worker
    cluster = stack.enter_context(RayCluster(cpus=CPUS, env=env, prefix=prefix))
    cluster.add_node("disk", CPUS, prefix=prefix, arguments=[f"--plasma-directory={disk}"])
    # Ray falls back to its temporary folder, so that has to be a disk.
    cluster.has_small = blind and mounts.holding(cluster.folder).filesystem != "tmpfs"
    if cluster.has_small:
        prefix = [*UNSHARE, "sh", "-c", SHRINK, "sh"]
        cluster.add_node("small", 1, prefix=prefix, env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    cluster.blind, cluster.projects = blind, projects
    cluster.config = f"scratch_dir = '{scratch}'\npool.spares = 0\npreemption.enabled = false\n"
    cluster.up(cluster.config)
    return cluster
