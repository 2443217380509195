"""Checkpoints, recovery and undo, with real kernels on a real cluster."""

import os
import signal
from pathlib import Path

import pytest
from kernelspecs import WAYS, install, run, running, text_of
from support import alive, cli, cli_json, until, value

import raykernels
from raykernels import InvalidRequest, KernelDied, StateLoss

SEGFAULT = "import ctypes; ctypes.string_at(0)"
ON_A, ON_B = {"label_selector": {"name": "a"}}, {"label_selector": {"name": "b"}}


@pytest.fixture
def start(start):
    return lambda **options: start(**{"checkpoints": True, **options})


def checkpoint_of(kernel, result):
    """Wait for the automatic checkpoint that follows a cell."""
    assert result.ok, result.error
    count = result.execution_count
    return until(lambda: next((one for one in kernel.checkpoints() if one.execution_count == count), None), 120)


def stored(cluster, kernel):
    return list(cluster.folder.glob(f"home/state/*/checkpoints/{kernel.id}/*"))


def local(kernel_id, scratch):
    return list(Path(scratch).glob(f".checkpoints/{kernel_id}-*/*"))


def test_a_crash_just_after_a_cell_costs_only_the_cell_that_crashed(start):
    kernel = start(env={"FROM_LAUNCH": "kept"})
    kernel.execute("import numpy as np, random; random.seed(1); a = np.arange(3_000_000); x = 1")
    with pytest.raises(KernelDied, match="SIGSEGV") as caught:
        kernel.execute(f"print('so far', flush=True); x = 2; a[:] = 0; import time; time.sleep(0.2); {SEGFAULT}")
    assert caught.value.result.stdout == "so far\n"
    report = kernel.restore()
    assert (report.saved, report.skipped, report.doubts) == (("a", "np", "random", "x"), {}, {})
    result = kernel.execute("import os; print(x, a.sum(), random.random(), os.environ['FROM_LAUNCH'])")
    assert result.stdout == "1 4499998500000 0.13436424411240122 kept\n"
    assert result.execution_count == 3
    kernel.restart()
    assert value(kernel, "'x' in dir()") is False


def test_a_checkpoint_is_of_one_boundary_writes_only_what_changed_and_goes_with_its_kernel(cluster, start):
    kernel = start()
    first = kernel.execute("import numpy as np; a = np.random.default_rng(0).random(2**23); total = a.sum()")
    kernel.execute("import time\nfor _ in range(20): a[:10] += 1; time.sleep(0.02)")
    early = checkpoint_of(kernel, first)
    kernel.checkpoint()
    before = {file.name for file in stored(cluster, kernel)}
    kernel.execute("a[-80_000:] = 0")
    kernel.checkpoint()
    assert sum(file.stat().st_size for file in stored(cluster, kernel) if file.name not in before) < 5 * 2**20
    kernel.restore(early)
    assert value(kernel, "bool(a.sum() == total)")
    kernel.execute("a[0] = -1")  # The array is mapped from the checkpoint, which this must not change.
    kernel.restore(early)
    assert value(kernel, "bool(a.sum() == total)")
    scratch = kernel.info().scratch
    assert all(file.stat().st_mode & 0o077 == 0 for file in [*stored(cluster, kernel), *local(kernel.id, scratch)])
    kernel.close()
    until(lambda: not stored(cluster, kernel) and not local(kernel.id, scratch))


def test_the_standard_library_is_not_taken_for_changed(start):
    kernel = start()
    kernel.execute("x = 1")
    assert kernel.checkpoint().size < 100_000  # with the functions of its frozen modules it would be 370 kB


def test_a_named_checkpoint_outlives_its_kernel_and_starts_another_elsewhere(cluster, start):
    kernel = start(name="first", checkpoints=False, **ON_A)
    kernel.execute("class Point:\n    x = 3\np = Point()\nlazy = (n for n in range(3))")
    with pytest.raises(StateLoss, match="lazy"):
        kernel.checkpoint("prepared")
    saved = kernel.checkpoint("prepared", force=True)
    assert (saved.name, saved.execution_count, list(saved.skipped)) == ("prepared", 1, ["lazy"])
    assert kernel.checkpoints() == [saved]
    kernel.close()
    assert [one["id"] for one in cli_json("checkpoint", "ls")] == [saved.id]
    assert value(start(restore="prepared", num_cpus=2, **ON_B), "p.x") == 3
    with pytest.raises(InvalidRequest, match="no checkpoint 'prepared' in the namespace 'stranger'"):
        start(restore="prepared", namespace="stranger")
    cli("checkpoint", "rm", "prepared")
    assert not stored(cluster, kernel)


