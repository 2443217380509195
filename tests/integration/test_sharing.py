"""Parking, hibernating, moving, limits and quotas, and the service's own crashes: on a cluster that may be hurt."""

import os
import shutil
import signal
import stat
import urllib.request
from pathlib import Path

import nbformat
import pytest
from kernelspecs import install, messages_until_idle, run, running, text_of
from nbformat.v4 import new_code_cell, new_notebook
from support import RayCluster, Threads, alive, cli, cli_json, free_port, until, value

import raykernels
from raykernels import KernelDied, QuotaExceeded, StateLoss

CONFIG = """
park_after = 2
park_gpus_after = 4
[pool]
spares = 1
[quotas.small]
kernels = 2
resources = { GPU = 1 }
"""
HEAD, GPU = {"label_selector": {"name": "head"}}, {"label_selector": {"name": "gpu"}}
METRICS_PORT = free_port()


@pytest.fixture(scope="module")
def own():
    checks = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "1000"}
    arguments = [f"--metrics-export-port={METRICS_PORT}"]
    with RayCluster(cpus=2, env=checks, needs=("metrics", "logs"), arguments=arguments) as cluster:
        cluster.add_node("gpu", 2, gpus=2)
        cluster.up(CONFIG)
        yield cluster


@pytest.fixture
def start(own, starter, monkeypatch):
    monkeypatch.setenv("RAYKERNELS_CLUSTER", own.address)
    return starter


def state_of(kernel, state):
    return until(lambda: kernel.info().state == state, what=state)


def story(kernel):
    return " ".join(
        entry["text"] for entry in cli_json("explain", kernel.name, "--namespace", kernel.info().namespace)["story"]
    )


def waiting_for(gate):
    return f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"


def test_an_idle_kernel_gives_back_its_cpus_then_its_unused_gpus(own, start):
    kernel = start(num_cpus=2, num_gpus=1, memory="1Gi")
    kernel.execute("kept = 42")
    kernel.execute("import sys; told = []; sys.addaudithook(lambda event, a: event == 'os.putenv' and told.append(a))")
    kernel.execute("""
import time
def slowly(text):
    began = time.monotonic()
    while time.monotonic() < began + 1.5: pass
    return []
get_ipython().Completer.custom_matchers.append(slowly)""").raise_for_error()
    state_of(kernel, "parked")
    until(lambda: [own.free(name) for name in ("CPU", "GPU", "memory")] == [4, 2, 7 * 2**30])
    client = kernel.client()
    assert "kept" in client.complete("kep", reply=True, timeout=60)["content"]["matches"]
    client.stop_channels()
    assert kernel.info().state == "parked"
    taker = start(num_cpus=0, num_gpus=1)
    gpus = [value(k, "__import__('os').environ['CUDA_VISIBLE_DEVICES']") for k in (taker, kernel)]
    assert sorted(gpus) == ["0", "1"] and kernel.execute("kept").text == "42" and kernel.info().reserved
    assert value(kernel, "(b'CUDA_VISIBLE_DEVICES', b'') in told"), "it must not see a GPU that it has given back"


def test_kernels_that_waited_for_their_gpus_park_too(own, start):
    holder = start(num_cpus=0, num_gpus=2)
    holder.execute("import subprocess; busy = subprocess.Popen('while :; do :; done', shell=True)")
    with Threads() as threads:
        waiting = [threads.submit(start, num_gpus=1, name=name) for name in ("first", "second")]
        until(lambda: sum("Waiting" in (info.reason or "") for info in raykernels.list_kernels()) == 2)
        holder.close()
        kernels = [future.result() for future in waiting]
    for kernel in kernels:
        until(lambda kernel=kernel: "Parked: gave back CPU=1." in story(kernel))


def test_a_kernel_that_works_in_the_background_is_not_parked(start):
    working, resting = start(**HEAD), start(**GPU)
    working.execute("import subprocess; child = subprocess.Popen('while :; do :; done', shell=True)")
    resting.execute("1")
    state_of(resting, "parked")
    resting.execute("1")
    state_of(resting, "parked")
    assert working.info().state == "idle"
    working.execute("child.kill()")
    state_of(working, "parked")


