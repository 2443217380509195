"""A real cluster of release 0.1 is upgraded under its kernels and its clients.

Both ways of upgrading happen at once. On the head the files are replaced in place, so its running processes meet
today's files. The node `kept` keeps 0.1's files, and gets today's code from `raykernels up` alone. Each test has a
kernel of its own, which 0.1 started.
"""

import contextlib
import importlib
from types import SimpleNamespace

import pytest
from installs import Install, unpack_release
from support import RayCluster, cli_json, until, value

import raykernels
from raykernels import State

CONFIG = "park_after = 0\n[pool]\nspares = 0\nnodes = 1\n"
STARTER = """
    import raykernels
    def start(name, node, **options):
        kernel = raykernels.start(name=name, num_cpus=0.5, label_selector={"name": node}, **options)
        kernel.execute("rate = 2\\ndef scaled(x): return x * rate").raise_for_error()
        return kernel
    def text(kernel, code):
        return kernel.execute(code, timeout=120).raise_for_error().text
    None
"""
WATCHER_RUNS = "not __import__('psutil').Process().children()"
"""An exit watcher leaves its client's tree of processes once it has imported its module."""
RUNS_0_1 = "'raykernels.node.keeper' in __import__('sys').modules"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def site(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    replaced, kept = Install(folder / "replaced", release), Install(folder / "kept", release)
    (folder / "config.toml").write_text(CONFIG)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(RayCluster(cpus=4, python=replaced.python))
        cluster.add_node("kept", 4, python=kept.python)
        replaced.cli_json("up", "--config", folder / "config.toml", env=cluster.env)

        old_client = stack.enter_context(kept.program(cluster.env))
        old_client(STARTER)
        old_client("""
            start("running", "kept", detached=True)
            start("hibernated", "kept", detached=True).hibernate()
            owned = start("owned", "kept")
            start("untouched", "head", detached=True)
            used = start("used", "head", detached=True)
            used.hibernate()
            text(used, "%raykernel status")
        """)
        replaced_client = stack.enter_context(replaced.program(cluster.env))
        replaced_client(STARTER)
        replaced_client("mine = start('mine', 'head', grace='1h')\nNone")

        # For a moment after a start, the exit watcher and the kernel's actor are still importing their files.
        until(lambda: replaced_client(WATCHER_RUNS))
        until(lambda: "Started" in str(replaced.cli_json("explain", "mine", env=cluster.env)))

        replaced.upgrade()
        listed_before_up = replaced.cli_json("ls", env={**cluster.env, "RAYKERNELS_HOME": str(folder / "new home")})
        (folder / "config.toml").write_text(f"{CONFIG}burst = 0\n")  # The old controller is asked about the change.
        report = replaced.cli_json("up", "--config", folder / "config.toml", env=cluster.env)

        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, setting in cluster.env.items():
            patch.setenv(name, setting)
        yield SimpleNamespace(
            cluster=cluster,
            listed_before_up=listed_before_up,
            report=report,
            old_client=old_client,
            replaced_client=replaced_client,
        )


@pytest.fixture
def get(site):
    """`raykernels.get`, in today's client. The kernel is closed after the test."""
    with contextlib.ExitStack() as stack:

        def get(name):
            kernel = raykernels.get(name)
            stack.callback(kernel.close)
            return kernel

        yield get


def states():
    return {info.name: info.state for info in raykernels.list_kernels()}


def shown(kernel, code):
    return kernel.execute(code, timeout=120).raise_for_error().outputs[-1]["data"]["text/plain"]


def reported(name, text):
    """Wait until the new controller has heard `text` from the kernel's actor."""
    until(lambda: text in str(cli_json("explain", name)), what=f"the actor of {name} reports {text!r}")


def test_a_new_client_finds_the_old_service_through_ray(site):
    assert "running" in [kernel["name"] for kernel in site.listed_before_up]


def test_the_new_service_has_every_kernel(site):
    assert site.report.keys() >= {"address", "relay", "embedded", "saved_as", "preemption", "notes"}
    assert any(note.startswith("Replaced the controller") for note in site.report["notes"])
    awake = dict.fromkeys(["running", "owned", "untouched", "used", "mine"], State.idle)
    assert states() == {**awake, "hibernated": State.hibernated}


def test_a_new_client_uses_a_kernel_that_has_its_old_files(get):
    kernel = get("running")
    pid = kernel.info().pid
    assert value(kernel, RUNS_0_1)
    kernel.push(rate=5)
    kernel.execute("answer = scaled(4)")
    assert kernel.pull("answer") == 20
    assert "running" in shown(kernel, "%raykernel status")
    assert kernel.outputs()[0].code.startswith("rate = 2")

    assert not kernel.resize(num_cpus=1).moved
    assert kernel.info().resources == {"CPU": 1}
    assert kernel.info().pid == pid

    assert kernel.resize(label_selector={"name": "head"}).moved
    assert value(kernel, "scaled(4)") == 20
    assert not value(kernel, RUNS_0_1)


def test_a_kernel_that_hibernated_before_the_upgrade_wakes(site, get):
    assert site.old_client("text(raykernels.get('hibernated'), 'scaled(4)')") == "8"
    kernel = get("hibernated")
    assert not value(kernel, RUNS_0_1)
    assert value(kernel, "In[1].splitlines()[0]") == "rate = 2"


def test_an_old_client_goes_on_with_its_kernel(site):
    client = site.old_client
    assert client("text(owned, 'scaled(4)')") == "8"
    assert client("owned.restart()\ntext(owned, '\"rate\" in dir()')") == "False"
    reported("owned", "Restarted.")
    # Its actor is still 0.1's, and names the hook of `ray.init()` by the old path.
    hook = "import os, pkgutil; pkgutil.resolve_name(os.environ['RAY_RUNTIME_ENV_HOOK'])({'pip': []})['pip']"
    assert client(f"text(owned, {hook!r})") == "[]"
    assert client("owned.push(rate=7)\nowned.hibernate().saved") == ["os", "pkgutil", "rate"]
    assert client("owned.pull('rate')") == 7
    assert client("owned.resize(num_cpus=1)\nowned.info().resources") == {"CPU": 1}
    client("owned.close()")
    assert "owned" not in states()


def test_an_old_client_that_has_joined_ray_starts_a_new_kernel(site):
    client = site.old_client
    client(f"import ray\nray.init({site.cluster.address!r}, logging_level='ERROR') and None")
    assert client("fresh = start('fresh', 'kept')\ntext(fresh, 'scaled(4)')") == "8"
    assert "fresh" in client("[info.name for info in raykernels.list_kernels()]")
    # This is how a client talks to the relay when it can reach only Ray Client's port.
    through_actor_calls = """
        from raykernels.wire import frames
        relay = ray.get_actor("relay", namespace="raykernels")
        ray.get(relay.carry.remote("me", [frames.pack(frames.Kind.HELLO, frames.Hello((1,)))]))
        frames.kind_of(ray.get(relay.collect.remote("me"))[0]).name
    """
    assert client(through_actor_calls) == "WELCOME"
    client("fresh.close()")


def test_a_kernel_whose_files_were_replaced_imports_the_new_ones(get):
    kernel = get("untouched")
    assert value(kernel, RUNS_0_1)
    kernel.push(rate=5)
    assert kernel.pull("rate") == 5
    assert "untouched" in shown(kernel, "%raykernel status")
    assert "untouched" in shown(kernel, "%raykernel ls")
    assert "no kernel 'absent'" in kernel.execute("%raykernel use absent").error.evalue
    in_a_task = "import ray; ray.init()\nanswer = ray.get(ray.remote(num_cpus=0)(scaled).remote(4)); ray.shutdown()"
    assert value(kernel, f"{in_a_task}\nanswer") == 20

    kernel.execute("%raykernel resize --cpus 1").raise_for_error()
    assert value(kernel, "scaled(4)") == 20
    assert kernel.info().resources == {"CPU": 1}

    kernel.hibernate()
    assert value(kernel, "scaled(4)") == 20


def test_a_kernel_whose_files_were_replaced_goes_on_with_the_modules_that_it_had(get):
    kernel = get("used")
    assert "used" in shown(kernel, "%raykernel status")
    assert value(kernel, RUNS_0_1)
    kernel.hibernate()
    assert value(kernel, "scaled(4)") == 8


def test_a_client_whose_files_were_replaced_goes_on(site):
    client = site.replaced_client
    assert client("mine.push(rate=5)\nmine.pull('rate')") == 5
    assert "20" in client("mine.execute('scaled(4)')._repr_html_()")
    assert "mine" in client("raykernels.list_kernels()._repr_html_()")
    assert client("mine.restart()\ntext(mine, '\"rate\" in dir()')") == "False"
    reported("mine", "Restarted.")
    client.close()
    until(lambda: "mine" not in states(), what="the exit watcher ends the kernel")


@pytest.fixture(scope="module")
def old_kernel_process(release, tmp_path_factory):
    """A process that imported what a kernel of 0.1 does, before its files were replaced."""
    install = Install(tmp_path_factory.mktemp("install"), release)
    with install.program() as program:
        program("""
            import importlib, os, pathlib, socket, subprocess, sys, traceback
            import raykernels.node.forkserver, raykernels.node.template, raykernels.jupyter.magics
            from raykernels import errors, model
            raykernels.node.own.connect(pathlib.Path("/kernel"))
            None
        """)
        install.upgrade()
        yield program


@pytest.mark.parametrize(
    "path",
    [
        "node.snapshot:save",
        "node.running:gpu_used",
        "node.transfer:Transfers",
        "node.ray_hook:hook",
        "node.sandbox.no_ray:hook",
        "jupyter.commands:run",
        "jupyter.notebook:Notebook",
        "display:info_html",
        "client.api:start",
        "cluster.single_use:take_node",
    ],
)
def test_whichever_late_import_comes_first_gets_only_new_modules(old_kernel_process, path):
    module, name = path.split(":")
    in_a_fork = f"""
        if (child := os.fork()) == 0:
            try:
                assert callable(importlib.import_module("raykernels.{module}").{name})
                assert importlib.import_module("raykernels.model") is not model
                assert importlib.import_module("raykernels.node.inkernel.own").inside()
                assert raykernels.KernelDied is errors.KernelDied
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        os.waitpid(child, 0)[1]
    """
    assert old_kernel_process(in_a_fork) == 0


def test_an_old_actor_whose_files_were_replaced_can_call_the_old_service(release, tmp_path):
    """A spare that is claimed before `raykernels up` makes its handle then, and never makes another if it is bad."""
    install = Install(tmp_path, release)
    with install.program() as service, install.program() as actor:
        stored = service("""
            import ray
            from raykernels.cluster.controller import Controller
            from raykernels.cluster.relay import Relay
            classes = [ray.remote(kind).__ray_metadata__.modified_class for kind in (Controller, Relay)]
            ray.cloudpickle.dumps(classes).hex()
        """)
        actor("import inspect, pickle, raykernels.cluster.kernel_actor\nNone")
        install.upgrade()
        actor(f"classes = pickle.loads(bytes.fromhex({stored!r}))\nNone")
        assert actor("[len(inspect.signature(kind.call).bind(1, 2, 3).args) for kind in classes]") == [3, 3]


def test_an_old_template_actor_starts_the_new_fork_server(old_kernel_process):
    assert old_kernel_process("raykernels.node.template.Template([], 0, dict(os.environ), '/').alive")


def test_an_old_nanny_starts_the_new_kernel(old_kernel_process, tmp_path):
    for name in ("scratch", "tmp"):
        (tmp_path / name).mkdir()
    answer = old_kernel_process(f"""
        environment, protocol, folder = raykernels.node.environment, raykernels.node.protocol, {str(tmp_path)!r}
        claim = protocol.Claim(folder + "/scratch", folder, dict(), dict())
        variables = os.environ | environment.for_kernel(claim, pathlib.Path(folder))
        ours, theirs = socket.socketpair()
        command = [*environment.python_command("kernel"), str(theirs.fileno()), folder]
        kernel = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=variables)
        theirs.close()
        protocol.send(ours, claim)
        answer = protocol.receive(ours)
        kernel.kill()
        repr(answer)
    """)
    assert answer.startswith("Ready(")


@pytest.mark.parametrize("old", ["client.mourner", "cluster.boot", "cluster.embedded"])
def test_an_old_client_finds_the_programs_that_it_starts(old):
    assert callable(importlib.import_module(f"raykernels.{old}").main)
