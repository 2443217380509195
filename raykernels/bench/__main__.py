"""The command. Each benchmark is a module of this package, imported when it is asked for."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from pathlib import Path

import click

from ..errors import InvalidRequest, RayKernelsError

DEFAULT = ("start", "latency", "bandwidth", "throughput", "memory")
OTHERS = ("many", "scale", "files", "packages", "state", "share", "sandbox", "private", "lab", "shm")
_NEED_NO_CLUSTER = {"shm"}


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.argument("names", nargs=-1, type=click.Choice(DEFAULT + OTHERS))
@click.option("--address", "--cluster", help="A Ray address, a saved cluster's name, or `embedded`.")
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True, help="Quick trials get a multiple.")
@click.option("--plot", type=Path, metavar="FILE", help="Also draw a chart: a .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def main(names: tuple[str, ...], address: str | None, runs: int, plot: Path | None, as_json: bool) -> None:
    """Measure a cluster beside a local kernel. With no name, the first five benchmarks run.

    It uses the cluster that raykernels.start() would find, and changes nothing there. If there is none, it starts
    an embedded one for this run.
    """
    try:
        if plot:
            _check_chart(plot)
        _run(names or DEFAULT, address, runs, plot, as_json)
    except RayKernelsError as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")


def _check_chart(file: Path) -> None:
    if file.suffix.lower() not in (".png", ".svg", ".pdf") or file.is_dir() or not os.access(file.parent, os.W_OK):
        raise InvalidRequest(f"--plot cannot write {file}. Name a .png, .svg or .pdf file in a folder that exists.")
    if not importlib.util.find_spec("matplotlib"):
        raise InvalidRequest("--plot needs matplotlib. Install raykernels[bench].")


def _run(names: tuple[str, ...], address: str | None, runs: int, plot: Path | None, as_json: bool) -> None:
    from . import report, stage

    modules = {name: importlib.import_module(f"{__package__}.{name}") for name in names}
    found = report.Report()
    try:
        with stage.staged(address, runs, cluster=not _NEED_NO_CLUSTER.issuperset(names)) as bench:
            found.notes = bench.notes
            for name, module in modules.items():
                found.results[name] = module.measure(bench)
    finally:
        if found.results:  # minutes of measuring are not lost to a later failure
            report.show(found, as_json)
    if plot:
        report.plot([row for rows in found.results.values() for row in rows], plot)


if __name__ == "__main__":
    main(prog_name="python -m raykernels.bench")
