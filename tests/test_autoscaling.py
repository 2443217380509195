"""Ray's real autoscaler, adding and removing nodes on this machine."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import until, value

import raykernels
from raykernels.cluster.private import autoscaler
from raykernels.cluster.private.autoscaler import NodeType

# Starting that autoscaler runs `ray stop --force`, which ends every Ray that it can see, and takes Ray's default port.
APART = [sys.executable, str(Path(__file__).with_name("confine.py")), sys.executable]
WORKER = {"resources": {"CPU": 2, "object_store_memory": 2**27}, "node_config": {}, "min_workers": 0, "max_workers": 1}


def test_node_types_are_those_that_may_be_added():
    config = {
        "head_node_type": "head",
        "available_node_types": {
            "head": {"resources": {"CPU": 64}},
            "retired": {"resources": {"CPU": 32}, "max_workers": 0},
            "gpu": {"resources": {"CPU": 8, "GPU": 1, "accelerator_type:L4": 1}, "labels": {"zone": "b"}},
        },
    }
    resources, labels = {"CPU": 8, "GPU": 1, "accelerator_type:L4": 1}, {"zone": "b", "ray.io/accelerator-type": "L4"}
    assert autoscaler.parse(config) == [NodeType(resources, labels)]
    assert autoscaler.parse({**config, "max_workers": 0}) == []
    config["available_node_types"]["sized by the cloud"] = {"node_config": {"InstanceType": "m5.large"}}
    assert autoscaler.parse(config) is None


def test_a_waiting_kernel_adds_a_node_and_nothing_of_ours_keeps_it():
    if subprocess.run([*APART, "-c", "import os; exit(os.getppid() != 1)"], capture_output=True).returncode:
        pytest.skip("this needs a process namespace of its own")
    with tempfile.TemporaryDirectory(prefix="rk-", dir="/tmp") as folder:
        env = {name: text for name, text in os.environ.items() if name != "RAYKERNELS_CLUSTER"}
        env.update(HOME=folder, RAY_TMPDIR=folder, TMPDIR=folder, RAYKERNELS_HOME=f"{folder}/home")
        env.update(PATH=f"{os.path.dirname(sys.executable)}:{env['PATH']}", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        done = subprocess.run([*APART, __file__], env=env, cwd=folder, capture_output=True, text=True, timeout=230)
        actors = "".join(log.read_text() for log in Path(folder).glob("ray/session_latest/logs/worker-*.err"))
    assert done.returncode == 0, done.stderr[-3000:] + actors[-3000:]


def grow_and_shrink():
    import psutil
    import ray
    from ray.cluster_utils import AutoscalingCluster

    class Cluster(AutoscalingCluster):
        def _generate_config(self, head_resources, worker_node_types, **_):
            """Ray's wheel lacks the file that this is read from."""
            provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
            head = {"resources": dict(head_resources), "node_config": {}, "max_workers": 0}
            switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
            commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
            return {
                "cluster_name": "test",
                "max_workers": 1,
                "idle_timeout_minutes": 0.05,
                "provider": {"type": "external", "module": provider, **dict.fromkeys(switches, True)},
                "head_node_type": "ray.head.default",
                "available_node_types": {"ray.head.default": head, **worker_node_types},
                "auth": {},
                "file_mounts": {},
                "cluster_synced_files": [],
                **{f"{name}_commands": [] for name in commands},
            }

    def nodes():
        return sum(node["Alive"] for node in ray.nodes())

    assert psutil.pids() == [1, os.getpid()], "other processes are in reach of `ray stop`"
    Cluster({"CPU": 0, "object_store_memory": 2**27}, {"worker": WORKER}, autoscaler_v2=True).start()
    ray.init("auto", logging_level="ERROR")

    with pytest.raises(raykernels.Infeasible, match=r"the largest has 2.*autoscaler"):
        raykernels.start(num_cpus=3)
    assert nodes() == 1
    with raykernels.start() as kernel:
        first = kernel.info().node_id
        kernel.execute("kept = 42")
        until(lambda: f"warden-{first}" in str(ray.util.list_named_actors(all_namespaces=True)), what="a warm node")
        kernel.hibernate()
        until(lambda: nodes() == 1, what="the node went while its kernel hibernated")
        assert value(kernel, "kept") == 42
        assert kernel.info().node_id != first


if __name__ == "__main__":
    grow_and_shrink()
