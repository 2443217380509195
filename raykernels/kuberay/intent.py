"""Finds what a cluster's file allows, and its author is unlikely to have meant."""

from __future__ import annotations

from collections.abc import Iterator

from .. import config
from ..units import format_duration
from .checks import Fault
from .description import Description, File


def faults(file: File) -> Iterator[Fault]:
    """Yield the faults, each with its place in the file."""
    cluster, service = file.cluster, config.parse(file.settings)
    yield from _profiles(cluster, service)
    # A Hub in another namespace needs `clients`, and its users have the settings of `users` and `groups`.
    has_users = bool(cluster.clients or service.groups or service.users != config.Users())
    if has_users and cluster.suspend_after:
        problem = f"The cluster is suspended after {format_duration(cluster.suspend_after)} without use"
        yield "warn", "suspend", "suspend_after", f"{problem}, and a Hub's users cannot resume it. Set this to 0."
    levels = [service.isolation, *(profile.isolation for profile in service.profiles.values())]
    levels += [service.users.isolation] * has_users
    has_own_pods = any(group.isolated for group in cluster.groups.values())
    if has_own_pods and not service.sandbox.on_single_use_nodes:
        problem = "A kernel in an isolated pod has no sandbox, so it can read Ray's token and control the cluster."
        yield "warn", "sandbox", "service.sandbox.on_single_use_nodes", f"{problem} Give such pods to trusted users."
    if "sandbox" in levels:
        yield from _sandbox(cluster, service, "6.12")
    elif has_own_pods and service.sandbox.on_single_use_nodes and (has_users or service.isolation == "node"):
        yield from _sandbox(cluster, service, "6.2")


def _profiles(cluster: Description, service: config.Config) -> Iterator[Fault]:
    for name, profile in service.profiles.items():
        alone = (profile.isolation or service.isolation) == "node"
        able = cluster.groups_for({} if alone else {"CPU": 1, **profile.resources}, profile.label_selector, alone=alone)
        meant = profile.resources.get("GPU") or cluster.profiles[name].group
        if able and not meant and all(cluster.groups[group].gpus for group in able):
            problem = f"It asks for no GPU, but fits only the GPU pods of {', '.join(able)}, and so would start one."
            yield "warn", "profiles", f"profiles.{name}", f"{problem} Make it smaller, or name its `group`."


def _sandbox(cluster: Description, service: config.Config, linux: str) -> Iterator[Fault]:
    """`linux` is the oldest release whose Landlock is enough for the cluster's kernels."""
    if cluster.sandbox in (None, "landlock") and service.sandbox.method == "bubblewrap":
        problem = "A default pod forbids bubblewrap. Set `sandbox: bubblewrap` at the top."
        yield "fail", "sandbox", "service.sandbox.method", problem
    elif cluster.sandbox is None:
        problem = f"In a default pod a sandbox needs Linux {linux}, and on older machines no sandboxed kernel starts."
        fix = "Set this to landlock if yours have that, else to bubblewrap, or on Ubuntu 24.04 to bubblewrap-apparmor."
        yield "warn", "sandbox", "sandbox", f"{problem} {fix}"
