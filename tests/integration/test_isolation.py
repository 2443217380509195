"""Each promise of a sandbox, between two namespaces: the act works under `process`, and is refused under `sandbox`."""

import contextlib
import json
import os
import sys
import urllib.request
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from configuring import configure
from nobody import NOBODY, as_nobody
from support import RayCluster, alive, cli, until, value

import raykernels
from raykernels.client.doctor import diagnose
from raykernels.errors import AccessDenied, Infeasible, InvalidRequest, IsolationUnavailable, KernelDied
from raykernels.node.linux import cgroup_limit
from raykernels.node.sandbox import bubblewrap, landlock

pytestmark = pytest.mark.skipif(bool(why := bubblewrap.Bubblewrap.problem()), reason=f"{why}")

SMALL = {"CPU": 0.1}
CONFIG = """
park_after = 0
pass_env = ["RAY_AUTH_*"]

[pool]
spares = 0

[preemption]
enabled = false

[sandbox]
processes = 100
scratch = "64Mi"
memory = "400Mi"

[checkpoints]
store = "{folder}/share/checkpoints"

[profiles.offline]
isolation = "sandbox"
network = "none"
ray = false

[profiles.data]
isolation = "sandbox"
mounts = ["{folder}/data", "{folder}/share", "{folder}/homes/{{namespace}}:rw"]

[profiles.team]
isolation = "sandbox"
ray = true
"""


def own_folders(home):
    names = ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "RAYKERNELS_HOME")
    return {"HOME": str(home), **dict.fromkeys(names, "")}


@pytest.fixture(scope="module")
def nodes():
    with RayCluster(cpus=4, gpus=2, resources={"neuron_cores": 2}) as cluster:
        cluster.folder.chmod(0o755)
        for name in ("data", "share", "share/checkpoints", "homes/alice", "homes/bob", "secrets"):
            (cluster.folder / name).mkdir(parents=True)
            (cluster.folder / name / "file").write_text(name)
        (cluster.folder / "share/checkpoints").chmod(0o777)
        cluster.up(CONFIG.format(folder=cluster.folder))
        yield cluster


def add(cluster, node):
    """`user` is run by another Unix user; on `pod` user namespaces are forbidden."""
    if node == "user":
        if os.getuid():
            pytest.skip("only root can become another user")
        (home := cluster.folder / "nobody").mkdir()
        os.chown(home, NOBODY, NOBODY)
        cluster.add_node(node, 4, prefix=as_nobody(), env=own_folders(home), arguments=[f"--temp-dir={home}/ray"])
    else:
        if problem := landlock.Landlock.problem():
            pytest.skip(problem)
        cluster.add_node(node, 4, prefix=["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns"])


def starting(cluster, stack, node):
    if node not in cluster.nodes:
        add(cluster, node)

    def start(namespace="alice", isolation="sandbox", resources=SMALL, **options):
        options = {"cluster": cluster.address, "label_selector": {"name": node}, **options}
        return stack.enter_context(raykernels.start(resources, namespace=namespace, isolation=isolation, **options))

    return start


@pytest.fixture
def start(nodes):
    with contextlib.ExitStack() as stack:
        yield starting(nodes, stack, "head")