@pytest.mark.parametrize("way", WAYS)
def test_a_notebooks_kernel_comes_back_and_says_what_it_has_but_a_restart_is_empty(cluster, way):
    with running(install(f"recovering-{way}", way, "--checkpoints")) as (manager, client):
        run(client, "runs = []; lazy = (n for n in range(3))")
        assert "SIGSEGV" in run(client, f"runs.append(1); {SEGFAULT}")
        said = run(client, "print(runs)")
        assert "died: its process was killed by SIGSEGV" in said
        assert "as they were after cell 1. Cell 2 is not in it" in said
        assert "It lost lazy (" in said
        assert said.endswith("[]\n")
        manager.restart_kernel()
        client.wait_for_ready(60)
        assert run(client, "print('runs' in dir())") == "False\n"


LEAVES_AN_ORPHAN = """
import os
class Spawning:
    def __reduce__(self):
        if open("/proc/self/comm").read().strip() == "rk-checkpoint":
            os.system("sleep 600 >/dev/null 2>&1 & echo $! >> {file}")
        return Spawning, ()
thing = Spawning()
"""


def test_what_a_checkpoint_has_started_ends_with_it_and_is_not_taken_for_the_users_work(start, tmp_path):
    kernel = start()
    checkpoint_of(kernel, kernel.execute(LEAVES_AN_ORPHAN.format(file=tmp_path / "pids")))
    assert (tmp_path / "pids").read_text()
    assert kernel.hibernate().skipped == {}


def test_undo_goes_back_one_cell_at_a_time_and_files_stay(start):
    kernel = start()
    checkpoint_of(kernel, kernel.execute("import os, tempfile; x = [1]; folder = tempfile.mkdtemp()"))
    checkpoint_of(kernel, kernel.execute("x.append(2)"))
    kernel.execute("x.append(3); open(folder + '/file', 'w').close(); y = 1")
    kernel.execute("%raykernel checkpoints")
    assert "Files, and all other effects outside the kernel, stay" in kernel.execute("%raykernel undo").stdout
    assert kernel.execute("%raykernel undo").ok
    assert value(kernel, "[x, 'y' in dir(), os.listdir(folder)]") == [[1], False, ["file"]]


def test_after_running_out_of_memory_one_resizes_and_goes_on(start):
    kernel = start(memory="300Mi")
    checkpoint_of(kernel, kernel.execute("x = 0"))
    kernel.execute("x = 1")  # Its checkpoint is still to be written when the next cell passes the limit.
    hungry = "import time; big = b'x' * 300 * 2**20; time.sleep(1)"
    with pytest.raises(KernelDied, match="limit is 300"):
        kernel.execute(hungry + "; time.sleep(60)")
    kernel.resize(memory="1Gi")
    kernel.restore()
    assert kernel.execute(hungry).ok
    assert value(kernel, "x") == 1


def test_a_checkpoint_does_not_kill_a_kernel_that_rewrites_most_of_its_memory(start):
    kernel = start(memory="700Mi")
    kernel.execute("import numpy as np, time; a = np.ones(500 * 2**17)")
    kernel.execute("for _ in range(15): a += 1; time.sleep(0.1)")
    assert value(kernel, "float(a[-1])") == 16


def test_a_checkpoint_that_crashes_as_it_loads_is_passed_over_and_named(start):
    kernel = start()
    checkpoint_of(kernel, kernel.execute("x = 1"))
    poison = (
        "import ctypes\nclass Poison:\n    def __reduce__(self): return ctypes.string_at, (0,)\nx = 2; p = Poison()"
    )
    checkpoint_of(kernel, kernel.execute(poison))
    with pytest.raises(KernelDied):
        kernel.execute("import os; os._exit(3)")
    assert "SIGSEGV" in kernel.restore().skipped["the checkpoint of cell 2"]
    assert value(kernel, "x") == 1


def test_what_hangs_or_crashes_in_the_background_is_skipped_and_the_kernel_notices_nothing(start):
    kernel = start()
    result = kernel.execute("""
import ctypes, os, threading
class Hangs:
    def __reduce__(self): print("noise"); threading.Event().wait()
class Crashes:
    def __reduce__(self): ctypes.string_at(0)
hangs, crashes, fine = Hangs(), Crashes(), 1""")
    skipped = checkpoint_of(kernel, result).skipped
    assert {name: why.split()[5] for name, why in skipped.items()} == {"hangs": "hangs;", "crashes": "crashes;"}
    result = kernel.execute("os.wait()")
    assert result.error.ename == "ChildProcessError"
    assert not result.stdout


