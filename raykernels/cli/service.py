"""The commands `up` and `down`, which put the service on a cluster and take it off."""

from __future__ import annotations

from pathlib import Path

import click

from .. import config as configuration
from ..client.discovery import access, clusters
from ..policy import batch
from .common import cluster_option, json_option, print_json


@click.command()
@cluster_option
@click.option("--config", "file", type=Path, metavar="FILE.toml", help="Settings to apply. Without it, they stay.")
@click.option("--name", help="Save the cluster under this name.  [default: 'default', if an address is given]")
@json_option
def up(cluster: str | None, file: Path | None, name: str | None, as_json: bool) -> None:
    """Put the service on a Ray cluster, or on an embedded one.

    Run again, it applies a changed config or a newer raykernels, and keeps the kernels.
    """
    config = configuration.load(file) if file else None
    endpoint = clusters.find(cluster)
    name = name or (access.DEFAULT if cluster and ":" in cluster else None)
    outcome = clusters.up(endpoint, config, save_as=name)
    assert outcome.relay_endpoint and outcome.config
    relay = outcome.relay_endpoint
    policy = batch.describe(outcome.config.preemption)
    if as_json:
        report = {
            "address": endpoint.ray or relay.cluster,
            "relay": relay.advertised,
            "embedded": endpoint.embedded,
        }
        return print_json({**report, "saved_as": name, "preemption": policy, "notes": outcome.notes})
    where = "an embedded Ray, at" if endpoint.embedded else "the Ray cluster at"
    click.echo(f"raykernels is up on {where} {endpoint.ray or relay.cluster}. Its relay is {relay.advertised}.")
    saved = [f"Saved as the cluster {name!r}."] if name and not endpoint.embedded else []
    click.echo("\n".join([*outcome.notes, *saved, policy]))


@click.command()
@cluster_option
@click.option("--force", is_flag=True, help="End busy kernels too.")
@click.option("--forget", is_flag=True, help="Only remove the saved cluster from this machine.")
@json_option
def down(cluster: str | None, force: bool, forget: bool, as_json: bool) -> None:
    """End the kernels and take the service off the cluster. Hibernated kernels are kept."""
    if forget:
        access.named(cluster or access.DEFAULT).unlink(missing_ok=True)
        notes = [f"This machine no longer has a saved cluster {cluster or access.DEFAULT!r}."]
    else:
        endpoint = clusters.find(cluster)
        notes = clusters.down(endpoint, force=force).notes or [f"raykernels is down on {endpoint.title}."]
    print_json({"notes": notes}) if as_json else click.echo("\n".join(notes))
