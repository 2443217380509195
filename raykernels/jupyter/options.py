"""The arguments of `start` as command-line options: for commands, kernelspecs and magics alike."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from ..errors import InvalidRequest
from ..model import ISOLATIONS, Resources

F = TypeVar("F", bound=Callable[..., Any])

_RESOURCES = [
    click.option("--cpus", metavar="N", help="CPUs; fractions work.  [default: 1]"),
    click.option("--gpus", metavar="N", help="GPUs, or a fraction of one."),
    click.option("--memory", metavar="SIZE", help="Memory to reserve, and the kernel's limit: 512Mi, 4Gi."),
    click.option("--resource", multiple=True, metavar="NAME=N", help="A custom resource. May be repeated."),
    click.option("--label", multiple=True, metavar="KEY=VALUE", help="A label that the node must have."),
]
_OTHERS = [
    click.option("--name", help="The kernel's name, unique in its namespace."),
    click.option("--namespace", help="Whose kernel it is.  [default: yours]"),
    click.option("--profile", help="A named request from the cluster's config."),
    click.option(
        "--packages",
        multiple=True,
        metavar="auto|FILE|REQUIREMENT",
        help="What to install: a uv.lock, pyproject.toml or requirements file, or requirements. May be repeated.",
    ),
    click.option("--runtime-env", metavar="JSON|FILE", help="A Ray runtime_env."),
    click.option("--preload", multiple=True, metavar="MODULE", help="Import this ahead of time. May be repeated."),
    click.option("--env", multiple=True, metavar="NAME", help="Pass this variable on, as it is at each launch."),
    click.option("--isolation", type=click.Choice(ISOLATIONS), help="[default: the cluster's]"),
    click.option("--workdir", metavar="FOLDER", help="The local folder that the kernel works in."),
    click.option("--project", metavar="FOLDER|auto", help="The local folder, at or above that, which the kernel gets."),
    click.option("--restore", metavar="CHECKPOINT", help="Start from this checkpoint of the namespace."),
    click.option(
        "--checkpoints/--no-checkpoints", default=None, help="Checkpoint by itself.  [default: the cluster's]"
    ),
    click.option("--shared-actor/--no-shared-actor", default=None, help="Share a Ray actor.  [default: the cluster's]"),
    click.option("--detached", is_flag=True, default=None, help="Outlive whoever started it."),
    click.option("--grace", metavar="DURATION", help="How long its owner may be silent."),
    click.option("--idle-timeout", metavar="DURATION", help="Hibernate after this long idle; 0 for never."),
    click.option("--timeout", metavar="DURATION", help="How long to wait for resources.  [default: 10m]"),
    click.option("--kernel-name", help="Another kernelspec that is installed on the node."),
    click.option("--cluster", help="A saved cluster's name, or a Ray address."),
]
_RENAMED = {"cpus": "num_cpus", "gpus": "num_gpus", "resource": "resources", "label": "label_selector"}


def _applying(options: list[Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


resource_options = _applying(_RESOURCES)
start_options = _applying(_RESOURCES + _OTHERS)


def _pairs(given: tuple[str, ...], option: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals or not name:
            raise InvalidRequest(f"--{option} takes NAME=VALUE, not {text!r}.")
        if name in pairs:
            raise InvalidRequest(f"--{option} {name} is given twice. Give it once.")
        pairs[name] = value
    return pairs


def read_runtime_env(text: str) -> Any:
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        content = Path(text).expanduser().read_bytes()
        if text.endswith(".json"):
            return json.loads(content)
        import yaml

        try:
            return yaml.safe_load(content)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None
    except OSError as error:
        raise InvalidRequest(
            f"--runtime-env takes JSON or a file, and {text!r} is neither: {error.strerror}."
        ) from None
    except ValueError as error:
        raise InvalidRequest(f"--runtime-env cannot be read: {error}.") from None


def _variables(names: tuple[str, ...], environ: Mapping[str, str]) -> dict[str, str]:
    variables = {}
    for text in names:
        name, equals, value = text.partition("=")
        if not equals and name not in environ:
            raise InvalidRequest(f"--env {name}: that variable is not set here. Set it where the kernel is launched.")
        variables[name] = value if equals else environ[name]
    return variables


def to_arguments(values: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Convert command-line options to the arguments of `start`."""
    arguments = {}
    for option, value in values.items():
        if value is None or value == ():
            continue
        if option in ("resource", "label"):
            value = _pairs(value, option)
        elif option == "runtime_env":
            value = read_runtime_env(value)
        elif option == "env":
            value = _variables(value, environ)
        elif option == "packages" and len(value) == 1:
            value = value[0]
        elif option == "preload":
            value = [name.strip() for names in value for name in names.split(",")]
        arguments[_RENAMED.get(option, option)] = value
    return arguments


def to_resize(values: Mapping[str, Any], example: str) -> tuple[Resources, dict[str, str] | None]:
    """Convert `resource_options` to the resources and the labels of a resize. `example` is a command that has some."""
    from ..client import arguments

    given = to_arguments(values)
    wanted = arguments.resources_of(*(given.get(key) for key in ("resources", "num_cpus", "num_gpus", "memory")))
    selector = given.get("label_selector") or None
    if not wanted and not selector:
        raise InvalidRequest(f"Say what to change, as in `{example}`.")
    return wanted, selector


def to_argv(values: Mapping[str, Any]) -> list[str]:
    argv = []
    for option, value in values.items():
        flag = f"--{option.replace('_', '-')}"
        for each in value if isinstance(value, tuple | list) else [value]:
            if each is False and option in ("checkpoints", "shared_actor"):
                argv.append(f"--no{flag[1:]}")
            elif each is not None and each is not False:
                argv.append(flag if each is True else f"{flag}={each}")
    return argv


def launch_options(command: F) -> F:
    """Add the options of a kernelspec's argv to a command. VS Code turns `-f FILE` into `--f=FILE`."""
    file = click.option("-f", "--f", "connection_file", required=True, metavar="FILE", help="The connection file.")
    return start_options(file(command))


_LAUNCH = click.command()(launch_options(lambda **_: None))


def parse_launch(argv: list[str]) -> dict[str, Any]:
    """Return the start options in a kernelspec's argv."""
    if "launch" not in argv:
        raise InvalidRequest("This kernelspec's argv does not run `raykernels launch`. Run `raykernels install` again.")
    try:
        values = _LAUNCH.make_context("launch", argv[argv.index("launch") + 1 :]).params
    except click.ClickException as error:
        raise InvalidRequest(f"This kernelspec's argv is wrong: {error.format_message()}") from None
    del values["connection_file"]
    return values
