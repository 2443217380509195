"""Checkpoints in a shared folder and in a real S3 server, which bring a kernel back after its node is lost."""

import json
import os
import re
import subprocess

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from configuring import configure
from kernelspecs import install, run, running
from support import RayCluster, alive, free_port, until, value

import raykernels
from raykernels import RayKernelsError

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": os.urandom(16).hex()}
CONFIG = "pool.spares = 0\npreemption.enabled = false\npark_after = 0.2\n"
WEED = os.environ.get("RAYKERNELS_TEST_S3")


@pytest.fixture(scope="module")
def s3_port():
    return free_port()


@pytest.fixture(scope="module")
def nodes(s3_port):
    env = {**KEYS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}", "AWS_EC2_METADATA_DISABLED": "true"}
    with RayCluster(cpus=1, env=env) as cluster:
        cluster.up(CONFIG)
        yield cluster


@pytest.fixture
def bucket(s3_port, tmp_path):
    """Starts SeaweedFS, and returns a function that lists the keys in its bucket `kernels`."""
    if not WEED:
        pytest.skip("RAYKERNELS_TEST_S3 does not name SeaweedFS's program `weed`")
    key, secret = KEYS.values()
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    command = [WEED, "server", "-ip=127.0.0.1", f"-dir={tmp_path}", "-master.volumeSizeLimitMB=64", "-volume.max=16"]
    command += ["-master.raftHashicorp", "-master.electionTimeout=1s", "-master.telemetry=false", *ports]
    command += [
        "-s3",
        f"-s3.port={s3_port}",
        f"-s3.port.grpc={free_port()}",
        "-s3.port.iceberg=0",
        "-s3.config=s3.json",
    ]
    client = boto3.client(
        "s3", endpoint_url=f"http://127.0.0.1:{s3_port}", aws_access_key_id=key, aws_secret_access_key=secret
    )

    def make_bucket():
        assert server.poll() is None, (tmp_path / "log").read_text()
        try:
            return client.create_bucket(Bucket="kernels")
        except (BotoCoreError, ClientError):
            return None

    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log) as server:
        try:
            until(make_bucket, 120)
            yield lambda: [item["Key"] for item in client.list_objects_v2(Bucket="kernels").get("Contents", ())]
        finally:
            server.kill()


def through_the_relay(nodes, kernel_id):
    return list(nodes.folder.glob(f"home/state/*/checkpoints/{kernel_id}/*"))


def is_launch_stored(nodes, kernel_id):
    """The launch is stored just after a kernel's first checkpoint."""
    return any(nodes.folder.glob(f"home/state/*/checkpoints/{kernel_id}.launch"))


def test_a_notebook_whose_node_is_lost_comes_back_from_s3_on_another(nodes, bucket):
    configure(nodes, CONFIG + "checkpoints.store = 's3://kernels/team/one'")
    doomed = nodes.add_node("doomed", 1, resources={"widget": 1})
    spec = install("s3", "provisioner", f"--cluster={nodes.address}", "--resource=widget=1", "--name=nb")
    with running(spec) as (_, client):
        code = "import numpy as np, os; a = np.arange(2**21); print('AWS_SECRET_ACCESS_KEY' in os.environ)"
        assert run(client, code).endswith("False\n")
        [info] = raykernels.list_kernels(cluster=nodes.address)
        until(lambda: is_launch_stored(nodes, info.id), 120)
        assert sum(key.startswith(f"team/one/{info.id}/") and key.endswith("-4194304") for key in bucket()) == 4
        assert not through_the_relay(nodes, info.id)
        doomed.kill()
        nodes.add_node("next", 1, resources={"widget": 1})
        until(
            lambda: [one for one in raykernels.list_kernels(cluster=nodes.address) if one.pid not in (None, info.pid)]
        )
        said = run(client, "print(a.sum())")
        assert re.search(rf"its node, \S+ \({info.node_id[:8]}\), left the cluster", said)
        assert "as they were after cell 1." in said
        assert said.endswith(f"{2**20 * (2**21 - 1)}\n")
    until(lambda: not bucket())


def test_a_shared_folder_that_is_absent_harms_no_kernel_and_is_filled_once_it_is_there(nodes, starter, tmp_path):
    share = tmp_path / "share"
    configure(nodes, CONFIG + f"checkpoints.store = '{share}'")
    kernel = starter(cluster=nodes.address)
    kernel.execute("import numpy as np; a = np.arange(2**20)")
    with pytest.raises(RayKernelsError, match=f"{share}, cannot be used: No such file"):
        kernel.hibernate()
    assert value(kernel, "int(a[-1])") == 2**20 - 1
    share.mkdir()
    kernel.hibernate()
    assert len(list(share.glob(f"{kernel.id}/*-4194304"))) == 2
    assert not through_the_relay(nodes, kernel.id)
    assert value(kernel, "int(a[-1])") == 2**20 - 1
    kernel.close()
    until(lambda: not any(share.iterdir()))


def test_a_checkpoint_that_is_being_written_does_not_keep_its_kernel_from_parking(nodes, starter, tmp_path):
    configure(nodes, CONFIG)
    kernel = starter(cluster=nodes.address)
    kernel.execute(f"""
import os
class Slow:
    def __reduce__(self):
        open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
        while True: pass
slow = Slow()""")
    writer = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), 120))
    kernel.execute("1")
    until(lambda: kernel.info().state == "parked")
    assert alive(writer)
