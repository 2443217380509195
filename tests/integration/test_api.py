"""The Python API, on a cluster of several nodes."""

import asyncio
import contextlib
import json
import os
import signal
import stat
import time
from pathlib import Path

import psutil
import pytest
from support import Threads, alive, python, until, value

import raykernels
from raykernels import ExecutionTimeout, Infeasible, InvalidRequest, KernelDied, KernelNotFound, StartTimeout


@pytest.fixture(scope="module")
def kernel(cluster):
    with raykernels.start(num_cpus=0.1, name="api") as shared:
        yield shared


def test_the_contracts_example(cluster):
    code = f"""
        import ray, raykernels

        ray.init({cluster.address!r}, namespace="vision", runtime_env={{"env_vars": {{"OF_THE_JOB": "mine"}}}})
        with raykernels.start(resources={{"CPU": 1, "memory": "2Gi"}}, name="train") as kernel:
            result = kernel.execute("print('hi'); 6 * 7")
            assert (result.ok, result.stdout, result.text) == (True, "hi\\n", "42")
            assert kernel.info().namespace == "vision"
            assert ray.get_actor(kernel.actor_name, namespace="raykernels")._actor_id == kernel.actor._actor_id
            assert kernel.execute("import os; os.environ['OF_THE_JOB']").text == "'mine'"
        assert kernel.info().state == "dead" and kernel.actor is None
    """
    python(code, env={"RAYKERNELS_CLUSTER": "nowhere:1"})
    with raykernels.start() as other:
        assert value(other, "__import__('os').environ.get('OF_THE_JOB')") is None


def test_the_public_names_are_the_contracts():
    errors = "RayKernelsError InvalidRequest Infeasible QuotaExceeded StartTimeout ExecutionTimeout StateLoss"
    errors += " KernelNotFound KernelDied ClusterUnreachable AccessDenied IsolationUnavailable"
    others = "start get list_kernels probe_shm ray_workers Kernel Result KernelInfo State Checkpoint"
    assert sorted(raykernels.__all__) == sorted([*errors.split(), *others.split()])
    assert all(issubclass(getattr(raykernels, name), raykernels.RayKernelsError) for name in errors.split())
    assert all(callable(getattr(raykernels, name)) for name in others.split())


def test_the_client_never_imports_ray(cluster):
    python("import sys, raykernels; raykernels.start().execute('1'); assert 'ray' not in sys.modules")


def test_an_exception_is_a_result(kernel):
    result = kernel.execute("import sys; print('before'); print('warning', file=sys.stderr); 1 / 0")
    assert (result.ok, result.stdout, result.stderr, result.text) == (False, "before\n", "warning\n", None)
    assert (result.error.ename, result.outputs[-1]["output_type"]) == ("ZeroDivisionError", "error")
    with pytest.raises(raykernels.RayKernelsError, match="ZeroDivisionError: division by zero"):
        result.raise_for_error()


def test_outputs_are_nbformat_and_arrive_as_they_come(kernel, tmp_path):
    import nbformat

    gate = tmp_path / "gate"
    code = f"""
import os, time
handle = display('old', display_id=True)
print('waiting', flush=True)
while not os.path.exists({str(gate)!r}): time.sleep(0.01)
handle.update('new'); 'snow \\N{{SNOWMAN}}'
"""
    result = kernel.execute(
        code, timeout=60, on_output=lambda output: "waiting" in output.get("text", "") and gate.touch()
    )
    assert [output["output_type"] for output in result.outputs] == ["display_data", "stream", "execute_result"]
    assert (result.outputs[0]["data"]["text/plain"], result.text) == ("'new'", "'snow \N{SNOWMAN}'")
    cell = nbformat.v4.new_code_cell(outputs=nbformat.from_dict(result.outputs))
    nbformat.validate(nbformat.v4.new_notebook(cells=[cell]))


@pytest.mark.parametrize("code", ["import time; time.sleep(600)", "while True: print('flood')"])
def test_a_timeout_interrupts_the_cell_and_keeps_variables(kernel, code):
    kernel.execute("kept = 1")
    with pytest.raises(ExecutionTimeout, match=r"within 0\.5s"):
        kernel.execute(code, timeout=0.5)
    assert kernel.execute("kept", timeout=60).text == "1"