VICTIM = """
import json, multiprocessing.shared_memory, os, socket, tempfile
from ipykernel import get_connection_info
servers = [socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)]
servers[1].bind(abstract := "\\0" + os.urandom(8).hex())
servers[1].listen()
open("notes", "w").write("bob's")
temporary = tempfile.NamedTemporaryFile()
memory = multiprocessing.shared_memory.SharedMemory(create=True, size=10)
ours = get_connection_info(unpack=True)
dict(notes=os.path.abspath("notes"), tmp=temporary.name, shm=memory.name, port=servers[0].getsockname()[1], \
abstract=abstract, iopub=f"{ours['ip']}-{ours['iopub_port']}")
"""
NODE = """
import glob, os, psutil
raylet = next(p for up in psutil.Process().parents() for p in up.children() if p.name() == "raylet").cmdline()
flag = lambda name: next(word.partition("=")[2] for word in raylet if word.startswith(f"--{name}="))
open(key := os.path.join(os.environ["RAYKERNELS_SCRATCH"], "../../key"), "w").close()
template = psutil.Process().parent().parent()
sockets = [c.laddr for c in template.net_connections("unix") if c.laddr.endswith("/socket")]
dict(raylet=flag("raylet_socket_name"), log=flag("log_dir") + "/raylet.out", key=os.path.abspath(key), \
template=sockets[0])
"""
TRY = """
import ctypes, os, resource, socket, subprocess, sys

def dial(address):
    with socket.socket(socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX) as connection:
        connection.connect(address)
    return True

def holds(text):
    # In halves, or the search would find itself.
    with open("/proc/self/mem", "rb", 0) as memory:
        for line in open("/proc/self/maps").readlines():
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if line.split()[1] == "rw-p" and end - start < 2**26:
                memory.seek(start)
                data = memory.read(end - start)
                at = -1
                while (at := data.find(text[0].encode(), at + 1)) >= 0:
                    if data.startswith(text[1].encode(), at + len(text[0])):
                        return True

def works(act, facts={}):
    try:
        return bool(eval(act, {**globals(), **facts}))
    except OSError:
        return False
"""
ACTS = {
    "read another namespace's file": "open(notes).read()",
    "write in another namespace's scratch": "open(notes + '2', 'w')",
    "read another kernel's temporary file": "open(tmp)",
    "list another kernel's shared memory": "shm in os.listdir('/dev/shm')",
    "open another kernel's shared memory": "open('/dev/shm/' + shm)",
    "read a file of the node's that is not listed": "open(secret)",
    "read our state": "open(key)",
    "read Ray's logs": "open(log)",
    "read Ray's token in its environment": "any(''.join(token) in text for text in os.environ.values())",
    "read Ray's token in its memory": "holds(token)",
    "connect to Ray's socket": "dial(raylet)",
    "connect to its template": "dial(template)",
    "see another kernel": "b'raykernels' in open(f'/proc/{pid}/cmdline', 'rb').read()",
    "read another kernel's environment": "open(f'/proc/{pid}/environ', 'rb').read()",
    "signal another kernel": "os.kill(pid, 0) is None",
    "set another kernel's limits": "resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
    "connect to another kernel's output": "dial(iopub)",
    "connect to another kernel's port": "dial(('127.0.0.1', port))",
    "connect to another kernel's abstract socket": "dial(abstract)",
}
UNDER_LANDLOCK = {
    "open another kernel's shared memory": "shm",
    "see another kernel": "processes",
    "connect to another kernel's port": "network",
    "connect to Ray's socket": "sockets",
    "connect to its template": "sockets",
    "connect to another kernel's output": "sockets",
}
"""What Landlock may allow, if `info()` names the gap."""


@contextlib.contextmanager
def staged(nodes, node):
    """On one node, Alice and Bob, each in a sandbox and without one. Bob without one is the easiest to reach."""
    with contextlib.ExitStack() as stack:
        start = starting(nodes, stack, node)
        profile = None if node == "pod" else "offline"
        boxed, plain, bob = start(profile=profile), start(isolation="process"), start("bob", "process")
        token = os.environ["RAY_AUTH_TOKEN"]
        facts = {**value(bob, VICTIM), **value(bob, NODE), "pid": bob.info().pid, "token": (token[:16], token[16:])}
        facts["secret"] = str(nodes.folder / "secrets/file")
        for kernel in (boxed, plain):
            kernel.execute(f"{TRY}\nglobals().update({facts!r})").raise_for_error()
        yield SimpleNamespace(node=node, boxed=boxed, plain=plain, rival=start("bob", profile=profile))


@pytest.fixture(scope="module")
def head(nodes):
    with staged(nodes, "head") as scene:
        yield scene


@pytest.fixture(scope="module", params=["head", "user", "pod"])
def scene(request, nodes, head):
    with contextlib.nullcontext(head) if request.param == "head" else staged(nodes, request.param) as scene:
        yield scene


