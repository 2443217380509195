"""The commands with which an operator runs the service: `up`, `down`, `config` and `drain`."""

from __future__ import annotations

import time
from pathlib import Path

import click

from .. import config as configuration
from ..client.discovery import access, clusters, relay
from ..client.discovery.clusters import Endpoint
from ..cluster.bootstrap.orders import Outcome
from ..errors import InvalidRequest, RayKernelsError
from ..policy import batch, reasons
from ..units import format_duration, parse_duration
from ..wire.operating import Departure, DrainNode, DrainProgress, DrainStatus, ShowConfig
from .common import cluster_option, json_option, print_json

PROGRESS_EVERY = 0.5


def _changes(outcome: Outcome) -> list[str]:
    return [*(f"  {line}" for line in outcome.changes), *outcome.effects]


def _echo(*lines: str) -> None:
    """Print lines that may hold what users wrote, such as the names of their variables."""
    for line in lines:
        click.echo("".join(sign if sign.isprintable() else " " for sign in line))


@click.command()
@cluster_option
@click.option("--config", "file", type=Path, metavar="FILE.toml", help="Settings to apply. Without it, they stay.")
@click.option("--name", help="Save the cluster under this name.  [default: 'default', if an address is given]")
@click.option("--dry-run", is_flag=True, help="Show what would change and whom that affects, and change nothing.")
@json_option
def up(cluster: str | None, file: Path | None, name: str | None, dry_run: bool, as_json: bool) -> None:
    """Put the service on a Ray cluster, or on an embedded one.

    Run again, it applies a changed config or a newer raykernels, and keeps the kernels.
    """
    config = configuration.load(file) if file else None
    endpoint = clusters.find(cluster)
    if dry_run:
        plan = clusters.rehearse(endpoint, config)
        if as_json:
            return print_json({"notes": plan.notes, "changes": plan.changes, "effects": plan.effects})
        if not plan.config:
            return _echo(*plan.notes, *_changes(plan))
        title = "The config would change:" if plan.changes else "The config would not change."
        return _echo(*plan.notes, title, *_changes(plan))
    name = name or (access.DEFAULT if cluster and ":" in cluster else None)
    outcome = clusters.up(endpoint, config, save_as=name)
    assert outcome.relay_endpoint and outcome.config
    found = outcome.relay_endpoint
    policy = batch.describe(outcome.config.preemption)
    if as_json:
        report = {
            "address": endpoint.ray or found.cluster,
            "relay": found.advertised,
            "changes": outcome.changes,
            "effects": outcome.effects,
            "embedded": endpoint.embedded,
        }
        return print_json({**report, "saved_as": name, "preemption": policy, "notes": outcome.notes})
    where = "an embedded Ray, at" if endpoint.embedded else "the Ray cluster at"
    click.echo(f"raykernels is up on {where} {endpoint.ray or found.cluster}. Its relay is {found.advertised}.")
    saved = [f"Saved as the cluster {name!r}."] if name and not endpoint.embedded else []
    changes = ["The config has changed:", *_changes(outcome)] if outcome.changes else []
    _echo(*outcome.notes, *changes, *saved, policy)


@click.command()
@cluster_option
@json_option
def config(cluster: str | None, as_json: bool) -> None:
    """Print the config that the service has now, as a file for `up --config`."""
    import tomli_w

    written = configuration.as_written(relay.ask(clusters.find(cluster), ShowConfig()))
    print_json(written) if as_json else click.echo(tomli_w.dumps(written).encode(), nl=False)


def _departure_text(kernel: Departure) -> str:
    name, losses = f"{kernel.namespace}/{kernel.name}", reasons.shortfalls(kernel.skipped, kernel.doubts)
    return {
        "waiting": f"{name}: {kernel.detail}",
        "moved": f"{name} has moved to {kernel.detail}.{losses}",
        "hibernated": f"{name} is hibernated.{losses}",
        "ended": f"{name} has ended: {kernel.detail}",
        "failed": f"{name} was not saved. {kernel.detail}",
    }[kernel.outcome]