def test_an_idle_kernel_makes_room_and_its_next_cell_waits_visibly(start, tmp_path, capsys):
    first = start(num_cpus=2, **HEAD)
    first.execute("kept = 1")
    second = start(num_cpus=2, **HEAD)
    assert first.info().state == "parked"
    with Threads() as threads:
        working = threads.submit(second.execute, waiting_for(tmp_path / "gate"))
        state_of(second, "busy")
        waiting = threads.submit(first.execute, "kept = 2")
        until(lambda: "Waiting for CPU=2: its node has CPU=0 free" in capsys.readouterr().err)
        first.interrupt()
        assert waiting.result().error.ename == "KeyboardInterrupt"
        waiting = threads.submit(first.execute, "kept")
        (tmp_path / "gate").touch()
        assert working.result().ok and waiting.result().text == "1"


def test_an_idle_kernel_hibernates_and_wakes_on_the_same_ports(own, start):
    with running(install("sleepy", "provisioner", "--idle-timeout=1", "--name=sleepy", "--env=TOKEN=sesame")) as (
        manager,
        client,
    ):
        code = "import json as j, time\nclass A: pass\na = b = A()\ntime.sleep(3); print('outlasted')"
        assert run(client, code) == "outlasted\n"
        [awake] = raykernels.list_kernels()
        until(lambda: raykernels.list_kernels()[0].state == "hibernated" and not alive(awake.pid))
        assert client.kernel_info(reply=True, timeout=60)["content"]["implementation"] == "ipython"
        assert manager.is_alive() and raykernels.list_kernels()[0].actor_name is None
        files = list(own.folder.glob("home/state/*/snapshots/*"))
        assert files and all(stat.S_IMODE(file.stat().st_mode) == 0o600 for file in files)
        code = "import os; print(a is b, isinstance(a, A), j.dumps(1), os.environ['TOKEN'])"
        assert run(client, code) == f"[raykernels] The kernel woke on {awake.host}.\nTrue True 1 sesame\n"
    assert not list(own.folder.glob("home/state/*/snapshots/*"))


def test_what_would_be_lost_keeps_a_kernel_awake(start):
    kernel = start(idle_timeout=3)
    kernel.execute("kept = 1; numbers = (n for n in range(3))")
    until(lambda: "numbers" in (kernel.info().reason or ""))
    assert kernel.info().state == "parked"
    with pytest.raises(StateLoss, match="numbers"):
        kernel.hibernate()
    assert kernel.execute("next(numbers)").text == "0"
    assert list(kernel.hibernate(force=True).skipped) == ["numbers"]
    assert (kernel.info().state, kernel.actor_name) == ("hibernated", None)
    assert "next(numbers)" in [cell.code for cell in kernel.outputs()]
    assert value(kernel, "[kept, 'numbers' in dir()]") == [1, False]


def test_a_doubt_keeps_a_kernel_awake_but_does_not_stop_a_user(start, capsys):
    kernel = start(idle_timeout=3)
    kernel.execute("import json, socket; kept = 1; json.peer = socket.socket()")
    until(lambda: "may change json.peer" in (kernel.info().reason or ""))
    assert "may change json.peer" in cli("ls").stdout
    assert "Did not hibernate, which may change json.peer" in cli("explain", kernel.name).stdout
    assert list(cli_json("hibernate", kernel.name)[kernel.name]["doubts"]) == ["json.peer"]
    assert kernel.execute("kept").text == "1"
    assert f"woke on {kernel.info().host}. These may differ: json.peer (it has changed" in capsys.readouterr().err


def test_a_kernel_hibernates_itself_and_loads_again_what_failed(start, tmp_path, capsys):
    kernel = start()
    (needed := tmp_path / "needed").write_text("x")
    kernel.execute(f"table = {{'good': 1, 'file': open({str(needed)!r})}}\n%raykernel hibernate")
    state_of(kernel, "hibernated")
    needed.unlink()
    cli("resize", kernel.name, "--cpus", "0.5")
    assert kernel.execute("table['good']").text == "1"
    assert "These did not come back: table (it does not come back (FileNotFoundError" in capsys.readouterr().err
    assert kernel.info().resources == {"CPU": 0.5}
    needed.write_text("mended")
    assert kernel.execute("%raykernel retry").stdout == "These are whole again: table.\n"
    assert kernel.execute("table['file'].read()").text == "'mended'"


def test_a_failed_save_leaves_the_kernel_as_it_was(own, start):
    kernel = start()
    kernel.execute("kept = 1")
    [state] = own.folder.glob("home/state/*")
    shutil.rmtree(state / "uploads", ignore_errors=True)
    (state / "uploads").touch()
    try:
        with pytest.raises(raykernels.RayKernelsError):
            kernel.hibernate()
    finally:
        (state / "uploads").unlink()
    assert kernel.execute("kept").text == "1"


