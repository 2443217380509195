"""The commands that bring Ray kernels to Jupyter."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from ..errors import InvalidRequest, RayKernelsError
from ..jupyter import options
from ..units import format_names
from .common import cluster_option, json_option, namespace_option, print_json

_IPYKERNELS_FLAGS = (
    *("debug", "log-level", "matplotlib", "pylab", "gui", "ext", "extra-extension", "colors", "autocall"),
    *("cache-size", "config", "ipython-dir", "profile-dir", "no-stdout", "no-stderr", "pdb", "pprint", "no-pprint"),
)


def _require_module(module: str) -> None:
    if not find_spec(module):
        raise InvalidRequest(f"This needs {module}, which is not installed. Run `pip install {module}`.")


@click.command()
@click.argument("called", metavar="NAME")
@options.start_options
@click.option("--display-name", help="What Jupyter's menus call it.")
@click.option("--user", is_flag=True, help="Install it for this user.  [default]")
@click.option("--sys-prefix", is_flag=True, help="Install it in this Python environment.")
@click.option("--prefix", metavar="FOLDER", help="Install it under FOLDER/share/jupyter.")
@click.option("--no-provisioner", is_flag=True, help="For a Jupyter server whose own environment lacks raykernels.")
@json_option
def install(
    called: str,
    display_name: str | None,
    user: bool,
    sys_prefix: bool,
    prefix: str | None,
    no_provisioner: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Write a kernelspec called NAME."""
    from ..jupyter import kernelspec

    if user + sys_prefix + bool(prefix) > 1:
        raise InvalidRequest("Give only one of --user, --sys-prefix and --prefix.")
    spec = kernelspec.build(called, values, display_name=display_name, provisioner=not no_provisioner)
    folder = kernelspec.install(called, spec, prefix=sys.prefix if sys_prefix else prefix)
    if as_json:
        return print_json({"name": folder.name, "path": str(folder), "display_name": spec["display_name"]})
    click.echo(f"Installed the kernel {spec['display_name']!r} in {folder}.")


@click.command(context_settings={"ignore_unknown_options": True})
@options.launch_options
@click.argument("others", nargs=-1, type=click.UNPROCESSED)
def launch(connection_file: str, others: tuple[str, ...], **values: Any) -> None:
    """Act as a local kernel that forwards to one on the cluster. This is what a kernelspec runs."""
    from ..jupyter import launcher

    # Clients add what they would give ipykernel, such as --SomeClass.setting=value. Anything else is a typing mistake.
    flags = [text.partition("=")[0] for text in others if text.startswith("--") and not text[2:3].isupper()]
    if unknown := [flag for flag in flags if flag[2:] not in _IPYKERNELS_FLAGS]:
        raise InvalidRequest(f"launch has no option {unknown[0]}. See `raykernels launch --help`.")
    # VS Code's --debug would cost a new interpreter, for a log that nobody can read.
    launcher.launch(connection_file, values, [text for text in others if text != "--debug"])


