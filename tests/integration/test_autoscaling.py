"""Ray's real autoscaler, adding and removing nodes on this machine."""

import json

import pytest
from support import RayCluster, free_port, until, value

import raykernels
from raykernels.cluster.private import autoscaler
from raykernels.cluster.private.autoscaler import NodeType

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


@pytest.fixture
def growing(tmp_path):
    """As `ray.cluster_utils.AutoscalingCluster` sets it up, which would also run `ray stop` on every Ray in sight."""
    port, head_id = free_port(), "f" * 51 + "00000"
    module = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    provider = {"type": "external", "module": module, "gcs_address": f"127.0.0.1:{port}", "head_node_id": head_id}
    head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "idle_timeout_minutes": 0.05,
        "provider": provider | dict.fromkeys(switches, True),
        "head_node_type": "ray.head.default",
        "available_node_types": {"ray.head.default": head, "worker": WORKER},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }
    (file := tmp_path / "autoscaling.json").write_text(json.dumps(config))
    env = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    env |= {"RAY_CLOUD_INSTANCE_ID": head_id, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id}
    env |= {"RAY_NODE_TYPE_NAME": config["head_node_type"], "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    arguments = [f"--port={port}", f"--autoscaling-config={file}"]
    with RayCluster(cpus=0, env=env, needs=("monitor",), arguments=arguments) as cluster:
        cluster.address = cluster.env["RAYKERNELS_CLUSTER"] = provider["gcs_address"]
        cluster.up("pool.spares = 1")
        yield cluster


def test_a_waiting_kernel_adds_a_node_and_nothing_of_ours_keeps_it(growing, starter):
    def nodes():
        return growing.ray("sum(node['Alive'] for node in ray.nodes())")

    with pytest.raises(raykernels.Infeasible, match=r"the largest has 2.*autoscaler"):
        starter(num_cpus=3, cluster=growing.address)
    assert nodes() == 1
    kernel = starter(cluster=growing.address)
    first = kernel.info().node_id
    kernel.execute("kept = 42")
    actors = "str(ray.util.list_named_actors(all_namespaces=True))"
    until(lambda: f"preemptor-{first}" in growing.ray(actors), what="a warm node")
    kernel.hibernate()
    until(lambda: nodes() == 1, what="the node went while its kernel hibernated")
    assert value(kernel, "kept") == 42
    assert kernel.info().node_id != first
