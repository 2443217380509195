"""How long kernels live, and what is left when they have gone."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from support import Threads, cli, cli_json, python, until

import raykernels
from raykernels.cluster.store import Store


def names(namespace):
    return [info.name for info in raykernels.list_kernels(namespace)]


def reason(name, namespace):
    return cli_json("explain", name, "--namespace", namespace)["kernel"]["reason"]


@pytest.mark.parametrize(
    ("ending", "grace", "why"),
    [(None, 3600, "its owner exited"), (signal.SIGKILL, 3600, "its owner exited"), (signal.SIGSTOP, 5, "grace of 5s")],
)
def test_a_kernel_follows_its_owner_unless_detached(cluster, ending, grace, why):
    code = f"""import raykernels, sys
raykernels.start(name='owned', namespace='fate', grace={grace})
raykernels.start(name='born-free', namespace='fate', detached=True, grace={grace})
with raykernels.start(name='freed', namespace='fate', grace={grace}) as kernel: kernel.detach()
print(flush=True); sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout.readline() and len(names("fate")) == 3
            owner.send_signal(ending) if ending else owner.stdin.close()
            until(lambda: names("fate") == ["born-free", "freed"])
            assert why in reason("owned", "fate")
        finally:
            owner.kill()
            cli("stop", "born-free", "freed", "--namespace=fate")


def test_get_never_takes_ownership_and_a_fork_does_not_either(start):
    kernel = start(name="lent")
    python("import raykernels; raykernels.get('lent').execute('mark = 1')")
    assert kernel.execute("mark").text == "1"
    python("import os, raykernels\nk = raykernels.start()\nif os.fork(): os.wait(); assert k.execute('1').ok")


def test_thirty_at_once(cluster, start):
    with Threads(30) as threads:
        kernels = list(threads.map(lambda _: start(num_cpus=0.1, label_selector={"name": "b"}), range(30)))
        assert list(threads.map(lambda k: k.execute(f"{k.name!r}").text, kernels)) == [repr(k.name) for k in kernels]
        assert len({open(kernel.connection_file).read() for kernel in kernels}) == 30  # noqa: SIM115
        list(threads.map(raykernels.Kernel.close, kernels))
    until(lambda: cluster.free("CPU") == 8)


def test_coming_and_going_leaks_nothing(cluster):
    """A restart costs 50 ms and a new actor a second, so most of the 200 lives are restarts."""
    watched = [psutil.Process(pid) for pid in (os.getpid(), cluster.pid_of("relay"), cluster.pid_of("controller"))]

    def lives(kernels, restarts):
        for _ in range(kernels):
            with raykernels.start(label_selector={"name": "b"}) as kernel:
                assert os.path.exists(kernel.connection_file)
                for _ in range(restarts):
                    kernel.restart()
                assert kernel.execute("1").ok

    def counts():
        gc.collect()
        below = sum(len(psutil.Process(node.process.pid).children(recursive=True)) for node in cluster.nodes.values())
        descriptors = [process.num_fds() for process in watched]
        return [
            below,
            threading.active_count(),
            *descriptors,
            *(process.memory_info().rss / 2**22 for process in watched),
        ]

    def is_pool_full():
        """The fork server has a nanny and a prewarmed kernel for each of the two spares, and two more of each."""
        forks = 0
        for process in psutil.Process(cluster.nodes["b"].process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                forks += "raykernels.node.spawn.forkserver" in process.cmdline()
        return forks >= 1 + 2 * (2 + 2)

    lives(2, 2)
    until(is_pool_full)
    before = counts()
    lives(10, 19)
    until(lambda: all(now <= was + 6 for now, was in zip(counts(), before, strict=True)), what=before)
    assert not os.listdir(os.path.join(os.environ["RAYKERNELS_HOME"], "connections"))


def test_a_group_or_an_upload_that_outlived_its_actor_is_swept(cluster, start):
    kernel = start(num_cpus=0.5)
    name = "raykernels-held-by-kernel-gone-0"
    cluster.ray(f"""
        import subprocess
        code = "import ray; ray.init({cluster.address!r}, namespace='raykernels'); "
        code += "ray.util.placement_group([dict(widget=1)], name={name!r}, lifetime='detached').wait(60)"
        subprocess.run([sys.executable, "-c", code], check=True).returncode
    """)
    store = Store(next(cluster.folder.glob("home/state/*")))
    for actor in ("kernel-gone", kernel.actor_name):
        store.put("history/x", f"{actor}.1", 0, b"half", last=False)
    start(num_cpus=0).close()
    states = f"[group['state'] for group in ray.util.placement_group_table().values() if group['name'] == {name!r}]"
    until(lambda: cluster.ray(states) == ["REMOVED"])
    until(lambda: cluster.free("widget") == 2)
    until(lambda: os.listdir(store.folder / "uploads") == [f"{kernel.actor_name}.1"])
    assert kernel.info().reserved and cluster.free("CPU") == 7.5


def test_start_ls_and_stop(cluster):
    started = cli_json("start", "--name=daily", "--namespace=cli", "--memory=1Gi", "--resource=widget=1")
    assert (started["state"], started["resources"]) == ("idle", {"CPU": 1, "memory": 2**30, "widget": 1})
    assert [info["id"] for info in cli_json("ls", "--all")] == [started["id"]] and cli_json("ls") == []
    assert all(word in cli("ls", "--namespace=cli").stdout for word in ("daily", "idle", "1 GiB"))
    cli("stop", "daily", "--namespace=cli")
    assert "raykernels stop" in cli_json("ls", "--namespace=cli", "--dead")[0]["reason"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("start --memory lots", "a size such as"),
        ("start --gpus 9", "Infeasible"),
        ("start --resource widget", "NAME=VALUE"),
        ("start --env NEVER_SET", "not set"),
        ("stop nobody", "no kernel 'nobody'"),
        ("install ../x", "cannot be called"),
        ("install x --cpus nan", "finite"),
        ("launch -f /no/such.json", "not a Jupyter connection file"),
        ("run /etc/passwd", "not a notebook"),
        ("up --address 127.0.0.1:1", "No Ray cluster answers"),
        ("up --address http://127.0.0.1:1", "No Ray dashboard answers"),
        ("up --config /no/such.toml", "Cannot read"),
    ],
)
def test_the_command_line_fails_in_one_line(cluster, arguments, words):
    done = cli(*arguments.split(), check=False)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and words in done.stderr


def test_another_tools_word_for_a_command_points_to_ours():
    assert "Did you mean 'ls'?" in cli("list", check=False).stderr