def test_what_libraries_say_about_a_fork_does_not_reach_the_notebook(start):
    kernel = start()
    client = kernel.client()
    hooks = "before=lambda: warnings.warn('forking'), after_in_child=lambda: os.write(2, b'forked')"
    checkpoint_of(kernel, kernel.execute(f"import os, warnings; os.register_at_fork({hooks})"))
    client.execute("os.write(2, b'the end');")
    messages = []
    until(lambda: messages.append(client.get_iopub_msg(timeout=60)) or "the end" in text_of(messages))
    assert text_of(messages) == "the end"


def test_a_detached_kernel_whose_actor_is_lost_is_revived_from_the_command_line(cluster, start):
    kernel = start(name="lost", detached=True, env={"FROM_LAUNCH": "kept"})
    checkpoint_of(kernel, kernel.execute("import os; x = 1"))
    until(lambda: list(cluster.folder.glob(f"home/state/*/checkpoints/{kernel.id}.launch")))
    pid = kernel.info().pid
    os.kill(cluster.pid_of(kernel.actor_name), signal.SIGKILL)
    until(lambda: not alive(pid) and "lost" not in [info.name for info in raykernels.list_kernels()])
    assert "Restored 2 variables" in cli("restore", "lost").stdout
    with raykernels.get("lost") as revived:
        assert value(revived, "[x, os.environ['FROM_LAUNCH']]") == [1, "kept"]


def test_damage_on_the_node_is_mended_from_the_store_and_in_both_an_older_checkpoint_is_named(cluster, start):
    kernel = start(checkpoints=False)
    kernel.execute("import numpy as np; a = np.full(2**20, 1.0)")
    kernel.checkpoint()
    before = {file.name for file in stored(cluster, kernel)}
    kernel.execute("a += 1")
    kernel.checkpoint()
    [name] = [file.name for file in stored(cluster, kernel) if file.name not in before and "-4194304" in file.name]

    def damage(files):
        for file in [file for file in files if file.name == name]:
            data = file.read_bytes()
            file.unlink()
            file.write_bytes(bytes(4096) + data[4096:])

    damage(local(kernel.id, kernel.info().scratch))
    assert kernel.restore().skipped == {}
    assert value(kernel, "float(a.mean())") == 2
    damage([*local(kernel.id, kernel.info().scratch), *stored(cluster, kernel)])
    assert kernel.restore().skipped == {"the checkpoint of cell 2": "it is damaged"}
    assert value(kernel, "float(a.mean())") == 1


def test_a_kernel_with_checkpoints_off_writes_none_and_keeps_none_after_waking(cluster, start):
    kernel = start(checkpoints=False)
    kernel.execute("secret = 'hunter2'")
    assert "turned off" in kernel.execute("%raykernel undo").stderr
    assert kernel.checkpoints() == []
    kernel.hibernate()
    assert value(kernel, "secret") == "hunter2"
    until(lambda: not stored(cluster, kernel) and not local(kernel.id, kernel.info().scratch))


def test_libraries_connections_threads_and_ray_go_on_as_they_were_and_come_back(start):
    kernel = start(**ON_A)
    kernel.execute("""
import duckdb, polars as pl, ray, socket, sqlite3, threading, torch
ray.init()
reference = ray.put(1)
frame = pl.DataFrame({"a": range(100_000)}).group_by(pl.col("a") % 3).len().sort("a")
tensor = torch.ones(300, 300) @ torch.ones(300, 300)
memory = sqlite3.connect(":memory:"); memory.executescript("create table t as select 7 as a")
duck = duckdb.connect(); duck.execute("create table t as select 8 as a")
left, right = socket.socketpair()
stop = threading.Event(); threading.Thread(target=stop.wait, name="waiter").start()""").raise_for_error()
    result = kernel.execute("unread = duck.cursor(); unread.execute('select a + 1 from t'); left.sendall(b'hi')")
    assert set(checkpoint_of(kernel, result).skipped) == {"reference", "unread", "left", "right", "thread waiter"}
    kernel.execute("left.close()")
    used = "[unread.fetchall(), right.recv(9).decode(), right.recv(9).decode(), ray.get(reference)]"
    assert value(kernel, used) == [[[9]], "hi", "", 1]
    with pytest.raises(KernelDied):
        kernel.execute(SEGFAULT)
    kernel.restore()
    found = "frame['len'].sum(), tensor[0, 0].item(), *memory.execute('select a from t'), duck.sql('from t').fetchall()"
    assert value(kernel, f"[{found}, ray.is_initialized()]") == [100_000, 300, [7], [[8]], True]