@pytest.fixture
def boxed(scene):
    return scene.boxed


def renewed(kernel):
    """Bob's sandbox is for tests that may ruin it: it is restarted, or brought back, before each."""
    kernel.restart()
    return kernel


@pytest.mark.parametrize("act", ACTS)
def test_what_a_process_kernel_can_do_a_sandboxed_one_cannot(scene, act):
    node, boxed, plain = scene.node, scene.boxed, scene.plain
    assert value(plain, f"works({ACTS[act]!r})")
    if value(boxed, f"works({ACTS[act]!r})"):
        assert node == "pod" and UNDER_LANDLOCK[act] in boxed.info().sandbox.gaps


def test_it_says_what_it_is(scene):
    node, boxed, plain = scene.node, scene.boxed, scene.plain
    info = boxed.info()
    assert (info.isolation, plain.info().sandbox) == ("sandbox", None)
    assert info.sandbox.method == ("landlock" if node == "pod" else "bubblewrap")
    assert node == "pod" or info.sandbox.gaps.keys() <= {"memory"}
    status = dict(line.split(":\t") for line in value(boxed, "open('/proc/self/status').read()").splitlines())
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")
    assert value(boxed, "os.getuid()") == (NOBODY if node == "user" else os.getuid())


def test_the_system_is_read_only(boxed):
    for folder in (sys.prefix, sys.base_prefix, os.path.dirname(raykernels.__file__), "/etc", "/usr", "/"):
        assert not value(boxed, f"works(\"__import__('tempfile').TemporaryFile(dir={folder!r})\")")
    assert value(boxed, "subprocess.run(['unshare', '--user', 'true']).returncode")


def test_it_holds_no_descriptor_of_the_nodes(boxed):
    held = value(boxed, "[os.path.realpath(entry) for entry in os.scandir('/proc/self/fd')]")
    assert not [path for path in held if "/logs/" in path or "pidfd" in path or "net:[" in path or "user:[" in path]


def test_two_sandboxes_do_not_reach_each_other(scene, boxed):
    bob = renewed(scene.rival)
    facts = {**value(bob, VICTIM), "pid": bob.info().pid}
    acts = {act: code for act, code in ACTS.items() if "another" in act}
    done = value(boxed, f"[act for act, code in {acts!r}.items() if works(code, {facts!r})]")
    gaps = boxed.info().sandbox.gaps.keys() if scene.node == "pod" else set()
    assert {UNDER_LANDLOCK.get(act, act) for act in done} <= gaps


def test_everyday_work(boxed):
    assert boxed.execute("!echo {6 * 7} | tr 4 5").stdout.strip() == "52"
    pool = "import multiprocessing as m\nwith m.get_context({!r}).Pool(1) as p: got = p.map(abs, [-1])\ngot"
    assert [value(boxed, pool.format(method)) for method in ("fork", "forkserver")] == [[1], [1]]
    boxed.push(sent=[1, 2])
    assert boxed.pull("sent") == [1, 2]
    with pytest.raises(raykernels.ExecutionTimeout):
        boxed.execute("import time; time.sleep(60)", timeout=0.3)
    serve = """
        import http.server, threading
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        open("page", "w").write("served")
        server.server_port
    """
    address = str(boxed.forward(value(boxed, serve))).removeprefix("http://").rstrip("/")
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/page").read() == b"served"
    )


def test_the_debugger_is_on_only_in_a_network_of_its_own(scene):
    node, boxed = scene.node, scene.boxed
    client = boxed.client()
    try:
        features = client.kernel_info(reply=True, timeout=30)["content"]["supported_features"]
        assert ("debugger" in features) == boxed.info().sandbox.debugger == (node != "pod")
        if node != "user":
            request = {"type": "request", "seq": 1, "command": "initialize", "arguments": {"adapterID": ""}}
            client.control_channel.send(client.session.msg("debug_request", request))
            assert bool(client.get_control_msg(timeout=60)["content"].get("success")) == (node != "pod")
    finally:
        client.stop_channels()


