"""What `packages` costs: a start with an environment that the node has built, and a first build beside `uv sync`.

The packages are generated and served from a folder, so no index is needed and no network is timed.
"""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from unittest import mock

import uv

from .harness import Bench, Row, settle, times_as_much
from .start import first_result, ours

PACKAGES, FILES_EACH = 40, 250
"""A lock file with pandas, scikit-learn and matplotlib installs about as many files."""
_WARM, _BUILT, _REPLACING = "no packages", "built packages", "built packages, one of them ipykernel's"
_FIRST, _SYNC = "first start", "uv sync"


def measure(bench: Bench) -> list[Row]:
    if not bench.owned:
        bench.notes.append("Packages: left out, for its index is a folder on this machine. Try `--address embedded`.")
        return []
    with tempfile.TemporaryDirectory(prefix="raykernels-") as temporary:
        folder = Path(temporary)
        bench.progress("Making packages", 0, 1)
        names = [f"benchmark_package_{number}" for number in range(PACKAGES)]
        for name in names:
            modules = {f"{name}/module_{number}.py": f"VALUE = {number}\n" * 100 for number in range(FILES_EACH)}
            _publish(folder / "index", name, "1.0", modules)
        # Another version of a package that every kernel has imported before it is claimed.
        source = Path(str(importlib.metadata.distribution("comm").locate_file("comm")))
        _publish(
            folder / "index", "comm", "999", {f"comm/{file.name}": file.read_text() for file in source.glob("*.py")}
        )
        settings = {"UV_DEFAULT_INDEX": (folder / "index").as_uri(), "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
        with mock.patch.dict(os.environ, settings, PIP_FIND_LINKS=""):
            return _compare(bench, _lock(folder / "plain", names), _lock(folder / "replacing", [*names, "comm"]))


def _publish(index: Path, name: str, version: str, files: dict[str, str]) -> None:
    info = f"{name}-{version}.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    page = index / name.replace("_", "-") / "index.html"
    page.parent.mkdir(parents=True)
    wheel = f"{name}-{version}-py3-none-any.whl"
    page.write_text(f'<a href="{wheel}">{wheel}</a>')
    with zipfile.ZipFile(page.with_name(wheel), "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)


def _uv(project: Path, *arguments: str, **variables: str) -> None:
    command = [uv.find_uv_bin(), *arguments, "--quiet", f"--python={sys.executable}"]
    subprocess.run(command, cwd=project, env={**os.environ, **variables}, check=True)


def _lock(project: Path, names: list[str]) -> Path:
    project.mkdir()
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "benchmark"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = {names}\n'
    )
    _uv(project, "lock")
    return project / "uv.lock"


def _compare(bench: Bench, lock: Path, replacing: Path) -> list[Row]:
    cache = {"UV_CACHE_DIR": str(lock.parents[1] / "cache")}
    count = itertools.count()

    def first_build() -> float:
        with lock.open("a") as file:  # new content, which the node has not built
            file.write(f"# {next(count)}\n")
        return first_result(ours(bench, packages=lock, env=cache))

    def uv_sync() -> float:
        settle(5)
        began = time.perf_counter()
        _uv(lock.parent, "sync", "--frozen", UV_PROJECT_ENVIRONMENT=f"environment-{next(count)}", **cache)
        return (time.perf_counter() - began) * 1000

    for packages in (None, lock, replacing):  # this fills the cache, and builds
        bench.start(packages=packages, env=cache).close()
    ways = {_WARM: None, _BUILT: lock, _REPLACING: replacing}
    trials = {label: functools.partial(first_result, ours(bench, packages=way)) for label, way in ways.items()}
    found = bench.interleave("Starts with packages", trials)
    found |= bench.interleave("First builds", {_FIRST: first_build, _SYNC: uv_sync})
    return [
        times_as_much("Start with built packages", "ms", found[_BUILT], found[_WARM], target="1.2 or less"),
        times_as_much("The same, replacing one of ipykernel's", "ms", found[_REPLACING], found[_WARM]),
        times_as_much("First build, to the first result", "ms", found[_FIRST], found[_SYNC], target="1.3 or less"),
    ]
