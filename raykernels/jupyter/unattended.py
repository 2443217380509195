"""Handing a notebook over to its kernel, for `run --no-wait`, and fetching the result."""

from __future__ import annotations

import contextlib
import functools
import io
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import nbformat
from msgspec import Struct

from .. import logs, paths
from ..client import api, loop, stored
from ..client.bridge.bridge import Bridge
from ..client.discovery import relay
from ..client.discovery.clusters import Endpoint
from ..errors import InvalidRequest
from ..model import KernelInfo, State
from ..policy import reasons
from ..sync import results
from ..sync.folder import Folder
from ..sync.mirror import withheld_in
from ..wire.runs import BeginRun, ReleaseRun, Run, RunCell, StoreRun
from . import notebooks
from .runner import start_for

LOOK_EVERY = 1


class _Receipt(Struct):
    """What the machine that handed a notebook over remembers, so that the result goes where a local run's would."""

    project: str
    output: str
    since: int
    """When it was handed over, in nanoseconds. A file that has changed here since then is not replaced."""
    written: dict[str, int] = {}
    """The time of change of each file that `result` has written."""
    version: int = 1


class Fetched(Struct):
    kernel: KernelInfo
    done: int
    cells: int
    has_ended: bool
    error: str | None
    notebook: str
    folder: str
    files: list[str] = []
    notes: list[str] = []


def _receipt_file(kernel: str) -> Path:
    return paths.home() / "runs" / f"{kernel}.json"


def hand_over(
    path: Path, notebook: Any, arguments: Mapping[str, Any], output: Path | None, allow_errors: bool
) -> KernelInfo:
    """Start a kernel, send it the project and every cell, and leave it running."""
    cells = [
        RunCell(cell.source, allow_errors or notebooks.has_tag(cell, "raises-exception"))
        for cell in notebooks.runnable(notebook)
    ]
    if not cells:
        raise InvalidRequest(f"{path} has no code to run.")
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', path.stem).strip('-')[:40] or 'run'}-{uuid.uuid4().hex[:4]}"
    output = (output or path.with_suffix(".out.ipynb")).resolve()
    # The kernel is ours until it has its cells, so that it ends if this process is killed before then.
    with start_for(path, {"name": name, **arguments, "detached": False}) as kernel:
        project = kernel._bridge.launches.setup.project
        assert project
        receipt = _Receipt(str(project.root), str(output), time.time_ns())
        paths.write_private(_receipt_file(kernel.id), msgspec.json.encode(receipt))
        return loop.run(_begin(kernel._bridge, Run(notebook=notebooks.as_bytes(notebook), cells=cells)))


async def _begin(bridge: Bridge, run: Run) -> KernelInfo:
    assert bridge.workdir
    for cell in run.cells:
        await bridge.workdir.before_cell(cell.code)
    await bridge.sync()
    await bridge.workdir.hand_over()
    await bridge.detach()
    try:
        await bridge.link.call(BeginRun(run))
    except BaseException:
        await bridge.close("its notebook could not be handed over")
        raise
    return bridge.info


def wait(endpoint: Endpoint, info: KernelInfo, echo: Callable[[str], None]) -> KernelInfo:
    """Return once the run has ended. Its progress is shown meanwhile."""
    shown = None
    while info.state != State.dead and info.run:
        if info.run != shown:
            shown = info.run
            echo("{} of {} cells have finished.".format(*shown))
        time.sleep(LOOK_EVERY)
        info = api.look_up(endpoint, info.id, info.namespace, dead=True)
    return info


