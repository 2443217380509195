"""What a mirrored folder of 5,000 files adds to a cell, and what a small change to a large file sends."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from ..client.kernel import Kernel
from ..errors import RayKernelsError
from ..sync.workdir import ALWAYS
from .harness import Bench, Figure, Row, client_of, run_cell, settle, times_as_much, times_less

FILES = 5000
LARGE_MIB = 200
CELL = "path = 'part0/file0.txt'"
"""It has a path in it, so that both ends search it for what it names."""


def measure(bench: Bench) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="raykernels-") as temporary:
        folder = Path(temporary)
        for number in range(FILES):
            path = folder / f"part{number % 50}" / f"file{number}.txt"
            path.parent.mkdir(exist_ok=True)
            path.write_text(str(number))
        (folder / ".gitignore").write_text("ignored.txt\n")
        (folder / "ignored.txt").touch()
        with _mirrored(bench, folder) as kernel:
            return [*_cells(bench, kernel, folder), _large_file(bench, kernel, folder / "large.bin")]


def _cells(bench: Bench, kernel: Kernel, folder: Path) -> list[Row]:
    versions = itertools.count()
    with (
        bench.start(num_cpus=0.5) as other,
        client_of(other.connection_file) as plain,
        client_of(kernel.connection_file) as mirrored,
    ):

        def after_an_edit() -> float:
            (folder / "helpers.py").write_text(f"VERSION = {next(versions)}\n")
            return run_cell(mirrored, CELL)

        settle()
        without = {"no folder": lambda: run_cell(plain, CELL)}
        what = f"A cell, with {FILES:,} unchanged files"
        still = bench.interleave(what, {"mirrored": lambda: run_cell(mirrored, CELL), **without}, 40 * bench.runs)
        edit = f"A cell, after an edit to one of {FILES:,} files"
        edited = bench.interleave(edit, {"mirrored": after_an_edit, **without}, 3 * bench.runs)
    return [
        times_as_much(what, "ms", still["mirrored"], still["no folder"], target="1.05 or less"),
        times_as_much(edit, "ms", edited["mirrored"], edited["no folder"]),
    ]


def _large_file(bench: Bench, kernel: Kernel, path: Path) -> Row:
    """The bytes are random, so that the link's compression plays no part."""
    chance = random.Random(0)

    def on_the_link() -> int:
        link = kernel.info().link
        assert link
        return link.bytes_after

    def read_in_a_cell() -> float:
        before = on_the_link()
        result = kernel.execute(f"import pathlib, zlib; zlib.crc32(pathlib.Path({path.name!r}).read_bytes())")
        if result.text != str(zlib.crc32(path.read_bytes())):
            raise RayKernelsError(f"The kernel does not have the benchmark's {path.name} as it is here.")
        return (on_the_link() - before) / 2**20

    def after_a_change() -> float:
        with open(path, "r+b") as file:
            file.seek(chance.randrange((LARGE_MIB - 1) * 2**20))
            file.write(chance.randbytes(2**20))
        return read_in_a_cell()

    with open(path, "wb") as file:
        file.writelines(chance.randbytes(2**20) for _ in range(LARGE_MIB))
    whole = Figure.of("the whole file", [read_in_a_cell()])
    what = f"On the link, for 1 MiB changed inside a {LARGE_MIB} MiB file"
    changed = bench.interleave(what, {"the change": after_a_change}, bench.runs // 2 + 1)["the change"]
    return times_less(what, "MiB", changed, whole, "times fewer bytes", f"over {LARGE_MIB // 10} (under 10 MiB)")


@contextlib.contextmanager
def _mirrored(bench: Bench, folder: Path) -> Iterator[Kernel]:
    with mock.patch.dict(os.environ, {ALWAYS: "1"}):
        kernel = bench.start(num_cpus=0.5, workdir=folder)
    with kernel:
        cwd = kernel.execute("import glob, os; print(len(glob.glob('part*/*')), os.getcwd())").stdout
        if not cwd.startswith(f"{FILES} ") or str(folder) in cwd:
            raise RayKernelsError(f"The benchmark's folder was not mirrored whole: the kernel has {cwd.strip()}.")
        try:
            yield kernel
        finally:
            # A mirror outlasts its kernel, and nobody will want this one.
            for path in folder.iterdir():
                remove = shutil.rmtree if path.is_dir() else os.unlink
                remove(path)
            kernel.sync()
