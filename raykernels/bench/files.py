"""What a mirrored folder of 5,000 files adds to a cell: unchanged, and after one edit."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from jupyter_client.blocking.client import BlockingKernelClient

from ..errors import RayKernelsError
from ..sync.workdir import ALWAYS
from .harness import Bench, Row, run_cell, settle, times_as_much

FILES = 5000


def measure(bench: Bench) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="raykernels-") as temporary:
        folder, versions = Path(temporary), itertools.count()
        for number in range(FILES):
            path = folder / f"part{number % 50}" / f"file{number}.txt"
            path.parent.mkdir(exist_ok=True)
            path.write_text(str(number))
        with _client(bench, None) as plain, _client(bench, folder) as mirrored:

            def after_an_edit() -> float:
                (folder / "helpers.py").write_text(f"VERSION = {next(versions)}\n")
                return run_cell(mirrored, "pass")

            settle()
            without = {"no folder": lambda: run_cell(plain, "pass")}
            what = f"A cell, with {FILES:,} unchanged files"
            still = bench.interleave(what, {"mirrored": lambda: run_cell(mirrored, "pass"), **without}, 20 * bench.runs)
            edit = f"A cell, after an edit to one of {FILES:,} files"
            edited = bench.interleave(edit, {"mirrored": after_an_edit, **without}, 3 * bench.runs)
    return [
        times_as_much(what, "ms", still["mirrored"], still["no folder"]),
        times_as_much(edit, "ms", edited["mirrored"], edited["no folder"]),
    ]


@contextlib.contextmanager
def _client(bench: Bench, folder: Path | None) -> Iterator[BlockingKernelClient]:
    with mock.patch.dict(os.environ, {ALWAYS: "1"}):
        kernel = bench.start(num_cpus=0.5, workdir=folder)
    with kernel:
        cwd = kernel.execute("import glob, os, shutil; cwd = os.getcwd(); print(len(glob.glob('part*/*')), cwd)").stdout
        if folder and (not cwd.startswith(f"{FILES} ") or str(folder) in cwd):
            raise RayKernelsError(f"The benchmark's folder was not mirrored whole: the kernel has {cwd.strip()}.")
        client = kernel.client()
        try:
            yield client
        finally:
            client.stop_channels()
            if folder:  # a mirror outlasts its kernel, and nobody will want this one
                kernel.execute("import atexit; atexit.register(shutil.rmtree, os.path.dirname(cwd))")
