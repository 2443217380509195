"""Saving and restoring a kernel's state, on plain local kernels."""

from __future__ import annotations

import re
import stat
import textwrap
from types import SimpleNamespace

import pytest
from local_kernel import with_agent
from support import value

from raykernels import StateLoss

CELLS = [
    """
    import abc, asyncio, collections, dataclasses, enum, functools, inspect, logging, os, random, sys, typing, warnings
    import xml.dom.minidom
    import numpy as np, pandas as pd, matplotlib.pyplot as plt
    import helpers, tools.sums
    from helpers import Point
    %load_ext autoreload
    %autoreload 2
    """,
    """
    items = [1, 2]; alias = items; holder = {"items": items}; loop = []; loop.append(loop)
    grid = np.arange(100_000.0).reshape(100, 1000); corner = grid[1:3, ::2]
    frozen = np.ones(20_000); frozen.flags.writeable = False
    frame = pd.DataFrame({"n": range(30_000), "s": "x"}); renamed = frame.rename(columns={"n": "m"})
    figure, axes = plt.subplots(); axes.plot([1, 2, 4])
    point = Point(3)
    everything = {"globals": globals()}
    shell, out, log = get_ipython(), sys.stdout, logging.getLogger("mine")
    with open("data.txt", "w") as file: file.write("x")
    """,
    """
    rate = 2
    def scaled(x, by=1, *, plus=0): return x * rate * by + plus
    def bump():
        global rate
        rate += 1
    def counter():
        count = 0
        def add():
            nonlocal count
            count += 1
        return add, lambda: count
    add, read = counter(); add()
    @functools.cache
    def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
    @__import__("contextlib").contextmanager
    def managed(): yield rate
    def fails(): return 1 / 0  # the source of fails
    T = typing.TypeVar("T")
    class Shape(abc.ABC, typing.Generic[T]):
        def describe(self): return "shape"
    class Square(Shape):
        def describe(self): return f"square {super().describe()} {rate}"
        @functools.cached_property
        def area(self): return 4
    @dataclasses.dataclass(frozen=True)
    class Row:
        x: int = 0
    class Colour(enum.Enum):
        RED = 1
    Pair = collections.namedtuple("Pair", "a b")
    square, rows, colour, pair = Square(), {Row(1)}, Colour.RED, Pair(1, 2)
    class Redefined: version = 1
    old = Redefined()
    class Redefined: version = 2
    """,
    """
    os.mkdir("sub"); os.chdir("sub"); sys.path.insert(0, os.path.abspath("../lib")); sys.path.append("/opt/nowhere")
    os.environ.update(MINE="yes", CUDA_VISIBLE_DEVICES="7", PATH="/my/bin:" + os.environ["PATH"])
    del os.environ["DOOMED"]
    pd.set_option("display.max_rows", 7); plt.rcParams["lines.linewidth"] = 9; np.set_printoptions(precision=2)
    warnings.filterwarnings("error", message="mine")
    random.seed(1); np.random.seed(1)
    """,
    "(x for x in 'a result that cannot be pickled')",
    "items",
]


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A day's work, saved in one kernel and restored in another that has a different, empty folder and grant."""
    root = tmp_path_factory.mktemp("moved")
    (root / "a/tools").mkdir(parents=True)
    (root / "a/helpers.py").write_text("class Point:\n    def __init__(self, x): self.x = x\ndef version(): return 1\n")
    (root / "a/tools/__init__.py").write_text("")
    (root / "a/tools/sums.py").write_text("total = 'old'\n")
    (root / "b/tools").mkdir(parents=True)
    (root / "b/tools/sums.py").write_text("total = 'new'\n")
    path = root / "snapshot"
    with with_agent(root / "a", DOOMED="1", OMP_NUM_THREADS="1", SECRET="hunter2", PATH="/old:/usr/bin") as before:
        for cell in CELLS:
            before.run(textwrap.dedent(cell))
        report = before.request("save", path=str(path), max_size=2**30, force=False)
    assert (report["status"], report["skipped"], report["doubts"], report["written"]) == ("ok", {}, {}, True)
    with with_agent(
        root / "b", DOOMED="1", OMP_NUM_THREADS="2", CUDA_VISIBLE_DEVICES="", PATH="/new:/usr/bin"
    ) as after:
        assert after.request("restore", path=str(path)) == {
            "status": "ok",
            "skipped": {},
            "doubts": {"tools/sums.py": "it was edited meanwhile, and the new version has been imported"},
        }
        first, _ = after.execute("last = _")
        yield SimpleNamespace(kernel=after, report=report, path=path, count=first["execution_count"])


