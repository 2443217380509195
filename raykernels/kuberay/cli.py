"""The `raykernels kube` commands."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from .. import kuberay
from ..errors import InvalidRequest
from .starter import STARTER

if TYPE_CHECKING:
    from .watching import Status

file_argument = click.argument("file", type=Path)
name_option = click.option("--name", help="The cluster's name, in place of the file's.")
context_option = click.option("--context", help="A context of your kubeconfig.  [default: the current one]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _report(as_json: bool, value: object, *lines: str) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)).decode() if as_json else "\n".join(lines))


def _described(status: Status) -> list[str]:
    waiting = f", waiting for {status.waiting_for}" if status.waiting_for else ""
    lines = [f"{status.name} in {status.namespace} is {status.state}{waiting}."]
    facts = {
        f"group {group.name}": f"{group.ready} of {group.wanted} pods ready (min {group.min}, max {group.max})"
        for group in status.groups
    }
    if status.state == "ready":
        facts["kernels"] = ", ".join(f"{count} {state}" for state, count in status.kernels.items()) or "none"
        facts |= {"relay": ", ".join(status.relays), "dashboard": status.dashboard or ""}
    if status.owner:
        facts["owner"] = f"the pod {status.owner}; the cluster goes with it"
    width = max(map(len, facts), default=0)
    lines += [f"  {key:{width}}  {fact}" for key, fact in facts.items()]
    if status.state in ("suspended", "absent"):
        lines.append("`raykernels kube up` starts it.")
    return [*lines, *(f"Warning: {warning}" for warning in status.warnings), *status.notes]


@click.group()
def kube() -> None:
    """Run a cluster for kernels on Kubernetes, with KubeRay."""


@kube.command()
def init() -> None:
    """Print a file to start from."""
    click.echo(STARTER, nl=False)


@kube.command()
@file_argument
@name_option
@click.option("--part", type=click.Choice(["all", "administrator", "cluster"]), default="all", show_default=True)
@click.option("--kustomize", "folder", type=Path, metavar="FOLDER", help="Write a kustomize base there.")
@json_option
def render(file: Path, name: str | None, part: Any, folder: Path | None, as_json: bool) -> None:
    """Print the Kubernetes objects that FILE stands for."""
    made = kuberay.render(file, name=name, part=part)
    from . import files, reading

    if folder:
        files.write_base(made, folder)
        return _report(as_json, {"folder": str(folder)}, f"Wrote a base of {len(made)} objects to {folder}.")
    _report(as_json, {"apiVersion": "v1", "kind": "List", "items": made}, reading.dump(*made).rstrip())


@kube.command()
@file_argument
@click.option("--strict", is_flag=True, help="Exit with 1 on warnings too.")
@json_option
def check(file: Path, strict: bool, as_json: bool) -> None:
    """Find mistakes in anyone's RayCluster, RayJob or RayService. Exits with 1 if a check fails."""
    findings = kuberay.check(file)
    lines = [
        f"{file}{f':{found.line}' if found.line else ''}: {found.severity}: {found.cluster}, at {found.place}: "
        + found.message
        for found in findings
    ]
    _report(as_json, findings, *(lines or [f"Nothing is wrong with {file}."]))
    raise SystemExit(int(any(strict or found.severity == "fail" for found in findings)))


@kube.command()
@file_argument
@name_option
@context_option
@json_option
def prepare(file: Path, as_json: bool, **options: Any) -> None:
    """As an administrator, make the namespace, priority classes and Roles that `up` needs."""
    applied = kuberay.prepare(file, **options)
    _report(as_json, {"applied": applied}, *(f"Applied {each}." for each in applied))


@kube.command()
@file_argument
@name_option
@context_option
@click.option("--owner", metavar="POD", help="A new cluster goes with this pod.  [default: the Jupyter pod you are in]")
@click.option("--no-owner", is_flag=True, help="A new cluster outlives this pod.")
@click.option("--timeout", default="10m", show_default=True, metavar="DURATION", help="How long to wait for it.")
@json_option
def up(file: Path, owner: str | None, no_owner: bool, as_json: bool, **options: Any) -> None:
    """Create, update or resume the cluster, and save it under its name."""
    if owner and no_owner:
        raise InvalidRequest("Give only one of --owner and --no-owner.")
    done = kuberay.up(file, owner=owner or not no_owner, progress=lambda line: click.echo(line, err=True), **options)
    _report(as_json, done, *_described(done), f"Saved. Use it with --cluster {done.name}, or `kube kernelspecs`.")


@kube.command()
@file_argument
@name_option
@context_option
@json_option
def status(file: Path, as_json: bool, **options: Any) -> None:
    """Show the cluster's state, its groups, and what Kubernetes complains of."""
    found = kuberay.status(file, **options)
    _report(as_json, found, *_described(found))


@kube.command()
@file_argument
@click.argument("group")
@click.option("--min", type=int, help="Keep at least this many pods.")
@click.option("--max", type=int, help="Allow at most this many.")
@name_option
@context_option
@json_option
def scale(file: Path, group: str, as_json: bool, **options: Any) -> None:
    """Change the bounds within which the autoscaler keeps GROUP, until the next `up`."""
    found = kuberay.scale(file, group, **options)
    _report(as_json, found, *_described(found))


@kube.command()
@file_argument
@click.option("--force", is_flag=True, help="End busy kernels too.")
@click.option("--volumes", is_flag=True, help="Also delete its state and shared scratch, with hibernated kernels.")
@name_option
@context_option
@json_option
def down(file: Path, as_json: bool, **options: Any) -> None:
    """Delete the cluster. Its volumes stay."""
    deleted = kuberay.down(file, **options)
    _report(as_json, {"deleted": deleted}, *([f"Deleted {each}." for each in deleted] or ["Nothing was there."]))


@kube.command()
@file_argument
@name_option
@click.option("--sys-prefix", is_flag=True, help="Install them in this Python environment.  [default: for this user]")
@click.option("--prefix", metavar="FOLDER", help="Install them under FOLDER/share/jupyter.")
@json_option
def kernelspecs(file: Path, name: str | None, sys_prefix: bool, prefix: str | None, as_json: bool) -> None:
    """Install the cluster's profiles as Jupyter kernels."""
    if sys_prefix and prefix:
        raise InvalidRequest("Give only one of --sys-prefix and --prefix.")
    folders = kuberay.kernelspecs(file, name=name, prefix=sys.prefix if sys_prefix else prefix)
    listed = [{"name": folder.name, "path": str(folder)} for folder in folders]
    _report(as_json, listed, *(f"Installed the kernel {folder.name} in {folder}." for folder in folders))


@kube.command(hidden=True)
def steward() -> None:
    """Keep the service up, and suspend an idle cluster. A head pod runs this beside Ray."""
    kuberay._require_extra()
    from .steward import main

    main()
