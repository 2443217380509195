"""Kernels on a cluster that batch work has filled. These also pin what we rely on in Ray's private APIs."""

import contextlib
import functools
import json
import os
import signal
import sys
import threading
import urllib.request

import psutil
import pytest
from configuring import configure
from support import RayCluster, Threads, alive, cli, free_port, python, until, value

from raykernels import StartTimeout

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pausing needs Linux")

GIB = 2**30
CONFIG = 'park_after = 0\n[pool]\nspares = 1\n[preemption]\nmax_pause = "0.5s"\n'
METRICS_PORT = free_port()

BATCH = """
import io, pathlib, time
sys.stdout = sys.stderr = output = io.StringIO()
queued = []

def run(folder, busy):
    '''Until told to finish. A busy one uses the first core only, however many this machine has.'''
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)} if busy else cores)
    with open(f"{folder}/started", "a") as file:
        print(os.getpid(), file=file)
    while not os.path.exists(f"{folder}/finish"):
        busy or time.sleep(0.05)
    os.sched_setaffinity(0, cores)
    return "done"

task = ray.remote(max_retries=0)(run)

@ray.remote
class Runner:
    def run(self, folder, busy):
        return run(folder, busy)

def wishing(wish):
    return {"runtime_env": {"env_vars": {"RAYKERNELS_PREEMPT": wish}}} if wish else {}
None
"""

HOLDERS = """
from raykernels.cluster.private.workers import Raylet
groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
ray.available_resources(), groups, Raylet().workers(), ray.util.list_named_actors(all_namespaces=True)
"""

# Priority cannot help it: it shares a core with the busy tasks, and is nicer than they are.
STARVE = """
import os, time
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
while not os.path.exists(%r):
    os.nice(19)
"""


@pytest.fixture(scope="module")
def node():
    env = {"RAY_DEDUP_LOGS": "0", "RAY_metrics_report_interval_ms": "1000"}
    env["RAY_idle_worker_killing_time_threshold_ms"] = "600000"  # later tests use them again
    arguments = [f"--metrics-export-port={METRICS_PORT}"]
    with RayCluster(cpus=2, gpus=2, env=env, needs=("metrics", "logs"), arguments=arguments) as own:
        own.up(CONFIG)
        own.ray(BATCH)
        yield own


class Batch:
    def __init__(self, node, folder):
        self.node, self.folder = node, folder
        (folder / "started").touch()

    def started(self) -> list[int]:
        return [int(pid) for pid in (self.folder / "started").read_text().split()]

    def submit(self, count, *, running, busy=False, wish=None, **options) -> list[int]:
        """Queue tasks, and return the pids of the first `running`."""
        before = len(self.started())
        task = f"task.options(**{options!r}, **wishing({wish!r})).remote({str(self.folder)!r}, {busy})"
        self.node.ray(f"queued.extend({task} for _ in range({count}))")
        until(lambda: len(self.started()) >= before + running)
        return self.started()[before:]

    def finish(self) -> list[str]:
        (self.folder / "finish").touch()
        return self.node.ray("ray.get(queued, timeout=60)")

    def told(self, text) -> bool:
        return text in self.node.ray("output.getvalue()")


@pytest.fixture
def batch(node, tmp_path):
    yield Batch(node, tmp_path)
    (tmp_path / "finish").touch()
    node.ray("ray.wait(queued, num_returns=len(queued), timeout=60) and queued.clear()")
    try:
        until(lambda: node.free("CPU") == node.free("GPU") == 2, 30)
    except AssertionError:
        pytest.fail(f"Something is still held: {node.ray(HOLDERS)}")


@pytest.fixture
def start(node, batch, starter):
    return functools.partial(starter, cluster=node.address, timeout=60)


def placeholders() -> list[int]:
    processes = psutil.process_iter(["cmdline"], ad_value=[])  # a zombie has no command line
    return [each.pid for each in processes if "ray::raykernels_hold" in each.info["cmdline"][:1]]


def stopped(pids) -> set[int]:
    return {pid for pid in pids if psutil.Process(pid).status() == psutil.STATUS_STOPPED}


