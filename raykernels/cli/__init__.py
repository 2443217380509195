"""The `raykernels` command. Each command's module is imported only when it runs, so `launch` starts quickly."""

from __future__ import annotations

import gc
import importlib
from typing import Any

import click

from .. import __version__
from ..errors import RayKernelsError

_MODULES = {
    "service": ["up", "down", "config", "drain"],
    "reports": ["usage", "audit"],
    "notebooks": ["install", "launch", "run", "result", "lab"],
    "kernels": ["start", "ls", "exec", "stop", "hibernate", "resize", "attach", "logs", "explain"],
    "checkpoints": ["checkpoint", "restore"],
    "transfer": ["cp", "forward"],
    "doctor": ["doctor"],
    "users": ["token", "login", "gateway"],
}
_MODULE_OF = {command: module for module, commands in _MODULES.items() for command in commands}
TASKS = {
    "Work in notebooks": ["lab", "install", "run", "result"],
    "Start and use kernels": ["start", "ls", "exec", "attach", "logs", "explain", "resize", "hibernate", "stop"],
    "Save and go back": ["checkpoint", "restore"],
    "Reach files and ports": ["cp", "forward"],
    "Connect to a cluster": ["login", "doctor"],
    "Operate the service": ["up", "down", "config", "drain", "token", "gateway", "usage", "audit"],
    "Used by Jupyter": ["launch"],
}
_SUGGESTIONS = {"list": "ls", "ps": "ls", "status": "ls", "kill": "stop", "rm": "stop", "close": "stop"}
PLUGINS = "raykernels.commands"
"""The entry-point group through which a plugin adds a command."""


def _plugins() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=PLUGINS)}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_MODULE_OF, *_plugins()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if cmd_name in _MODULE_OF:
            module = importlib.import_module(f".{_MODULE_OF[cmd_name]}", __name__)
            return getattr(module, "exec_" if cmd_name == "exec" else cmd_name)
        if cmd_name in _SUGGESTIONS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}. Did you mean {_SUGGESTIONS[cmd_name]!r}?")
        return plugin.load() if (plugin := _plugins().get(cmd_name)) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for task, names in {**TASKS, "Plugins": list(_plugins())}.items():
            if rows := [(name, self.get_command(ctx, name).get_short_help_str(formatter.width - 16)) for name in names]:
                with formatter.section(task):
                    formatter.write_dl([(name.ljust(10), text) for name, text in rows])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RayKernelsError as error:
            text = " ".join(str(error).replace("force=True", "--force").split())
            click.echo(f"{type(error).__name__}: {text}", err=True)
            ctx.exit(1)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def cli() -> None:
    """Jupyter kernels on a Ray cluster."""


def main() -> None:
    gc.set_threshold(50_000)  # Imports make little garbage, so looking for it as often as usual only slows them.
    cli(prog_name="raykernels")