def test_resize_in_place_and_by_moving(own, start):
    kernel = start(**HEAD)
    kernel.execute("import os; kept = [1]; stuck = (n for n in kept)")
    before, client = kernel.info(), kernel.client()
    assert not kernel.resize(num_cpus=2, memory="1Gi").moved
    assert (kernel.info().pid, value(kernel, "os.environ['OMP_NUM_THREADS']")) == (before.pid, "2")
    until(lambda: own.free("memory") == 7 * 2**30)
    with pytest.raises(raykernels.Infeasible):
        kernel.resize(num_gpus=3, label_selector={})
    with pytest.raises(StateLoss, match="stuck"):
        kernel.resize(num_gpus=1, label_selector={})
    fatal = "__import__('os').environ['CUDA_VISIBLE_DEVICES'] and __import__('os')._exit(3)"
    kernel.execute(f"class DiesOnAGpu:\n    def __reduce__(self): return eval, ({fatal!r},)\nstuck = DiesOnAGpu()")
    with pytest.raises(raykernels.RayKernelsError, match=r"nothing has changed.*exited with code 3") as failure:
        kernel.resize(num_gpus=1, label_selector={})
    assert not isinstance(failure.value, KernelDied)
    assert kernel.execute("del stuck").ok and kernel.info().resources == {"CPU": 2, "memory": 2**30}
    assert kernel.resize(num_gpus=1, label_selector={}).moved
    assert kernel.info().node_id != before.node_id and not alive(before.pid)
    assert run(client, "print(kept, len(os.environ['CUDA_VISIBLE_DEVICES']))") == "[1] 1\n"
    client.stop_channels()
    assert not kernel.resize(num_gpus=0, memory=0).moved
    until(lambda: (own.free("GPU"), own.free("memory")) == (2, 8 * 2**30))


def test_cells_queued_behind_a_resize_run_after_it(start):
    with running(install("growing", "provisioner", "--label=name=head")) as (_, client):
        codes = [
            "import os; ran = []",
            "%raykernel resize --gpus 1 --label name=gpu",
            "ran.append(os.environ['CUDA_VISIBLE_DEVICES'])",
        ]
        requests = [client.execute(code) for code in [*codes, "print(len(ran), ran[0].isdigit())"]]
        lines = text_of(messages_until_idle(client, requests[-1])).splitlines()
        # The notice of the move goes under whichever cell is running as it arrives.
        assert [line for line in lines if not line.startswith("[raykernels]")] == ["1 True"]


def test_an_interrupt_cancels_a_notebooks_resize_that_waits(start):
    taker = start(num_cpus=0, num_gpus=2, idle_timeout=0)
    taker.client().execute("import time; time.sleep(600)")  # or it would park, and give its GPUs back
    with running(install("waiting", "provisioner", "--label=name=head")) as (manager, client):
        run(client, "kept = 1\n%raykernel resize --gpus 1 --label name=gpu")
        request = client.execute("kept = 2")
        until(lambda: "has GPU=0 free" in text_of([client.get_iopub_msg(timeout=60)]))
        manager.interrupt_kernel()
        assert "KeyboardInterrupt" in text_of(messages_until_idle(client, request))
        assert run(client, "import os; print(kept, repr(os.environ['CUDA_VISIBLE_DEVICES']))").endswith("1 ''\n")


def test_a_run_stops_at_a_refused_resize(own, tmp_path):
    cells = ["running = (n for n in range(3))", "%raykernel resize --gpus 1 --label name=gpu", "print('trained')"]
    nbformat.write(new_notebook(cells=list(map(new_code_cell, cells))), tmp_path / "in.ipynb")
    done = cli(
        "run", tmp_path / "in.ipynb", "-o", tmp_path / "out.ipynb", "--label=name=head", env=own.env, check=False
    )
    assert done.returncode == 1
    *_, error = nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs
    assert error.ename == "NotResized"
    assert "would lose running" in error.evalue
    assert "--force" in error.evalue
    assert "trained" not in done.stdout


def test_the_doctor_names_a_damaged_snapshot_and_the_variables_come_back(own, start, capsys):
    kernel = start()
    kernel.execute("kept = 1")
    kernel.hibernate()
    [part] = own.folder.glob(f"home/state/*/snapshots/{kernel.id}.link")
    os.truncate(part, 11)
    assert f"{part.name} has 11 of its" in cli("doctor", "--json", env=own.env, check=False).stdout
    assert kernel.execute("kept").text == "1"
    assert "was damaged" in capsys.readouterr().err