@contextlib.contextmanager
def starving(kernel, folder):
    cell = threading.Thread(target=kernel.execute, args=[STARVE % str(folder / "fed")])
    cell.start()
    try:
        yield
    finally:
        (folder / "fed").touch()
        cell.join()


def explain(node, kernel) -> str:
    return " ".join(cli("explain", kernel.info().name, env=node.env).stdout.split())


def counted(kind) -> bool:
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    with urllib.request.urlopen(
        urllib.request.Request(f"http://127.0.0.1:{METRICS_PORT}/metrics", None, headers)
    ) as page:
        lines = page.read().decode().splitlines()
    return any(line.startswith("ray_raykernels_preemptions_total{") and f'kind="{kind}"' in line for line in lines)


def test_a_starved_borrower_pauses_workers_in_turn_and_no_task_is_lost(node, batch, start):
    workers = batch.submit(6, running=2, busy=True)
    kernel = start()
    assert not kernel.info().reserved
    with starving(kernel, batch.folder):
        for pid in workers:
            until(lambda pid=pid: stopped([pid]), what="a pause")
            until(lambda pid=pid: not stopped([pid]), what="a breath")
    until(lambda: batch.told(f"are paused in turn, for up to 0.5s each, while the kernel {kernel.info().namespace}/"))
    until(lambda: not stopped(workers))

    assert batch.finish() == ["done"] * 6
    assert len(batch.started()) == 6
    until(lambda: kernel.info().reserved)
    story = until(lambda: "Borrowed" in (story := explain(node, kernel)) and story)
    assert "Borrowed CPU=1 from Ray job" in story and "pauses of workers" in story
    until(lambda: counted("pause"))


def test_turning_preemption_off_or_killing_the_preemptor_continues_every_worker(node, batch, start):
    workers = batch.submit(2, running=2, busy=True)
    kernel = start()
    long_pauses = CONFIG.replace("0.5s", "30s")
    try:
        assert "paused for up to 30s" in " ".join(node.up(long_pauses).stdout.split())
        with starving(kernel, batch.folder):
            until(lambda: stopped(workers))
            configure(node, long_pauses + "enabled = false")
            assert not stopped(workers)
            with pytest.raises(StartTimeout):
                start(timeout=0.5)

            configure(node, long_pauses)
            until(lambda: stopped(workers))
            os.kill(node.pid_of(f"preemptor-{kernel.info().node_id}"), signal.SIGKILL)
            until(lambda: not stopped(workers), timeout=10)
            until(lambda: stopped(workers), what="a pause by the next preemptor")
    finally:
        configure(node, CONFIG)
    assert value(start(), "6 * 7") == 42  # by way of a new preemptor
    assert batch.finish() == ["done"] * 2


def test_a_busy_borrower_gets_a_reservation_ahead_of_the_queue(node, batch, start):
    node.ray("nap = ray.remote(max_retries=0)(lambda flag: os.path.exists(flag) or time.sleep(0.5) or True)\nNone")
    node.ray(f"queued.extend(nap.remote({str(batch.folder / 'finish')!r}) for _ in range(500))")
    node.ray("len(ray.wait(queued, num_returns=2))")
    kernel = start(num_cpus=2)
    assert not kernel.info().reserved
    with starving(kernel, batch.folder):
        until(lambda: kernel.info().reserved)
    assert node.ray("len(ray.wait(queued, num_returns=len(queued), timeout=0)[1])") > 100
    kernel.close()
    assert batch.finish() == [True] * 500


