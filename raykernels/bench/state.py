"""What checkpoints cost a cell, and how long a kernel with 1 GiB of arrays takes to come back."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from jupyter_client.blocking.client import BlockingKernelClient

from ..checkpoints.local import FOLDER
from ..client.kernel import Kernel
from ..config import Checkpoints, Config
from ..errors import KernelDied
from .harness import OURS, Bench, Figure, Row, client_of, connected, local_manager, run_cell, settle, times_as_much

MIB = 1024
OFF = "no checkpoints"
_COPIED = "a copy over TCP"
CELL = "6 * 7"
MAKE = "import numpy as np; a = np.random.default_rng().random({mib} * 2**17)"
FIRST_RESULT = "a.sum()"
"""It reads every byte, so that mapping the data instead of loading it gains nothing."""
NOTEBOOK = [
    "import io, numpy as np, pandas as pd, matplotlib.pyplot as plt; random = np.random.default_rng(0)",
    "rows = 2_000_000; days = pd.date_range('2020', periods=1000)",
    "sales = pd.DataFrame({'day': random.choice(days, rows), 'shop': random.integers(0, 500, rows)})",
    "sales['price'] = random.gamma(2, 10, rows); sales['items'] = random.poisson(3, rows)",
    "sales.describe()",
    "sales['total'] = sales.price * sales['items']",
    "sales = sales.sort_values(['day', 'shop'])",
    "daily = sales.groupby('day').total.agg(['sum', 'median', 'count']); daily.head()",
    "daily['sum'].rolling(7).mean().plot(); plt.show()",
    "table = sales.pivot_table('total', 'day', 'shop', 'sum', fill_value=0); table.shape",
    "plt.imshow(table.corr()); plt.show()",
    "text = sales.head(200_000).to_csv(); again = pd.read_csv(io.StringIO(text)); len(again)",
    "weights = np.linalg.lstsq(sales[['price', 'items']], sales.total, rcond=None)[0]; weights",
    "sales.total.hist(bins=100); plt.show()",
]
# These run on the kernel's node, so that they use its disk.
_SAVE = "import os; path = os.environ['TMPDIR'] + '/a.npy'; np.save(path, a)"
_LOAD = f"""
import subprocess, sys
subprocess.run([sys.executable, '-c', f'import numpy as np; a = np.load({{path!r}}); {FIRST_RESULT}'], check=True)"""
_COPY = """
import shutil, socket, threading
with socket.create_server(('127.0.0.1', 0)) as server, socket.create_connection(server.getsockname()) as near:
    def send():
        with server.accept()[0] as far, open(path, 'rb') as file:
            far.sendfile(file)
    threading.Thread(target=send).start()
    with near.makefile('rb') as received, open(path + '.copy', 'wb') as file:
        shutil.copyfileobj(received, file, 2**20)
os.unlink(path + '.copy')"""
_BYTES_ON_NODE = """
import glob, json, os
print(json.dumps({{name: os.path.getsize(name) for name in glob.glob({pattern!r})}}))"""
_PEAK_MEMORY = """
import contextlib, psutil, time
peak, deadline = 0, time.monotonic() + 4
while time.monotonic() < deadline:
    total = 0
    for process in psutil.Process({nanny}).children(recursive=True):
        with contextlib.suppress(OSError), open(f'/proc/{{process.pid}}/smaps_rollup') as file:
            total += sum(int(line.split()[1]) for line in file if line.startswith('Pss_Anon:'))
    peak = max(peak, total)
print(peak / 1024)"""


def measure(bench: Bench) -> list[Row]:
    if not bench.has("state", "numpy", "pandas", "matplotlib"):
        return []
    with (
        bench.start(num_cpus=0.5, checkpoints=True) as kernel,
        bench.start(num_cpus=0.5, checkpoints=False) as plain,
    ):
        _run(plain, MAKE.format(mib=MIB))
        _run(plain, _SAVE)
        _store(kernel, MAKE.format(mib=MIB))
        rows = [
            *_round_trips(bench, kernel, plain),
            _small_change(kernel),
            _memory(bench, kernel, plain),
            *_coming_back(bench, kernel, plain),
        ]
    return [*rows, *_from_a_shared_folder(bench), _scaling(bench), *_run_all(bench), *_kishu(bench)]


def _run(kernel: Kernel, code: str) -> str:
    result = kernel.execute(code)
    result.raise_for_error()
    return result.stdout


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _quietly(work: Callable[[], object]) -> float:
    settle()
    return _seconds(work)


def _store(kernel: Kernel, code: str) -> None:
    """Run a cell, and return once the cluster's store has its checkpoint."""
    _run(kernel, code)
    kernel.checkpoint()
    settle()