@pytest.mark.parametrize(
    "check",
    [
        "assert items == [1, 2] and alias is items and holder['items'] is items and loop[0] is loop",
        "grid[1, 2] = -1; assert corner[0, 1] == -1 and corner.shape == (2, 500) and not frozen.flags.writeable",
        "renamed.loc[0, 'm'] = -1; assert frame.n.sum() == sum(range(30_000))",
        "assert axes.figure is figure and list(axes.lines[0].get_ydata()) == [1, 2, 4]",
        "assert everything['globals'] is globals() and shell is get_ipython() and out is sys.stdout",
        "assert file.closed and file.name == 'data.txt' and log is logging.getLogger('mine')",
        "assert xml.dom.minidom.parseString('<a/>') and isinstance(point, helpers.Point) and point.x == 3",
        "assert tools.sums.total == 'new'",
        "rate = 10; bump(); assert scaled(1) == rate == 11 and scaled(1, 2, plus=1) == 23",
        "rate = 5\nwith managed() as value: assert value == 5",
        "add(); assert read() == 2 and fib(80) == 23416728348467685",
        "rate = 3; assert isinstance(square, Shape) and square.describe() == 'square shape 3' and square.area == 4",
        "assert Row(1) in rows and dataclasses.asdict(Row()) == {'x': 0}",
        "assert colour is Colour.RED and type(pair) is Pair and (old.version, Redefined.version) == (1, 2)",
        "assert 'the source of fails' in inspect.getsource(fails)",
        "assert os.getcwd().endswith('/b/sub') and sys.path[0].endswith('/b/lib') and sys.path[-1] == '/opt/nowhere'",
        "assert os.environ['MINE'] == 'yes' and 'DOOMED' not in os.environ and 'SECRET' not in os.environ",
        "assert os.environ['PATH'] == '/my/bin:/new:/usr/bin'",
        "assert (os.environ['OMP_NUM_THREADS'], os.environ['CUDA_VISIBLE_DEVICES']) == ('2', '')",
        "assert random.random() == random.Random(1).random() and np.random.rand() == np.random.RandomState(1).rand()",
        "assert pd.options.display.max_rows == 7 and plt.rcParams['lines.linewidth'] == 9",
        "assert np.get_printoptions()['precision'] == 2",
        "assert any(f[0] == 'error' and f[1] and f[1].pattern == 'mine' for f in warnings.filters)",
        "assert last is items and Out[6] is items and _6 is items and In[6] == 'items'",
        "assert 'generator' in repr(Out[5]) and 'lost' in repr(_5)",
    ],
)
def test_what_survives(moved, check):
    moved.kernel.run(check)


def test_the_count_goes_on_and_tracebacks_name_the_old_cell(moved):
    assert moved.count == len(CELLS) + 1
    reply, _ = moved.kernel.execute("fails()")
    shown = re.sub(r"\x1b\[[\d;]*m", "", "".join(reply["traceback"]))
    assert "In[3]" in shown and "def fails(): return 1 / 0" in shown


def test_autoreload_still_sees_an_edit(moved):
    helpers = moved.kernel.folder / "helpers.py"
    moved.kernel.run(f"sys.path.insert(1, {str(helpers.parent)!r})")  # IPython 8 finds a module by name again
    helpers.write_text(helpers.read_text().replace("return 1", "return 22"))
    assert moved.kernel.run("helpers.version()") == "22"