def test_a_timeout_never_interrupts_another_clients_cell(kernel, tmp_path):
    gate = tmp_path / "gate"
    with Threads() as threads, raykernels.get("api") as other:
        theirs = threads.submit(
            kernel.execute, f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)"
        )
        until(lambda: other.info().state == "busy")
        with pytest.raises(ExecutionTimeout):
            other.execute("time.sleep(600)", timeout=0.2)
        gate.touch()
        assert theirs.result().ok
        assert other.execute("1", timeout=60).ok


def test_interrupt_reaches_subprocesses(kernel):
    code = "import subprocess; subprocess.run('echo go; sleep 600', shell=True)"
    result = kernel.execute(
        code, timeout=60, on_output=lambda output: "go" in output.get("text", "") and kernel.interrupt()
    )
    assert result.error.ename == "KeyboardInterrupt"


def test_threads_and_a_running_loop(kernel):
    with Threads(8) as threads:
        assert list(threads.map(lambda n: kernel.execute(f"{n} * 2").text, range(40))) == [
            str(n * 2) for n in range(40)
        ]

    async def inside_a_loop():
        with raykernels.start() as other:
            return other.execute("'ok'").text

    assert asyncio.run(inside_a_loop()) == "'ok'"


def test_any_jupyter_client_can_join(kernel):
    kernel.execute("shared = 'seen'")
    assert stat.S_IMODE(os.stat(kernel.connection_file).st_mode) == 0o600
    client, seen = kernel.client(), []
    try:
        client.execute_interactive("print(shared)", output_hook=seen.append, timeout=60)
    finally:
        client.stop_channels()
    assert [message["content"]["text"] for message in seen if message["msg_type"] == "stream"] == ["seen\n"]


def test_get_and_list(start):
    mine = start(name="twin", namespace="ours")
    start(name="twin", namespace="theirs").execute("who = 'theirs'")
    assert [(info.name, info.id) for info in raykernels.list_kernels("ours")] == [("twin", mine.id)]
    with raykernels.get("twin", "theirs") as borrowed:
        assert borrowed.execute("who").text == "'theirs'"
    assert [info.state for info in raykernels.list_kernels("theirs")] == ["idle"]
    with pytest.raises(InvalidRequest, match="'twin' is in use"):
        start(name="twin", namespace="ours")
    mine.close()
    mine.close()
    with pytest.raises(KernelNotFound, match="it was closed"):
        raykernels.get("twin", "ours")
    with pytest.raises(KernelDied):
        mine.execute("1")
    assert start(name="twin", namespace="ours").id != mine.id


def test_reservations_show_in_ray_and_come_back(cluster, kernel, start):
    names = ("CPU", "GPU", "memory", "widget")
    until(lambda: cluster.free("CPU") == 7.9)
    before = [cluster.free(name) for name in names]
    mine = start({"CPU": 2, "widget": 0.5}, num_gpus=1, memory="1Gi")
    until(
        lambda: (
            [round(was - cluster.free(name), 4) for name, was in zip(names, before, strict=True)] == [2, 1, 2**30, 0.5]
        )
    )
    assert (mine.info().resources, mine.info().reserved) == ({"CPU": 2, "widget": 0.5, "GPU": 1, "memory": 2**30}, True)
    other = start(num_gpus=1)
    seen = [
        value(k, "import os\n[os.environ[n] for n in ('CUDA_VISIBLE_DEVICES', 'OMP_NUM_THREADS')]")
        for k in (mine, other, kernel)
    ]
    assert {seen[0][0], seen[1][0]} == {"0", "1"} and seen[2][0] == ""
    assert [threads for _, threads in seen] == ["2", "1", "1"]
    mine.close()
    os.kill(other.info().pid, signal.SIGKILL)
    until(lambda: [cluster.free(name) for name in names] == before)


def test_label_selectors_choose_the_node(cluster, start):
    nodes = cluster.ray("{node['Labels']['name']: node['NodeID'] for node in ray.nodes()}")
    for selector, expected in (({"name": "a"}, "a"), ({"name": "!in(a,head)"}, "b")):
        assert start(label_selector=selector).info().node_id == nodes[expected]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"num_gpus": 4}, r"GPU=4 \(the largest has 2\), and the cluster cannot grow. Ask for 2 or less"),
        ({"resources": {"widgets": 1}}, "Did you mean 'widget'"),
        ({"memory": "1Ti"}, r"memory=1 TiB \(the largest has 4 GiB\)"),
        ({"label_selector": {"name": "z"}}, "No node has the labels"),
        ({"num_gpus": 1, "label_selector": {"name": "b"}}, "the largest has 0"),
    ],
)
def test_what_can_never_fit_fails_at_once(start, arguments, words):
    with pytest.raises(Infeasible, match=words):
        start(**arguments)


