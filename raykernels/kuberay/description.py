"""The short file that describes a cluster, and the mistakes that can be made in it."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from lightkube.models.core_v1 import PodTemplateSpec
from msgspec import Meta, inspect
from msgspec.structs import replace

from .. import config
from ..config import Bytes, Config, Seconds, Section
from ..errors import InvalidRequest
from ..model import Resources
from ..policy.admission import covers, matches
from ..policy.capacity import ISOLATED
from ..policy.health import STORE_SHARE
from ..policy.versions import release
from ..units import format_resources, format_size
from .reading import Reader, documents

Source = str | Path | Mapping[str, Any]
Count = Annotated[int, Meta(ge=0, le=100_000)]

GROUP_LABEL = "raykernels.io/group"
RELAY_PORT = 10070
STATE, SCRATCH = "/var/lib/raykernels", "/scratch"
SPARE_SHARE = 0.1
"""The share of a pod's memory that is left in /dev/shm for data loaders, and not given to Ray."""
MIB = 2**20

_DNS = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")
_LABEL = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.A)
_LABEL_KEY = re.compile(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_LABEL.pattern}", re.A)
_OWN_KEY = {"cpu": "cpus", "gpu": "gpus", "memory": "memory", "object_store_memory": "object_store", ISOLATED: ISOLATED}