def test_nothing_is_borrowed_from_an_actor_a_group_or_a_job_that_says_never(node, batch, start):
    batch.submit(1, running=1, num_cpus=0.5, wish="never")
    batch.submit(1, running=1, num_cpus=0.5, wish="nevr")
    node.ray(f"""
        group = ray.util.placement_group([{{"CPU": 0.5}}])
        inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
        runner = Runner.options(num_cpus=0.5).remote()
        queued.append(task.options(num_cpus=0.5, scheduling_strategy=inside).remote({str(batch.folder)!r}, False))
        queued.append(runner.run.remote({str(batch.folder)!r}, False))
    """)
    try:
        until(lambda: len(batch.started()) == 4)
        with pytest.raises(StartTimeout):
            start(num_cpus=0.5, timeout=1)
        until(lambda: batch.told("RAYKERNELS_PREEMPT='nevr' counts as never"))
        try:
            configure(node, CONFIG + 'default = "pause"')
            assert not start(num_cpus=1).info().reserved  # the actor's half and the group's
            with pytest.raises(StartTimeout):
                start(num_cpus=0.5, timeout=1)
        finally:
            configure(node, CONFIG)
        assert batch.finish() == ["done"] * 4
    finally:
        node.ray("ray.kill(runner), ray.util.remove_placement_group(group)")


def test_a_kernel_borrows_from_ray_data(node, batch, start):
    node.ray(f"""
        import concurrent.futures, ray.data
        rows = ray.data.range(4, override_num_blocks=4).map(lambda row: run({str(batch.folder)!r}, True) and row)
        result = concurrent.futures.ThreadPoolExecutor().submit(rows.take_all)
        None
    """)
    workers = until(lambda: len(started := batch.started()) == 2 and started)
    kernel = start()
    assert not kernel.info().reserved
    with starving(kernel, batch.folder):
        until(lambda: stopped(workers))
    batch.finish()
    assert node.ray("sorted(row['id'] for row in result.result(60))") == list(range(4))
    assert len(batch.started()) == 4


def test_the_youngest_gpu_task_is_evicted_and_the_kernel_gets_its_gpu_against_a_queue(node, batch, start):
    wanted = {"wish": "evict", "num_cpus": 0, "num_gpus": 1, "max_retries": -1}
    (old,) = batch.submit(1, running=1, **wanted)
    (young,) = batch.submit(2, running=1, **wanted)
    kernel = start(num_gpus=1)
    assert alive(old) and not alive(young)
    assert value(kernel, "__import__('os').environ['CUDA_VISIBLE_DEVICES']") == "1"
    assert kernel.info().reserved and node.free("GPU") == 0
    until(lambda: batch.told(f"Killed task run (pid {young})"))
    until(lambda: f"Evicted task run (pid {young})" in explain(node, kernel))
    until(lambda: counted("evict"))

    # It notices when the task that holds its GPU is killed, and takes the GPU again.
    [first] = placeholders()
    os.kill(first, signal.SIGKILL)
    until(lambda: "Lost GPU=1" in explain(node, kernel))
    until(lambda: "Resumed: GPU=1" in explain(node, kernel))
    assert first not in placeholders()
    assert kernel.info().reserved and node.free("GPU") == 0
    assert kernel.execute("1").ok

    # Like a placement group, what it won goes back however its actor ends.
    waiting = len(batch.started())
    os.kill(node.pid_of(kernel.actor_name), signal.SIGKILL)
    until(lambda: len(batch.started()) > waiting)
    assert batch.finish() == ["done"] * 3


def test_memory_and_a_shared_gpu_are_taken_only_from_work_that_agreed_and_only_if_that_is_enough(node, batch, start):
    (unwilling,) = batch.submit(1, running=1, num_cpus=0, num_gpus=1, memory=GIB, wish="pause")
    sharers = batch.submit(3, running=2, num_cpus=0, num_gpus=0.5, memory=GIB, max_retries=-1, wish="evict")
    for too_much in ({"num_gpus": 2}, {"num_gpus": 1, "memory": "3.5Gi"}):
        with pytest.raises(StartTimeout):
            start(**too_much, timeout=0.5)
    assert all(map(alive, sharers))

    kernel = start(num_gpus=1, memory="2.5Gi")
    assert alive(unwilling) and not any(map(alive, sharers))
    assert value(kernel, "__import__('os').environ['CUDA_VISIBLE_DEVICES']") == "1"
    until(lambda: node.free("memory") == GIB / 2)
    kernel.close()
    assert batch.finish() == ["done"] * 4


