"""The commands of `%raykernel`, and `%%raykernel`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click
from IPython.core.completer import SimpleCompletion
from IPython.core.error import UsageError

from .. import compat, display  # noqa: F401  (a running process of release 0.1 imports this file late)
from ..errors import CellError, InvalidRequest, RayKernelsError, StateLoss
from ..node.inkernel import own
from ..policy import reasons
from ..units import format_resources
from ..wire import ops
from ..wire.checkpoints import AfterCell, ListCheckpoints, RestoreCheckpoint, SaveCheckpoint
from .notebook import Notebook, show
from .options import resource_options, start_options, to_arguments, to_resize

if TYPE_CHECKING:
    from ..client.kernel import Kernel
    from ..node.inkernel.checkpoints import Checkpoints

_HELP = {"help_option_names": ["-h", "--help"], "terminal_width": 100, "max_content_width": 100}

_name = click.argument("name", required=False)
_kernel = click.option("-k", "--kernel", "name", metavar="NAME", help="Another kernel than the current one.")
_namespace = click.option("--namespace", help="Another namespace than your own.")
_cluster = click.option("--cluster", help="A saved cluster's name, or a Ray address.")
_variables = click.argument("variables", nargs=-1, required=True, metavar="VAR...")


def run(notebook: Notebook, line: str, cell: str | None) -> Any:
    """Run one use of the magic. An error of raykernels is shown as one line; a cell's keeps its traceback."""
    __tracebackhide__ = True
    command, name = (commands, "%raykernel") if cell is None else (cell_command, "%%raykernel")
    try:
        words = _split(line) or ([] if cell is not None else ["--help"])
        with command.make_context(name, words, obj=notebook) as context:
            if cell is None:
                return command.invoke(context)
        return _run_cell(notebook, cell, **context.params)
    except click.exceptions.Exit:
        return None
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        raise UsageError(f"{error.format_message()} See `{path} --help`.") from None
    except CellError:
        raise
    except RayKernelsError as error:
        text = reasons.as_flags(str(error)) if isinstance(error, StateLoss) else str(error)
        raise UsageError(text) from None


def _split(line: str) -> list[str]:
    try:
        # Only a `#` that begins a word outside quotes begins a comment.
        code = re.match(r"""(?:"[^"]*"|'[^']*'|\S#|[^#])*""", line)
        return shlex.split(code[0] if code else line)
    except ValueError as error:
        raise InvalidRequest(f"{error} in {line!r}.") from None


def _names(given: Iterable[str]) -> list[str]:
    return [name for group in given for name in group.split(",") if name]


@click.command(context_settings=_HELP)
@_name
@click.option("-i", "--input", "inputs", multiple=True, metavar="VAR", help="Send this variable first.")
@click.option("-o", "--output", "outputs", multiple=True, metavar="VAR", help="Fetch this one if the cell succeeds.")
def cell_command(**_: Any) -> None:
    """Run the cell on the current Ray kernel, or on NAME. -i and -o may be repeated, or list names: -i x,y."""


def _run_cell(notebook: Notebook, cell: str, name: str | None, inputs: list[str], outputs: list[str]) -> Any:
    __tracebackhide__ = True
    mirror = notebook.find(name)
    if mirror is None:
        return notebook.run_here(cell)
    from ..client.objects import check_variable

    for variable in _names(outputs):  # A bad name must be reported before a long cell runs.
        check_variable(variable)
    notebook.push(mirror, _names(inputs))
    mirror.run(cell)
    notebook.pull(mirror, _names(outputs))
    return None


@click.group(context_settings=_HELP)
def commands() -> None:
    """Work with kernels on a Ray cluster. `%%raykernel` runs a cell on one.

    A command without a NAME is about the current kernel: the last one started or chosen with `use`, or else the
    Ray kernel that this notebook runs on.
    """


commands.list_commands = lambda ctx: list(commands.commands)  # type: ignore[method-assign]


def _command(function: Callable[..., Any]) -> click.Command:
    return commands.command(function.__name__)(click.pass_obj(function))


@_command
@click.argument("given_name", required=False, metavar="[NAME]")
@start_options
def start(notebook: Notebook, given_name: str | None, **values: Any) -> Kernel:
    """Start a kernel and make it the current one.

    It sees this notebook's folder, and ends with this notebook's kernel unless it is detached.
    """
    from ..client.api import start

    options = {key: value for key, value in to_arguments(values).items() if value is not None}
    if given_name and options.setdefault("name", given_name) != given_name:
        raise InvalidRequest(f"The kernel has two names, {given_name!r} and {options['name']!r}. Give one.")
    options.setdefault("workdir", os.getcwd())
    if hasattr(notebook.shell, "kernel"):
        options.setdefault("grace", "24h")  # The kernel must survive while the user's laptop sleeps.
    # Running the notebook again from the top finds the kernel that this line started.
    mirror = notebook.mirrors.get(options.get("name", ""))
    if mirror and mirror.alive and mirror.options == options:
        print(f"{mirror.kernel.name} is already running, and keeps its variables.")
    else:
        mirror = notebook.adopt(start(**options))
        mirror.options = options
    notebook.current = mirror
    return mirror.kernel


