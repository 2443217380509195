"""How a cluster is doing, and waiting until it serves."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from ..errors import ClusterUnreachable, StartTimeout
from ..units import format_duration
from .description import RELAY_PORT, Description
from .manifests import CLUSTER_LABEL, RAY_PORTS, Object
from .server import Server
from .steward import Report, read_report

POLL = 0.5
_PREPARE = "An administrator must run `raykernels kube prepare` on this file."
_FATAL_EVENTS = ("InvalidRayCluster", "FailedToCreateHeadPod", "AutoscalerServiceAccountNotFound")
_NO_IMAGE = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


class GroupStatus(Struct, frozen=True):
    name: str
    ready: int
    wanted: int
    min: int
    max: int


class Status(Struct, frozen=True, kw_only=True):
    name: str
    namespace: str
    state: Literal["absent", "starting", "ready", "suspended", "deleting"]
    waiting_for: str = ""
    groups: list[GroupStatus] = []
    kernels: dict[str, int] = {}
    """How many kernels are in each state."""
    relays: tuple[str, ...] = ()
    dashboard: str | None = None
    owner: str | None = None
    """The pod whose deletion also deletes the cluster."""
    warnings: list[str] = []
    """What the operator, the kubelet and the service complain of."""
    notes: list[str] = []


@dataclass
class Observation:
    status: Status
    report: Report
    """The steward's report. It is empty unless it comes from the head that runs now."""
    fatal: str = ""


def inner_relay(cluster: Description) -> str:
    return f"{cluster.name}-relay.{cluster.namespace}.svc:{RELAY_PORT}"


def warning_events(server: Server, of: Object) -> list[Object]:
    fields = {"involvedObject.uid": of["metadata"]["uid"], "type": "Warning"}
    return sorted(server.find("Event", fields=fields), key=lambda event: event["metadata"]["creationTimestamp"])


def _condition(of: Object, kind: str) -> Object:
    return next((each for each in (of.get("status") or {}).get("conditions") or [] if each["type"] == kind), {})


def _is_true(of: Object, kind: str) -> bool:
    return _condition(of, kind).get("status") == "True"


def _stuck(pod: Object) -> Object:
    """Return why a pod does not run, as a `reason` and a `message`."""
    status = pod.get("status") or {}
    for container in (status.get("initContainerStatuses") or []) + (status.get("containerStatuses") or []):
        if (waiting := container.get("state", {}).get("waiting", {})).get("message"):
            return dict(waiting)
    scheduled = _condition(pod, "PodScheduled")
    return scheduled if scheduled.get("status") == "False" else {}


def _said(complaint: Object) -> str:
    return f"{complaint.get('reason')}: {str(complaint.get('message', '')).rstrip('.')}"


