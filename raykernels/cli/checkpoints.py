"""The commands that act on checkpoints."""

from __future__ import annotations

import click

from .. import display
from ..client import api, arguments
from ..client.discovery import clusters, relay
from ..wire.checkpoints import ListCheckpoints, RemoveCheckpoint
from .common import cluster_option, json_option, namespace_option, print_json


@click.group()
def checkpoint() -> None:
    """Save, list and delete checkpoints of kernels' variables."""


@checkpoint.command()
@click.argument("kernel")
@click.argument("name", required=False)
@click.option("--force", is_flag=True, help="Go on without what cannot be saved.")
@namespace_option
@cluster_option
@json_option
def save(kernel: str, name: str | None, force: bool, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Save a checkpoint of KERNEL. One with a NAME outlives the kernel, and `--restore NAME` starts another from it."""
    with api.get(kernel, namespace, cluster=cluster) as handle:
        saved = handle.checkpoint(name, force=force)
    print_json(saved) if as_json else click.echo(display.checkpoint_text(saved))


@checkpoint.command()
@click.argument("kernel", required=False)
@namespace_option
@cluster_option
@json_option
def ls(kernel: str | None, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """List the namespace's named checkpoints, or all those of KERNEL, newest first."""
    endpoint = clusters.find(cluster)
    of_kernel = api.look_up(endpoint, kernel, namespace, dead=True).id if kernel else None
    op = ListCheckpoints(arguments.namespace_of(namespace, endpoint), of_kernel)
    found = relay.ask(endpoint, op)
    print_json(found) if as_json else click.echo(display.checkpoints_text(found))


@checkpoint.command()
@click.argument("names", nargs=-1, required=True)
@namespace_option
@cluster_option
@json_option
def rm(names: tuple[str, ...], namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Delete checkpoints, by their names or ids."""
    endpoint = clusters.find(cluster)
    removed = []
    for name in names:
        removed.append(relay.ask(endpoint, RemoveCheckpoint(arguments.namespace_of(namespace, endpoint), name)))
        if not as_json:
            click.echo(f"Deleted {name}.")
    if as_json:
        print_json(removed)


@click.command()
@click.argument("name")
@click.argument("checkpoint", required=False)
@namespace_option
@cluster_option
@json_option
def restore(name: str, checkpoint: str | None, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Take a kernel back to a checkpoint, by default its newest. A kernel that has died is revived, detached."""
    with api.attach(name, namespace, cluster, dead=True) as kernel:
        report = kernel.restore(checkpoint)
    print_json(report) if as_json else click.echo(display.report_text(report, "Restored"))
