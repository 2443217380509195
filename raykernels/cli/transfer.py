"""The commands `raykernels cp` and `raykernels forward`."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from ..client import api, loop
from ..client.discovery import clusters
from ..client.kernel import Kernel
from ..errors import InvalidRequest, KernelNotFound, RayKernelsError
from ..model import KernelInfo, State
from ..sync import cp as copying
from ..sync.ledger import place_of
from ..units import format_size
from ..wire.files import FOLDER, FilesLocate, FilesLook
from ..wire.session import Channel
from .common import cluster_option, json_option, namespace_option, print_json

_ON_KERNEL = re.compile(r"(\w[\w.@+-]*):(.*)", re.DOTALL)


@click.command()
@click.argument("source")
@click.argument("target")
@namespace_option
@cluster_option
@json_option
def cp(source: str, target: str, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Copy a file or a folder to or from a kernel.

    One of SOURCE and TARGET is KERNEL:PATH, with PATH in the kernel's working directory or its scratch. A TARGET
    that ends in / is a folder to copy into. Run again, it resumes, and skips the files that are already there.

    \b
      raykernels cp images train:images
      raykernels cp train:checkpoints/last.pt .
    """
    remote_source, remote_target = _on_kernel(source), _on_kernel(target)
    if not (on_kernel := remote_source or remote_target) or (remote_source and remote_target):
        raise InvalidRequest(
            "Exactly one of the two paths must be on a kernel, as in `raykernels cp train:model.pt .`. "
            "Write a local name that has a colon as ./NAME."
        )
    name, path = on_kernel
    with _kernel_with(name, path, namespace, cluster) as (kernel, path), _progress_bar() as progress:
        remote = kernel._bridge.remote(Channel.FILES)
        if remote_source:
            summary = loop.run(copying.download(remote, path, target, progress))
        else:
            summary = loop.run(copying.upload(remote, source, path, progress))
    if as_json:
        print_json(summary)
    else:
        same = f"; {summary.unchanged:,} already there" if summary.unchanged else ""
        files = f"{summary.copied:,} file{'' if summary.copied == 1 else 's'}"
        click.echo(f"Copied {files} ({format_size(summary.size)}) to {summary.target}{same}.")
        for skipped in summary.skipped:
            click.echo(f"Skipped {skipped!r}: a link or special file.", err=True)
        for failed, problem in summary.failed.items():
            click.echo(f"Could not copy {failed!r}: {problem}.", err=True)
    if summary.failed:
        raise RayKernelsError(f"{len(summary.failed):,} could not be copied. Run the command again to resume.")


@click.command()
@click.argument("name")
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--local-port", type=click.IntRange(1, 65535), help="The port on this machine. By default a free one.")
@namespace_option
@cluster_option
@json_option
def forward(
    name: str, port: int, local_port: int | None, namespace: str | None, cluster: str | None, as_json: bool
) -> None:
    """Reach a server that the kernel NAME has started on PORT.

    It listens on this machine's loopback until you press Ctrl-C or the kernel ends.
    """
    with api.get(name, namespace, cluster=cluster) as kernel:
        address = kernel.forward(port, local_port or 0)
        if as_json:
            print_json({"address": address, "port": port})
        else:
            click.echo(f"Port {port} of {kernel.name} is at http://{address}. Ctrl-C stops forwarding.")
        sys.stdout.flush()
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(0.2)
                kernel._bridge.check()


def _on_kernel(text: str) -> tuple[str, str] | None:
    match = _ON_KERNEL.fullmatch(text)
    return (match[1], match[2]) if match and not os.path.splitdrive(text)[0] else None


@contextlib.contextmanager
def _kernel_with(name: str, path: str, namespace: str | None, cluster: str | None) -> Iterator[tuple[Kernel, str]]:
    """Yield a kernel that can reach `path`, and the path there. For a dead kernel, a new one starts on its node."""
    info = api.look_up(clusters.find(cluster), name, namespace, dead=True)
    if info.state != State.dead:
        with api.get(name, namespace, cluster=cluster) as kernel:
            loop.run(kernel._bridge.until_ready())
            yield kernel, path
        return
    with _start_on_same_node(info, cluster) as kernel:
        remote = kernel._bridge.remote(Channel.FILES)
        if info.workdir and info.scratch and Path(info.workdir).is_relative_to(info.scratch):
            yield kernel, posixpath.join(info.workdir, path)
            return
        mirror = place_of(Path.cwd())  # a kernel of release 0.1 did not say where it worked
        root, within = loop.run(remote.call(FilesLocate(mirror)))
        mirrored = loop.run(remote.call(FilesLook(root, [within]))) == [FOLDER]
        yield kernel, posixpath.join(mirror, path) if mirrored else path


def _start_on_same_node(info: KernelInfo, cluster: str | None) -> Kernel:
    problem = "it never had a node"
    if node_id := info.node_id or (info.files_left and info.files_left.node_id):
        # A sandbox that has no Ray token has a scratch of its own.
        own_scratch = info.isolation != "process" and not (info.sandbox and "ray" in info.sandbox.gaps)
        try:
            return api.start(
                {"CPU": 0},
                label_selector={"ray.io/node-id": node_id},
                isolation="sandbox" if own_scratch else "process",
                namespace=info.namespace,
                timeout=30,
                cluster=cluster,
            )
        except RayKernelsError as error:
            problem = str(error).rstrip(".")
    raise KernelNotFound(f"The kernel {info.name!r} has ended, and its scratch cannot be reached: {problem}.")


@contextlib.contextmanager
def _progress_bar() -> Iterator[copying.Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
