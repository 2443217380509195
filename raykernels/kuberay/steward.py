"""The steward is a process beside Ray on the head pod. It keeps the service up, and suspends an idle cluster."""

from __future__ import annotations

import base64
import collections
import hashlib
import json
import logging
import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .. import config, paths
from ..client import loop
from ..client.discovery import booting, relay
from ..client.discovery.access import Access
from ..client.discovery.clusters import Endpoint
from ..cluster.bootstrap.orders import Order
from ..errors import ClusterUnreachable, InvalidRequest, RayKernelsError
from ..model import State
from ..net.connection import Keys
from ..units import format_duration
from ..wire.idleness import IdleFor
from ..wire.operating import HibernateAll
from ..wire.ops import ListKernels
from . import checks
from .manifests import Object
from .server import Server

log = logging.getLogger(__name__)
INTERVAL = 2
RETRY_SUSPENDING_AFTER = 600
MAX_FAILURES = 3
"""The number of failed starts at which a problem is reported. Ray listens a little before it can be joined."""


class Report(Struct, frozen=True, kw_only=True):
    """The service's state and keys, which the steward publishes in the Secret NAME-access."""

    version: int = 1
    pod: str = ""
    """The UID of the head pod that wrote this report."""
    settings: str = ""
    """The digest of the settings that this report is about."""
    problem: str = ""
    keys: Keys | None = None
    kernels: dict[str, int] = {}
    busy: tuple[str, ...] = ()


def digest(settings: str) -> str:
    return hashlib.sha256(settings.encode()).hexdigest()[:16]


def read_report(server: Server, name: str) -> Report:
    data = (server.get("Secret", f"{name}-access") or {}).get("data") or {}
    try:
        return msgspec.json.decode(base64.b64decode(data["report"]), type=Report) if "report" in data else Report()
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"The head's report cannot be read: {error}. Use the image's raykernels.") from None


def node_types(spec: Object) -> Object:
    """Return the groups as a cluster launcher's config. With it, a request that can never fit fails at once."""
    types = {}
    for group in spec.get("workerGroupSpecs", []):
        labels = {"ray.io/node-group": group["groupName"], **group.get("labels", {})}
        types[group["groupName"]] = {
            "resources": checks.ray_resources(group),
            "labels": labels,
            "max_workers": group["maxReplicas"],
        }
    return {"available_node_types": types}


def _suspended(spec: Object) -> Object:
    groups = [group | {"replicas": group["minReplicas"]} for group in spec["workerGroupSpecs"]]
    return spec | {"suspend": True, "workerGroupSpecs": groups}


class Steward:
    def __init__(self, server: Server, name: str, pod: str, ray: str) -> None:
        self._server = server
        self._name = name
        self._ray = ray
        self._report = Report(pod=pod)
        self._published: Report | None = None
        self._endpoint: Endpoint | None = None
        self._suspend_after = 0.0
        self._failures = 0
        self._awake_until = 0.0

    def reconcile(self) -> None:
        found = self._server.get("ConfigMap", f"{self._name}-settings")
        live = self._server.get("RayCluster", self._name)
        if not found or not live or live["spec"].get("suspend") or not booting.listening(self._ray):
            return
        if file := os.environ.get("RAYKERNELS_NODE_TYPES"):
            paths.write_private(Path(file), json.dumps(node_types(live["spec"])).encode())
        settings = found["data"]["settings.json"]
        if self._endpoint is None or self._report.problem or digest(settings) != self._report.settings:
            self._put_up(settings)
        idle = self._poll_service() if self._endpoint else 0
        if 0 < self._suspend_after < idle and self._hibernate_kernels():
            log.warning("Suspending the cluster: no kernel and no job has used it for %s.", format_duration(idle))
            self._publish(replace(self._report, pod=""))  # an `up` that comes now must wait for the next head
            self._server.change_spec(self._name, _suspended)
            self._endpoint = None
        else:
            self._publish(self._report)

    def _hibernate_kernels(self) -> bool:
        """Hibernate the idle kernels, and return whether all of them have. One that would lose variables does not."""
        assert self._endpoint
        if time.monotonic() < self._awake_until:
            return False
        kernels = loop.run(relay.call(self._endpoint, HibernateAll("the steward", if_idle=True), mend=False))
        failed = [kernel for kernel in kernels if kernel.outcome == "failed"]
        # No kernel starts for a minute now. Should the suspension fail, users must get their turn before the next one.
        self._awake_until = time.monotonic() + RETRY_SUSPENDING_AFTER
        for kernel in failed:
            log.warning("The cluster stays up for the kernel %s/%s. %s", kernel.namespace, kernel.name, kernel.detail)
        return not failed

    def _put_up(self, settings: str) -> None:
        try:
            wanted = json.loads(settings)
            if wanted["version"] != 1:
                raise InvalidRequest("The settings were written by a newer raykernels. Upgrade the image's.")
            order = Order(self._ray, config.parse(wanted["service"], "The settings"), upgrade=True, by="the steward")
            relay_endpoint = booting.boot(order).relay_endpoint
        except RayKernelsError as error:
            log.warning("The service did not start: %s", error)
            self._failures += 1
            if self._failures >= MAX_FAILURES or not isinstance(error, ClusterUnreachable):
                self._report = replace(self._report, settings=digest(settings), problem=str(error))
            return
        assert relay_endpoint
        self._endpoint = Endpoint("this cluster", Access.of(relay_endpoint, self._ray))
        self._suspend_after = wanted["suspend_after"]
        self._failures = 0
        self._report = replace(self._report, settings=digest(settings), problem="", keys=relay_endpoint.keys)

    def _poll_service(self) -> float:
        """Update the report's kernels, and return for how many seconds the cluster has been idle."""
        assert self._endpoint
        try:
            kernels = loop.run(relay.call(self._endpoint, ListKernels(), mend=False))
            idle = loop.run(relay.call(self._endpoint, IdleFor(), mend=False))
        except RayKernelsError:
            self._endpoint = None  # so it is put up again
            raise
        busy = tuple(f"{kernel.namespace}/{kernel.name}" for kernel in kernels if kernel.state == State.busy)
        states = dict(collections.Counter(str(kernel.state) for kernel in kernels))
        self._report = replace(self._report, kernels=states, busy=busy[:20])
        return idle

    def _publish(self, report: Report) -> None:
        if report != self._published:
            data = {"report": base64.b64encode(msgspec.json.encode(report)).decode()}
            self._server.merge("Secret", f"{self._name}-access", {"data": data})
            self._published = report


def main() -> None:
    logging.basicConfig(format="%(asctime)s raykernels steward: %(message)s")
    logging.getLogger("raykernels").setLevel(logging.INFO)
    namespace, _, name = os.environ.get("RAYKERNELS_KUBE_CLUSTER", "").partition("/")
    if not name:
        raise InvalidRequest("The steward runs only in a head pod that `raykernels kube` described.")
    with Server(namespace) as server:
        ray = os.environ.get("RAY_ADDRESS") or "127.0.0.1:6379"
        steward = Steward(server, name, os.environ.get("RAYKERNELS_KUBE_POD", ""), ray)
        while True:
            try:
                steward.reconcile()
            except RayKernelsError as error:
                log.warning("%s", error)
            time.sleep(INTERVAL)