@_command
@_namespace
@click.option("-A", "--all", "everyone", is_flag=True, help="Every namespace that you may see.")
@_cluster
def ls(notebook: Notebook, namespace: str | None, everyone: bool, cluster: str | None) -> None:
    """List the living kernels."""
    from ..client.api import list_kernels

    infos = list_kernels("*" if everyone else namespace, cluster=cluster)
    show(display.listing_text(infos), display.listing_html(infos))


@_command
@click.argument("name")
@_namespace
@_cluster
def use(notebook: Notebook, name: str, namespace: str | None, cluster: str | None) -> Kernel | None:
    """Make a living kernel the current one.

    This does not take it over: a kernel that was started elsewhere does not end with this notebook.
    """
    notebook.current = mirror = notebook.find(name, namespace, cluster)
    if mirror is None:
        print(f"{name} is the kernel that this notebook runs on.")
    return mirror.kernel if mirror else None


@_command
@_name
def status(notebook: Notebook, name: str | None) -> None:
    """Show a kernel's state, node, grant and use."""
    mirror = notebook.find(name)
    info = mirror.kernel.info() if mirror else own.ask(ops.Describe())
    show(display.info_text(info), display.info_html(info))


@_command
@_name
def stop(notebook: Notebook, name: str | None) -> None:
    """End a kernel."""
    if mirror := notebook.find(name):
        mirror.kernel.close()
        mirror.close_widgets()
        print(f"Stopped {mirror.kernel.name}.")
    else:
        own.ask(ops.Stop())
        print("This kernel ends with the cell.")


@_command
@_name
def restart(notebook: Notebook, name: str | None) -> None:
    """Restart a kernel, which clears its variables."""
    if mirror := notebook.find(name):
        mirror.kernel.restart()
        mirror.close_widgets()
        print(f"Restarted {mirror.kernel.name}.")
    else:
        own.ask(ops.Restart())
        print("This kernel restarts when the cell ends.")


@_command
@_name
@resource_options
@click.option("--force", is_flag=True, help="If it must move, go on without the variables that cannot.")
def resize(notebook: Notebook, name: str | None, force: bool, **values: Any) -> None:
    """Change a kernel's resources, and keep its variables.

    What is not named stays as it is, and zero gives a resource up. The kernel moves to another node if it must.
    """
    wanted, selector = to_resize(values, "%raykernel resize --gpus 1")
    if mirror := notebook.find(name):
        report = mirror.kernel.resize(wanted, label_selector=selector, force=force)
        show(display.report_text(report), display.report_html(report))
    else:
        own.ask(ops.Resize(wanted, selector, force, after_cell=True))
        print(f"This kernel changes {f'to {format_resources(wanted)}' if wanted else 'node'} when the cell ends.")


@_command
@_name
@click.option("--force", is_flag=True, help="Go on without what cannot be saved.")
def hibernate(notebook: Notebook, name: str | None, force: bool) -> None:
    """Save a kernel's state and free its resources. The next cell wakes it."""
    if mirror := notebook.find(name):
        print(display.hibernation_text(mirror.kernel.name, mirror.kernel.hibernate(force=force)))
    else:
        own.ask(ops.Hibernate(force))
        print("This kernel hibernates when its cells have finished.")


@_command
@_name
def retry(notebook: Notebook, name: str | None) -> None:
    """Load again what did not come back when a kernel woke or moved."""
    if mirror := notebook.find(name):
        return mirror.run("%raykernel retry")
    from ..node import snapshot

    mended, failures = snapshot.retry(notebook.shell)
    if mended:
        print(f"These are whole again: {', '.join(mended)}.")
    if failures:
        raise InvalidRequest(f"These still do not load: {reasons.variables(failures)}.")
    if not mended:
        print("No variable is waiting to be loaded.")


@_command
@click.argument("called", required=False, metavar="[NAME]")
@_kernel
@click.option("--force", is_flag=True, help="Go on without what cannot be saved.")
def checkpoint(notebook: Notebook, called: str | None, name: str | None, force: bool) -> None:
    """Save a kernel's variables. A checkpoint with a NAME outlives the kernel."""
    if mirror := notebook.find(name):
        print(display.checkpoint_text(mirror.kernel.checkpoint(called, force=force)))
    else:
        own.ask(AfterCell(save=SaveCheckpoint(called, force)))
        print("The checkpoint is saved when this cell ends.")


@_command
@_name
def checkpoints(notebook: Notebook, name: str | None) -> None:
    """List a kernel's checkpoints, newest first."""
    if mirror := notebook.find(name):
        found = mirror.kernel.checkpoints()
    else:
        _own_checkpoints()
        found = own.ask(ListCheckpoints(""))
    show(display.checkpoints_text(found), display.checkpoints_html(found))


def _own_checkpoints() -> Checkpoints:
    """Return this kernel's checkpoints, once those that it is writing in the background are done."""
    from ..node.inkernel.checkpoints import current

    if current is None:
        raise InvalidRequest("This kernel was started by an older raykernels, and has no checkpoints. Start another.")
    current.wait()
    return current


