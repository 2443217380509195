"""Whether a request may be made at all: profiles, defaults, and whether any node could ever hold it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from ..config import Config, Profile
from ..errors import AccessDenied, Infeasible, InvalidRequest, QuotaExceeded
from ..model import ISOLATED, Isolation, Request, Resources, check_name, parse_resources
from ..units import format_amount, format_resources

EPSILON = 1e-6
_OF_SIZE = ("description", "resources", "max", "label_selector", "idle_timeout")
_TERM = re.compile(r"(!?)(?:in\((.*)\)|(.*))", re.S)
_LABEL = r"(?:[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?)"


class Shape(Protocol):
    """The resources and labels of a node, or of a type of node that the autoscaler may add."""

    @property
    def resources(self) -> Resources: ...
    @property
    def labels(self) -> dict[str, str]: ...


def resolve(request: Request, config: Config) -> Request:
    """Fill in what the request leaves open: first from its profile, then from the config."""
    check_name(request.namespace, "The namespace")
    check_name(request.name, "The name")
    profile = profile_of(request, config)
    implied: Isolation | None = "node" if {**profile.resources, **request.resources}.get(ISOLATED) else None
    resolved = replace(
        request,
        label_selector={**profile.label_selector, **request.label_selector},
        runtime_env=merge_runtime_envs(profile.runtime_env, request.runtime_env),
        preload=tuple(dict.fromkeys((*profile.preload, *request.preload))),
        has_packages=request.has_packages or bool(profile.packages),
        isolation=request.isolation or profile.isolation or implied or config.isolation,
        kernel_name=request.kernel_name or profile.kernel_name,
        idle_timeout=profile.idle_timeout if request.idle_timeout is None else request.idle_timeout,
        resources={"CPU": 1.0, **profile.resources},
    )
    return resized(resolved, request.resources, None, config)


def resized(request: Request, changes: Resources, selector: dict[str, str] | None, config: Config) -> Request:
    """Return `request` with some resources changed. An amount of zero removes that resource."""
    resources = {name: amount for name, amount in {**request.resources, **parse_resources(changes)}.items() if amount}
    for name, most in profile_of(request, config).max.items():
        if resources.get(name, 0) > most:
            raise QuotaExceeded(
                f"The profile {request.profile!r} allows {format_resources({name: most})} at most, and the request "
                f"is for {format_amount(name, resources[name])}. Ask for less, or use another profile."
            )
    if request.isolation == "node":
        if resources.get("CPU", 0) > 1 or resources.keys() - {"CPU", ISOLATED} or resources.get(ISOLATED, 1) != 1:
            raise InvalidRequest(
                f"A kernel with isolation='node' gets all of its node, and cannot ask for {format_resources(resources)}"
                ". Leave the resources out, and pick the node's size with label_selector."
            )
        resources = {ISOLATED: 1.0}
    elif ISOLATED in resources:
        raise InvalidRequest(f"The resource {ISOLATED!r} stands for a single-use node. Ask with isolation='node'.")
    selector = request.label_selector if selector is None else selector
    check_selector(selector)
    return replace(request, resources=resources, label_selector=selector)


def obstacle_to_profile(request: Request, name: str | None, config: Config) -> str | None:
    """Say why a running kernel cannot change to another profile. It can if the two differ only in size and place."""
    old, new = profile_of(request, config), profile_of(replace(request, profile=name), config)
    others = [key for key in old.__struct_fields__ if key not in _OF_SIZE and getattr(old, key) != getattr(new, key)]
    if others or ISOLATED in {**old.resources, **new.resources}:
        return f"it differs in {', '.join(others) or 'isolation'}, which needs a new kernel"
    return None


def with_profile(request: Request, name: str | None, config: Config) -> Request:
    """Return a running kernel's request under another profile, with that profile's resources and labels."""
    if obstacle := obstacle_to_profile(request, name, config):
        raise InvalidRequest(f"The kernel cannot change to that profile: {obstacle}. Start one with it.")
    old, new = profile_of(request, config), profile_of(replace(request, profile=name), config)
    own_labels = {key: term for key, term in request.label_selector.items() if old.label_selector.get(key) != term}
    idle_timeout = (
        new.idle_timeout if request.grant or request.idle_timeout == old.idle_timeout else request.idle_timeout
    )
    return replace(
        request,
        profile=name,
        resources={"CPU": 1.0, **new.resources},
        label_selector={**new.label_selector, **own_labels},
        idle_timeout=idle_timeout,
    )


def profile_of(request: Request, config: Config) -> Profile:
    if request.profile is None:
        return Profile()
    if request.profile not in config.profiles:
        offered = f"It has: {', '.join(config.profiles)}." if config.profiles else "Its config defines none."
        raise InvalidRequest(f"The cluster has no profile {request.profile!r}. {offered}")
    return config.profiles[request.profile]


def check_ray_workers(head: Request, profile: str | None, count: int, config: Config) -> str:
    """Return `profile` if the kernel `head` may have that many workers of it. Each is then judged as any request is."""
    own = profile_of(head, config)
    offered = [name for name, each in config.profiles.items() if each.ray_workers]
    if head.worker_of or own.ray != "private":
        raise AccessDenied("This kernel may not have Ray workers. Ask for them in the kernel that started Ray.")
    if profile is None or profile not in offered:
        what = f"The profile {profile[:80]!r}" if profile else "A kernel without a profile"
        advice = "Name another, as in ray_workers(2, profile=...), or ask" if offered else "Ask"
        raise AccessDenied(
            f"{what} cannot be a Ray worker. {advice} the cluster's operator to set ray_workers in a profile."
        )
    theirs = config.profiles[profile]
    if count > theirs.ray_workers:
        raise QuotaExceeded(
            f"A private Ray may have {theirs.ray_workers} workers of the profile {profile!r}, and this asks for "
            f"{count}. Ask for fewer."
        )
    if (own.network or config.sandbox.network) != (theirs.network or config.sandbox.network):
        raise AccessDenied(
            f"The profile {profile!r} has another `network` than this kernel, and a worker would join the two. "
            "Use a profile with the same one."
        )
    return profile


def actor_shared_by(request: Request, config: Config) -> str | None:
    """Return the namespace whose kernels may share this one's actor, `*` if any may, or None if none may."""
    of_profile = profile_of(request, config).shared_actor
    if request.shared_actor is False or request.isolation == "node":
        return None
    if config.shared_actor if of_profile is None else of_profile:
        return "*"
    return request.namespace if request.shared_actor else None