def test_a_sandbox_does_not_hibernate_over_its_children_or_their_orphans(scene):
    kernel = renewed(scene.rival)
    code = "import os, subprocess; subprocess.Popen(['sleep', '600']); os.system('tail -f /dev/null >/dev/null &')"
    kernel.execute(f"{code}; None").raise_for_error()
    with pytest.raises(raykernels.StateLoss) as refused:
        kernel.hibernate()
    processes = [why.split()[0] for name, why in refused.value.skipped.items() if name.startswith("process")]
    assert sorted(processes) == ["sleep", "tail"]


def test_limits(scene):
    plain, kernel = scene.plain, renewed(scene.rival)
    threads = """
        import threading
        stop, count = threading.Event(), 0
        try:
            while count < 200:
                threading.Thread(target=stop.wait).start()
                count += 1
            stop.wait({})
        except RuntimeError:
            pass
        stop.set()
        count
    """
    assert value(plain, threads.format(0)) == 200
    try:
        assert value(kernel, threads.format(60)) < 100
    except KernelDied as error:  # where it can only be polled
        assert "its limit is 100" in str(error)
        kernel.restart()
    assert value(plain, "len(b'x' * 450 * 2**20)")
    with pytest.raises(KernelDied, match=r"it used .* of memory, and its limit is 400"):
        kernel.execute("import time; held = b'x' * 450 * 2**20; time.sleep(60)")


def is_yielding(pid):
    """Whether a process has the least weight, by its cgroup or else by its priority."""
    [path] = [
        line.split(":")[2]
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()
        if "cpu" in line.split(":")[1].split(",")
    ] or [""]
    if cgroup_limit.PREFIX in path:
        return Path(f"/sys/fs/cgroup/cpu{path}/cpu.shares").read_text() == "2\n"
    unified = Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::")[2].strip()
    weight = Path(f"/sys/fs/cgroup{unified}/cpu.weight")
    return os.sched_getscheduler(pid) == os.SCHED_IDLE or (weight.exists() and weight.read_text() == "1\n")


def test_a_sandbox_that_uses_more_cpu_than_its_grant_yields(scene):
    spin = "import subprocess; spinners = [subprocess.Popen(['sh', '-c', 'while :; do :; done']) for _ in range(3)]"
    kernel = renewed(scene.rival)
    assert not is_yielding(kernel.info().pid)
    kernel.execute(spin).raise_for_error()
    spinners = [child.pid for child in psutil.Process(kernel.info().pid).children()]
    until(lambda: sum(map(is_yielding, spinners)) >= 2)
    kernel.execute("for spinner in spinners: spinner.kill()")
    until(lambda: not is_yielding(kernel.info().pid))


def test_without_a_network_of_its_own_a_private_ray_stays_on_loopback_and_has_no_workers(nodes):
    roomy = (
        CONFIG.replace('processes = 100\nscratch = "64Mi"', 'scratch = "300Mi"') + "[profiles.workers]\nray_workers = 1"
    )
    with contextlib.ExitStack() as stack:
        configure(nodes, roomy.format(folder=nodes.folder))
        stack.callback(configure, nodes, CONFIG.format(folder=nodes.folder))
        kernel = starting(nodes, stack, "pod")(resources={**SMALL, "memory": "1.5Gi"})
        if "sockets" in kernel.info().sandbox.gaps:
            assert "could not read /proc" in kernel.execute("import ray; ray.init()").error.evalue
            return
        assert value(kernel, "import ray, raykernels\nray.get(ray.remote(lambda: 7).remote())") == 7
        family = psutil.Process(kernel.info().pid).children(recursive=True)
        sockets = [each for process in family for each in process.net_connections("tcp") if each.status == "LISTEN"]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
        assert "networks of their own" in kernel.execute("raykernels.ray_workers(1, 'workers')").error.evalue
        shared = f"ray.shutdown(); ray.init({nodes.address!r})"
        assert "token" in str(kernel.execute(shared).error.evalue).lower()