def test_the_file_is_private_holds_no_start_secret_and_stores_shared_memory_once(moved):
    assert stat.S_IMODE(moved.path.stat().st_mode) == 0o600
    assert b"hunter2" not in moved.path.read_bytes()
    assert moved.report["size"] == moved.path.stat().st_size < 2_500_000
    assert {"items", "np", "Square"} <= set(moved.report["saved"])
    assert not {"In", "Out", "_", "_i1", "exit", "get_ipython"} & set(moved.report["saved"])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with with_agent(tmp_path_factory.mktemp("kernel")) as kernel:
        yield kernel


@pytest.fixture
def kernel(shared):
    yield shared
    shared.run("%reset -f")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "snapshot"


def save(kernel, path, force=False, max_size=2**30):
    report = kernel.request("save", path=str(path), max_size=max_size, force=force)
    assert report["status"] == "ok", report
    assert [file.name for file in path.parent.iterdir()] == ([path.name] if report["written"] else [])
    return report


def wake(kernel, path):
    kernel.run("%reset -f")
    report = kernel.request("restore", path=str(path))
    assert report["status"] == "ok", report
    return report["skipped"]


REFUSED = {
    "(x for x in 'ab')": "generator that has not finished",
    "{'deep': [os.fdopen(os.pipe()[1], 'w')]}": "open pipe",
    "tempfile.TemporaryFile()": "has been deleted",
    "socket.socket()": "open socket",
    "(lambda f: lambda: f)(socket.socket())": "open socket",
    "hashlib.md5()": "cannot be pickled",
    "np.memmap('mapped', mode='c')": "copy-on-write",
    "functools.reduce(lambda a, _: [a], range(100_000), [])": "recursion",
    "sqlite3.connect(':memory:').execute('begin').connection": "open transaction",
    "sqlite3.connect(':memory:').execute('values (1), (2)')": "not been fetched",
    "Unloadable()": "ZeroDivisionError",
}


@pytest.fixture(scope="module")
def refusal(shared, tmp_path_factory):
    """One save of all that is refused, each made in a cell of its own. Gives the report and the first cell's number."""
    shared.run("import functools, hashlib, os, socket, sqlite3, tempfile, numpy as np; open('mapped', 'w').write('x')")
    reply, _ = shared.execute("class Unloadable:\n    def __reduce__(self): return divmod, (1, 0)")
    for number, code in enumerate(REFUSED):
        shared.run(f"good = 1; bad{number} = {code}; same{number} = bad{number}")
    report = save(shared, tmp_path_factory.mktemp("refused") / "snapshot")
    shared.run("%reset -f")
    return report, reply["execution_count"] + 1


def test_a_refusal_names_all_that_would_be_lost_and_nothing_is_written(refusal):
    report, _ = refusal
    assert not report["written"]
    assert set(report["skipped"]) == {f"{name}{number}" for name in ("bad", "same") for number in range(len(REFUSED))}


@pytest.mark.parametrize(("number", "reason"), list(enumerate(REFUSED.values())))
def test_a_refusal_gives_the_reason_and_the_cell(refusal, number, reason):
    report, first_cell = refusal
    assert reason in report["skipped"][f"bad{number}"]
    assert report["skipped"][f"bad{number}"].endswith(f"; made in cell {first_cell + number}")