@click.command()
@cluster_option
@click.option("--hibernate", is_flag=True, help="Save every kernel first, and say what each one loses.")
@click.option("--force", is_flag=True, help="End busy kernels too. With --hibernate, interrupt and save them.")
@click.option("--forget", is_flag=True, help="Only remove the saved cluster from this machine.")
@json_option
def down(cluster: str | None, hibernate: bool, force: bool, forget: bool, as_json: bool) -> None:
    """End the kernels and take the service off the cluster. Hibernated kernels are kept."""
    outcome, failed = Outcome(), []
    if forget and hibernate:
        raise InvalidRequest(
            "--forget does not reach the cluster, so it cannot hibernate kernels. Give one of the two."
        )
    if forget:
        access.named(cluster or access.DEFAULT).unlink(missing_ok=True)
        notes = [f"This machine no longer has a saved cluster {cluster or access.DEFAULT!r}."]
    else:
        endpoint = clusters.find(cluster)
        outcome = clusters.down(endpoint, force=force, hibernate=hibernate)
        failed = [kernel for kernel in outcome.kernels if kernel.outcome == "failed" and not force]
        notes = outcome.notes or ([] if failed else [f"raykernels is down on {endpoint.title}."])
    if as_json:
        print_json({"notes": notes, "kernels": outcome.kernels})
    else:
        _echo(*map(_departure_text, outcome.kernels), *notes)
    if failed:
        raise RayKernelsError(
            f"The service is still up, since {len(failed)} of its kernels could not be saved. Mend the cause and run "
            "this again, or add --force to end them."
        )


@click.command()
@click.argument("node")
@click.option(
    "--deadline",
    default="1h",
    show_default=True,
    metavar="DURATION",
    help="When running cells are interrupted, and kernels are saved whatever that loses.",
)
@cluster_option
@json_option
def drain(node: str, deadline: str, cluster: str | None, as_json: bool) -> None:
    """Move the kernels off a node. Ray starts nothing more there, and the node leaves once it is empty.

    NODE is its host name, its address, or the start of its id as `ls` shows it. Ctrl-C only stops the watching. Run
    again, this sets a new deadline.
    """
    seconds = parse_duration(deadline, "--deadline")
    endpoint = clusters.find(cluster)
    first = relay.ask(endpoint, DrainNode(node, seconds))
    name = f"{first.host} ({first.node_id[:8]})"
    if not as_json:
        click.echo(
            f"Draining {name}. Kernels there: {len(first.kernels)}. The deadline is in {format_duration(seconds)}."
        )
    kernels = _watch(endpoint, first, is_quiet=as_json)
    if as_json:
        print_json({"node_id": first.node_id, "host": first.host, "kernels": kernels})
    if failed := [f"{kernel.namespace}/{kernel.name}" for kernel in kernels if kernel.outcome == "failed"]:
        raise RayKernelsError(
            f"These kernels are still on {name}, and the service keeps trying to save them: {', '.join(failed)}. Mend "
            "the cause, or end them with `raykernels stop`."
        )
    if not as_json:
        click.echo(f"No kernel is left on {name}.")


def _watch(endpoint: Endpoint, status: DrainStatus, *, is_quiet: bool) -> list[Departure]:
    """Print each kernel's news until none is waited for. Return what has become of them."""
    known: dict[str, Departure] = {}
    while True:
        waiting = sum(kernel.outcome == "waiting" for kernel in status.kernels)
        left = f", {format_duration(round(status.seconds_left))} left" if status.seconds_left and waiting else ""
        for kernel in status.kernels:
            if known.get(kernel.id) != kernel and not is_quiet:
                _echo(f"[{len(status.kernels) - waiting}/{len(status.kernels)}{left}] {_departure_text(kernel)}")
            known[kernel.id] = kernel
        if not waiting:
            return [kernel for kernel in known.values() if kernel.outcome != "waiting"]
        time.sleep(PROGRESS_EVERY)
        status = relay.ask(endpoint, DrainProgress(status.node_id))
