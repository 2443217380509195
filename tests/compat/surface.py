"""Lists what programs and other releases rely on, one fact in each line. It runs on release 0.1 and on today's code.

A line is `OWNER | FACT`. A fact that ends in `required` limits what a caller may leave out, so a later release may
drop it but not add it. Any other fact may be added but not dropped.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import typing

import click
import msgspec.inspect as types

import raykernels
from raykernels import kuberay, wire
from raykernels.cli import cli
from raykernels.gateway import handlers
from raykernels.jupyter import commands
from raykernels.wire import frames, session
from raykernels.wire.calls import Op

STRUCTS = {
    "Config": ["config.Config"],
    "KernelInfo": ["model.KernelInfo"],
    "Request": ["model.Request"],
    "Report": ["model.Report"],
    "Diagnosis": ["wire.health.Diagnosis"],
    "ShmReport": ["wire.health.ShmReport"],
    "Credential": ["wire.users.Credential"],
    "Cell": ["wire.ops.Cell"],
    "Event": ["wire.ops.Event"],
    "Exchange": ["wire.calls.Exchange"],
    "Hello": ["wire.frames.Hello"],
    "Welcome": ["wire.frames.Welcome"],
    "Refused": ["wire.frames.Refused"],
    "Attach": ["wire.session.Attach"],
    "Attached": ["wire.session.Attached"],
    "Principal": ["wire.service.Principal", "cluster.ops.Asker"],
    "Settings": ["wire.service.Settings", "cluster.ops.Settings"],
    "Order": ["cluster.bootstrap.orders.Order", "cluster.orders.Order"],
    "Outcome": ["cluster.bootstrap.orders.Outcome", "cluster.orders.Outcome"],
    "Line": ["node.protocol.Line"],
    "cp": ["sync.cp.Summary", "client.files.cp.Summary"],
    "run": ["jupyter.runner.Ran"],
    "kube check": ["kuberay.checks.Finding"],
    "kube status": ["kuberay.watching.Status"],
}
"""What is sent, or printed as JSON, other than operations. Each has today's path, and then 0.1's if that differs."""

RETURNED = ["model.Report", "model.Usage", "model.LinkInfo", "model.SandboxInfo", "errors.CellError"]
RETURNED += ["wire.health.ShmReport", "wire.health.NodeShm"]
"""Classes that the public functions return or raise, and that `__all__` does not list."""


def find(*paths):
    for path in paths[:-1]:
        try:
            return find(path)
        except ModuleNotFoundError:
            continue
    module, _, name = paths[-1].rpartition(".")
    return getattr(importlib.import_module(f"raykernels.{module}"), name)


def python_names():
    things = {f"{home.__name__}.{name}": getattr(home, name) for home in (raykernels, kuberay) for name in home.__all__}
    for path in [*RETURNED, "gateway.WebsocketConnection", "jupyter.provisioner.RayProvisioner"]:
        things[f"raykernels.{path}"] = find(path)
    things["raykernels.load_ipython_extension"] = raykernels.load_ipython_extension
    for name, thing in things.items():
        yield f"{name} | exists"
        if inspect.isfunction(thing):
            yield from _parameters(name, thing)
        elif not name.endswith(("WebsocketConnection", "RayProvisioner")):  # their methods are Jupyter's
            yield from _members(name, thing)


def _members(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} | is a {base.__name__}" for base in kind.__mro__[1:-2])
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    # A pickle gives a struct its fields by position.
    for position, field in enumerate(getattr(kind, "__struct_fields__", fields)):
        yield f"{name} | field {position} is {field}"
    foreign = {member for base in kind.__mro__ if not base.__module__.startswith("raykernels") for member in vars(base)}
    for member in {*dir(kind), *getattr(kind, "__members__", ())} - foreign:
        if not member.startswith("_") or member in ("__enter__", "__exit__", "_repr_html_"):
            yield f"{name} | has {member}"
            if inspect.isfunction(function := getattr(kind, member)):
                yield from _parameters(f"{name}.{member}", function)


def _parameters(name, function):
    yield f"{name} | is called"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} | takes any {parameter.kind.description}"
        elif parameter.name != "self":
            if parameter.kind != parameter.KEYWORD_ONLY:
                yield f"{name} | argument {position} is {parameter.name}"
            yield f"{name} | takes {parameter.name}"
            if parameter.default is parameter.empty:
                yield f"{name} | {parameter.name} required"
            elif not callable(parameter.default):
                yield f"{name} | {parameter.name} defaults to {parameter.default!r}"


def flags():
    yield from _command("raykernels", cli)
    yield from _command("%raykernel", commands.commands)
    yield from _command("%%raykernel", commands.cell_command)


def _command(name, command):
    yield f"{name} | exists"
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter)}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        for spelling in spellings:
            yield f"{name} | {spelling} {'is a flag' if getattr(parameter, 'is_flag', False) else 'has a value'}"
            yield from (f"{name} | {spelling} may be {choice}" for choice in getattr(parameter.type, "choices", ()))
            if parameter.multiple or parameter.nargs == -1:
                yield f"{name} | {spelling} repeats"
        if parameter.required:
            yield f"{name} | {spellings[0]} required"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from _command(f"{name} {word}", command.get_command(context, word))


def routes():
    for pattern, handler in handlers.routes("/"):
        for method in ("get", "post", "put", "patch", "delete"):
            if getattr(handler, method).__name__ != "_unimplemented_method":
                yield f"{pattern} | {method.upper()}"


def structs():
    for name, paths in STRUCTS.items():
        yield from _shape(name, types.type_info(find(*paths)), top=True)
    yield from (f"frame | {kind.name} is {kind.value}" for kind in frames.Kind)
    yield from (f"channel | {channel.name} is {channel.value}" for channel in session.Channel)
    yield from (f"link | speaks version {version}" for version in frames.VERSIONS)


def operations():
    for module in pkgutil.walk_packages(wire.__path__, "raykernels.wire."):
        importlib.import_module(module.name)
    find(*STRUCTS["Principal"])  # 0.1 kept the actors' operations beside it
    kinds = Op.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind.__module__.startswith("raykernels."):
            name = getattr(kind, "wire_name", kind.__name__)
            yield from _shape(name, types.type_info(kind), top=True)
            yield from _shape(f"{name}()", types.type_info(typing.get_args(kind.__orig_bases__[0])[0]))


def _shape(path, kind, top=False):
    """The facts of one type, by its fields' names on the wire. The names of classes play no part."""
    match kind:
        case types.UnionType():
            for member in kind.types:
                yield from _shape(path, member, top)
        case types.StructType() if not top and (name := _name_in_structs(kind.cls)):
            yield f"{path} | {name}"
        case types.StructType() | types.DataclassType() | types.NamedTupleType():
            if getattr(kind, "tag", None) is not None:
                path = f"{path}<{kind.tag}>"
            by_position = getattr(kind, "array_like", isinstance(kind, types.NamedTupleType))
            yield f"{path} | {'array' if by_position else 'object'}"
            for position, field in enumerate(kind.fields):
                key = position if by_position else field.encode_name
                if field.required:
                    yield f"{path} | {key} required"
                yield from _shape(f"{path}.{key}", field.type)
        case types.ListType() | types.VarTupleType() | types.SetType() | types.FrozenSetType():
            yield from _shape(f"{path}[]", kind.item_type)
        case types.TupleType():
            for position, item in enumerate(kind.item_types):
                yield from _shape(f"{path}.{position}", item)
        case types.DictType():
            yield from _shape(f"{path}{{}}", kind.value_type)
        case types.LiteralType():
            yield from (f"{path} | {value!r}" for value in kind.values)
        case types.EnumType():
            yield from (f"{path} | {member.value!r}" for member in kind.cls)
        case types.CustomType():
            yield f"{path} | {kind.cls.__mro__[-2].__name__}"
        case _:
            yield f"{path} | {type(kind).__name__.removesuffix('Type').lower()}"


def _name_in_structs(kind):
    return next((name for name, paths in STRUCTS.items() if find(*paths) is kind), None)


PARTS = {part.__name__: part for part in (python_names, flags, routes, structs, operations)}
