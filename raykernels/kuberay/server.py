"""A client for the Kubernetes API. It takes and returns dicts, retries transient failures, and explains errors."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx2
import yaml
from lightkube import ApiError, Client, ConfigError
from lightkube.generic_resource import GenericGlobalResource, GenericNamespacedResource, create_api_info
from lightkube.types import PatchType

from ..errors import AccessDenied, ClusterUnreachable, InvalidRequest, RayKernelsError
from ..net.retry import Backoff
from . import kubeconfig
from .manifests import Object, api_version

TRIES = 6
FIRST_PAUSE = 0.75
"""Seconds before the second try, unless the server names a time. All the tries take about 7 seconds."""
_GLOBAL = ("Namespace", "PriorityClass")


class _Conflict(RayKernelsError):
    """Somebody else wrote first."""


class _Missing(InvalidRequest):
    pass


@functools.cache
def _resource(kind: str) -> Any:
    group, _, version = api_version(kind).rpartition("/")
    plural = {"NetworkPolicy": "networkpolicies", "PriorityClass": "priorityclasses"}.get(kind, f"{kind.lower()}s")
    base = GenericGlobalResource if kind in _GLOBAL else GenericNamespacedResource
    # Not through lightkube's registry, which the program that imports us may be using.
    return type(kind, (base,), {"_api_info": create_api_info(group, version, kind, plural)})


class Server:
    """A client for one namespace of a Kubernetes API server."""

    def __init__(self, namespace: str, context: str | None = None) -> None:
        self.namespace = namespace
        try:
            with tempfile.TemporaryDirectory() as private:
                config = kubeconfig.load(context, Path(private))
                self._client = Client(config, field_manager="raykernels", timeout=httpx2.Timeout(20, connect=5))
        except (ConfigError, OSError, KeyError, TypeError, AttributeError, ValueError, yaml.YAMLError) as error:
            # A YAML error quotes the file, which holds credentials.
            cause = "the kubeconfig is not valid YAML" if isinstance(error, yaml.YAMLError) else error
            raise ClusterUnreachable(
                f"There is no usable Kubernetes config: {cause}. Set KUBECONFIG, or run in a pod that has an account."
            ) from None
        self.address: str = config.cluster.server
        self.home: str = config.namespace
        """The config's default namespace. In a pod, that is the pod's own."""

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def _call(self, method: str, kind: str, *arguments: Any, **options: Any) -> Any:
        if kind not in _GLOBAL:
            options["namespace"] = self.namespace
        backoff = Backoff(f"{method} a {kind}", FIRST_PAUSE, 4, tries=TRIES)
        while True:
            try:
                answer = getattr(self._client, method)(_resource(kind), *arguments, **options)
                return [dict(item) for item in answer] if method == "list" else answer and dict(answer)
            except ApiError as error:
                code = error.response.status_code
                wait = backoff.pause_after(f"HTTP {code}") if code in (429, 502, 503, 504) else None
                if wait is None:
                    raise self._explained(error, kind, arguments[0] if arguments else "") from None
                named = error.response.headers.get("Retry-After", "")
                time.sleep(min(int(named), 30) if named.isdigit() else wait)
            except httpx2.LocalProtocolError:  # its text would quote the token
                raise AccessDenied("The kubeconfig's token is empty or has a line break in it. Mend it.") from None
            except httpx2.TransportError as error:
                cause = str(error).rstrip(".") or type(error).__name__
                if (wait := backoff.pause_after(cause)) is None:
                    raise ClusterUnreachable(
                        f"Kubernetes does not answer at {self.address}: {cause}. Check the network and the context."
                    ) from None
                time.sleep(wait)
            except (ConfigError, OSError) as error:
                raise AccessDenied(f"The kubeconfig's login command failed: {error}. Log in again.") from None

    def _explained(self, error: ApiError, kind: str, name: str) -> RayKernelsError:
        code = error.response.status_code
        said = str(error.status.message).strip().rstrip(".")
        if code == 401:
            return AccessDenied(f"Kubernetes at {self.address} does not accept these credentials. Log in again.")
        if code == 403 and (" cannot " in said or "RBAC" in said):
            return AccessDenied(
                f"Kubernetes refused: {said}. An administrator grants these rights with `raykernels kube prepare`, "
                "to those that the file lists under `managers`."
            )
        if code == 404 and kind == "RayCluster" and not (error.status.details and error.status.details.name):
            return ClusterUnreachable(
                f"Kubernetes at {self.address} has no RayCluster resource. Install the KubeRay operator there."
            )
        if code == 404:
            return _Missing(f"Kubernetes says: {said}. An administrator makes it with `raykernels kube prepare`.")
        if code == 409:
            return _Conflict(f"Somebody else keeps changing the {kind} {name}: {said}.")
        if code in (429, 502, 503, 504):
            return ClusterUnreachable(f"Kubernetes is overloaded ({code}, {TRIES} times). Try again later.")
        old = " If the operator is older than the file's `kuberay`, say so there." * ("not declared in schema" in said)
        return InvalidRequest(f"Kubernetes refused the {kind} {name}: {said}.{old}")

    def get(self, kind: str, name: str) -> Object | None:
        try:
            return self._call("get", kind, name)
        except _Missing:
            return None

    def find(self, kind: str, **selectors: dict[str, str]) -> list[Object]:
        """List the objects of a kind, selected by `labels` or by `fields`."""
        return self._call("list", kind, **selectors)

    def apply(self, body: Object, *, dry_run: bool = False) -> Object:
        kind, name = body["kind"], body["metadata"]["name"]
        options = {"patch_type": PatchType.APPLY, "force": True, "dry_run": dry_run}
        return self._call("patch", kind, name, body, **options)

    def merge(self, kind: str, name: str, fields: Object) -> None:
        self._call("patch", kind, name, fields, patch_type=PatchType.MERGE)

    def change_spec(self, name: str, change: Callable[[Object], Object]) -> Object:
        """Give a RayCluster the spec that `change` makes of its present one, and lose nobody's write meanwhile."""
        backoff = Backoff(f"change the RayCluster {name}", FIRST_PAUSE, 4, tries=TRIES)
        while True:
            if (live := self.get("RayCluster", name)) is None:
                raise ClusterUnreachable(f"There is no cluster {name} in {self.namespace}. Run `raykernels kube up`.")
            # Naming the version makes the server answer 409 if it has moved on; a failed `test` is only a 422.
            steps = [
                {"op": "replace", "path": "/metadata/resourceVersion", "value": live["metadata"]["resourceVersion"]},
                {"op": "replace", "path": "/spec", "value": change(live["spec"])},
            ]
            try:
                return self._call("patch", "RayCluster", name, steps, patch_type=PatchType.JSON)
            except _Conflict as conflict:
                if (wait := backoff.pause_after(conflict)) is None:
                    raise RayKernelsError(str(conflict)) from None
                time.sleep(wait)

    def delete(self, kind: str, name: str) -> bool:
        try:
            self._call("delete", kind, name)
        except _Missing:
            return False
        return True