def test_a_request_that_must_wait_says_so(cluster, start, capsys):
    holder = start({"widget": 2})
    with pytest.raises(StartTimeout, match=r"Waiting for CPU=1, widget=1: .* widget=0 free"):
        start({"widget": 1}, timeout=1)
    assert "Waiting for CPU=1, widget=1" in capsys.readouterr().err
    with Threads() as threads:
        waiting = threads.submit(start, {"widget": 1}, name="patient")
        until(
            lambda: [
                i for i in raykernels.list_kernels() if i.state == "pending" and "widget=0 free" in (i.reason or "")
            ]
        )
        holder.close()
        assert waiting.result().execute("1").ok
    until(lambda: cluster.free("widget") == 1)
    waiting.result().close()
    until(lambda: cluster.free("widget") == 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"resources": {"CPU": -1}}, "zero or more"),
        ({"num_cpus": float("nan")}, "finite"),
        ({"num_cpus": True}, "must be a number"),
        ({"resources": {"cpu": 1}}, "Did you mean 'CPU'"),
        ({"resources": [1]}, "must be a map"),
        ({"resources": {"GPU": 1}, "num_gpus": 1}, "twice"),
        ({"num_gpus": 1.5}, "whole ones"),
        ({"memory": "lots"}, "a size such as"),
        ({"memory": 4}, "Give a unit"),
        ({"memory": 1e30}, "more than Ray can count"),
        ({"num_cpus": 1e30}, "more than Ray can count"),
        ({"name": "a\ud800"}, "not usable"),
        ({"env": {"A": "\ud800"}}, "invalid text"),
        ({"resources": {"\udc80": 1}}, "lone surrogate"),
        ({"runtime_env": {"env_vars": {"A": "\ud800"}}}, "lone surrogate"),
        ({"namespace": "../x"}, "not usable"),
        ({"name": ""}, "not usable"),
        ({"label_selector": {"a": "b c"}}, "Ray's syntax"),
        ({"env": {"A": 1}}, "must be text"),
        ({"env": {"A=B": "1"}}, "cannot be a variable"),
        ({"grace": "soon"}, "a duration such as"),
        ({"isolation": "banana"}, "must be one of"),
        ({"workdir": "/no/such/folder"}, "must be a folder"),
        ({"profile": "huge"}, "no profile 'huge'. It has: small"),
        ({"preload": ["no such"]}, "names of modules"),
        ({"preload": ["no_such_module"]}, "No module named 'no_such_module'"),
        ({"runtime_env": {"pipp": ["x"]}}, "cannot have 'pipp'"),
        ({"runtime_env": {"pip": 3}}, "runtime_env is not valid"),
        ({"runtime_env": {"working_dir": "/no/such"}}, "does not exist"),
        ({"runtime_env": {"working_dir": "gcs://_ray_pkg_00.zip"}}, "could not be set up"),
        ({"kernel_name": "cobol"}, "no kernel called 'cobol'"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(cluster, kernel, start, arguments, words):
    with pytest.raises(InvalidRequest, match=words):
        start(**arguments)
    assert [info.name for info in raykernels.list_kernels("*")] == ["api"]
    until(lambda: cluster.free("CPU") == 7.9)


@pytest.mark.parametrize("address", ["127.0.0.1:1", "ray://127.0.0.1:1", "never-saved"])
def test_a_named_cluster_that_is_not_there_starts_no_other(address):
    with pytest.raises(raykernels.ClusterUnreachable, match=address):
        raykernels.start(cluster=address)
    assert not Path(os.environ["RAYKERNELS_HOME"], "embedded/log").exists()


def test_a_profile_gives_defaults_and_maxima(start):
    assert start(profile="small", memory="1Gi").info().resources == {"CPU": 0.5, "memory": 2**30}
    with pytest.raises(raykernels.QuotaExceeded, match="allows CPU=1 at most"):
        start(profile="small", num_cpus=2)


def test_restart_keeps_the_name_and_runs_exit_handlers(start, tmp_path):
    mine = start(env={"SECRET": "kept"})
    before = mine.info()
    mine.execute(f"import atexit; log = open({str(tmp_path / 'log')!r}, 'w'); log.write('unflushed')")
    mine.execute(f"atexit.register(open, {str(tmp_path / 'handler')!r}, 'w')")
    mine.restart()
    assert ((tmp_path / "log").read_text(), (tmp_path / "handler").exists()) == ("unflushed", True)
    assert value(mine, "import os\n['log' in dir(), os.environ['SECRET']]") == [False, "kept"]
    assert (mine.info().id, mine.info().actor_name) == (before.id, before.actor_name) and not alive(before.pid)


def test_restart_ends_a_cell_that_ignores_interrupts(start):
    mine = start()
    code = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    with Threads() as threads:
        stuck = threads.submit(mine.execute, code)
        until(lambda: mine.info().state == "busy")
        mine.restart()
        assert isinstance(stuck.exception(), KernelDied) or not stuck.result().ok
    assert mine.execute("1").ok


@pytest.mark.parametrize(
    ("code", "reason"),
    [("import os; os._exit(3)", "exited with code 3"), ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV")],
)
def test_a_death_has_a_reason_and_restart_revives(start, code, reason):
    mine = start(name="mortal")
    with pytest.raises(KernelDied, match=reason):
        mine.execute(code)
    assert mine.info().state == "dead" and reason in mine.info().reason
    assert mine.outputs()[-1].code == code
    mine.restart()
    assert mine.execute("1").ok and raykernels.get("mortal").id == mine.id


@pytest.mark.parametrize("how", ["close", "kernel", "nanny", "actor"])
def test_every_process_and_temporary_file_ends_with_the_kernel(cluster, start, how):
    mine = start()
    daemon = "setsid sh -c 'sleep 600 >/dev/null 2>&1 & echo $!'"
    pid, tmp = value(
        mine,
        f"import subprocess, tempfile\n[int(subprocess.check_output({daemon!r}, shell=True)), tempfile.gettempdir()]",
    )
    info = mine.info()
    assert alive(pid) and os.path.isdir(tmp)
    if how == "close":
        mine.close()
    else:
        victim = {"kernel": info.pid, "nanny": psutil.Process(info.pid).ppid()}.get(how) or cluster.pid_of(
            info.actor_name
        )
        os.kill(victim, signal.SIGKILL)
    until(lambda: not alive(pid) and not alive(info.pid) and not os.path.exists(tmp))
    until(lambda: mine.info().state == "dead")
    assert mine.info().reason


def test_secrets_reach_the_kernel_and_nothing_else(cluster, start):
    secret = f"secret-{time.time_ns()}"
    mine = start(env={"TOKEN": secret}, name="discreet")
    assert value(mine, "len(__import__('os').environ['TOKEN'])") == len(secret)
    assert value(start(), "__import__('os').environ.get('TOKEN')") is None
    files = {}
    for folder, _, names in os.walk(cluster.folder):
        for file in filter(Path.is_file, (Path(folder, name) for name in names)):
            with contextlib.suppress(FileNotFoundError):  # a draft, which has been renamed meanwhile
                files[file] = file.read_bytes()
    assert any(b"discreet" in data for data in files.values())
    assert not [file for file, data in files.items() if secret.encode() in data]
    assert secret not in json.dumps([process.info for process in psutil.process_iter(["cmdline"])])


def test_text_that_is_not_unicode_is_refused_and_the_kernel_goes_on(kernel):
    with pytest.raises(InvalidRequest, match="lone surrogate"):
        kernel.execute("'\ud800'", timeout=60)
    with pytest.raises(InvalidRequest, match="lone surrogate"):
        raykernels.get("\ud800")
    kernel.execute("from IPython.display import JSON; JSON({'huge': 10**30})", timeout=60).raise_for_error()
    assert kernel.outputs()[-1].outputs[0]["data"]["application/json"] == {"huge": str(10**30)}


def test_a_flood_arrives_whole_in_messages_of_a_bounded_size(kernel):
    sizes = []
    code = "print('x' * 9_999_999)\nfor _ in range(3000): print('x' * 9_999)"
    kernel.execute(code, timeout=120, on_output=lambda output: sizes.append(len(output["text"])))
    assert sum(sizes) == 40_000_000
    assert max(sizes) <= 2 * 2**20


def test_killing_its_actor_with_ray_ends_a_kernel(cluster, start):
    kernel = start()
    info = kernel.info()
    cluster.ray(f"ray.kill(ray.get_actor({info.actor_name!r}, namespace='raykernels'))")
    until(lambda: not alive(info.pid))
    with pytest.raises(KernelDied, match=r"its actor was killed with ray\.kill"):
        kernel.execute("1", timeout=60)
