"""The commands that act on kernels."""

from __future__ import annotations

import contextlib
import datetime
import importlib.util
import queue
import signal
import subprocess
import sys
import time
from typing import Any

import click

from .. import display
from ..client import api, loop
from ..client.discovery import clusters, relay
from ..client.kernel import Kernel
from ..client.result import result_of
from ..errors import InvalidRequest, StateLoss
from ..jupyter.options import resource_options, start_options, to_arguments, to_resize
from ..model import State
from ..sync.notices import unfetched
from ..units import format_resources
from ..wire import ops
from ..wire.outputs import Outputs
from .common import cluster_option, json_option, namespace_option, print_json


@click.command()
@click.argument("called", metavar="[NAME]", required=False)
@start_options
@json_option
def start(called: str | None, as_json: bool, **values: Any) -> None:
    """Start a detached kernel."""
    if called and values["name"] not in (None, called):
        raise InvalidRequest(f"The kernel has two names, {called!r} and {values['name']!r}. Give one.")
    with api.start(**to_arguments({**values, "name": values["name"] or called, "detached": True})) as kernel:
        info = kernel.info()
    if as_json:
        return print_json(info)
    click.echo(f"Started {info.name} on {info.host}, with {format_resources(info.resources)}.")
    click.echo(f"Use it with `raykernels attach {info.name}`, and end it with `raykernels stop {info.name}`.")