def test_with_force_a_bad_object_costs_only_itself(kernel, path):
    kernel.run(
        textwrap.dedent("""
        import os
        class Thing:
            def __init__(self, part): self.part = part
        class Fussy:
            def __reduce__(self): return Thing, ()
        class Fatal:
            def __reduce__(self): return os._exit, (3,)
        first = Thing([1])
        stream = (n for n in [1])
        running = [first.part, Thing(stream), [2]]
        fussy = [Fussy(), [3]]
        inner, also_fussy, fatal = fussy[1], Thing(fussy), Fatal()
        last = Thing(first.part)
        def uses_stream(): return stream
        """)
    )
    report = save(kernel, path, force=True)
    assert set(report["skipped"]) == {"stream", "running", "fussy", "also_fussy", "fatal"}
    assert "missing 1 required" in report["skipped"]["also_fussy"]
    assert "status 3" in report["skipped"]["fatal"]
    assert set(wake(kernel, path)) == {"fussy", "also_fussy"}
    kernel.run("assert last.part is first.part is running[0] and type(last) is Thing and inner is fussy[1]")
    kernel.run("assert 'stream' not in globals() and 'fatal' not in globals()")
    assert "lost when the kernel moved" in kernel.execute("next(running[1].part)")[0]["evalue"]
    assert kernel.run("stream = 5; uses_stream()") == "5"


def test_what_loads_only_in_this_process_would_be_lost(kernel, path):
    kernel.run("open('gone.py', 'w').write('class Gone: pass'); import gone; thing = gone.Gone()\n!rm gone.py")
    report = save(kernel, path)
    assert not report["written"] and set(report["skipped"]) == {"gone", "thing"}
    assert "No module named 'gone'" in report["skipped"]["thing"]
    kernel.run("import sys; del sys.modules['gone']")


def test_a_change_to_any_library_is_carried_or_is_in_doubt(kernel, path):
    library = kernel.folder / "site-packages/unheard_of.py"
    library.parent.mkdir()
    library.write_text(
        textwrap.dedent("""
        import queue, threading
        level, client, _cache, _jobs, _worker = 1, None, {}, queue.Queue(), None
        def _serve():
            while True: _jobs.get().set()
        def ping():
            global _worker
            if _worker is None:
                _worker = threading.Thread(target=_serve, daemon=True); _worker.start()
            _jobs.put(answered := threading.Event())
            return answered.wait(60)
        """)
    )
    kernel.run("import socket, sys; sys.path.append('site-packages'); import unheard_of as lib; lib.ping()")
    kernel.run("lib.level = 2; lib.client = socket.socket(); lib._cache['a'] = socket.socket()")
    report = save(kernel, path)
    assert report["written"]
    assert report["doubts"] == {"unheard_of.client": "it has changed, and it is or holds an open socket"}
    kernel.run("del sys.modules['unheard_of']")
    wake(kernel, path)
    assert kernel.run("print(lib.level, lib.client, lib._cache, lib.ping())") == "2 None {} True"
    kernel.run("del sys.modules['unheard_of']")


def test_what_fails_only_on_the_new_node_costs_only_itself_and_can_be_tried_again(kernel, path):
    kernel.run(
        textwrap.dedent("""
        import numpy as np
        open("device", "w").close()
        class OnDevice:
            def __init__(self): self.size = 1
            def __setstate__(self, state): open("device").close()
        model = {"weights": OnDevice(), "data": np.ones(50_000), "words": ["after", "the", "failure"]}
        weights, data, words, again = model["weights"], model["data"], model["words"], model
        later = [np.zeros(50_000), data]
        """)
    )
    assert save(kernel, path)["written"]
    (kernel.folder / "device").unlink()
    skipped = wake(kernel, path)
    assert set(skipped) == {"model", "weights", "again"} and "FileNotFoundError" in skipped["again"]
    kernel.run("assert later[1] is data and data.all() and not later[0].any() and len(words) == 3")
    kernel.run("assert model['data'] is data and again is model and 'weights' not in globals()")
    retry = "from raykernels.node import snapshot; mended, failures = snapshot.retry(get_ipython()); print(sorted({}))"
    assert kernel.run(retry.format("failures")) == "['again', 'model', 'weights']"
    (kernel.folder / "device").touch()
    assert kernel.run(retry.format("mended")) == "['again', 'model', 'weights']"
    kernel.run("assert type(weights) is OnDevice and model['weights'] is weights")