def fetch(endpoint: Endpoint, info: KernelInfo, output: Path | None) -> Fetched:
    """Save the notebook as far as it has run, and put the files that it has written in its project."""
    ask = functools.partial(relay.call, endpoint)
    if info.run:
        relay.ask(endpoint, StoreRun(info.id))
    if (run := loop.run(stored.run(ask, info.id))) is None:
        raise InvalidRequest(
            f"The kernel {info.name!r} was not started by `raykernels run --no-wait`, and has no result. "
            f"`raykernels logs {info.name}` shows its outputs."
        )
    receipt = _read_receipt(info)
    has_ended = run.has_ended or info.state == State.dead
    error = run.error
    if has_ended and not error and run.done < len(run.cells):
        error = f"The kernel was lost after {run.done} of {len(run.cells)} cells had been stored: {info.reason}."
    fetched = Fetched(info, run.done, len(run.cells), has_ended, error, "", receipt.project)
    try:
        fetched.notebook = str(_save_notebook(run, receipt, output))
        is_whole = _fetch_files(ask, run, receipt, fetched)
    finally:
        paths.write_private(_receipt_file(info.id), msgspec.json.encode(receipt))
    if info.state == State.dead and info.run and is_whole:
        relay.ask(endpoint, ReleaseRun(info.id))
    return fetched


def _read_receipt(info: KernelInfo) -> _Receipt:
    """On another machine, or if the project has gone, the result goes to a folder that has the kernel's name."""
    with logs.ignoring("read the run's receipt", OSError, msgspec.DecodeError):
        receipt = msgspec.json.decode(_receipt_file(info.id).read_bytes(), type=_Receipt)
        if Path(receipt.project).is_dir() and Path(receipt.output).parent.is_dir():
            return receipt
    folder = Path(info.name).resolve()
    return _Receipt(str(folder), str(folder / f"{info.name}.ipynb"), 0)


def _save_notebook(run: Run, receipt: _Receipt, output: Path | None) -> Path:
    notebook = nbformat.v4.reads(run.notebook)
    for cell, ran in zip(notebooks.runnable(notebook), run.cells, strict=True):
        cell.execution_count = ran.execution_count
        cell.outputs = nbformat.from_dict(ran.outputs)
    if output:
        notebooks.save(notebook, output)
        return output
    target = Path(receipt.output)
    content = io.BytesIO(notebooks.as_bytes(notebook))
    try:
        target.parent.mkdir(exist_ok=True)
        placed = results.place(Folder(target.parent), target.name, content, 0, receipt.since, receipt.written)
    except OSError as error:
        raise InvalidRequest(f"Cannot write {target}: {error.strerror}. Name another file with -o.") from None
    return target.with_name(placed or target.name)


def _fetch_files(ask: stored.Ask, run: Run, receipt: _Receipt, fetched: Fetched) -> bool:
    """Returns whether nothing that the head has is left to fetch."""
    info, project = fetched.kernel, Path(receipt.project)
    if run.before is None:  # Its node has the project itself.
        return True
    on_node = f"`raykernels cp {info.name}:PATH .` fetches one for as long as its node has it."
    if fetched.has_ended and not run.has_ended:
        fetched.notes.append(f"The last files that it wrote were not stored. {on_node}")
    if run.left:
        fetched.notes.append(f"Not fetched: {reasons.variables(run.left)}. {on_node}")
    if not run.has_files:
        return True
    with tempfile.TemporaryFile() as archive:
        if not loop.run(stored.read(ask, info.id, "files", archive)).version:
            fetched.notes.append("Its files have been fetched before, or have expired, and are no longer stored.")
            return True
        archive.seek(0)
        with contextlib.suppress(OSError):  # Unpacking says what is wrong with the folder.
            project.mkdir(exist_ok=True)
        unpacked = results.unpack(archive, Folder(project), receipt.since, receipt.written, withheld_in(project))
    fetched.files = [*unpacked.written, *unpacked.beside.values()]
    fetched.notes += [
        f"{path} has changed here since the run began. The run's version is {other}."
        for path, other in unpacked.beside.items()
    ]
    if unpacked.failed:
        fetched.notes.append(f"Could not write {reasons.variables(unpacked.failed, 10)}. Mend that, and try again.")
    return not unpacked.failed