def look(server: Server, cluster: Description, settings: str = "", old: frozenset[str] = frozenset()) -> Observation:
    """Observe the cluster. It is not ready until the digest `settings` applies. Events in `old` are never fatal."""
    name, namespace = cluster.name, cluster.namespace
    if (live := server.get("RayCluster", name)) is None:
        return Observation(
            Status(name=name, namespace=namespace, state="absent"), Report(), "It was deleted meanwhile."
        )
    pods = [
        pod for pod in server.find("Pod", labels={CLUSTER_LABEL: name}) if "deletionTimestamp" not in pod["metadata"]
    ]
    head = next((pod for pod in pods if pod["metadata"]["labels"].get("ray.io/node-type") == "head"), None)
    report = read_report(server, name)
    if not head or report.pod != head["metadata"]["uid"]:
        report = Report()
    balancer = ((server.get("Service", f"{name}-relay") or {}).get("status") or {}).get("loadBalancer") or {}
    hosts = [entry.get("hostname") or entry["ip"] for entry in balancer.get("ingress") or []]
    applied = bool(report.settings) and settings in ("", report.settings)
    steps = {
        "the operator to make the head pod": head,
        "the head pod to be ready": _is_true(live, "HeadPodReady"),
        "the service to start on the head": applied and not report.problem,
        "the load balancer's address": hosts or not cluster.expose,
    }
    waiting = next((step for step, done in steps.items() if not done), "")

    events = warning_events(server, live)
    complaints = [*events[-5:], *(stuck for pod in pods if (stuck := _stuck(pod)))]
    if _is_true(live, "ReplicaFailure"):
        complaints.append(_condition(live, "ReplicaFailure"))
    if head and waiting:
        complaints += warning_events(server, head)[-3:]
    warnings = [*map(_said, complaints), *filter(None, [report.problem])]

    fatal = f"The service did not start: {report.problem}" if applied and report.problem else ""
    for event in events:
        if event["metadata"]["resourceVersion"] not in old and str(event.get("reason")).startswith(_FATAL_EVENTS):
            unprepared = any(word in _said(event) for word in ("PriorityClass", "ServiceAccount"))
            fatal = f"The operator says {_said(event)}. {_PREPARE if unprepared else 'Mend that, and run this again.'}"
    if head and (stuck := _stuck(head)).get("reason") in _NO_IMAGE:
        fatal = f"The head's image cannot be had: {_said(stuck)}. Mend that, then run `kube down` and `kube up`."

    def group(spec: Object) -> GroupStatus:
        own = [pod for pod in pods if pod["metadata"]["labels"].get("ray.io/group") == spec["groupName"]]
        ready = sum(_is_true(pod, "Ready") for pod in own)
        return GroupStatus(spec["groupName"], ready, spec["replicas"], spec["minReplicas"], spec["maxReplicas"])

    deleting, suspended = "deletionTimestamp" in live["metadata"], live["spec"].get("suspend")
    status = Status(
        name=name,
        namespace=namespace,
        state="deleting" if deleting else "suspended" if suspended else "starting" if waiting else "ready",
        waiting_for="" if deleting or suspended else waiting,
        groups=[group(spec) for spec in live["spec"].get("workerGroupSpecs", [])],
        kernels=report.kernels,
        relays=(inner_relay(cluster), *(f"[{h}]:{RELAY_PORT}" if ":" in h else f"{h}:{RELAY_PORT}" for h in hosts)),
        dashboard=f"http://{name}-head-svc.{namespace}.svc:{RAY_PORTS['dashboard']}",
        owner=next(
            (each["name"] for each in live["metadata"].get("ownerReferences", []) if each["kind"] == "Pod"), None
        ),
        warnings=list(dict.fromkeys(warnings)),
    )
    return Observation(status, report, fatal)


def until_ready(see: Callable[[], Observation], timeout: float, progress: Callable[[str], None]) -> Observation:
    """Poll until the cluster is ready. Unlike with a watch, a dropped connection then misses no event."""
    deadline = time.monotonic() + timeout
    told: set[str] = set()
    while True:
        status = (seen := see()).status
        if seen.fatal or status.state in ("suspended", "deleting"):
            raise ClusterUnreachable(f"{status.name} did not come up. {seen.fatal or f'It is {status.state}.'}")
        if status.state == "ready":
            return seen
        for line in (f"Waiting for {status.waiting_for}.", *status.warnings):
            if line not in told:
                told.add(line)
                progress(line)
        if time.monotonic() > deadline:
            guess = "Check that the KubeRay operator runs, and watches this namespace."
            if "service" in status.waiting_for:
                guess = "Its image needs raykernels[kuberay]; the head pod's log says more."
            elif "operator" not in status.waiting_for:
                guess = ""
            cause = f"Kubernetes says {'; '.join(status.warnings)}." if status.warnings else guess
            raise StartTimeout(
                f"{status.name} still waits for {status.waiting_for} after {format_duration(timeout)}. "
                + f"{cause} It is left as it is: run this again to wait longer.".lstrip()
            )
        time.sleep(POLL)
