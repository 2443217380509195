"""The operations that need only a file, and no cluster."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from msgspec import inspect

from ..errors import InvalidRequest
from ..jupyter import kernelspec
from . import checks, intent, manifests, reading, rights
from .checks import Finding
from .description import File, Source, load
from .manifests import Object

Part = Literal["all", "administrator", "cluster"]


def _findings(document: Object, reader: reading.Reader) -> list[Finding]:
    if (found := checks.spec_of(document)) is None:
        return []
    name = str((document.get("metadata") or {}).get("name", ""))
    return [
        Finding(severity, check, name, place := f"{found[0]}.{within}", message, reader.line(place))
        for severity, check, within, message in checks.faults(found[1])
    ]


def objects(file: File) -> list[Object]:
    """Return the cluster's objects, after checking them: a user's `pod` can undo what we wrote."""
    made = manifests.of_cluster(file)
    for finding in _findings(made[-1], file.reader):
        if finding.severity == "fail":
            places = {"headGroupSpec": "head"}
            places |= {f"workerGroupSpecs[{at}]": f"groups.{name}" for at, name in enumerate(file.cluster.groups)}
            place = "ray" if finding.check in ("versions", "auth") else places[finding.place.split(".")[1]]
            raise file.reader.error(place, finding.message)
    return made


def render(source: Source, *, name: str | None = None, part: Part = "all") -> list[Object]:
    """Return the Kubernetes objects of a cluster's file: the administrator's part, the cluster's own, or both."""
    file = load(source, name)
    parts = {"administrator": rights.of_administrator(file.cluster), "cluster": objects(file)}
    if part not in (*parts, "all"):
        raise InvalidRequest(f"part must be all, administrator or cluster, not {part!r}.")
    return [each for which, made in parts.items() if part in (which, "all") for each in made]


def write_base(made: list[Object], folder: Path) -> None:
    """Write a kustomize base, with a file for each object."""
    files = {f"{each['kind'].lower()}-{each['metadata']['name']}.yaml": each for each in made}
    index = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": list(files)}
    mark = "# Written by `raykernels kube render`.\n"
    own = folder / "kustomization.yaml"
    try:
        if own.exists() and not own.read_bytes().startswith(mark.encode()):
            raise InvalidRequest(f"{own} is somebody else's work. Give the base a folder of its own.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (files | {own.name: index}).items():
            (folder / name).write_text(mark + reading.dump(content), encoding="utf-8")
    except OSError as error:
        raise InvalidRequest(f"Cannot write {error.filename}: {error.strerror}.") from None


def check(source: Source) -> list[Finding]:
    """Return the faults of a manifest's RayClusters, including those inside a RayJob, a RayService or a List."""
    title, nodes = reading.documents(source)
    findings = []
    seen = False
    for node in nodes:
        document = (reader := reading.Reader(title)).read(node, inspect.AnyType())
        if not isinstance(document, dict):
            continue
        if "groups" in document and "kind" not in document:
            file = load(source)
            unmeant = [
                Finding(severity, check, file.cluster.name, place, message, file.reader.line(place))
                for severity, check, place, message in intent.faults(file)
            ]
            return _findings(manifests.of_cluster(file)[-1], reader) + unmeant
        try:
            listed = str(document.get("kind")).endswith("List")
            for each in document.get("items") or [] if listed else [document]:
                seen = seen or checks.spec_of(each) is not None
                findings += _findings(each, reader)
        except (AttributeError, TypeError, KeyError):
            line = node.start_mark.line + 1 if node.start_mark else 1
            raise InvalidRequest(
                f"{title}:{line} is not shaped like a RayCluster: a list or a value stands where a map belongs, "
                "or the reverse. Check its indentation."
            ) from None
    if not seen:
        raise InvalidRequest(f"{title} holds no RayCluster, RayJob or RayService. Check the path.")
    return findings


def kernelspecs(source: Source, *, name: str | None = None, prefix: str | None = None) -> list[Path]:
    """Install a Jupyter kernel for each profile, or a plain one if there is none: for this user, or under `prefix`."""
    cluster = load(source, name).cluster
    wanted: dict[str, tuple[dict[str, Any], str | None]] = {
        f"{cluster.name}-{key}": ({"profile": key}, f"{profile.description or key} ({cluster.name})")
        for key, profile in cluster.profiles.items()
    }
    return [
        kernelspec.install(
            called, kernelspec.build(called, {"cluster": cluster.name, **values}, display_name=shown), prefix=prefix
        )
        for called, (values, shown) in (wanted or {cluster.name: ({}, None)}).items()
    ]