def test_a_parked_kernel_takes_its_cpus_back_from_batch(node, batch, start):
    kernel = start(num_cpus=2)
    kernel.execute("kept = 42")
    try:
        configure(node, CONFIG.replace("park_after = 0", "park_after = 0.5"))
        batch.submit(3, running=2)
    finally:
        configure(node, CONFIG)
    assert kernel.info().state == "parked"
    assert value(kernel, "kept") == 42
    assert not kernel.info().reserved
    assert batch.finish() == ["done"] * 3


JOB = """
import json, os, pathlib, sys, tempfile, time, ray, ray.train, ray.tune
library, address, folder = sys.argv[1:]
ray.init(address, runtime_env={"env_vars": {"RAYKERNELS_PREEMPT": "evict"}}, log_to_driver=False)

def train(config):
    '''Adds up four numbers, and waits after the second until it is told to finish.'''
    api = getattr(ray, library)
    done = []
    if checkpoint := api.get_checkpoint():
        done = json.loads(pathlib.Path(checkpoint.path, "done").read_text())
    for step in range(len(done), 4):
        if step == 2:
            with open(f"{folder}/started", "a") as file:
                print(os.getpid(), file=file)
            while not os.path.exists(f"{folder}/finish"):
                time.sleep(0.05)
        done.append([step * config["x"], os.getpid()])
        with tempfile.TemporaryDirectory() as saved:
            pathlib.Path(saved, "done").write_text(json.dumps(done))
            report = {"sum": sum(number for number, _ in done), "processes": len({pid for _, pid in done})}
            api.report(report, checkpoint=api.Checkpoint.from_directory(saved))

api = getattr(ray, library)
run = api.RunConfig(storage_path=folder, failure_config=api.FailureConfig(max_failures=1))
if library == "tune":
    trial = api.with_resources(train, {"CPU": 0.5, "GPU": 1})
    results = api.Tuner(trial, param_space={"x": api.grid_search([1, 10])}, run_config=run).fit()
else:
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    scaling = api.ScalingConfig(num_workers=2, use_gpu=True, resources_per_worker={"CPU": 0.5, "GPU": 1})
    results = [DataParallelTrainer(train, train_loop_config={"x": 1}, scaling_config=scaling, run_config=run).fit()]
results = [[one.metrics["sum"], one.metrics["processes"]] for one in results]
pathlib.Path(folder, "results").write_text(json.dumps(results))
"""


@pytest.mark.parametrize(("library", "sums", "evicted"), [("tune", [6, 60], 1), ("train", [6], 2)])
def test_tune_and_train_give_up_a_placement_group_and_go_on_from_their_checkpoints(
    node, batch, start, library, sums, evicted
):
    with Threads() as threads:
        job = threads.submit(python, JOB.replace("sys.argv[1:]", repr([library, node.address, str(batch.folder)])))
        until(lambda: len(batch.started()) == 2 or (job.done() and job.result()), 180)
        first = batch.started()
        with start(num_cpus=0.5, num_gpus=1) as kernel:
            assert value(kernel, "__import__('os').environ['CUDA_VISIBLE_DEVICES']") in ("0", "1")
            until(lambda: sum(not alive(pid) for pid in first) == evicted)
            assert "Evicted the placement group of actor" in cli("explain", kernel.name, env=node.env).stdout
        until(lambda: len(batch.started()) == 2 + evicted or (job.done() and job.result()), 120)
        batch.finish()
        job.result()
    results = json.loads((batch.folder / "results").read_text())
    assert sorted(total for total, _ in results) == sums
    assert sorted(processes for _, processes in results) == [1] * (len(sums) - 1) + [2]


def test_a_request_that_times_out_names_who_holds_what_it_needs_and_why(node, batch, start):
    start(num_cpus=0.1, num_gpus=1, name="first", namespace="team")
    batch.submit(1, running=1, num_cpus=0.1, num_gpus=1, wish="pause")
    with pytest.raises(StartTimeout) as waited:
        start(num_cpus=0.1, num_gpus=1, timeout=1)
    job = node.ray("ray.get_runtime_context().get_job_id()")
    assert "the kernel team/first (GPU=1)" in str(waited.value)
    assert f"Ray job {job} (run) keeps GPU=1: it says RAYKERNELS_PREEMPT=pause." in str(waited.value)
