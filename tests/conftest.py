import os
import shutil
import tempfile

import pytest
from support import SHARED, RayCluster, thin_python

import raykernels

SHARED_CONFIG = """
park_after = 0
pool.burst = 0  # Spares that were left from one test would slow the next.
checkpoints.enabled = false  # A kernel's first one costs a second or two, so tests ask for them where they matter.

[journal]
disk = "32Mi"

[quotas.three]
kernels = 3

[profiles.small]
description = "Half a CPU"
resources = { CPU = 0.5, memory = "512Mi" }
max = { CPU = 1 }
runtime_env = { env_vars = { FROM_PROFILE = "profile", DISPUTED = "profile" } }

[profiles.packaged]
packages = ["--no-index", "ipykernel"]

[profiles.of-project]
packages = "auto"
"""


def pytest_configure(config):
    """Nothing of the user's own reaches the tests, and nothing of theirs is touched."""
    home = tempfile.mkdtemp(prefix="rk-user-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    config.add_cleanup(SHARED.close)
    for name in [name for name in os.environ if name.startswith(("RAYKERNELS_", "RAY_ADDRESS", "JUPYTERHUB_"))]:
        if not name.startswith("RAYKERNELS_TEST_"):
            del os.environ[name]
    for name in ("RAYKERNELS_HOME", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        os.environ[name] = os.path.join(home, name.lower())
        os.makedirs(os.environ[name])
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex(), RAY_USAGE_STATS_ENABLED="0")
    if conda := os.environ.get("RAYKERNELS_TEST_CONDA"):
        os.environ["RAY_CONDA_HOME"] = conda
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def cluster():
    """A head without CPUs, `a` (4 CPUs, 2 GPUs, 2 of `widget`) and `b` (4 CPUs). Its kernels never park."""
    shared = SHARED.enter_context(RayCluster(cpus=0, needs=("client", "logs")))
    shared.add_node("a", 4, gpus=2, resources={"widget": 2})
    shared.add_node("b", 4, python=thin_python(shared.folder / "thin"))
    shared.up(SHARED_CONFIG)
    os.environ["RAYKERNELS_CLUSTER"] = shared.address
    SHARED.callback(os.environ.pop, "RAYKERNELS_CLUSTER", None)
    return shared


@pytest.fixture
def starter():
    """`raykernels.start`, closing its kernels after the test. It needs `cluster=`."""
    kernels = []

    def start(*arguments, **options):
        kernels.append(raykernels.start(*arguments, **options))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def start(cluster, starter):
    """The same, on the shared cluster."""
    return starter


def group_of(item):
    """The tests of a cluster that several files use run together, on one worker. So does each other file."""
    [group] = [name for name in ("cluster", "shared_site", "ward") if name in item.fixturenames] or [item.path.stem]
    return group


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=group_of)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if nextitem is None or group_of(nextitem) != group_of(item):
            SHARED.close()