def merge_runtime_envs(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merge runtime_envs as Ray merges a child's into its parent's, except that `py_modules` are added together."""
    merged = {**under, **over}
    if "env_vars" in merged:
        merged["env_vars"] = {**under.get("env_vars", {}), **over.get("env_vars", {})}
    if "py_modules" in merged:
        merged["py_modules"] = list(dict.fromkeys([*over.get("py_modules", []), *under.get("py_modules", [])]))
    installers = {"pip", "uv", "conda"}
    if installers & over.keys():
        merged = {key: value for key, value in merged.items() if key in over or key not in installers}
    return merged


def check_selector(selector: Mapping[str, str]) -> None:
    for key, term in selector.items():
        values = rf"{_LABEL}?|in\(\s*{_LABEL}(?:\s*,\s*{_LABEL})*\s*\)"
        if not re.fullmatch(rf"(?:[a-z0-9.-]+/)?{_LABEL}", key, re.A) or not re.fullmatch(
            f"!?(?:{values})", term, re.A
        ):
            raise InvalidRequest(
                f"label_selector {key!r}: {term!r} is not in Ray's syntax. Write value, !value, in(a,b) or !in(a,b)."
            )


def matches(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    for key, term in selector.items():
        negated, several, single = _TERM.findall(term)[0]
        values = [value.strip() for value in several.split(",")] if several else [single]
        if (labels.get(key) in values) == bool(negated):
            return False
    return True


def covers(have: Mapping[str, float], want: Mapping[str, float]) -> bool:
    return all(have.get(name, 0) + EPSILON >= amount for name, amount in want.items())


def check_feasible(request: Request, nodes: Iterable[Shape], growth: Sequence[Shape] | None) -> None:
    """Raise unless some node could hold the request. `growth` is what the autoscaler may add, or None if unknown."""
    if growth is None:
        return
    want, selector = request.resources, request.label_selector
    sizes = [node.resources for node in nodes if matches(selector, node.labels)]
    # An autoscaler's config seldom states memory.
    sizes += [{"memory": float("inf"), **kind.resources} for kind in growth if matches(selector, kind.labels)]
    if any(covers(size, want) for size in sizes):
        return
    growing = "no node that the autoscaler may add would either" if growth else "the cluster cannot grow"
    see = "see the nodes with `raykernels doctor`"
    if not sizes:
        raise Infeasible(f"No node has the labels {selector}, and {growing}. Change label_selector, or {see}.")
    if ISOLATED in want:
        raise Infeasible(
            f"isolation='node' needs a node that offers the resource {ISOLATED!r}"
            f"{f' and has the labels {selector}' if selector else ''}. There is none, and {growing}. "
            f"""Add one with `ray start --num-cpus=0 --resources='{{"{ISOLATED}": 1}}'`, or use 'sandbox'."""
        )
    which = f"No node with the labels {selector}" if selector else "No node"
    for name, amount in want.items():
        largest = max(size.get(name, 0) for size in sizes)
        if largest + EPSILON < amount:
            import difflib

            similar = difflib.get_close_matches(name, {known for size in sizes for known in size} - {name}, 1, 0.7)
            if largest:
                advice = f"Ask for {format_amount(name, largest)} or less"
            else:
                advice = f"Did you mean {similar[0]!r}? Else leave it out" if similar else "Leave it out"
            raise Infeasible(
                f"{which} can hold {format_resources({name: amount})} (the largest has "
                f"{format_amount(name, largest)}), and {growing}. {advice}, or {see}."
            )
    raise Infeasible(
        f"{which} can hold {format_resources(want)} together, though each fits some node, and {growing}. "
        f"Ask for less, or {see}."
    )


def variables_at_launch(request: Request) -> dict[str, str]:
    """Return a runtime_env's variables, if it holds nothing else. They can then be set at the kernel's launch.

    Such a runtime_env needs no template of its own, which would take seconds to start.
    """
    plain = request.runtime_env.keys() == {"env_vars"} and not request.preload
    return dict(request.runtime_env["env_vars"]) if plain else {}
