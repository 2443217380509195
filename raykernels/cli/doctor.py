"""The command `raykernels doctor`."""

from __future__ import annotations

import click

from ..client.doctor import diagnose
from ..wire.health import TIMEOUT
from .common import cluster_option, json_option, print_json


@click.command()
@cluster_option
@click.option("--timeout", default=f"{TIMEOUT:g}s", show_default=True, help="How long a node has to answer.")
@json_option
def doctor(cluster: str | None, timeout: str, as_json: bool) -> None:
    """Check that the cluster is fit for kernels.

    Measures shared memory, versions, the relay's reach, scratch and isolation on every node.
    Exits with 1 if a check fails.
    """
    diagnosis = diagnose(cluster, timeout=timeout)
    if as_json:
        print_json(diagnosis)
    else:
        click.echo(str(diagnosis))
    raise SystemExit(0 if diagnosis.ok else 1)
