"""An operator's year on real clusters: a config, users, drains, a lost head, a backup and a restore.

The tests of `site` share one cluster, whose head keeps Ray's state in RocksDB.
"""

import contextlib
import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from kernelspecs import install, messages_until_idle, run, running, text_of
from support import RayCluster, Threads, alive, free_port, thin_python, until, value
from support import cli as cli_process
from wheels import wheel

import raykernels
from raykernels import config
from raykernels.cli import cli
from raykernels.client.bridge import link

GUIDE = (Path(__file__).parents[2] / "docs/operators/operating.md").read_text()
CONFIG = """
state_dir = "{state}"
park_after = 1
pool.spares = 0
preemption.enabled = false
checkpoints.enabled = false
users.isolation = "process"
quotas.ada.kernels = 2
profiles.gpu.resources = {{ CPU = 0.5, GPU = 1 }}
"""
WAIT_FOR_GO = (
    "import os, time\nprint('before', flush=True)\nwhile not os.path.exists({!r}): time.sleep(0.05)\nprint('after')"
)


def command(*arguments, fails=False):
    done = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert bool(done.exit_code) == fails, done.output
    return done.stdout if "--json" in arguments else done.output


def printed(*arguments):
    return json.loads(command(*arguments, "--json"))


def log_in(namespace):
    command("login", printed("token", "create", namespace)["token"], "--name", namespace)


@contextlib.contextmanager
def using(cluster):
    with cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYKERNELS_CLUSTER", cluster.address)
        yield cluster


def keeping_state(**variables):
    return RayCluster(cpus=0, env={"RAY_gcs_rpc_server_reconnect_timeout_s": "600", **variables})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with using(keeping_state(RAY_gcs_storage="rocksdb", RAY_gcs_storage_path=str(folder / "gcs"))) as site:
        site.add_node("a", 2, gpus=1)
        site.file, site.state = folder / "cluster.toml", folder / "state"
        site.file.write_text(CONFIG.format(state=site.state))
        assert "it has the defaults" in command("up")
        command("up", "--config", site.file)  # a service that has nothing yet may still get a state_dir
        yield site


