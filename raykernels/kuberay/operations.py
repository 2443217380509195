"""Bringing a cluster up, resizing it and taking it down."""

from __future__ import annotations

import base64
import os
import secrets
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from ..client.discovery import access
from ..client.discovery.access import Access
from ..errors import InvalidRequest, StartTimeout
from ..units import format_duration, parse_duration
from . import files, manifests, rights, steward, watching
from .description import Description, File, Source, load
from .manifests import MANAGED, Object
from .server import Server
from .watching import Status

_IN_JUPYTER = ("JUPYTERHUB_USER", "JPY_PARENT_PID", "JUPYTER_SERVER_URL")
_OUR_FIELDS = ("authOptions", "autoscalerOptions")


def prepare(source: Source, *, name: str | None = None, context: str | None = None) -> list[str]:
    """As an administrator: make the namespace, priority classes, disruption budget, accounts and Roles."""
    file = load(source, name)
    files.objects(file)
    made = rights.of_administrator(file.cluster)
    with Server(file.cluster.namespace, context) as server:
        server.get("RayCluster", file.cluster.name)  # says so if KubeRay is missing
        if server.get("Namespace", server.namespace) is None:
            made.insert(0, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": server.namespace}})
        # Every cluster shares the priority classes, so one that an administrator has tuned stays.
        made = [each for each in made if each["kind"] != "PriorityClass" or not server.get(*_identity(each))]
        for each in made:
            if each["kind"] in ("Role", "RoleBinding") and (present := server.get(*_identity(each))):
                _check_ours(present)
        for each in made:
            server.apply(each)
    return ["/".join(_identity(each)) for each in made]


def _identity(of: Object) -> tuple[str, str]:
    return of["kind"], of["metadata"]["name"]


def _ours(live: Object) -> bool:
    return bool(MANAGED.items() <= live.get("metadata", {}).get("labels", {}).items())


def _check_ours(live: Object) -> None:
    if not _ours(live):
        kind, name = _identity(live)
        raise InvalidRequest(f"The {kind} {name} was not made by raykernels, and is left alone. Choose another name.")


def _existing(server: Server, name: str) -> Object | None:
    if live := server.get("RayCluster", name):
        _check_ours(live)
    return live


def _reference(to: Object) -> list[Object]:
    return [{"apiVersion": to["apiVersion"], "kind": to["kind"], **{k: to["metadata"][k] for k in ("name", "uid")}}]


def _owner(server: Server, owner: str | bool, notes: list[str]) -> Object | None:
    if isinstance(owner, str):
        if not (pod := owner.replace("-", "").replace(".", "").isalnum() and server.get("Pod", owner)):
            raise InvalidRequest(f"There is no pod {owner!r} in {server.namespace}, and an owner must be there.")
        return pod
    if not (owner and "KUBERNETES_SERVICE_HOST" in os.environ and any(map(os.environ.get, _IN_JUPYTER))):
        return None
    own = (
        server.get("Pod", os.environ.get("HOSTNAME") or socket.gethostname())
        if server.home == server.namespace
        else None
    )
    if own is None:
        notes.append(f"This pod is not found in {server.namespace}, so the cluster does not go with it.")
    return own


def _backend(spec: Object) -> str | None:
    options = spec.get("gcsFaultToleranceOptions")
    return None if options is None else options.get("backend", "redis")


def _updated(live: Object, wanted: Object) -> Object:
    """Return the spec `wanted`, with the replicas that the autoscaler chose and whatever others have added."""
    before = {group["groupName"]: group for group in live.get("workerGroupSpecs", [])}
    groups = []
    for group in wanted["workerGroupSpecs"]:
        old = before.pop(group["groupName"], {})
        kept = {key: old[key] for key in ("scaleStrategy", "suspend", "priority") if key in old}
        # Above a lowered max, it is for the autoscaler to choose which pods go.
        groups.append(group | kept | {"replicas": max(old.get("replicas", 0), group["minReplicas"])})
    for name, old in before.items():
        if old.get("replicas"):
            raise InvalidRequest(
                f"The group {name} has left the file but still has {old['replicas']} pods, which the operator would "
                "forget. Give it `min: 0` and `max: 0` first."
            )
    if "gcsFaultToleranceOptions" in wanted and _backend(live) != _backend(wanted):
        raise InvalidRequest(
            "fault_tolerance cannot be added or changed while the cluster exists. Run `kube down` first."
        )
    others = {key: value for key, value in live.items() if key not in ("suspend", *_OUR_FIELDS)}
    return others | wanted | {"workerGroupSpecs": groups}


def _reshaped(old: Object, new: Object) -> list[str]:
    """Return the groups whose running pods differ from those that the new spec would make."""

    def shapes(spec: Object) -> dict[str, list[object]]:
        groups = [spec["headGroupSpec"] | {"groupName": "the head", "replicas": 1}, *spec["workerGroupSpecs"]]
        keys = ("template", "resources", "labels", "rayStartParams")
        return {group["groupName"]: [group.get(key) for key in keys] for group in groups if group["replicas"]}

    now = shapes(new)
    return [] if old.get("suspend") else [name for name, shape in shapes(old).items() if now.get(name) != shape]


def _wait_until_deleted(server: Server, name: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while live := server.get("RayCluster", name):
        if time.monotonic() > deadline:
            held = ", ".join(live["metadata"].get("finalizers", [])) or "nothing"
            raise StartTimeout(f"{name} is still being deleted after {format_duration(timeout)}, held by {held}.")
        time.sleep(watching.POLL)


def _apply(server: Server, file: File, made: list[Object], live: Object | None, pod: Object | None) -> Object:
    cluster, (*others, wanted) = file.cluster, made
    if not cluster.since(1, 5, 1) and not server.get("Secret", f"{cluster.name}-token"):
        token = {"auth_token": base64.b64encode(secrets.token_hex(32).encode()).decode()}
        others.append(manifests.named(cluster, "Secret", "-token", data=token))
    for each in (wanted, *others):  # so that a refusal leaves nothing half made
        if present := server.get(*_identity(each)):
            _check_ours(present)
        server.apply(each, dry_run=True)
    if live:
        live = server.change_spec(cluster.name, lambda spec: _updated(spec, wanted["spec"]))
    else:
        live = server.apply(_owned(wanted, pod))
    for each in others:  # all but the volumes go with the cluster
        server.apply(_owned(each, None if each["kind"] == "PersistentVolumeClaim" else live))
    return live


def _owned(body: Object, owner: Object | None) -> Object:
    return body | {"metadata": body["metadata"] | {"ownerReferences": _reference(owner)}} if owner else body


def _saved_elsewhere(cluster: Description) -> bool:
    saved = access.load(access.named(cluster.name))
    return bool(saved and watching.inner_relay(cluster) not in saved.relays)


def up(
    source: Source,
    *,
    name: str | None = None,
    context: str | None = None,
    owner: str | bool = True,
    timeout: float | str = "10m",
    progress: Callable[[str], None] = lambda line: None,
) -> Status:
    """Make the cluster, bring it in line with the file, or resume it; wait until it serves; save it under its name.

    A new cluster is deleted with the pod that `owner` names: by default the Jupyter pod that this runs in, if any.
    """
    file = load(source, name)
    seconds = parse_duration(timeout, "timeout")
    notes = list[str]()
    cluster = file.cluster
    made = files.objects(file)
    if _saved_elsewhere(cluster):
        raise InvalidRequest(
            f"Another cluster is saved here as {cluster.name!r}. Choose another name, or drop that one with "
            f"`raykernels down --forget --cluster {cluster.name}`."
        )
    with Server(cluster.namespace, context) as server:
        if (before := _existing(server, cluster.name)) and "deletionTimestamp" in before["metadata"]:
            progress(f"Waiting for the last {cluster.name} to go.")
            _wait_until_deleted(server, cluster.name, seconds)
            before = None
        events = watching.warning_events(server, before) if before else []
        old = frozenset(event["metadata"]["resourceVersion"] for event in events)
        live = _apply(server, file, made, before, None if before else _owner(server, owner, notes))
        done = "Created" if not before else "Resumed" if before["spec"].get("suspend") else "Updated"
        progress(f"{done} the cluster {cluster.name} in {cluster.namespace}, at {server.address}.")
        if before and isinstance(owner, str):
            notes.append("The cluster was there already, so its owner stays as it was.")
        if before and (stale := _reshaped(before["spec"], live["spec"])):
            notes.append(f"Running pods of {', '.join(stale)} stay as they were until `kube down` and `kube up`.")
        settings = steward.digest(manifests.settings(file))
        seen = watching.until_ready(lambda: watching.look(server, cluster, settings, old), seconds, progress)
    assert seen.report.keys
    advice = "An idle cluster suspends itself, and `raykernels kube up` resumes it."
    # Ray's own address changes with each head pod, so the keys alone tell this cluster from another.
    access.save(access.named(cluster.name), Access(relays=seen.status.relays, keys=seen.report.keys, advice=advice))
    return replace(seen.status, notes=notes)


def status(source: Source, *, name: str | None = None, context: str | None = None) -> Status:
    """Return the cluster's state, its groups and its warnings."""
    cluster = load(source, name).cluster
    with Server(cluster.namespace, context) as server:
        return watching.look(server, cluster).status


def scale(
    source: Source,
    group: str,
    min: int | None = None,
    max: int | None = None,
    *,
    name: str | None = None,
    context: str | None = None,
) -> Status:
    """Set the bounds within which the autoscaler keeps a group, until the next `up`."""
    given = [bound for bound in (min, max) if bound is not None]
    if not given or not all(type(bound) is int and 0 <= bound <= 100_000 for bound in given):
        raise InvalidRequest(f"Give min, max or both, each from 0 to 100,000, not min={min!r} and max={max!r}.")

    def change(spec: Object) -> Object:
        groups = {each["groupName"]: each for each in spec["workerGroupSpecs"]}
        if (chosen := groups.get(group)) is None:
            raise InvalidRequest(f"The cluster has no group {group!r}. It has {', '.join(groups)}.")
        least, most = chosen["minReplicas"] if min is None else min, chosen["maxReplicas"] if max is None else max
        if least > most:
            raise InvalidRequest(f"That would put the min of {group} ({least}) above its max ({most}). Give both.")
        chosen.update(minReplicas=least, maxReplicas=most)
        if chosen["replicas"] < least:
            chosen["replicas"] = least
        return spec

    cluster = load(source, name).cluster
    with Server(cluster.namespace, context) as server:
        _existing(server, cluster.name)
        server.change_spec(cluster.name, change)
        return watching.look(server, cluster).status


def down(
    source: Source, *, name: str | None = None, context: str | None = None, force: bool = False, volumes: bool = False
) -> list[str]:
    """Delete the cluster, and return what was deleted. Hibernated kernels stay on its volume unless `volumes`."""
    file = load(source, name)
    cluster = file.cluster
    with Server(cluster.namespace, context) as server:
        if _existing(server, cluster.name) and not force and (busy := watching.look(server, cluster).report.busy):
            raise InvalidRequest(f"These kernels are busy: {', '.join(busy)}. Wait for them, or use --force.")
        # Each by name: what kubectl applied has no owner, and would stay.
        targets = [_identity(each) for each in reversed(manifests.of_cluster(file))] + [
            ("Secret", f"{cluster.name}-token")
        ]
        targets = [each for each in targets if each[0] != "PersistentVolumeClaim"]
        targets += [("PersistentVolumeClaim", f"{cluster.name}-{use}") for use in ("state", "scratch") if volumes]
        deleted = ["/".join(each) for each in targets if _ours(server.get(*each) or {}) and server.delete(*each)]
    if not _saved_elsewhere(cluster):
        access.named(cluster.name).unlink(missing_ok=True)
    return deleted