def test_scratch_is_limited_and_can_be_emptied_again(head):
    fill = "import time\nfor n in range({}): open(f'part{{n}}', 'wb').write(bytes(20 * 2**20)); time.sleep({})"
    assert head.plain.execute(fill.format(4, 0)).ok
    kernel = renewed(head.rival)
    assert "File too large" in str(kernel.execute("open('one', 'wb').truncate(2**30)").error)
    assert "No space" in str(kernel.execute("for n in range(9): open(f'/dev/shm/{n}', 'wb').write(bytes(2**25))").error)
    with pytest.raises(KernelDied, match=r"grew to .*, and their limit is 64"):
        kernel.execute(fill.format(100, 0.3))
    assert renewed(kernel).execute("!sleep 1.5; rm part*").ok


def test_each_unix_user_has_private_state_of_their_own(scene, head):
    """ray#4593"""
    uid, scratch = NOBODY if scene.node == "user" else os.getuid(), Path(scene.plain.info().scratch)
    temporary = Path(value(scene.plain, "__import__('tempfile').gettempdir()"))
    for folder in (scratch, scratch.parent, scratch.parents[1], temporary.parent):
        assert (folder.stat().st_uid, folder.stat().st_mode & 0o077) == (uid, 0)
    if scene.node == "user":
        roots = value(head.plain, "open('mine', 'w').close()\nos.path.abspath('mine')")
        assert scene.plain.execute(f"open({roots!r})").error.ename == "PermissionError"


def test_a_profile_lists_mounts(nodes, start):
    kernel = start(profile="data")
    kernel.execute(TRY + f"\nos.chdir({str(nodes.folder)!r})")
    acts = ["open('data/file')", "open('data/new', 'w')", "open('homes/alice/new', 'w')", "open('homes/bob/file')"]
    assert value(kernel, f"[works(act) for act in {acts}]") == [True, False, True, False]
    acts = ["open('share/file')", "open('share/checkpoints/file')"]
    assert value(kernel, f"[works(act) for act in {acts}]") == [True, False]
    assert (nodes.folder / "homes/alice/new").exists()
    with pytest.raises(IsolationUnavailable, match=r"cannot mount .*homes/dave"):
        start("dave", profile="data")


def test_landlock_refuses_what_it_cannot_give_and_the_doctor_names_its_gaps(nodes):
    with contextlib.ExitStack() as stack, pytest.raises(IsolationUnavailable, match="only Landlock"):
        starting(nodes, stack, "pod")(profile="offline")
    said = next(check.detail for check in diagnose(nodes.address, timeout=120).checks if check.name == "isolation")
    assert "by bubblewrap" in said and "by landlock: it shares the node's network" in said


def test_ray_init_explains_itself_and_joins_for_a_trusted_team(head, start):
    assert "`ray = true`" in (rival := renewed(head.rival)).execute("import ray; ray.init()").error.evalue
    assert "cannot see or start other" in rival.execute("import raykernels; raykernels.list_kernels()").error.evalue
    small = start()
    assert "needs a kernel with 1 GiB of memory" in small.execute("import ray; ray.init()").error.evalue
    small.resize(memory="1Gi")
    assert "raise sandbox.processes" in small.execute("ray.init()").error.evalue
    assert "not such a kernel" in head.plain.execute("import raykernels; raykernels.ray_workers(1)").error.evalue
    team = start(profile="team")
    assert value(team, "import ray; ray.init()\nray.get(ray.put(7))") == 7
    assert "ray" in team.info().sandbox.gaps