def test_the_trial_runs_no_finalizer_and_the_kernel_is_untouched(kernel, path):
    kernel.run(
        textwrap.dedent("""
        import os
        class Owner:
            def __del__(self): os.remove("owned")
        open("owned", "w").close(); owner = Owner()
        """)
    )
    look = "print(sorted(globals()), In, get_ipython().execution_count)"
    before = kernel.run(look, store_history=False)
    assert save(kernel, path)["written"]
    assert (kernel.folder / "owned").exists() and kernel.run(look, store_history=False) == before
    kernel.run("import gc; gc.disable(); del owner; gc.enable()")
    assert not (kernel.folder / "owned").exists(), "the save still holds the object"


def test_the_size_limit(kernel, path):
    kernel.run("small = b'a' * 600_000; big = bytearray(2**21); same = small; n = 1")
    kernel.run("b'a result too large to keep' * 100_000;\nb'x' * 600_000 + b''", store_history=True)
    report = save(kernel, path, max_size=2**20)
    assert not report["written"] and list(report["skipped"]) == ["big"] and "1 MiB" in report["skipped"]["big"]
    report = save(kernel, path, max_size=2**20, force=True)
    assert report["saved"] == ["n", "same", "small"] and report["size"] < 2**20


def test_running_work_would_be_lost_and_helpers_would_not(kernel, path):
    pid = kernel.run(
        textwrap.dedent("""
        def begin():
            import asyncio, builtins, concurrent.futures, multiprocessing.resource_tracker, subprocess, threading
            multiprocessing.resource_tracker.ensure_running()
            pool = concurrent.futures.ThreadPoolExecutor(); pool.submit(int).result()
            done = threading.Event(); thread = threading.Thread(target=done.wait, name="mine"); thread.start()
            async def poll(): await asyncio.sleep(1000)
            task = asyncio.get_running_loop().create_task(poll(), name="poller")
            in_library = asyncio.get_running_loop().create_task(asyncio.sleep(1000), name="sleeper")
            child = subprocess.Popen(["sleep", "1000"])
            def end():
                done.set(), thread.join(), task.cancel(), in_library.cancel(), child.kill(), child.wait(), pool
                del builtins.end
            builtins.end = end
            return child.pid
        begin()
        """)
    )
    skipped = save(kernel, path)["skipped"]
    assert set(skipped) == {f"process {pid}", "thread mine", "task poller", "task sleeper"}
    assert all(f"started in cell {kernel.run('len(In) - 1', store_history=False)}" in why for why in skipped.values())
    kernel.run("end()")
    assert save(kernel, path)["written"]


def test_a_widget_hears_the_notebook_after_a_wake(tmp_path):
    snapshot = str(tmp_path / "snapshot")
    with with_agent(tmp_path) as before:
        _, messages = before.execute("import ipywidgets; seen = []; ipywidgets.interact(lambda n=1: seen.append(n));")
        assert before.request("save", path=snapshot)["doubts"] == {}
    opened = [message["content"] for message in messages if message["msg_type"] == "comm_open"]
    [slider] = [comm["comm_id"] for comm in opened if comm["data"]["state"]["_model_name"] == "IntSliderModel"]
    with with_agent(tmp_path) as after:
        after.request("restore", path=snapshot)
        dragged = {"comm_id": slider, "data": {"method": "update", "state": {"value": 3}}}
        after.client.shell_channel.send(after.client.session.msg("comm_msg", dragged))
        assert after.run("seen") == "[1, 3]"


def test_a_full_disk_leaves_the_kernel_and_the_last_snapshot_as_they_were(kernel, path):
    kernel.run("import resource; data = bytes(2**21)")
    path.write_bytes(b"the last snapshot")
    kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, -1))")
    try:
        report = kernel.request("save", path=str(path), max_size=2**30, force=True)
    finally:
        kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert report["status"] == "error" and "File too large" in report["evalue"]
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"the last snapshot"
    assert kernel.run("len(data)") == str(2**21)