@_command
@click.argument("wanted", required=False, metavar="[CHECKPOINT]")
@_kernel
def restore(notebook: Notebook, wanted: str | None, name: str | None) -> None:
    """Take a kernel's variables back to a checkpoint, by default the newest. Files stay as they are."""
    if mirror := notebook.find(name):
        report = mirror.kernel.restore(wanted)
        show(display.report_text(report, "Restored"), display.report_html(report, "Restored"))
    else:
        _own_checkpoints()
        own.ask(AfterCell(restore=RestoreCheckpoint(wanted)))
        print(f"The variables go back to that checkpoint when this cell ends. {reasons.EFFECTS_STAY}")


@_command
@_name
@click.option("--force", is_flag=True, help="Go on without the variables that the checkpoint lacks.")
def undo(notebook: Notebook, name: str | None, force: bool) -> None:
    """Take a kernel's variables back to before the last cell. Files stay as they are."""
    if mirror := notebook.find(name):
        return mirror.run(f"%raykernel undo{' --force' * force}")
    own.ask(AfterCell(undo=_own_checkpoints().cells, force=force))
    print(f"The variables go back to before the last cell when this one ends. {reasons.EFFECTS_STAY}")


@_command
@_name
def detach(notebook: Notebook, name: str | None) -> None:
    """Let a kernel outlive this notebook."""
    if mirror := notebook.find(name):
        mirror.kernel.detach()
        name = mirror.kernel.name
    else:
        own.ask(ops.Detach())
        name = own.ask(ops.Describe()).name
    print(f"{name} now runs until it is stopped. `%raykernel use {name}` finds it again.")


@_command
@_variables
@_kernel
def push(notebook: Notebook, variables: list[str], name: str | None) -> None:
    """Copy variables to a kernel."""
    notebook.push(notebook.other(name, "send"), _names(variables))


@_command
@_variables
@_kernel
def pull(notebook: Notebook, variables: list[str], name: str | None) -> None:
    """Copy variables from a kernel."""
    notebook.pull(notebook.other(name, "fetch"), _names(variables))


@_command
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--local-port", type=click.IntRange(0, 65535), default=0, help="The port here. By default a free one.")
@_kernel
def forward(notebook: Notebook, port: int, local_port: int, name: str | None) -> str:
    """Give a local address to a server that a kernel started."""
    if mirror := notebook.find(name):
        return mirror.kernel.forward(port, local_port)
    me = own.ask(ops.Describe())
    raise InvalidRequest(
        "This cell runs on the cluster, and cannot open a port on your machine. In a terminal there, run "
        f"`raykernels forward {me.name} {port} --namespace {me.namespace}`."
    )


@_command
@_name
@click.option("-n", "--cells", type=click.IntRange(1), default=5, show_default=True, help="How many cells.")
def logs(notebook: Notebook, name: str | None, cells: int) -> None:
    """Show a kernel's last cells and what they printed, also while nobody was attached."""
    from ..client.result import result_of

    mirror = notebook.find(name)
    results = mirror.kernel.outputs() if mirror else [result_of(c) for c in own.ask(ops.History()) if not c.running]
    for result in results[-cells:]:
        show(display.result_text(result), display.result_html(result))
    if not results:
        print("No cell has run yet.")


@_command
@_cluster
def doctor(notebook: Notebook, cluster: str | None) -> None:
    """Check the cluster's health for kernels, shared memory included."""
    from ..client.doctor import diagnose

    diagnosis = diagnose(cluster)
    show(str(diagnosis), diagnosis._repr_html_())


def complete(notebook: Notebook, line: str, symbol: str) -> list[SimpleCompletion]:
    """Return the completions of `symbol`. If the last word has a hyphen, `symbol` is only that word's end."""
    magic, *words = re.split(r"[\s,]+", line.lstrip())
    last = words.pop()
    choices = _choices(notebook, magic.startswith("%%"), words, last)
    typed = max(len(last) - len(symbol), 0)
    return [SimpleCompletion(choice[typed:], type="param") for choice in choices if choice.startswith(last)]


def _choices(notebook: Notebook, is_cell: bool, words: list[str], last: str) -> Iterable[str]:
    """Return the words that may come next. The cluster is not asked, so that a Tab never waits for it."""
    if not is_cell and not words:
        return commands.commands
    command = cell_command if is_cell else commands.commands.get(words[0], commands)
    if last.startswith("-"):
        return [*(flag for parameter in command.params for flag in parameter.opts), "--help"]
    previous = words[-1] if words else ""
    for parameter in command.params:
        if previous in parameter.opts and isinstance(parameter.type, click.Choice):
            return parameter.type.choices
    if (is_cell and words) or (command in (push, pull) and previous not in ("-k", "--kernel")):
        return [name for name in notebook.shell.user_ns if name not in notebook.shell.user_ns_hidden]
    return [name for name, mirror in notebook.mirrors.items() if mirror.alive]
