"""Prepares a run: a cluster, compiled bytecode and a progress bar."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from unittest import mock

from ..client.discovery import clusters
from ..config import Config
from .harness import Bench

_IMPORT_ALL = """
import contextlib, importlib
for name in '''ipykernel.kernelapp ipykernel.debugger raykernels.node.spawn.forkserver raykernels.cluster.kernel.actor
        raykernels.cli.notebooks raykernels.jupyter.launcher pandas matplotlib.pyplot'''.split():
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
"""


@contextlib.contextmanager
def staged(address: str | None, runs: int, *, cluster: bool = True) -> Iterator[Bench]:
    """Yield a Bench on the cluster that `start` would find. If that is the embedded one, a private one is used."""
    owned = cluster and clusters.find(address).embedded
    # Leaving by an exception is what ends the kernels and the cluster.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="raykernels-"))
        # The user's IPython start-up files are not timed, and our cells stay out of their history.
        stack.enter_context(mock.patch.dict(os.environ, IPYTHONDIR=f"{folder}/ipython"))
        bench = Bench("embedded" if owned else address, runs, stack.enter_context(_progress_bar()), owned)
        bench.progress("Compiling bytecode", 0, 1)
        _compile()
        if owned:
            bench.progress("Starting an embedded cluster", 0, 1)
            os.environ["RAYKERNELS_HOME"] = folder
            stack.callback(lambda: clusters.down(clusters.find("embedded"), force=True))
            clusters.up(clusters.find("embedded"), Config())
        yield bench


def _compile() -> None:
    """Compile the imports' bytecode. Compiling it at every start would make a local kernel look slow."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([sys.executable, "-c", _IMPORT_ALL], check=True, capture_output=True)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    # It is drawn only between trials: a thread that redraws it would be timed with them.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")

        def show(what: str, done: int, total: int) -> None:
            if done % (total // 20 + 1) == 0:
                bar.update(task, description=what, completed=done, total=total, refresh=True)
            if bar.disable and not done:
                print(f"{what}...", file=sys.stderr)

        yield show
