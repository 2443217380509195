"""Checks the arguments of `start`, and turns them into a request."""

from __future__ import annotations

import getpass
import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import InvalidRequest
from ..model import ISOLATIONS, Checkpoint, KernelInfo, Request, Resources, State, check_name, parse_resources
from ..policy.admission import check_selector, merge_runtime_envs
from ..sync.project import resolve
from ..units import parse_duration
from . import packages
from .discovery.clusters import Endpoint
from .launching import Setup

MAX_ENV = 2**20
MIN_GRACE, GRACE = 1, 30


class Plan(NamedTuple):
    """The arguments of a Bridge."""

    endpoint: Endpoint
    info: KernelInfo
    request: Request | None = None
    setup: Setup = Setup()


def resources_of(
    resources: object, num_cpus: object = None, num_gpus: object = None, memory: object = None
) -> Resources:
    named = parse_resources({} if resources is None else resources)
    for name, argument, value in (
        ("CPU", "num_cpus", num_cpus),
        ("GPU", "num_gpus", num_gpus),
        ("memory", "memory", memory),
    ):
        if value is not None:
            if name in named:
                raise InvalidRequest(f"{name} is given twice, in resources and as {argument}. Give it once.")
            named.update(parse_resources({name: value}))
    return named


def text_map(given: object, what: str) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"{what} must be a map from names to text, not a {type(given).__name__}.")
    for name, value in given.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise InvalidRequest(f"{what}[{name!r}] must be text, not a {type(value).__name__}. Use str().")
    return dict(given)


def selector_of(given: object) -> dict[str, str]:
    check_selector(selector := text_map(given, "label_selector"))
    return selector


def _env_of(given: object) -> dict[str, str]:
    env = text_map(given, "env")
    for name, value in env.items():
        if not name or "=" in name or re.search("[\0\ud800-\udfff]", name + value):
            raise InvalidRequest(f"env[{name!r}] cannot be a variable: it is empty, or holds '=', NUL or invalid text.")
    if sum(len(name) + len(value) for name, value in env.items()) > MAX_ENV:
        raise InvalidRequest(f"env holds more than {MAX_ENV} characters. Pass large values with push().")
    return env


def _preload_of(given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise InvalidRequest(f"preload takes names of modules, such as 'matplotlib.pyplot', not {name!r}.")
    return tuple(map(str, names))


def path_text(given: object) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise InvalidRequest(f"A path is text or a Path that is not empty, and {given!r} is not.")
    return os.fsdecode(given)


def checkpoint_of(given: object) -> str | None:
    """Return the name or id by which the cluster knows a checkpoint."""
    if isinstance(given, Checkpoint):
        return given.id
    if not isinstance(given, str | None):
        raise InvalidRequest(f"A checkpoint is a Checkpoint, its name or its id, not a {type(given).__name__}.")
    return None if given is None else check_name(given, "The checkpoint's name")


def _packages_of(given: object) -> str | tuple[str, ...] | None:
    from ..packages import reading  # a start without packages need not wait for it

    return reading.check(given)


def namespace_of(given: object, endpoint: Endpoint) -> str:
    if given is not None:
        return check_name(given, "The namespace")
    if endpoint.access and endpoint.access.namespace:
        return endpoint.access.namespace
    name = None
    if endpoint.in_process:
        from ..cluster.bootstrap import driver

        name = driver.namespace()
    try:
        name = name or os.environ.get("RAYKERNELS_NAMESPACE") or os.environ.get("JUPYTERHUB_USER") or getpass.getuser()
    except (OSError, KeyError):
        raise InvalidRequest("This user has no login name. Give a namespace.") from None
    try:
        return check_name(name, "")
    except InvalidRequest:  # The user did not choose this name, so we make it valid. The hash keeps it unique.
        plain = re.sub(r"\W", "_", name, flags=re.A)[:40]
        return f"{plain}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def plan(endpoint: Endpoint, arguments: Mapping[str, Any], *, from_jupyter: bool = False) -> Plan:
    """Check the arguments of `start`, and return a Bridge's. One that is None or absent takes its default."""
    given = {name: value for name, value in arguments.items() if value is not None}
    kernel_id = uuid.uuid4().hex[:16]
    runtime_env = packages.normalise(given.get("runtime_env", {}))
    if endpoint.in_process:
        from ..cluster.bootstrap import driver

        runtime_env = merge_runtime_envs(packages.usable(driver.runtime_env()), runtime_env)
    if given.get("isolation", "process") not in ISOLATIONS:
        raise InvalidRequest(f"isolation must be one of {', '.join(ISOLATIONS)}, not {given['isolation']!r}.")
    for flag in ("detached", "checkpoints", "shared_actor"):
        if not isinstance(given.get(flag, False), bool):
            raise InvalidRequest(f"{flag} must be True or False, not {given[flag]!r}.")
    durations: dict[str, Any] = {
        name: parse_duration(given[name], name) for name in ("grace", "idle_timeout", "timeout") if name in given
    }
    if durations.setdefault("grace", 86400 if from_jupyter else GRACE) < MIN_GRACE:
        raise InvalidRequest(f"grace must be {MIN_GRACE}s or more: an owner cannot be heard from more often.")
    choice = _packages_of(given["packages"]) if "packages" in given else None
    request = Request(
        namespace=namespace_of(given.get("namespace"), endpoint),
        name=check_name(given.get("name", f"kernel-{kernel_id[:6]}"), "The name"),
        resources=resources_of(*(given.get(name) for name in ("resources", "num_cpus", "num_gpus", "memory"))),
        label_selector=selector_of(given.get("label_selector", {})),
        runtime_env=runtime_env,
        profile=check_name(given["profile"], "The profile") if "profile" in given else None,
        preload=_preload_of(given.get("preload", ())),
        isolation=given.get("isolation"),
        kernel_name=check_name(given["kernel_name"], "The kernel_name") if "kernel_name" in given else None,
        detached=given.get("detached", False),
        finish_cells=from_jupyter,
        has_packages=choice is not None,
        checkpoints=given.get("checkpoints"),
        shared_actor=given.get("shared_actor"),
        **durations,
    )
    if request.preload and request.kernel_name:
        raise InvalidRequest("preload is for IPython kernels. Leave out either it or kernel_name.")
    info = KernelInfo(id=kernel_id, name=request.name, namespace=request.namespace, state=State.pending)
    project = resolve(given.get("workdir"), given.get("project"))
    setup = Setup(_env_of(given.get("env", {})), choice, project, restore=checkpoint_of(given.get("restore")))
    return Plan(endpoint, info, request, setup)