def test_a_kernel_over_its_memory_is_warned_and_ends_alone(start, tmp_path, capsys):
    greedy, neighbour = start(memory="400Mi", **HEAD), start(**HEAD)
    with open(big := tmp_path / "big", "wb") as file:
        file.truncate(2**30)
    greedy.execute(
        f"import mmap, time; f = open({str(big)!r}, 'r+b'); m = mmap.mmap(f.fileno(), 0); sum(m[::4096])"
    ).raise_for_error()
    greedy.execute("hoard = [b'x' * 330 * 2**20]")
    until(lambda: "its limit is 400 MiB" in capsys.readouterr().err)
    with pytest.raises(KernelDied, match=r"it used .* of memory, and its limit is 400 MiB"):
        greedy.execute("while True: hoard.append(b'x' * 2**22); time.sleep(0.01)")
    assert neighbour.execute("1").ok


def test_the_limit_is_two_and_ten_start_at_once(start):
    with Threads(10) as threads:
        tries = [threads.submit(start, namespace="small", num_cpus=0.1) for _ in range(10)]
    started = [attempt.result() for attempt in tries if not isinstance(attempt.exception(), QuotaExceeded)]
    assert len(started) == 2
    with pytest.raises(QuotaExceeded, match="may hold GPU=1"):
        started[0].resize(num_gpus=2)


def test_a_bad_config_changes_nothing_and_a_good_one_applies_live(own, start):
    kernel = start(name="mortal")
    (bad := own.folder / "bad.toml").write_text("[pool]\nspare = 1")
    assert "at pool: unknown key `spare`" in cli("up", "--config", bad, check=False).stderr
    assert kernel.execute("1").ok
    try:
        own.up(f"max_lifetime = 1\n{CONFIG}")
        state_of(kernel, "dead")
        assert "max_lifetime" in kernel.info().reason
    finally:
        own.up(CONFIG)


@pytest.mark.parametrize("how", ["crash", "ray.kill"])
def test_the_controller_may_die(own, start, how):
    kernel, doomed, sleeper = start(name="survivor"), start(num_gpus=1), start(idle_timeout=6)
    kernel.execute("kept = 1")
    pid, victim = own.pid_of("controller"), own.pid_of(doomed.actor_name)
    os.kill(pid, signal.SIGKILL) if how == "crash" else own.ray("ray.kill(ray.get_actor('controller', 'raykernels'))")
    os.kill(victim, signal.SIGKILL)
    assert kernel.execute("kept").text == "1"
    until(lambda: {info.id for info in raykernels.list_kernels()} == {kernel.id, sleeper.id})
    assert own.pid_of("controller") != pid and "Placed on" in story(kernel)
    with pytest.raises(raykernels.InvalidRequest, match="in use"):
        start(name="survivor")
    state_of(sleeper, "hibernated")
    until(lambda: own.free("GPU") == 2)


def test_a_killed_actor_is_not_taken_for_a_lost_node(own, start):
    kernel = start()
    os.kill(own.pid_of(kernel.actor_name), signal.SIGKILL)
    state_of(kernel, "dead")
    assert kernel.info().reason.startswith("its actor died: its process crashed or was killed")


def slow_to_save(kernel, folder):
    """Its saves touch `saving`, and wait for `gate`."""
    lines = [f"open({str(folder / 'saving')!r}, 'w').close()", *waiting_for(folder / "gate").splitlines()]
    body = "".join(f"\n        {line}" for line in [*lines, "return int, ()"])
    kernel.execute(f"class Slow:\n    def __reduce__(self):{body}\nslow = Slow()").raise_for_error()


def test_a_restart_in_the_middle_of_hibernating_is_a_restart(start, tmp_path):
    slow_to_save(kernel := start(), tmp_path)
    with Threads() as threads:
        threads.submit(kernel.hibernate)
        until((tmp_path / "saving").exists)
        sent = kernel.info().link.bytes_before
        restarting = threads.submit(kernel.restart)
        until(lambda: kernel._bridge.link.info().bytes_before > sent)
        (tmp_path / "gate").touch()
        restarting.result(60)
    assert not value(kernel, "'slow' in dir()")


def test_a_new_controller_finishes_a_hibernation_and_keeps_the_cell_that_waited(own, start, tmp_path):
    slow_to_save(kernel := start(), tmp_path)
    with Threads() as threads:
        hibernating = threads.submit(kernel.hibernate)
        until((tmp_path / "saving").exists)
        cell = threads.submit(kernel.execute, "runs = globals().get('runs', 0) + 1")
        os.kill(own.pid_of("controller"), signal.SIGKILL)
        raykernels.list_kernels()
        (tmp_path / "gate").touch()
        assert "slow" in hibernating.result(60).saved and cell.result(60).ok
    assert value(kernel, "runs") == 1