def _round_trips(bench: Bench, kernel: Kernel, plain: Kernel) -> list[Row]:
    def in_a_row(client: BlockingKernelClient) -> float:
        """The sides take turns in runs, or the checkpoints of one would slow the cells of the other too."""
        settle()
        return statistics.median(run_cell(client, CELL) for _ in range(200))

    def after_a_pause(client: BlockingKernelClient) -> float:
        time.sleep(1.5)
        return run_cell(client, CELL)

    quick, slow = "Round trip of a trivial cell, with 1 GiB of arrays", "The same, with a pause before each cell"
    with client_of(kernel.connection_file) as ours, client_of(plain.connection_file) as theirs:
        found = bench.interleave(quick, {OURS: lambda: in_a_row(ours), OFF: lambda: in_a_row(theirs)}, 2 * bench.runs)
        trials = {OURS: lambda: after_a_pause(ours), OFF: lambda: after_a_pause(theirs)}
        paused = bench.interleave(slow, trials, 3 * bench.runs)
    return [
        times_as_much(quick, "ms", found[OURS], found[OFF], target="1.1 or less"),
        times_as_much(slow, "ms", paused[OURS], paused[OFF], target="1.1 or less"),
    ]


def _chunks(kernel: Kernel) -> dict[str, int]:
    pattern = f"{kernel.info().scratch}/{FOLDER}/{kernel.id}-*/*"
    return dict(json.loads(_run(kernel, _BYTES_ON_NODE.format(pattern=pattern))))


def _small_change(kernel: Kernel) -> Row:
    _store(kernel, "pass")
    before = _chunks(kernel)
    _store(kernel, "a[len(a) // 3 :][: len(a) // 100] += 1")
    written = sum(size for name, size in _chunks(kernel).items() if name not in before) / 2**20
    what = "Written, and sent, after a cell changes 1% of 1 GiB"
    return times_as_much(
        what, "MiB", Figure.of(OURS, [written]), Figure.of("np.save", [MIB]), "times as much", "0.03 or less"
    )


def _memory(bench: Bench, kernel: Kernel, plain: Kernel) -> Row:
    def peak(one: Kernel) -> float:
        nanny = int(_run(one, "import os; a[0] += 1; print(os.getppid())"))
        return float(_run(one, _PEAK_MEMORY.format(nanny=nanny)))

    what = "Peak memory while 1 GiB is checkpointed"
    found = bench.interleave(what, {OURS: lambda: peak(kernel), OFF: lambda: peak(plain)}, min(bench.runs, 2))
    return times_as_much(what, "MiB", found[OURS], found[OFF], "times as much", "1.1 or less")


def _wake_without_copy(kernel: Kernel, plain: Kernel) -> float:
    """Time a wake as it is on another node, by deleting this node's copy of the checkpoint first."""
    folder = f"{kernel.info().scratch}/{FOLDER}/{kernel.id}-*"
    kernel.hibernate()
    _run(plain, f"import glob, shutil; [shutil.rmtree(path) for path in glob.glob({folder!r})]")
    return _quietly(lambda: _run(kernel, FIRST_RESULT))


def _from_a_shared_folder(bench: Bench) -> list[Row]:
    what = "Wake on a node that has none of it, with a shared folder as the store"
    if not bench.owned:
        bench.notes.append(f"{what}: left out, for it changes the cluster's config. Try `--address embedded`.")
        return []
    with (
        tempfile.TemporaryDirectory(prefix="raykernels-") as share,
        bench.configured(Config(checkpoints=Checkpoints(store=share))),
        bench.start(num_cpus=0.5, checkpoints=True) as kernel,
        bench.start(num_cpus=0.5, checkpoints=False) as plain,
    ):
        _run(plain, f"{MAKE.format(mib=MIB)}; {_SAVE}")
        _store(kernel, MAKE.format(mib=MIB))
        trials = {
            OURS: lambda: _wake_without_copy(kernel, plain),
            _COPIED: lambda: _quietly(lambda: _run(plain, _COPY)),
        }
        found = bench.interleave(what, trials)
    return [times_as_much(what, "s", found[OURS], found[_COPIED], target="1.5 or less")]


