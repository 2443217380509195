"""Merges a user's `pod` into the template that we wrote."""

from __future__ import annotations

import copy
import re
from typing import Any

from .reading import Reader

_KEYS = {
    **dict.fromkeys(["containers", "initContainers", "env", "volumes", "imagePullSecrets"], "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_OPERATORS = {"ray.io/cluster", "ray.io/group", "ray.io/node-type"}
_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?\d+)?")


def merged(template: dict[str, Any], pod: dict[str, Any], place: str, reader: Reader, head: bool) -> dict[str, Any]:
    _check(template, pod, place, reader, head)
    result: dict[str, Any] = _merge(copy.deepcopy(template), copy.deepcopy(pod), "")
    return result


def _merge(ours: Any, theirs: Any, field: str) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merge(ours.get(key), value, key) for key, value in theirs.items()}
    if isinstance(ours, list) and field == "tolerations":
        return ours + [entry for entry in theirs if entry not in ours]
    if isinstance(ours, list) and (key := _KEYS.get(field)):
        entries = {entry.get(key): entry for entry in ours}
        for entry in theirs:
            # A volume or a variable has one source, so it is replaced whole.
            base = entries.get(entry.get(key)) if field in ("containers", "initContainers") else None
            entries[entry.get(key)] = _merge(base, entry, "")
        return list(entries.values())
    return theirs


def _check(template: dict[str, Any], pod: dict[str, Any], place: str, reader: Reader, head: bool) -> None:
    """Refuse what the API server would accept, but the operator would then ignore or fail to make a pod of."""
    metadata = pod.get("metadata", {})
    spec = pod.get("spec", {})
    ours = template["spec"]
    for key in metadata.keys() - {"labels", "annotations"}:
        raise reader.error(f"{place}.metadata.{key}", "only labels and annotations can be given here.")
    for key in _OPERATORS & metadata.get("labels", {}).keys():
        raise reader.error(f"{place}.metadata.labels.{key}", "the operator sets this label. Leave it out.")
    if spec.get("restartPolicy", "Never") != "Never":
        raise reader.error(f"{place}.spec.restartPolicy", "autoscaler v2 needs Never. Leave it out.")
    if head:
        for key in {"serviceAccountName", "serviceAccount", "automountServiceAccountToken"} & spec.keys():
            raise reader.error(f"{place}.spec.{key}", "the head needs its own account. Set this in a group's pod.")
    volumes = {volume["name"] for volume in ours["volumes"] + spec.get("volumes", [])}
    for field in ("containers", "initContainers"):
        known = {container["name"] for container in ours.get(field, [])}
        for at, container in enumerate(spec.get(field, [])):
            where = f"{place}.spec.{field}[{at}]"
            if container["name"] not in known and "image" not in container:
                raise reader.error(f"{where}.name", "a new container needs an image. Ray's own is called `ray`.")
            for number, mount in enumerate(container.get("volumeMounts", [])):
                if mount["name"] not in volumes:
                    raise reader.error(f"{where}.volumeMounts[{number}]", f"there is no volume {mount['name']!r}.")
            _check_container(container, where, reader)


def _check_container(container: dict[str, Any], place: str, reader: Reader) -> None:
    ray = container["name"] == "ray"
    if ray and "ray start" in " ".join(container.get("command", []) + container.get("args", [])):
        raise reader.error(place, "with `ray start` in its command, the operator ignores the group's sizes.")
    for bound in ("requests", "limits"):
        for name, amount in container.get("resources", {}).get(bound, {}).items():
            where = f"{place}.resources.{bound}.{name}"
            key = {"cpu": "cpus", "memory": "memory"}.get(name, "gpus" if name.endswith("gpu") else None)
            if ray and key and (name, bound) != ("cpu", "requests"):
                raise reader.error(where, f"Ray would not know of this. Use the group's own `{key}`.")
            if not _QUANTITY.fullmatch(amount):
                raise reader.error(where, f"{amount!r} is not a Kubernetes quantity, such as 2, 500m or 4Gi.")