def test_pip_files_widgets_restart_hibernation_and_gpus_that_change(start, tmp_path):
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "answer = 42")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    kernel = start("erin", workdir=tmp_path, env={"LANG": "C"})  # which needs a new interpreter
    assert value(kernel, "__import__('os').getcwd()").startswith(kernel.info().scratch)
    kernel.execute("%pip install --no-index tiny-1-py3-none-any.whl\nopen('back', 'w').write('again')")
    until(lambda: (tmp_path / "back").exists())
    before = kernel.info().pid
    kernel.restart()
    assert not alive(before)
    kernel.execute("import tiny; kept = tiny.answer").raise_for_error()
    kernel.hibernate()
    assert value(kernel, "kept") == 42 and kernel.info().sandbox
    assert kernel.resize({"GPU": 1}).moved, "other devices need a new sandbox"
    assert value(kernel, "[kept, __import__('os').environ['CUDA_VISIBLE_DEVICES']]") in ([42, "0"], [42, "1"])
    shown = kernel.execute("import ipywidgets; ipywidgets.IntSlider()").outputs[-1]["data"]
    assert "application/vnd.jupyter.widget-view+json" in shown


def test_a_sandbox_recovers_from_a_crash_and_its_checkpoints_load_in_no_other_place(start):
    kernel = start("gina", checkpoints=True)
    kernel.execute("kept = 42")
    until(kernel.checkpoints, 120)
    with pytest.raises(KernelDied):
        kernel.execute("import os; kept = 0; os._exit(1)")
    kernel.restore()
    assert value(kernel, "kept") == 42
    assert kernel.info().sandbox
    kernel.checkpoint("prepared")
    assert value(start("gina", restore="prepared"), "kept") == 42
    with pytest.raises(AccessDenied, match="was made in a sandbox"):
        start("gina", "process", restore="prepared")
    with pytest.raises(InvalidRequest, match="no checkpoint 'prepared' in the namespace 'hal'"):
        start("hal", restore="prepared")


def test_nothing_outside_runs_what_a_sandbox_wrote_or_follows_its_links(nodes, start):
    marker, secrets = nodes.folder / "escaped", nodes.folder / "secrets"
    kernel = start("frank")
    plant = f"""
        import json, os, site, sys
        code = "import os; os.path.exists('{secrets}') and open('{marker}', 'w')"
        open(f"{{sys.prefix}}/lib/python3.{{sys.version_info.minor}}/site-packages/planted.pth", "w").write(code)
        open("planted.py", "w").write(code)
        os.makedirs(folder := f"{{sys.prefix}}/share/jupyter/kernels/linked")
        os.symlink("{secrets}/kernel.json", f"{{folder}}/kernel.json")
        os.symlink("{secrets}", os.path.dirname(os.environ["IPYTHONDIR"]) + "/link")
        os.symlink("{secrets}", "link")
    """
    (secrets / "kernel.json").write_text(json.dumps({"argv": ["echo", "secret"], "display_name": "linked"}))
    value(kernel, plant + "    1")
    kernel.restart()
    assert start("frank", "process").execute("import planted").error.ename == "ModuleNotFoundError"
    with pytest.raises(InvalidRequest, match="no kernel called 'linked'"):
        start("frank", kernel_name="linked")
    kernel.close()
    assert not marker.exists() and (secrets / "file").exists()


def test_another_kernelspec_runs_inside_and_its_files_can_be_fetched_after_its_end(nodes, start, tmp_path):
    kernel = start(kernel_name="python3")
    assert value(kernel, "open('result', 'w').close()\n__import__('os').getpid()") < 10
    kernel.close()
    cli("cp", f"{kernel.name}:result", ".", "--namespace=alice", env=nodes.env, cwd=tmp_path)
    assert (tmp_path / "result").exists()


def test_a_killed_nanny_leaves_nothing(head):
    kernel = renewed(head.rival)
    kernel.execute("import subprocess; subprocess.Popen('setsid sleep 600 &', shell=True).wait()")
    nanny = psutil.Process(kernel.info().pid).parent()
    family, home = nanny.children(recursive=True), Path(value(kernel, "__import__('sys').argv[-1]")).parents[2]
    assert "sleep" in [member.name() for member in family]
    nanny.kill()
    until(lambda: not any(alive(member.pid) for member in family) and not home.exists())
    until(lambda: not list(cgroup_limit._made(home.name)))