@click.command()
@click.argument("notebook", type=Path)
@click.option("--output", "-o", type=Path, metavar="FILE", help="Save the notebook here, with its outputs.")
@click.option("--parameter", "-p", "parameters", nargs=2, multiple=True, metavar="NAME VALUE", help="As papermill's.")
@click.option("--allow-errors", is_flag=True, help="Go on after a cell fails.")
@click.option("--no-wait", is_flag=True, help="Leave it running. `raykernels result` fetches it.")
@options.start_options
@json_option
def run(
    notebook: Path,
    output: Path | None,
    parameters: tuple[tuple[str, str], ...],
    allow_errors: bool,
    no_wait: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Run a notebook on a Ray kernel, in the notebook's folder."""
    _require_module("nbclient")
    from ..jupyter import notebooks, runner, unattended

    def echo(text: str) -> None:
        if not as_json:
            click.echo(text, nl=False)

    arguments = options.to_arguments(values)
    prepared = notebooks.prepare(notebook, parameters, values["kernel_name"])
    notebooks.check_output(output)
    if parameters and not any(notebooks.has_tag(cell, "parameters") for cell in prepared.cells):
        click.echo(f"No cell of {notebook} is tagged `parameters`, so they are set before its first cell.", err=True)
    if no_wait:
        info = unattended.hand_over(notebook, prepared, arguments, output, allow_errors)
        where = "".join(f" --{key} {shlex.quote(values[key])}" for key in ("namespace", "cluster") if values[key])
        echo(f"{notebook} is running on {info.host}. Fetch it with `raykernels result {info.name}{where} --wait`.\n")
        return print_json(info) if as_json else None
    ran = runner.run(notebook, prepared, arguments, output, allow_errors, echo)
    if as_json:
        print_json(ran)
    if ran.error:
        raise RayKernelsError(ran.error)


@click.command()
@click.argument("name")
@click.option("--output", "-o", type=Path, metavar="FILE", help="Save the notebook here.  [default: beside its source]")
@click.option("--wait", is_flag=True, help="First wait until it has ended.")
@namespace_option
@cluster_option
@json_option
def result(
    name: str, output: Path | None, wait: bool, namespace: str | None, cluster: str | None, as_json: bool
) -> None:
    """Fetch the notebook of `run --no-wait`, as far as it has run, and the files that it has written."""
    _require_module("nbclient")
    from ..client import api
    from ..client.discovery import clusters
    from ..jupyter import notebooks, unattended

    notebooks.check_output(output)
    endpoint = clusters.find(cluster)
    info = api.look_up(endpoint, name, namespace, dead=True)
    if wait:
        info = unattended.wait(endpoint, info, lambda text: click.echo(text, err=True))
    fetched = unattended.fetch(endpoint, info, output)
    if as_json:
        print_json(fetched)
    else:
        state = "has ended" if fetched.has_ended else "is still running"
        click.echo(f"{info.name} {state}, after {fetched.done} of {fetched.cells} cells. Saved {fetched.notebook}.")
        if fetched.files:
            click.echo(f"Fetched {format_names(fetched.files, 5)} into {fetched.folder}.")
        for note in fetched.notes:
            click.echo(note, err=True)
    if fetched.error:
        raise RayKernelsError(fetched.error)


@click.command(context_settings={"ignore_unknown_options": True})
@options.start_options
@click.argument("lab_arguments", nargs=-1, type=click.UNPROCESSED)
def lab(lab_arguments: tuple[str, ...], **values: Any) -> None:
    """Open JupyterLab with a Ray kernel as its default. Other arguments go to `jupyter lab`."""
    _require_module("jupyterlab")
    from .. import paths
    from ..client.discovery import clusters, relay
    from ..jupyter import kernelspec
    from ..wire.ops import ListProfiles

    spec = kernelspec.build("Python 3", values)
    endpoint = clusters.find(values["cluster"])
    click.echo(f"Getting {endpoint.title} ready.")
    profiles = relay.ask(endpoint, ListProfiles())
    prefix = paths.private_dir(paths.home() / "lab")
    shutil.rmtree(prefix / "share", ignore_errors=True)
    kernelspec.install("ray", spec, prefix=str(prefix))
    for number, (name, description) in enumerate(profiles.items()):
        profile_spec = kernelspec.build(description or name, {**values, "profile": name})
        kernelspec.install(
            f"ray-{name if name.isascii() and name.isalnum() else number}", profile_spec, prefix=str(prefix)
        )
    search = [str(prefix / "share/jupyter"), *filter(None, [os.environ.get("JUPYTER_PATH")])]
    command = [sys.executable, "-m", "jupyterlab", "--MappingKernelManager.default_kernel_name=ray", *lab_arguments]
    env = {**os.environ, "JUPYTER_PATH": os.pathsep.join(search)}
    if sys.platform == "win32":  # there, exec returns to the prompt at once and does not quote the arguments
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for JupyterLab
        raise SystemExit(subprocess.call(command, env=env))
    os.execve(sys.executable, command, env)