def test_a_large_array_is_never_copied(kernel, path):
    kernel.run("import numpy as np, tracemalloc; array = np.ones(2**25); tracemalloc.start()")
    peak = "import tracemalloc; print(tracemalloc.get_traced_memory()[1] / 2**28)"
    try:
        assert save(kernel, path)["size"] > 2**28
        assert float(kernel.run(peak)) < 0.2
        wake(kernel, path)
        assert 1 < float(kernel.run(peak)) < 1.2
    finally:
        kernel.run("import tracemalloc; tracemalloc.stop()")
    kernel.run("array += 1; assert array.sum() == 2**26")


def test_a_foreign_or_damaged_snapshot_gives_no_wrong_value(kernel, path):
    kernel.run("import numpy as np; text = 'x' * 50_000; numbers = np.full(50_000, 7, 'u1').repeat(2); sound = 1")
    assert save(kernel, path)["written"]
    whole = path.read_bytes()

    def zeroed(content):
        start = whole.index(content * 4096)
        return whole[:start] + bytes(4096) + whole[start + 4096 :]

    for data, reason in [
        (whole.replace(b"snapshot 2", b"snapshot 9", 1), "snapshot 9"),
        (whole[:-20], "cut short"),
        (whole[:-100] + bytes(8) + whole[-92:], "index does not match"),
        (zeroed(b"x"), "do not match their checksum"),
    ]:
        path.write_bytes(data)
        assert reason in kernel.request("restore", path=str(path))["evalue"]
    path.write_bytes(zeroed(b"\7"))
    assert wake(kernel, path) == {"numbers": "its data in the snapshot is damaged"}
    assert kernel.run("sound, 'numbers' in globals()") == "(1, False)"


def test_a_gpu_counts_as_used_while_any_process_holds_its_device(kernel):
    device = kernel.folder / "nvidia0"
    device.touch()
    kernel.run(f"import subprocess, raykernels.node.inkernel.running as r; r.GPU_DEVICES = ({str(device)!r},)")
    assert kernel.request("gpu_used") == {"status": "ok", "used": False}
    kernel.run("with open('nvidia0') as f: child = subprocess.Popen(['sleep', '1000'], stdin=f)")
    assert kernel.request("gpu_used")["used"]
    kernel.run("child.kill(); child.wait()")


def test_an_unknown_request_is_answered(kernel):
    report = kernel.request("levitate")
    assert report["status"] == "error" and "'levitate'" in report["evalue"]


def test_on_ray_finished_references_and_the_job_survive_and_running_work_would_be_lost(start):
    kernel = start(num_cpus=0.1)
    pid = value(
        kernel,
        """
        import os, ray
        ray.init(logging_level="ERROR", namespace="mine", runtime_env={"env_vars": {"GIVEN": "yes"}})
        @ray.remote(num_cpus=0)
        def double(x): return 2 * x, os.environ["GIVEN"]
        @ray.remote(num_cpus=0)
        class Counter:
            def get(self): return 7
        refs, actor = {"nested": [double.remote(1)]}, Counter.remote()
        ray.get([*refs["nested"], actor.get.remote()])
        pending = double.options(resources={"nowhere": 1}).remote(1)
        double.options(resources={"nowhere": 1}).remote(2)  # whose reference is dropped
        int(os.popen("setsid sleep 1000 >/dev/null & echo $!").read())
        """,
    )
    with pytest.raises(StateLoss) as loss:
        kernel.hibernate()
    assert loss.value.skipped == {
        "pending": "it is or holds a Ray object reference that is not ready; made in cell 1",
        "actor": "it is or holds a Ray actor handle; made in cell 1",
        "Ray tasks": "2 have not finished; started in cell 1",
        f"process {pid}": "sleep is still running; started in cell 1",
    }
    assert kernel.hibernate(force=True).doubts == {}
    assert value(kernel, "ray.is_initialized() and ray.get_runtime_context().namespace") == "mine"
    both = "a = Counter.remote()\nray.get([*refs['nested'], double.remote(2), a.get.remote()])"
    assert value(kernel, both) == [[2, "yes"], [4, "yes"], 7]