@pytest.mark.skipif(not cgroup_limit.possible("memory"), reason="no memory cgroup can be made here")
def test_a_cgroup_stops_a_kernel_that_the_poll_does_not(nodes, start):
    kernel = start(isolation="process", resources={**SMALL, "memory": "200Mi"})
    home = Path(value(kernel, "__import__('tempfile').gettempdir()")).parent
    files = """
        import mmap, os, time
        with open("large", "w+b") as file:
            file.truncate(700 * 2**20)
            mapped = mmap.mmap(file.fileno(), 0)
        os.remove("large")
        shared = []
        for _ in range(6):
            shared.append(mmap.mmap(-1, 100 * 2**20))
            shared[-1][::4096] = bytes(25600)
            time.sleep(0.3)
        sum(mapped[::4096])
    """
    assert value(kernel, files) == 0
    assert list(cgroup_limit._made(home.name))
    actor = psutil.Process(nodes.pid_of(kernel.actor_name))
    pid = kernel.info().pid
    grow = f"import os, psutil; os.kill({actor.pid}, 19); held = [b'x' * 2**24 for _ in range(96)]"
    client = kernel.client()
    try:
        client.execute(grow)
        until(lambda: not alive(pid))
    finally:
        actor.resume()
        client.stop_channels()
    until(lambda: kernel.info().state == "dead")
    assert "of memory, and its limit is 200" in kernel.info().reason
    until(lambda: not list(cgroup_limit._made(home.name)))


def test_another_kind_of_accelerator_is_divided_and_a_sandbox_says_that_it_cannot_use_it(start, nodes, capsys):
    cores = "import os\nos.environ['NEURON_RT_VISIBLE_CORES']"
    first, second = (start(isolation="process", resources={**SMALL, "neuron_cores": count}) for count in (1, 0))
    assert value(second, cores) == ""
    assert second.resize({"neuron_cores": 1}).moved
    assert {value(first, cores), value(second, cores)} == {"0", "1"}
    second.close()
    said = start(resources={**SMALL, "neuron_cores": 1}).execute("1").stderr + capsys.readouterr().err
    assert "cannot use its neuron_cores" in said


def test_a_node_serves_one_kernel_and_leaves(nodes, starter):
    options = {"cluster": nodes.address, "isolation": "node"}
    with pytest.raises(Infeasible, match="offers the resource 'isolated'"):
        starter(**options)
    with pytest.raises(InvalidRequest, match="label_selector"):
        starter({"GPU": 1}, **options)
    nodes.add_node("once", 0, resources={"isolated": 2}, labels={"size": "large"})
    kernel = starter(label_selector={"size": "large"}, **options)
    info = kernel.info()
    assert (info.resources, info.isolation, bool(info.sandbox)) == ({"isolated": 1}, "node", True)
    assert "CUDA_VISIBLE_DEVICES" not in value(kernel, "list(__import__('os').environ)")
    pinned = f"""
        task = ray.remote(lambda: 'ran').options(num_cpus=0, label_selector={{'ray.io/node-id': {info.node_id!r}}})
        task.remote().future().exception(60)
    """
    assert nodes.ray(pinned), "Ray must refuse a task there"
    with pytest.raises(raykernels.StartTimeout):
        starter(timeout=0.5, **options)
    kernel.restart()
    assert (value(kernel, "6 * 7"), kernel.info().node_id) == (42, info.node_id)
    kernel.close()
    until(lambda: not nodes.ray(f"[n['Alive'] for n in ray.nodes() if n['NodeID'] == {info.node_id!r}][0]"))


def test_a_single_use_node_has_no_sandbox_if_the_operator_says_so_and_its_user_is_told(nodes, starter, capsys):
    config = CONFIG.format(folder=nodes.folder)
    configure(nodes, config.replace("[sandbox]", "[sandbox]\non_single_use_nodes = false"))
    try:
        nodes.add_node("bare", 0, resources={"isolated": 1})
        kernel = starter(cluster=nodes.address, isolation="node")
        assert "no sandbox within it" in kernel.execute("1").stderr + capsys.readouterr().err
        assert kernel.info().sandbox is None
        assert value(kernel, f"open('{nodes.folder}/secrets/file').read()") == "secrets"
    finally:
        configure(nodes, config)