class Pods(Section, frozen=True, kw_only=True):
    cpus: Annotated[float, Meta(ge=0.1, le=4096)] = 2
    memory: Bytes = Bytes(8 * 2**30)
    object_store: Bytes | None = None
    image: str | None = None
    pod: dict[str, Any] = {}

    @property
    def store(self) -> int:
        return int(self.object_store or -(-self.memory * STORE_SHARE // MIB) * MIB)

    @property
    def shm(self) -> int:
        return int(-(-(self.store + self.memory * SPARE_SHARE) // MIB) * MIB)

    def ray_resources(self) -> dict[str, int]:
        """Return the resources to declare to Ray. What is in /dev/shm counts against the pod's limit."""
        return {"CPU": 0, "memory": self.memory - self.shm}


class Group(Pods, frozen=True, kw_only=True):
    gpus: Count = 0
    gpu_resource: str = "nvidia.com/gpu"
    resources: dict[str, Annotated[int, Meta(ge=1, le=10**9)]] = {}
    labels: dict[str, str] = {}
    min: Count = 0
    max: Count | None = None
    idle_timeout: Seconds = Seconds(300)
    isolated: bool = False
    batch: bool = False

    @property
    def most(self) -> int:
        return self.min or 1 if self.max is None else self.max

    def ray_resources(self) -> dict[str, int]:
        # Without CPUs, no ordinary task or actor can use an isolated pod before its kernel does.
        own = {ISOLATED: 1} if self.isolated else {"CPU": int(self.cpus)}
        return super().ray_resources() | own | ({"GPU": self.gpus} if self.gpus else {}) | self.resources


class Volume(Section, frozen=True, kw_only=True):
    size: Bytes = Bytes(20 * 2**30)
    storage_class: str | None = None


class Scratch(Volume, frozen=True, kw_only=True):
    shared: bool = False


class FaultTolerance(Section, frozen=True, kw_only=True):
    """Where Ray keeps its own state, so that kernels outlive the head's pod."""

    backend: Literal["redis", "rocksdb"]
    address: str | None = None
    """Redis's `host:port`."""
    password_secret: str | None = None
    """The Secret that has Redis's password under the key `password`."""
    storage_class: str | None = None
    """That of the volume which KubeRay makes for RocksDB."""


class Profile(config.Profile, frozen=True, kw_only=True):
    group: str | None = None


class Description(Section, frozen=True, kw_only=True):
    version: Literal[1] = 1
    name: str
    namespace: str
    image: str
    ray: str = ""
    kuberay: str = "1.7"
    head: Pods = Pods()
    groups: dict[str, Group]
    profiles: dict[str, Profile] = {}
    service: Config = Config()
    state: Volume = Volume()
    scratch: Scratch = Scratch()
    suspend_after: Seconds = Seconds(4 * 3600)
    fault_tolerance: FaultTolerance | None = None
    termination_grace: Seconds = Seconds(120)
    """How long a worker pod that is being deleted has to get its kernels off."""
    expose: bool = False
    clients: tuple[str, ...] = ()
    managers: tuple[str, ...] = ()
    sandbox: Literal["landlock", "bubblewrap", "bubblewrap-apparmor"] | None = None
    """The sandbox that kernels' pods are made fit for. A default pod allows only Landlock."""
    pod: dict[str, Any] = {}

    def since(self, *release: int) -> bool:
        """Whether the operator is that release of KubeRay or a later one."""
        ours = [int(number) for number in re.findall(r"\d+", self.kuberay)]
        return (*ours, 99) >= release  # `1.5` stands for its last patch

    def groups_for(self, want: Resources, selector: dict[str, str], *, alone: bool) -> list[str]:
        """Return the groups whose pods can hold a kernel. With `alone`, it needs a pod of its own."""
        return [
            name
            for name, group in self.groups.items()
            if group.isolated == alone and covers(group.ray_resources(), want) and matches(selector, self.labels(name))
        ]

    def labels(self, group: str) -> dict[str, str]:
        return {GROUP_LABEL: group, **self.groups[group].labels}


@dataclass(frozen=True)
class File:
    cluster: Description
    settings: dict[str, Any]
    """The service's config, as `config.parse` takes it."""
    reader: Reader


def _type_maps(kind: Any) -> None:
    """Type a pod's map values as text (labels, selectors, quantities). lightkube leaves them untyped."""
    if isinstance(kind, inspect.DictType):
        kind.value_type = inspect.StrType()
    within = [field.type for field in getattr(kind, "fields", ())] + list(getattr(kind, "types", ()))
    for inner in [kind.item_type] if isinstance(kind, inspect.ListType) else within:
        _type_maps(inner)


@functools.cache
def _schema() -> inspect.Type:
    """Return the file's schema, with Kubernetes' own for each `pod`. The API server silently drops unknown keys."""

    def field(struct: Any, name: str) -> Any:
        return next(each for each in struct.fields if each.name == name)

    schema = inspect.type_info(Description)
    pod = inspect.type_info(PodTemplateSpec)
    field(field(pod, "spec").type.types[0], "containers").required = False  # ours is there already
    _type_maps(pod)
    for struct in (schema, field(schema, "head").type, field(schema, "groups").type.value_type):
        field(struct, "pod").type = pod
    return schema


def load(source: Source, name: str | None = None) -> File:
    title, nodes = documents(source)
    reader = Reader(title)
    if len(nodes) != 1:
        raise InvalidRequest(f"{title} must hold one YAML document, not {len(nodes)}. See `raykernels kube init`.")
    if any(getattr(entry[0], "value", None) == "apiVersion" for entry in nodes[0].value if isinstance(entry, tuple)):
        raise InvalidRequest(f"{title} is a Kubernetes manifest, which only `kube check` reads. See `kube init`.")
    data = reader.read(nodes[0], _schema()) | ({"name": name} if name else {})
    try:
        cluster = msgspec.convert(data, Description, dec_hook=config.decode_value)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        raise reader.error(path.rstrip("`"), f"{problem}.") from None
    cluster = replace(cluster, ray=cluster.ray or _local_ray(reader))
    _check_cluster(cluster, reader)
    _check_pods(cluster.head, "head", reader)
    for group in cluster.groups:
        _check_group(cluster, group, reader)
    return File(cluster, _settings(cluster, data, reader), reader)


def _local_ray(reader: Reader) -> str:
    try:
        return importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        raise reader.error("ray", "this machine has no Ray to go by. Give the image's, as in 2.61.0.") from None


def _check_name(name: str, most: int, place: str, reader: Reader, *, letter: bool = True) -> None:
    if not _DNS.fullmatch(name) or len(name) > most or (letter and name[0].isdigit()):
        start = ", starting with a letter" * letter
        raise reader.error(place, f"{name!r} is not usable. Use up to {most} lower-case letters, digits and -{start}.")


def _check_cluster(cluster: Description, reader: Reader) -> None:
    _check_name(cluster.name, 50, "name", reader)
    if cluster.name in ("auto", "local", "embedded"):
        raise reader.error("name", f"--cluster {cluster.name} already has a meaning. Choose another name.")
    _check_name(cluster.namespace, 63, "namespace", reader, letter=False)
    for at, namespace in enumerate(cluster.clients):
        _check_name(namespace, 63, f"clients[{at}]", reader, letter=False)
    for at, manager in enumerate(cluster.managers):
        if not re.fullmatch(rf"(User|Group)/\S.*|ServiceAccount/({_DNS.pattern}/)?[a-z0-9][-a-z0-9.]*", manager):
            raise reader.error(f"managers[{at}]", "write User/NAME, Group/NAME or ServiceAccount/[NAMESPACE/]NAME.")
    _check_image(cluster.image, "image", reader)
    if not re.fullmatch(r"\d+\.\d+\.\d+\S*", cluster.ray):
        raise reader.error("ray", f"give the image's Ray in full, as in 2.61.0, not {cluster.ray!r}.")
    if not re.fullmatch(r"v?1\.\d{1,3}(\.\d{1,3})?", cluster.kuberay) or not cluster.since(1, 3):
        raise reader.error("kuberay", f"give the operator's release, 1.3 or later, not {cluster.kuberay!r}.")
    if not 30 <= cluster.termination_grace <= 86400:
        raise reader.error("termination_grace", "saving kernels takes time, so give from 30s to 1d.")
    if cluster.fault_tolerance:
        _check_fault_tolerance(cluster, cluster.fault_tolerance, reader)
    if not cluster.groups:
        raise reader.error("groups", "the head runs no kernels, so at least one group must be given.")
    for place, volume in (("state", cluster.state), ("scratch", cluster.scratch)):
        if volume.size < 64 * MIB:
            raise reader.error(f"{place}.size", f"this is {format_size(volume.size)}. Give a unit, as in 20Gi.")


def _check_fault_tolerance(cluster: Description, wanted: FaultTolerance, reader: Reader) -> None:
    for key in ("storage_class",) if wanted.backend == "redis" else ("address", "password_secret"):
        if getattr(wanted, key) is not None:
            raise reader.error(f"fault_tolerance.{key}", f"this is not for {wanted.backend}. Leave it out.")
    if wanted.backend == "redis" and not re.fullmatch(
        f"(rediss?://)?{config.HOST_AND_PORT}", wanted.address or "", re.A
    ):
        place = "fault_tolerance.address" if wanted.address else "fault_tolerance"
        raise reader.error(place, "give Redis's `address` as host:port. Its password goes in `password_secret`.")
    if wanted.password_secret is not None:
        _check_name(
            wanted.password_secret.replace(".", "-"), 253, "fault_tolerance.password_secret", reader, letter=False
        )
    if wanted.backend == "rocksdb" and not (cluster.since(1, 7) and release(cluster.ray) >= [2, 61]):
        raise reader.error("fault_tolerance.backend", "rocksdb needs KubeRay 1.7 and Ray 2.61. Upgrade, or use redis.")


def _check_image(image: str, place: str, reader: Reader) -> None:
    if not re.fullmatch(r"\w[\w./:@+-]*", image, re.A):
        raise reader.error(place, f"{image!r} is not an image's name, such as registry.example.org/kernels:1.")


def _check_pods(pods: Pods, place: str, reader: Reader) -> None:
    if pods.image is not None:
        _check_image(pods.image, f"{place}.image", reader)
    if not 512 * MIB <= pods.memory < 2**50:
        problem = f"this is {format_size(pods.memory)}, and a Ray pod needs 512 MiB or more, and under 1 PiB."
        raise reader.error(f"{place}.memory", f"{problem} Give a unit, as in 8Gi.")
    if pods.object_store is not None and not STORE_SHARE <= pods.object_store / pods.memory <= 0.8:
        share = f"{format_size(pods.object_store)} is {pods.object_store / pods.memory:.0%} of the pod's memory"
        raise reader.error(f"{place}.object_store", f"{share}. Give between 30% and 80%.")


def _check_group(cluster: Description, name: str, reader: Reader) -> None:
    group = cluster.groups[name]
    place = f"groups.{name}"
    _check_name(name, 40, place, reader)
    if name == "headgroup":
        raise reader.error(place, "that is KubeRay's name for the head. Choose another.")
    _check_pods(group, place, reader)
    if group.min > group.most:
        raise reader.error(f"{place}.min", f"min ({group.min}) is above max ({group.most}). Raise max.")
    if group.cpus % 1 and not group.isolated:
        raise reader.error(f"{place}.cpus", f"Ray counts a node's CPUs whole, and this is {group.cpus:g}. Round it.")
    if group.isolated and group.batch:
        raise reader.error(f"{place}.batch", "an isolated group runs no batch work. Leave one of the two out.")
    if "/" not in group.gpu_resource or not _LABEL_KEY.fullmatch(group.gpu_resource):
        raise reader.error(f"{place}.gpu_resource", "give the device plugin's name for it, such as amd.com/gpu.")
    for resource in group.resources:
        at = f"{place}.resources.{resource}"
        if key := _OWN_KEY.get(resource.lower()):
            raise reader.error(at, f"this is not a custom resource. Use the group's own `{key}`.")
        if resource.lower().endswith("gpu") or resource.startswith("nvidia.com/mig-"):
            raise reader.error(at, "the operator would count this as GPUs, and the autoscaler would not. Rename it.")
        if not re.fullmatch(r"[A-Za-z][\w./:-]{0,62}", resource, re.A) or resource.startswith("node:"):
            raise reader.error(at, "a resource's name has up to 63 letters, digits and . _ - : /, and is not node:.")
    for key, value in group.labels.items():
        if not _LABEL_KEY.fullmatch(key) or not _LABEL.fullmatch(value) or key == GROUP_LABEL:
            raise reader.error(f"{place}.labels.{key}", "use up to 63 letters, digits and . _ - for name and value.")


def _settings(cluster: Description, data: dict[str, Any], reader: Reader) -> dict[str, Any]:
    service = data.get("service", {})
    ours = {"state_dir": "state", "scratch_dir": "scratch", "relay": "expose", "profiles": "profiles"}
    for key, instead in ours.items():
        if key in service:
            raise reader.error(f"service.{key}", f"on Kubernetes this is set for you. Use `{instead}` at the top.")
    profiles = {name: _profile(cluster, name, given, reader) for name, given in data.get("profiles", {}).items()}
    if len({name.lower() for name in profiles}) < len(profiles):
        raise reader.error("profiles", "two names differ only in case, and Jupyter would take them for one.")
    settings = service | {"profiles": profiles, "state_dir": f"{STATE}/state", "scratch_dir": f"{SCRATCH}/kernels"}
    settings["relay"] = {"port": RELAY_PORT}
    config.parse(settings, reader.source)
    return settings


def _profile(cluster: Description, name: str, given: dict[str, Any], reader: Reader) -> dict[str, Any]:
    """Return a profile's config. Its `group` becomes a label to select and, if that is isolated, its isolation."""
    profile = cluster.profiles[name]
    place = f"profiles.{name}"
    if not _LABEL.fullmatch(name) or len(f"{cluster.name}-{name}") > 63:
        most = 62 - len(cluster.name)
        raise reader.error(place, f"this becomes part of a kernelspec's name. Use up to {most} of A-Z a-z 0-9 . _ -")
    given = dict(given)
    selector = dict(profile.label_selector)
    if group := given.pop("group", None):
        if group not in cluster.groups:
            raise reader.error(f"{place}.group", f"there is no group {group!r}. Known: {', '.join(cluster.groups)}.")
        selector[GROUP_LABEL] = group
        if cluster.groups[group].isolated:
            given.setdefault("isolation", "node")
    alone = given.get("isolation", cluster.service.isolation) == "node"
    if alone and profile.resources:
        raise reader.error(f"{place}.resources", "such a kernel gets all of its pod. Choose the size with `group`.")
    kind = {name: each for name, each in cluster.groups.items() if each.isolated == alone}
    want = {} if alone else {"CPU": 1, **profile.resources}
    able = cluster.groups_for(want, selector, alone=alone)
    # Ray gives nodes labels of its own, which the file cannot know.
    if not able and not any(key.startswith("ray.io/") for key in selector):
        offers = "; ".join(f"{name} offers {format_resources(each.ray_resources())}" for name, each in kind.items())
        asked = "a pod of its own" if alone else format_resources(want)
        where = f" with {', '.join(f'{key}={value}' for key, value in selector.items())}" if selector else ""
        missing = f"no group is {'isolated' if alone else 'shared'}"
        raise reader.error(place, f"no group{where} can give {asked}: {offers or missing}.")
    if selector and not cluster.since(1, 5):
        if able != list(kind):
            raise reader.error(place, "before KubeRay 1.5 the autoscaler sees no labels. Choose by a custom resource.")
        selector = {}
    return given | {"label_selector": selector}
