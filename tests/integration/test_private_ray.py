"""Two users with credentials, each with a private Ray that spans two nodes. Neither node sees the other's scratch."""

import os
from types import SimpleNamespace

import psutil
import pytest
import zmq
from configuring import configure
from support import RayCluster, Threads, cli, until, value
from users_support import Site
from ward import HIDE, UNSHARE

import raykernels
from raykernels.node.sandbox import bubblewrap

pytestmark = pytest.mark.skipif(bool(why := bubblewrap.Bubblewrap.problem()), reason=f"{why}")

CONFIG = """
park_after = 0
scratch_dir = "{folder}/scratch"
pool.spares = 0
preemption.enabled = false
checkpoints.enabled = false
sandbox.mounts = ["{folder}/results/{{namespace}}:rw"]
quotas.default.resources = {{ CPU = 2 }}
quotas.alice.resources = {{ CPU = 3 }}

[profiles.notebook]
resources = {{ CPU = 1, memory = "2Gi" }}
max = {{ memory = "3Gi" }}
label_selector = {{ name = "head" }}

[profiles.worker]
resources = {{ CPU = 1, memory = "2Gi", far = 1 }}
ray_workers = 2

[profiles.offline]
network = "none"
ray_workers = 1
"""
HELPERS = "import os\ndef where(): return os.environ['COLOUR']\n"
FAR = """
import helpers, ray, raykernels, socket

@ray.remote(resources={"far": 1})
def far(function):
    return function()

def dial(address):
    try:
        socket.create_connection(tuple(address), 2).close()
    except OSError:
        return False
    return True
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    for name in ("scratch", "projects", "results/alice", "results/bob"):
        (folder / name).mkdir(parents=True)
    prefix = [*UNSHARE, "sh", "-c", HIDE, "sh", str(folder / "projects"), str(folder / "scratch")]
    with RayCluster(cpus=4, gpus=1, memory=8 * 2**30, prefix=prefix) as cluster:
        cluster.add_node("far", 4, memory=8 * 2**30, resources={"far": 2}, prefix=prefix)
        site = Site(cluster)
        site.folder, site.config = folder, CONFIG.format(folder=folder)
        cluster.up(site.config)
        yield site


@pytest.fixture(scope="module")
def users(site):
    def begin(name, colour):
        (project := site.folder / "projects" / name).mkdir()
        (project / "helpers.py").write_text(HELPERS)
        kernel = raykernels.start(cluster=site.issue(name).name, name="nb", workdir=project, env={"COLOUR": colour})
        kernel.execute(
            f"{FAR}\nray.init(num_cpus=64, num_gpus=1)\nraykernels.ray_workers(1, 'worker')"
        ).raise_for_error()
        return kernel

    with Threads() as threads:
        alice, bob = threads.map(begin, ["alice", "bob"], ["red", "blue"])
    with alice, bob:
        yield SimpleNamespace(alice=alice, bob=bob)


def workers(site, namespace):
    return [info for info in site.kernels(namespace) if info.name.startswith("nb-worker-")]


def error(kernel, code):
    failed = kernel.execute(code, timeout=120).error
    return f"{failed.ename}: {failed.evalue}"


def test_each_ray_has_the_grants_of_its_kernel_and_its_worker_and_nothing_more(site, users):
    for name, kernel in vars(users).items():
        resources = value(kernel, "ray.cluster_resources()")
        assert (resources["CPU"], resources["far"], resources.get("GPU")) == (2, 1, None)
        assert resources["memory"] + resources["object_store_memory"] < 4.3 * 2**30
        [worker] = workers(site, name)
        assert (worker.isolation, worker.profile, worker.owner) == ("sandbox", "worker", "the kernel nb")
        assert worker.node_id != kernel.info().node_id
        assert worker.name in cli("ls", "--all", env=site.env).stdout


def test_one_user_runs_ray_data_while_the_other_runs_tune(site, users):
    data = """
        def work(batch):
            where = helpers.where() + ray.util.get_node_ip_address()
            return {"id": batch["id"] * 2, "where": [where] * len(batch["id"])}
        rows = ray.data.range(20_000, override_num_blocks=4).map_batches(work, resources={"far": 1}).to_pandas()
        [int(rows.id.sum()), rows["where"].unique().tolist()]
    """
    tune = f"""
        from ray import tune
        def trial(config):
            tune.report({{"loss": (config["x"] - 2) ** 2, "ip": ray.util.get_node_ip_address()}})
        run = tune.RunConfig(storage_path={str(site.folder / "results/bob")!r}, verbose=0)
        trials = tune.with_resources(trial, {{"CPU": 1, "far": 1}})
        found = tune.Tuner(trials, param_space={{"x": tune.grid_search([1, 2])}}, run_config=run).fit()
        [found.num_errors, found.get_best_result("loss", "min").config, found[0].metrics["ip"]]
    """
    with Threads() as threads:
        of_data, of_tune = threads.map(value, [users.alice, users.bob], [data, tune])
    assert of_data == [20_000 * 19_999, ["red198.18.0.2"]]
    assert of_tune == [0, {"x": 2}, "198.18.0.2"]


def test_neither_can_reach_list_or_call_the_others_ray_or_the_shared_one(site, users):
    alice, bob = users.alice, users.bob
    listen = "server = socket.create_server(('', 4242))"
    alice.execute(
        f"{listen}\nactor = ray.remote(type('A', (), {{}})).options(name='secret').remote()"
    ).raise_for_error()
    names = "[actor['name'] for actor in ray.util.list_named_actors(all_namespaces=True)]"
    assert "secret" in value(alice, names)
    assert not {"secret", "controller", "relay"} & set(value(bob, names))
    from_both = "[dial({0}), ray.get(far.remote(lambda: dial({0})))]".format
    assert value(alice, from_both(("198.18.0.1", 4242))) == [True, True]
    assert value(bob, from_both(("198.18.0.1", 4242))) == [False, False]
    host, port = site.address.split(":")
    assert value(bob, from_both((host, int(port)))) == [False, False]
    tokens = {value(kernel, "__import__('os').environ['RAY_AUTH_TOKEN']") for kernel in (alice, bob)}
    assert len({*tokens, os.environ["RAY_AUTH_TOKEN"]}) == 3
    assert "cannot see or start other" in error(bob, "raykernels.list_kernels()")
    alice.execute("ray.kill(actor); server.close(); del actor, server").raise_for_error()


def test_a_program_that_the_kernel_starts_joins_its_ray_only_with_its_token(users):
    code = """
        import os, subprocess, sys
        def joins(**more):
            program = "import ray; ray.init('auto'); print(len(ray.nodes()))"
            env = os.environ | more
            return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
        [joins().stdout, "token" in joins(RAY_AUTH_TOKEN="another").stderr.lower()]
    """
    assert value(users.alice, code) == ["2\n", True]


def test_the_one_port_that_workers_open_answers_nobody_without_its_key(site, users):
    actor = psutil.Process(site.ray.pid_of(users.bob.info().actor_name))
    listening = [each.laddr.port for each in actor.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    of_worker = psutil.Process(site.ray.pid_of(workers(site, "bob")[0].actor_name)).net_connections("tcp")
    [port] = {each.raddr.port for each in of_worker if each.raddr} & set(listening)
    assert len(listening) == 1 + sum(each.status == psutil.CONN_LISTEN for each in of_worker)
    with zmq.Context.instance().socket(zmq.DEALER) as stranger, stranger.get_monitor_socket() as events:
        stranger.curve_serverkey = zmq.curve_keypair()[0]
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.linger = 0
        stranger.connect(f"tcp://127.0.0.1:{port}")
        while (event := zmq.utils.monitor.recv_monitor_message(events)["event"]) != zmq.EVENT_DISCONNECTED:
            assert event != zmq.EVENT_HANDSHAKE_SUCCEEDED
        stranger.disable_monitor()


def test_workers_count_against_the_quota_and_need_a_profile_that_allows_them(site, users):
    [before] = workers(site, "bob")
    assert error(users.bob, "raykernels.ray_workers(2, 'worker')").startswith("QuotaExceeded: The namespace 'bob'")
    assert "may have 2 workers" in error(users.bob, "raykernels.ray_workers(3, 'worker')")
    assert "'notebook' cannot be a Ray worker" in error(users.bob, "raykernels.ray_workers(1)")
    assert "another `network`" in error(users.bob, "raykernels.ray_workers(1, 'offline')")
    assert "whole number" in error(users.bob, "raykernels.ray_workers('2')")
    assert [worker.id for worker in workers(site, "bob")] == [before.id]


def test_a_worker_waits_in_the_queue_and_workers_end_with_their_kernel(site, users, capsys):
    with Threads() as threads:
        growing = threads.submit(users.alice.execute, "raykernels.ray_workers(2, 'worker')", timeout=120)
        told = until(lambda: "Waiting for" in (said := capsys.readouterr().err) and said)
        assert "another user's kernel (far=1)" in told
        assert "bob" not in told
        [waiting] = [info for info in workers(site, "alice") if info.state == "pending"]
        explained = cli("explain", waiting.name, "--namespace=alice", env=site.env).stdout
        assert "the kernel bob/nb-worker-" in explained
        users.bob.close()
        growing.result().raise_for_error()
    until(lambda: not site.kernels("bob"))
    assert value(users.alice, "ray.cluster_resources()['CPU']") == 3
    assert value(users.alice, "raykernels.ray_workers(1, 'worker')\nray.cluster_resources()['CPU']") == 2


def test_a_lost_worker_is_replaced_and_its_user_is_told(site, users, capsys):
    [lost] = workers(site, "alice")
    psutil.Process(site.ray.pid_of(lost.actor_name)).kill()
    until(lambda: [info for info in workers(site, "alice") if info.id != lost.id])
    assert value(users.alice, "ray.get(far.remote(helpers.where))") == "red"
    assert f"The Ray worker {lost.name} was lost: its actor died" in capsys.readouterr().err


def test_an_idle_ray_gives_everything_back_and_has_its_workers_again_after_a_wake(site, users):
    alice = users.alice
    alice.execute("kept = far.remote(lambda: bytes(2**20)); ray.wait([kept], fetch_local=False);").raise_for_error()
    config = site.config.replace("park_after = 0", "park_after = 4\nsandbox.ray_worker_idle = 1")
    configure(site.ray, config)
    until(lambda: [info.state for info in site.kernels("alice")] == ["parked", "parked"])
    assert value(alice, "size = len(ray.get(kept)); del kept\nsize") == 2**20  # so its worker had to stay
    until(lambda: not workers(site, "alice"))
    assert alice.hibernate().doubts == {}
    configure(site.ray, site.config)
    assert value(alice, "ray.get(far.remote(helpers.where))") == "red"


def test_running_work_keeps_it_awake_and_a_resize_is_told(site, users):
    alice = users.alice

    def refusal():
        with pytest.raises(raykernels.StateLoss) as refused:
            alice.hibernate()
        return refused.value.skipped

    alice.execute("import time; ray.remote(lambda: time.sleep(600)).remote(); None").raise_for_error()
    assert refusal()["Ray tasks"].startswith("1 has not finished")  # at once, though it may have no process yet
    until(lambda: any(name.startswith(("process", "Ray workers")) for name in refusal()))
    assert not alice.resize(memory="3Gi").moved
    assert "its Ray keeps the size that it started with" in alice.execute("pass").stderr
    alice.execute("ray.shutdown()").raise_for_error()
    until(lambda: not workers(site, "alice"))