def test_a_user_is_counted_audited_and_removed(site, tmp_path):
    log_in("ada")
    with raykernels.start(
        name="train", detached=True, cluster="ada", env={"JPY_SESSION_NAME": "a/train.ipynb"}
    ) as kernel:
        kernel.execute("import time\nwhile time.process_time() < 1.5: secret = 'hunter2'")
        kernel.checkpoint("kept")
        scratch, pid = Path(kernel.info().scratch), kernel.info().pid
    assert re.search(r"train +ada +detached +\w+ +gpu +train.ipynb", command("ls", "--all"))
    theirs = printed("usage", "--cluster", "ada", "--by", "profile")
    assert (theirs["quota"]["used"]["kernels"], theirs["quota"]["limits"]["kernels"]) == (1, 2)
    [row] = csv.DictReader(io.StringIO(command("usage", "--csv", "--namespace", "ada")))
    assert 0.5 < float(row["cpu_hours_used"]) * 3600 < 10
    assert 0.5 < float(row["gpu_hours_used"]) * 3600 < float(row["gpu_hours_reserved"]) * 3600
    assert float(row["memory_hours_used"]) > 0
    for refused in (["audit"], ["config"], ["drain", "a"], ["usage", "--namespace", "bo"]):
        assert command(*refused, "--cluster", "ada", fails=True).startswith("AccessDenied")
    with pytest.raises(raykernels.Infeasible, match=r"or ask the cluster's operator\.$"):
        raykernels.start(memory="1Ti", cluster="ada")

    live = command("config")
    assert config.parse(config.tomllib.loads(live)) == config.load(site.file)
    (changed := tmp_path / "changed.toml").write_text(live.replace("kernels = 2", "kernels = 0"))
    plan = command("up", "--config", changed, "--dry-run")
    assert "quotas.ada.kernels: 2 -> 0\nThe namespace ada has kernels=1, and the quota is 0" in plan
    assert command("config") == live

    assert "ada/train is left" in command("token", "revoke", "--namespace", "ada")
    assert alive(pid)
    assert "Stopped the kernel ada/train" in command("token", "revoke", "--namespace", "ada", "--stop-kernels")
    assert not alive(pid)
    assert printed("checkpoint", "ls", "--namespace", "ada")
    command("token", "revoke", "--namespace", "ada", "--delete-data")
    assert not scratch.exists()
    assert not printed("checkpoint", "ls", "--namespace", "ada")
    assert [file for file in site.state.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []

    command("ls", "--cluster", "ada", fails=True)
    events = {each["event"]: each for each in printed("audit")}
    assert events.keys() >= {"credential.issued", "credential.revoked", "refused.key", "namespace.deleted"}
    assert (events["refused"]["who"], events["refused"]["address"]) == ("user ada", "127.0.0.1")
    assert (events["kernel.stopped"]["who"], events["kernel.stopped"]["namespace"]) == ("administrator", "ada")
    assert re.search(r"administrator +\S+@\S+ +ada +change: quotas.ada.kernels: unset -> 2", command("audit"))


def test_a_drain_and_a_termination_get_kernels_off_a_node(site, starter):
    node = site.add_node("leaving", 1, env={"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "36"})
    whole, stuck = (starter(name=name, num_cpus=0.5, label_selector=node.selector) for name in ("whole", "stuck"))
    for kernel in (whole, stuck):
        kernel.resize(label_selector={})
        kernel.execute("kept = 1")
    stuck.execute("import socket; listener = socket.create_server(('127.0.0.1', 0))")
    until(lambda: stuck.info().state == "parked")
    leaving = stuck.info().node_id
    with Threads() as threads:
        drain = threads.submit(cli_process, "drain", leaving[:8])
        until(lambda: "Save your work" in (stuck.info().reason or ""))
        assert (value(stuck, "kept"), stuck.info().node_id) == (1, leaving)
        until(lambda: whole.info().node_id not in (None, leaving))
        node.process.terminate()  # as a pod's deletion does, with a deadline of its own
        said = drain.result().stdout
    assert re.search(r"stuck has moved to .* It lost listener", said)
    assert [value(kernel, "kept") for kernel in (whole, stuck)] == [1, 1]
    node.process.wait(20)


def test_a_client_finds_a_relay_that_has_moved(site, starter, monkeypatch):
    monkeypatch.setattr(link, "LOOK_AFTER", 1)
    kernel, port = starter(), free_port()
    kernel.execute("kept = 1")
    site.file.write_text(f"relay.port = {port}\n{site.file.read_text()}")
    assert "The relay restarts" in command("up", "--config", site.file)
    assert value(kernel, "kept") == 1
    assert kernel.info().link.address.endswith(f":{port}")


def outlive_the_head(cluster, folder):
    with running(install("lasting", "provisioner")) as (_, client):
        pid = run(client, "import os; print(os.getpid())")
        request = client.execute(WAIT_FOR_GO.format(str(folder / "go")))
        until(lambda: raykernels.list_kernels()[0].state == "busy")
        cluster.head.kill()
        (folder / "go").touch()
        cluster.start_head()
        assert text_of(messages_until_idle(client, request)) == "before\nafter\n"
        assert run(client, "print(os.getpid())") == pid
        request = client.execute(WAIT_FOR_GO.format(str(folder / "again")))
        until(lambda: cluster.free("CPU") == 1, what="its reservation has outlived the head too")
        (folder / "again").touch()
        with raykernels.start() as new:
            assert value(new, "1") == 1


def test_kernels_outlive_a_head_that_keeps_its_state_in_rocksdb(site, tmp_path):
    outlive_the_head(site, tmp_path)


def test_kernels_outlive_a_head_that_keeps_its_state_in_redis(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server must be on PATH")
    port = free_port()
    options = ["--port", str(port), "--bind", "127.0.0.1", "--save", "", "--dir", tmp_path]
    with subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL) as redis:
        try:
            with using(keeping_state(RAY_REDIS_ADDRESS=f"127.0.0.1:{port}")) as cluster:
                cluster.add_node("a", 2)
                cluster.up("pool.spares = 0\ncheckpoints.enabled = false\npreemption.enabled = false")
                outlive_the_head(cluster, tmp_path)
        finally:
            redis.kill()


def follow_the_guide(title, folder, **variables):
    [script] = re.findall(rf"^```sh\n# {title}\n(.*?)^```", GUIDE, re.M | re.S)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, **{name: str(given) for name, given in variables.items()}}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_backup_is_restored_on_a_new_ray_whose_kernels_then_outlive_it_by_their_checkpoints(site, tmp_path):
    log_in("bo")
    with raykernels.start(name="night", detached=True, checkpoints=True, cluster="bo") as kernel:
        kernel.execute("import socket; kept = 1; listener = socket.create_server(('127.0.0.1', 0))")
    said = follow_the_guide("back up", tmp_path, STATE=site.state, HEAD=site.address)
    assert "bo/night is hibernated. It lost listener" in said
    for node in site.nodes.values():
        node.kill()
    shutil.rmtree(site.state)

    with using(RayCluster(cpus=2, gpus=1)) as new:
        follow_the_guide("restore", tmp_path, STATE=site.state, HEAD=new.address)
        with raykernels.get("night", cluster="bo") as kernel:
            kernel.execute("kept += 1")
            saved = kernel.checkpoint()
        assert printed("usage", "--cluster", "bo")["rows"][0]["starts"] == 1

        with running(install("open", "provisioner", "--checkpoints")) as (_, client):
            run(client, "x = 'from the checkpoint'")
            [notebook] = raykernels.list_kernels()
            until(lambda: (site.state / f"checkpoints/{notebook.id}.launch").exists())
            new.head.kill()
            new.start_head()
            assert "It has the config, the credentials and the kernels" in command("up")
            assert printed("config")["quotas"]["ada"]["kernels"] == 2
            until(lambda: [info.pid for info in raykernels.list_kernels() if info.pid not in (None, notebook.pid)])
            text = run(client, "print(x)")
        assert "with its variables as they were after cell 1" in text
        assert text.endswith("from the checkpoint\n")
        with raykernels.get("night", cluster="bo") as kernel:
            assert value(kernel, "kept") == 2
        assert f"as they were after cell {saved.execution_count}" in command("explain", "night", "--cluster", "bo")


def test_two_nodes_of_one_host_build_the_services_environment_at_once(tmp_path, starter):
    """`up` runs from a raykernels that needs a package which the nodes lack, so Ray has pip install it on each."""
    (metadata := tmp_path / "client/raykernels-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: raykernels\nVersion: 1\nRequires-Dist: lacking\n")
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheel(tmp_path, "lacking").parent)}
    python = thin_python(tmp_path / "thin")
    with RayCluster(cpus=1, python=python, env=index) as cluster:
        cluster.add_node("b", 1, python=python)
        (file := tmp_path / "config.toml").write_text("pool.spares = 0\npreemption.enabled = false")
        env = {**cluster.env, "PYTHONPATH": str(metadata.parent)}
        assert "runtime_env: lacking" in cli_process("up", "--config", file, env=env, cwd=metadata.parent).stdout
        kernels = [starter(cluster=cluster.address, label_selector={"name": name}) for name in cluster.nodes]
        places = {value(kernel, "__import__('lacking').__file__") for kernel in kernels}
        assert len(places) == 2
        for kernel in kernels:
            kernel.close()