def test_metrics(start):
    kernel = start()
    state_of(kernel, "parked")

    def published():
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"http://127.0.0.1:{METRICS_PORT}", headers=token)
        text = urllib.request.urlopen(request).read().decode()
        names = ("starts_total", "deaths_total", "wait_seconds", "link_bytes_total", "parked_resources")
        return all(f"ray_raykernels_{name}" in text for name in names)

    until(published)


def test_a_restart_after_its_node_is_lost_lands_on_another(own, start):
    node = own.add_node("doomed", 1, resources={"widget": 1})
    with running(install("widget", "provisioner", "--resource=widget=1")) as (manager, client):
        request, ports = client.execute("import time; time.sleep(600)"), manager.ports
        until(lambda: raykernels.list_kernels()[0].state == "busy")
        own.add_node("draining", 1, resources={"widget": 1})
        node.kill()
        assert "left the cluster" in text_of(messages_until_idle(client, request))
        until(lambda: not manager.is_alive())
        manager.restart_kernel(now=True)
        assert (run(client, "print('back')"), manager.ports) == ("back\n", ports)


def test_a_draining_node_hands_its_idle_kernels_over(own, start):
    if "draining" not in own.nodes:
        own.add_node("draining", 1)
    kernel = start(label_selector={"name": "draining"})
    kernel.execute("kept = 1")
    kernel.resize(label_selector={})
    node = kernel.info().node_id
    drain = f"ray._private.worker.global_worker.gcs_client.drain_node({node!r}, 2, 'spot', 2**62)"
    assert own.ray(drain)[0]
    until(lambda: kernel.info().node_id not in (None, node))
    assert kernel.execute("kept").text == "1"


def test_when_a_node_runs_short_the_greediest_kernel_goes(own, start):
    from raykernels.node.linux import cgroups

    used, total = cgroups.memory()
    threshold = (used + 1.5 * 2**30) / total + 0.05
    node = own.add_node("tight", 2, env={"RAY_memory_usage_threshold": str(threshold)})
    try:
        greedy, modest = (start(label_selector=node.selector) for _ in range(2))
        with pytest.raises(KernelDied, match="its node ran short of memory"):
            greedy.execute("import time; hoard = []\nfor _ in range(600): hoard.append(b'x' * 2**23); time.sleep(0.02)")
        assert modest.execute("1").ok
    finally:
        node.kill()


def test_a_newer_release_takes_over_while_kernels_run(own, start, tmp_path):
    """The nodes lack this release, so `up` also has to bring it."""
    kernel = start()
    kernel.execute("kept = 1")
    shutil.copytree(
        Path(raykernels.__file__).parent, tmp_path / "raykernels", ignore=shutil.ignore_patterns("__pycache__")
    )
    (init := tmp_path / "raykernels/__init__.py").write_text(init.read_text().replace(raykernels.__version__, "99.0"))
    before = [own.pid_of(name) for name in ("controller", "relay")]
    said = cli("up", cwd=tmp_path).stdout
    assert "Replaced the controller" in said and "Brought to the nodes through runtime_env: raykernels" in said
    assert not any(map(alive, before)) and kernel.execute("kept").text == "1"
    (tmp_path / "mine.py").write_text("")
    newer = start(runtime_env={"py_modules": [tmp_path / "mine.py"]})
    assert value(newer, "import mine, raykernels\nraykernels.__version__") == "99.0"
    kernel.restart()
    assert "newer than this one" in cli("up").stdout


def test_down_refuses_busy_kernels_and_keeps_snapshots(own, start, tmp_path):
    cli("start", "lasting")
    with raykernels.get("lasting") as lasting:
        lasting.execute("kept = 'through down and up'")
        lasting.hibernate()
    busy = start(name="busy")
    with Threads() as threads:
        cell = threads.submit(
            busy.execute, "import time\nwhile True:\n try: time.sleep(600)\n except BaseException: pass"
        )
        state_of(busy, "busy")
        assert "These kernels are busy" in cli("down", check=False).stderr
        cli("down", "--force")
        assert "taken down" in str(cell.exception())
    assert own.ray("ray.util.list_named_actors(all_namespaces=True)") == []
    assert cli("attach", "lasting", input="kept\n").stdout == "'through down and up'\n"