@click.command()
@click.option("--all", "-A", "everyone", is_flag=True, help="Of every namespace.")
@click.option("--dead", is_flag=True, help="Also those that have ended lately, with the reason.")
@click.option("--watch", "-w", is_flag=True, help="Keep the listing up to date.")
@namespace_option
@cluster_option
@json_option
def ls(everyone: bool, dead: bool, watch: bool, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """List kernels: owner, state, profile, notebook, node, grant against use, idle time and age."""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            infos = api.listing(clusters.find(cluster), "*" if everyone else namespace, dead=dead)
            if watch and not as_json:
                click.clear()
            print_json(infos) if as_json else click.echo(display.listing_text(infos))
            if not watch:
                return
            time.sleep(2)


@click.command()
@click.argument("names", nargs=-1, required=True)
@namespace_option
@cluster_option
@json_option
def stop(names: tuple[str, ...], namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """End kernels."""
    endpoint = clusters.find(cluster)
    found = [api.look_up(endpoint, name, namespace) for name in names]
    stopped = [relay.ask(endpoint, ops.StopKernel(info.id, "it was stopped with `raykernels stop`")) for info in found]
    print_json(stopped) if as_json else click.echo("\n".join(f"Stopped {info.name}." for info in stopped))
    for info in stopped:
        if info.files_left:
            click.echo(unfetched(info.name, info.files_left.path), err=True)


@click.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--force", is_flag=True, help="Go on without what cannot be saved.")
@namespace_option
@cluster_option
@json_option
def hibernate(names: tuple[str, ...], force: bool, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Save kernels' states and free their resources. A kernel's next cell wakes it."""
    endpoint = clusters.find(cluster)
    reports = {}
    refusals = []
    for info in [api.look_up(endpoint, name, namespace) for name in names]:
        try:
            reports[info.name] = relay.ask(endpoint, ops.HibernateKernel(info.id, force))
        except StateLoss as error:
            refusals.append(f"{info.name} did not hibernate. {error}")
        else:
            if not as_json:
                click.echo(display.hibernation_text(info.name, reports[info.name]))
    if as_json:
        print_json(reports)
    if refusals:
        raise StateLoss(" ".join(refusals))


@click.command()
@click.argument("name")
@resource_options
@click.option("--force", is_flag=True, help="If it must move, go on without what cannot be saved.")
@click.option("--timeout", default="10m", metavar="DURATION", show_default=True, help="How long to wait for room.")
@namespace_option
@cluster_option
@json_option
def resize(
    name: str, force: bool, timeout: str, namespace: str | None, cluster: str | None, as_json: bool, **values: Any
) -> None:
    """Change a kernel's resources, and keep its state. What is not named stays, and zero gives a resource up."""
    wanted, selector = to_resize(values, f"raykernels resize {name} --gpus 1")
    with api.get(name, namespace, cluster=cluster) as kernel:
        report = kernel.resize(wanted, label_selector=selector, force=force, timeout=timeout)
    print_json(report) if as_json else click.echo(display.report_text(report))


@click.command()
@click.argument("name")
@click.option("--connection-file", "file_only", is_flag=True, help="Print a connection file's path, and serve it.")
@namespace_option
@cluster_option
@json_option
def attach(name: str, file_only: bool, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Open a console on a kernel, or serve a connection file for any Jupyter client. Leaving does not end it."""
    with api.get(name, namespace, cluster=cluster) as kernel:
        if file_only or as_json:
            print_json({"connection_file": kernel.connection_file}) if as_json else click.echo(kernel.connection_file)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with contextlib.suppress(KeyboardInterrupt):
                while not kernel._bridge.closed:
                    kernel._bridge.check()
                    time.sleep(0.2)
        elif sys.stdin.isatty() and importlib.util.find_spec("jupyter_console"):
            # That console cannot interrupt a kernel that it did not start, so we do.
            signal.signal(signal.SIGINT, lambda *_: kernel.interrupt())
            subprocess.run([sys.executable, "-m", "jupyter_console", "--existing", kernel.connection_file])
        else:
            _console(kernel)


def _console(kernel: Kernel) -> None:
    import codeop

    def incomplete(code: str) -> bool:
        try:
            return codeop.compile_command(code) is None
        except (SyntaxError, ValueError, OverflowError):
            return False  # It may be a magic or another language. If it is wrong, the kernel says so.

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401
    interactive = sys.stdin.isatty()
    if interactive:
        click.echo(f"Attached to {kernel.name}. Ctrl-D leaves it running.")
    lines: list[str] = []
    while True:
        try:
            lines.append(input(("... " if lines else ">>> ") if interactive else ""))
            if not incomplete(code := "\n".join(lines)):
                lines = []
                if code.strip() in ("exit", "quit", "exit()", "quit()"):
                    return
                kernel.execute(code, on_output=_show)
        except EOFError:
            if lines:
                kernel.execute("\n".join(lines), on_output=_show)
            return
        except KeyboardInterrupt:
            lines = []
            click.echo("\nKeyboardInterrupt")


@click.command("exec")
@click.argument("name")
@click.argument("code", required=False)
@click.option("--timeout", metavar="DURATION", help="Interrupt the code after this long.")
@namespace_option
@cluster_option
@json_option
def exec_(
    name: str, code: str | None, timeout: str | None, namespace: str | None, cluster: str | None, as_json: bool
) -> None:
    """Run CODE, or standard input, in a living kernel. The exit status is the cell's."""
    try:
        code = importlib.util.decode_source(sys.stdin.buffer.read()) if code in (None, "-") else code
    except (SyntaxError, UnicodeDecodeError):
        raise InvalidRequest("Standard input is not UTF-8 text. Save it as UTF-8.") from None

    def show(output: dict[str, Any]) -> None:
        if not as_json and output.get("ename") != "SystemExit" and "To exit: use" not in output.get("text", ""):
            _show(output)

    with api.get(name, namespace, cluster=cluster) as kernel:
        result = kernel.execute(code or "", timeout=timeout, on_output=show, max_output=None if as_json else 0)
    if as_json:
        print_json({"ok": result.ok, "execution_count": result.execution_count, "outputs": result.outputs})
    if (error := result.error) and error.ename == "SystemExit":
        is_number = error.evalue.lstrip("-").isdecimal()
        sys.exit(int(error.evalue) if is_number else None if error.evalue in ("", "None") else error.evalue)
    sys.exit(0 if result.ok else 1)


def _show(output: dict[str, Any]) -> None:
    is_error = output["output_type"] == "error" or output.get("name") == "stderr"
    click.echo(display.output_text(output), nl=output["output_type"] != "stream", err=is_error)


def _show_code(count: int | None, code: str) -> None:
    click.secho(f"In [{count or ' '}]: " + code.strip().replace("\n", "\n    ...: "), dim=True)


@click.command()
@click.argument("name")
@click.option("--follow", "-f", is_flag=True, help="Keep printing what comes.")
@namespace_option
@cluster_option
@json_option
def logs(name: str, follow: bool, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Show a kernel's recent cells and what they printed, also after it has died."""
    endpoint = clusters.find(cluster)
    info = api.look_up(endpoint, name, namespace, dead=True)

    def show(cells: list[ops.Cell]) -> None:
        if as_json:
            return print_json(cells)
        for result in map(result_of, cells):
            _show_code(result.execution_count, result.code)
            for output in result.outputs:
                _show(output)

    if not follow or info.state == State.dead:
        show(relay.ask(endpoint, ops.KernelHistory(info.id)))
        if info.state == State.dead and not as_json:
            click.echo(f"The kernel has ended: {info.reason}.", err=True)
        return
    with api.get(info.id, info.namespace, cluster=cluster) as kernel, contextlib.suppress(KeyboardInterrupt):
        live: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        show(loop.run(kernel._bridge.follow(live.put)))
        while not (kernel._bridge.error and live.empty()):
            with contextlib.suppress(queue.Empty):
                message = live.get(timeout=0.2)
                content = message["content"]
                if message["msg_type"] == "execute_input" and not as_json:
                    _show_code(content.get("execution_count"), content.get("code", ""))
                elif output := Outputs().add(message["msg_type"], content):
                    print_json(output) if as_json else _show(output)
        click.echo(str(kernel._bridge.error), err=True)


@click.command()
@click.argument("name")
@namespace_option
@cluster_option
@json_option
def explain(name: str, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Show a kernel's history: where it ran, how long it waited and for what, and which work made room for it."""
    endpoint = clusters.find(cluster)
    info = api.look_up(endpoint, name, namespace, dead=True)
    story = relay.ask(endpoint, ops.Explain(info.id))
    if as_json:
        return print_json({"kernel": info, "story": [{"time": at, "text": text} for at, text in story]})
    click.echo(f"{info.namespace}/{info.name} is {info.state}{f': {info.reason}' if info.reason else ''}")
    for at, text in story:
        click.echo(f"  {datetime.datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}  {text}")
