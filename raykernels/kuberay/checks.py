"""Finds mistakes in any RayCluster, including one that we did not write."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Iterator
from typing import Literal

from lightkube.utils.quantity import parse_quantity
from msgspec import Struct

from ..policy.health import STORE_SHARE
from ..policy.versions import ray_problem
from ..units import format_size
from .manifests import Object

Severity = Literal["fail", "warn"]
Fault = tuple[Severity, str, str, str]
"""A fault's severity, check, place and message."""

_STANDARD = {"num-cpus": "CPU", "num-gpus": "GPU", "memory": "memory"}
_SMALLEST_SHM = 128 * 2**20
_QUOTED = r"""'"{\"name\": 1}"'"""


class Finding(Struct, frozen=True):
    severity: Severity
    check: str
    cluster: str
    place: str
    message: str
    line: int | None = None


def spec_of(document: Object) -> tuple[str, Object] | None:
    """Return the place of a RayCluster's spec in a document, and the spec."""
    inner = {"RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}.get(kind := str(document.get("kind")))
    if kind == "RayCluster":
        return "spec", document.get("spec") or {}
    return (f"spec.{inner}", spec) if inner and (spec := (document.get("spec") or {}).get(inner)) else None


def _amount(value: object) -> float | None:
    try:
        return float(parse_quantity(str(value)) or 0)
    except (ValueError, ArithmeticError):
        return None


def _container(group: Object) -> Object:
    containers = ((group.get("template") or {}).get("spec") or {}).get("containers")
    return containers[0] if containers else {}


def _limit(group: Object, name: str, bounds: tuple[str, ...] = ("limits", "requests")) -> float | None:
    resources = _container(group).get("resources") or {}
    given = (resources[bound][name] for bound in bounds if name in (resources.get(bound) or {}))
    return next(map(_amount, given), None)


def _env(group: Object) -> dict[str, object]:
    return {entry.get("name"): entry.get("value") for entry in _container(group).get("env") or []}


def _custom(text: object) -> dict[str, int] | None:
    """Parse the older form of resources, if both the shell that starts Ray and the autoscaler can read it."""
    try:
        (word,) = shlex.split(str(text))
        resources = json.loads(word)
        same = isinstance(text, str) and resources == json.loads(text[1:-1].replace("\\", ""))
        return resources if same and all(isinstance(amount, int) for amount in resources.values()) else None
    except (ValueError, AttributeError):
        return None


def ray_resources(group: Object) -> dict[str, float]:
    """Return the resources that a group's nodes give to Ray, as far as the manifest says."""
    start = group.get("rayStartParams") or {}
    stated = {name: start[option] for option, name in _STANDARD.items() if option in start}
    stated |= _custom(start.get("resources")) or {}
    stated |= group.get("resources") or {}
    found = {"CPU": _limit(group, "cpu"), "memory": _limit(group, "memory")}
    found |= {name: _amount(amount) for name, amount in stated.items()}
    return {name: math.ceil(amount) for name, amount in found.items() if amount is not None}


def faults(spec: Object) -> Iterator[Fault]:
    """Yield the faults of a RayCluster's spec. Their places are relative to the spec."""
    head = spec.get("headGroupSpec") or {}
    workers = {f"workerGroupSpecs[{at}]": group for at, group in enumerate(spec.get("workerGroupSpecs") or [])}
    groups = {"headGroupSpec": head, **workers}
    v2 = (spec.get("autoscalerOptions") or {}).get("version") == "v2"
    for place, group in groups.items():
        if not _container(group):
            yield "fail", "spec", place, "There is no container to run Ray in. Add one to its template."
            continue
        for severity, check, within, message in (*_shm(group), *_resources(group), *_shape(group, v2)):
            yield severity, check, f"{place}.{within}", message
    if workers and (cpus := ray_resources(head).get("CPU")) != 0:
        amount = f"{cpus:g} CPU{'s' * (cpus != 1)}" if cpus else "all of its machine's CPUs"
        fix = "Set resources.CPU" if head.get("resources") else "Set rayStartParams.num-cpus"
        yield "warn", "head", "headGroupSpec", f'The head offers {amount}, so work can starve it. {fix} to "0".'
    yield from _auth(spec, groups)
    yield from _versions(spec, groups)


def _shm(group: Object) -> Iterator[Fault]:
    pod = group["template"]["spec"]
    start = group.get("rayStartParams") or {}
    memory = _limit(group, "memory", ("limits",))
    if not memory:
        fix = "so Ray sizes its object store by the whole machine. Set resources.limits.memory."
        yield "warn", "shm", "template.spec.containers[0]", f"It has no memory limit, {fix}"
    stated = _amount(start.get("object-store-memory", 0))
    if memory and stated and stated >= memory:
        sizes = f"The object store ({format_size(stated)}) does not fit the memory limit ({format_size(memory)})."
        yield "fail", "shm", "rayStartParams.object-store-memory", f"{sizes} Give it 30% of the limit."
    store = stated or STORE_SHARE * (memory or 0)
    mounts = _container(group).get("volumeMounts") or []
    name = next((mount.get("name") for mount in mounts if str(mount.get("mountPath")).rstrip("/") == "/dev/shm"), None)
    volumes = pod.get("volumes") or []
    at = next((at for at, volume in enumerate(volumes) if name and volume.get("name") == name), None)
    if at is None:  # the operator mounts one as large as the memory limit, unless the store is sent elsewhere
        if name:
            yield "fail", "shm", "template.spec.containers[0].volumeMounts", f"There is no volume {name!r}. Add it."
        elif "plasma-directory" in start:
            problem = "With this the operator mounts no /dev/shm, which stays at 64 MiB. Leave it out."
            yield "warn", "shm", "rayStartParams.plasma-directory", problem
        return
    place = f"template.spec.volumes[{at}]"
    empty = volumes[at].get("emptyDir") or {}
    if "hostPath" in volumes[at]:
        return
    needed = max(store, STORE_SHARE * (memory or 0), _SMALLEST_SHM)
    if empty.get("medium") != "Memory":
        yield "fail", "shm", place, "/dev/shm is on disk, and so is the object store. Use an emptyDir of medium Memory."
    elif (size := _amount(empty.get("sizeLimit", 0))) and size < needed:
        severity: Severity = "fail" if size < max(store, _SMALLEST_SHM) else "warn"
        effect = "the object store goes to disk" if severity == "fail" else "it is under 30% of the memory"
        problem = f"/dev/shm is {format_size(size)}, so {effect}. Make it {format_size(needed)} or more."
        yield severity, "shm", f"{place}.emptyDir.sizeLimit", problem


def _resources(group: Object) -> Iterator[Fault]:
    start = group.get("rayStartParams") or {}
    resources = group.get("resources") or {}
    if "resources" in start and _custom(start["resources"]) is None:
        problem = f"The shell or the autoscaler cannot read this. Write whole numbers, quoted as in {_QUOTED}."
        yield "fail", "resources", "rayStartParams.resources", problem
    for option in (*_STANDARD, "resources"):
        if resources and option in start:
            problem = "The operator refuses this beside the group's `resources`. Move it there."
            yield "fail", "resources", f"rayStartParams.{option}", problem
    for field, values in (("rayStartParams", start), ("resources", resources)):
        for name, value in values.items():
            if not isinstance(value, str) and name != "resources":
                yield "fail", "resources", f"{field}.{name}", "The API server takes only text here. Quote it."
    for name, value in resources.items():
        place = f"resources.{name}"
        lower = name.lower()
        if (amount := _amount(value)) is None or amount < 0:
            yield "fail", "resources", place, f"The operator skips {value!r}, which is no amount. Give a number."
        elif name in _STANDARD.values():
            continue
        elif lower in ("cpu", "memory") or lower.endswith("gpu"):
            meant = {"cpu": "CPU", "memory": "memory"}.get(lower, "GPU")
            problem = f"The operator reads this as {meant}, and the autoscaler as a custom resource."
            yield "fail", "resources", place, f"{problem} Write {meant}, or rename it."
        elif re.search(r"""['"\\]""", name):
            yield "fail", "resources", place, "This name breaks the shell command that starts Ray. Rename it."
        elif amount % 1:
            yield "fail", "resources", place, f"The autoscaler rounds {amount:g} up, and nodes do not. Make it whole."


def _shape(group: Object, v2: bool) -> Iterator[Fault]:
    least, most = (_amount(group.get(key, default)) for key, default in (("minReplicas", 0), ("maxReplicas", 2**31)))
    if least is not None and most is not None and least > most:
        yield "fail", "spec", "minReplicas", f"It is {least:g}, above maxReplicas ({most:g}). Raise that."
    if "labels" in (group.get("rayStartParams") or {}):
        problem = "The autoscaler ignores this, and from KubeRay 1.5 the operator refuses it. Use the group's `labels`."
        yield "warn", "spec", "rayStartParams.labels", problem
    if v2 and group["template"]["spec"].get("restartPolicy", "Never") != "Never":
        yield "fail", "spec", "template.spec.restartPolicy", "Autoscaler v2 needs Never. Leave it out."


def _auth(spec: Object, groups: dict[str, Object]) -> Iterator[Fault]:
    by_hand = [place for place, group in groups.items() if _env(group).get("RAY_AUTH_MODE") == "token"]
    if (spec.get("authOptions") or {}).get("mode") == "token":
        if "rayVersion" not in spec:
            yield "fail", "auth", "rayVersion", "Token auth needs a rayVersion of 2.52.0 or later. State one."
    elif not by_hand:
        problem = "Whoever reaches the cluster's ports can run code on it. Set authOptions.mode to token."
        yield "warn", "auth", "authOptions", problem
    else:
        for place in [place for place in groups if place not in by_hand]:
            yield "fail", "auth", place, "Other groups set RAY_AUTH_MODE=token, and this one does not. Set it here."


def _versions(spec: Object, groups: dict[str, Object]) -> Iterator[Fault]:
    """Yield mismatches of Ray and Python versions. Only the tags of Ray's own images say which are inside."""
    ray = (str(spec["rayVersion"]), "rayVersion says") if "rayVersion" in spec else None
    if ray and (problem := ray_problem(ray[0], "The cluster")):
        yield "fail", "versions", "rayVersion", problem
    python = None
    for place, group in groups.items():
        if not (tag := re.search(r"(?:^|/)ray(?:-ml|-llm)?:([^@/]+)", str(_container(group).get("image")))):
            continue
        where = f"{place}.template.spec.containers[0].image"
        if tag[1].startswith(("nightly", "latest")):
            yield "warn", "versions", where, f"Pods that pull {tag[1]!r} on different days disagree. Name a release."
        elif "rayproject/" in tag.string and (release := re.match(r"\d+\.\d+\.\d+", tag[1])):
            if ray is None and (problem := ray_problem(release[0], "This image")):
                yield "fail", "versions", where, problem
            ray = ray or (release[0], "another group has")
            if release[0] != ray[0]:
                yield "fail", "versions", where, f"This is Ray {release[0]}, and {ray[1]} {ray[0]}. Make them equal."
        if found := re.search(r"-py(\d)(\d+)", tag[1]):
            python = python or found.expand(r"\1.\2")
            if (own := found.expand(r"\1.\2")) != python:
                yield (
                    "fail",
                    "versions",
                    where,
                    f"This is Python {own}, and another group has {python}. Make them equal.",
                )