def _coming_back(bench: Bench, kernel: Kernel, plain: Kernel) -> list[Row]:
    def first_result() -> None:
        _run(kernel, FIRST_RESULT)

    def crash() -> None:
        with contextlib.suppress(KernelDied):
            kernel.execute("import os; os._exit(1)")
        kernel.restore()
        first_result()

    def hibernate() -> float:
        seconds = _quietly(kernel.hibernate)
        wakes.append(_quietly(first_result))
        return seconds

    wakes: list[float] = []
    trials = {
        "crash": lambda: _quietly(crash),
        "hibernate": hibernate,
        "elsewhere": lambda: _wake_without_copy(kernel, plain),
        "np.load in a new Python": lambda: _quietly(lambda: _run(plain, _LOAD)),
        _COPIED: lambda: _quietly(lambda: _run(plain, _COPY)),
    }
    _store(kernel, "pass")
    crashed, hibernated, elsewhere, loaded, copied = bench.interleave("Coming back", trials).values()

    def row(what: str, ours: Figure, baseline: Figure) -> Row:
        ours = Figure(OURS, ours.median, ours.low, ours.high, ours.samples)
        return times_as_much(what, "s", ours, baseline, target="1.5 or less")

    return [
        row("Crash to first result, 1 GiB", crashed, loaded),
        row("Hibernate, once it is checkpointed", hibernated, loaded),
        row("Wake to first result", Figure.of(OURS, wakes), loaded),
        row("Wake on a node that has none of it", elsewhere, copied),
    ]


def _scaling(bench: Bench) -> Row:
    def save(mib: int) -> float:
        with bench.start(checkpoints=False) as kernel:
            _store(kernel, MAKE.format(mib=1))
            _run(kernel, MAKE.format(mib=mib))
            return _seconds(kernel.checkpoint)

    what = "Saving 1 GiB of new data to the store"
    trials = {OURS: lambda: save(MIB), "a tenth of it": lambda: save(MIB // 10)}
    whole, tenth = bench.interleave(what, trials, min(bench.runs, 3)).values()
    return times_as_much(what, "s", whole, tenth, target="11 or less")


def _all_cells(client: BlockingKernelClient) -> float:
    """Send all cells at once, as Run All does, and return the seconds until the last has been answered."""
    settle()
    began = time.perf_counter()
    for cell in NOTEBOOK[:-1]:
        client.execute(cell)
    run_cell(client, NOTEBOOK[-1], timeout=1200)
    return time.perf_counter() - began


def _run_all(bench: Bench) -> list[Row]:
    def run(checkpoints: bool) -> float:
        with bench.start(checkpoints=checkpoints) as kernel, client_of(kernel.connection_file) as client:
            return _all_cells(client)

    what = "Run All of a pandas notebook"
    found = bench.interleave(what, {OURS: lambda: run(True), OFF: lambda: run(False)})
    return [times_as_much(what, "s", found[OURS], found[OFF], target="1.025 or less")]


@contextlib.contextmanager
def _local_kernel(*, with_kishu: bool) -> Iterator[BlockingKernelClient]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        manager = local_manager()
        manager.connection_file = f"{folder}/kernel-bench.json"  # Kishu takes the kernel's id from this name.
        client = stack.enter_context(connected(manager))
        if with_kishu:
            notebook = Path(folder, "notebook.ipynb")
            notebook.write_text(json.dumps({"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
            run_cell(client, f"import os; os.environ['KISHU_PATH_ROOT'] = {folder!r}; os.chdir({folder!r})")
            run_cell(client, f"from kishu import init_kishu; init_kishu({os.fspath(notebook)!r})")
        yield client


def _kishu(bench: Bench) -> list[Row]:
    """Kishu checkpoints a local kernel after each cell. It is measured beside a local kernel without it."""
    if not importlib.util.find_spec("kishu"):
        bench.notes.append("Kishu: left out, for it is not installed here.")
        return []

    def run_all(with_kishu: bool) -> float:
        with _local_kernel(with_kishu=with_kishu) as client:
            return _all_cells(client)

    def small_change(with_kishu: bool) -> float:
        with _local_kernel(with_kishu=with_kishu) as client:
            run_cell(client, MAKE.format(mib=MIB // 4), timeout=1200)
            return run_cell(client, "a[: len(a) // 100] += 1", timeout=1200)

    rows = []
    for (what, unit), trial in zip(
        [("Kishu: Run All of that notebook", "s"), ("Kishu: a cell that changes 1% of 256 MiB", "ms")],
        (run_all, small_change),
        strict=True,
    ):
        trials = {"Kishu": functools.partial(trial, True), "local kernel": functools.partial(trial, False)}
        with_kishu, without = bench.interleave(what, trials, 1).values()
        rows.append(times_as_much(what, unit, with_kishu, without))
    return rows
