"""The service's settings: the TOML file that `raykernels up --config` reads."""

from __future__ import annotations

import contextlib
import copy
import ipaddress
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, inspect

from .errors import InvalidRequest
from .model import MAX_AMOUNT, Isolation, Request, check_name, parse_resources
from .units import exact_duration, exact_size, parse_duration, parse_size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Count = Annotated[int, Meta(ge=0)]
Mount = Annotated[str, Meta(pattern=r"^/[^:\x00]+(:r[ow])?$")]
"""A node's path, seen at the same place: `/data` or `/home/{namespace}:rw`."""
Network = Literal["outbound", "none"]
HOST_AND_PORT = r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):\d{1,5}"


class Seconds(float):
    """A duration, written as a number or as `15m`."""


class Bytes(int):
    """A size, written as a number or as `4Gi`."""


class Amounts(dict[str, float]):
    """Resources, written as in `start`."""


class Section(Struct, frozen=True, kw_only=True):
    """A table of the config. `parse` refuses unknown keys. Decoding ignores them, as a later release may send some."""


class Relay(Section, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """The port to listen on. By default it is 10070 if that is free, else any."""
    host: str | None = None
    """The interface to listen on. By default all of them, or loopback where Ray itself is on loopback."""
    advertise: str | None = None
    """The `host:port` that clients dial, if that is not the head's own address."""


class Pool(Section, frozen=True):
    spares: Annotated[int, Meta(ge=0, le=200)] = 2
    """How many spare actors and prewarmed kernels each warm node keeps."""
    burst: Annotated[int, Meta(ge=0, le=200)] = 32
    """The most that it keeps for a while after a burst of starts."""
    nodes: Count = 4
    """How many nodes are kept warm on a cluster that does not autoscale."""
    linger: Seconds = Seconds(600)
    """How long an environment that no kernel uses is kept ready."""


class Journal(Section, frozen=True):
    memory: Bytes = Bytes(16 * 2**20)
    disk: Bytes = Bytes(2**30)


class Hibernation(Section, frozen=True):
    max_size: Bytes = Bytes(MAX_AMOUNT)
    """The most that one kernel's variables may hold. By default only `checkpoints.quota` limits them."""
    max_files_size: Bytes = Bytes(2 * 2**30)
    """The most that the files which move with a kernel may hold."""
    keep: Seconds = Seconds(30 * 86400)
    force: bool = False
    """Hibernate idle kernels even if that loses variables."""


class Checkpoints(Section, frozen=True):
    enabled: bool = True
    """Whether a kernel checkpoints by itself, unless its request or its profile says otherwise."""
    store: str | None = None
    """A folder that every node has at this path, or `s3://BUCKET/PREFIX`. By default they go to `state_dir`."""
    quota: Bytes = Bytes(50 * 2**30)
    """How much each namespace may have in the store, and on each node."""
    keep: Annotated[int, Meta(ge=2, le=100)] = 5
    """How many automatic checkpoints a kernel keeps."""
    keep_dead: Seconds = Seconds(86400)
    """How long a kernel that has died keeps its checkpoints."""
    keep_named: Seconds = Seconds(30 * 86400)

    def __post_init__(self) -> None:
        if self.store is not None and not re.fullmatch(r"/[^\x00]*|s3://[\w.-]+(/\S*)?", self.store):
            raise ValueError(f"store must be a folder's absolute path or s3://BUCKET/PREFIX, not {self.store!r}")


class Kept(Section, frozen=True):
    keep: Seconds = Seconds(400 * 86400)
    """For how long the records are kept. Zero keeps them for ever."""


class Preemption(Section, frozen=True):
    enabled: bool = True
    default: Literal["never", "pause", "evict"] | None = None
    """The policy for jobs that do not set RAYKERNELS_PREEMPT. If unset, only plain CPU tasks may be paused."""
    max_pause: Seconds = Seconds(2)


class Sandbox(Section, frozen=True):
    method: Literal["auto", "bubblewrap", "landlock"] = "auto"
    network: Network = "outbound"
    block: tuple[str, ...] = ("169.254.0.0/16", "100.100.100.200/32", "168.63.129.16/32", "fd00:ec2::/64")
    """Networks that a sandbox cannot reach. By default, where clouds hand out the node's credentials."""
    mounts: tuple[Mount, ...] = ()
    memory: Bytes = Bytes(4 * 2**30)
    """The limit of a sandboxed kernel that asks for no memory."""
    processes: Annotated[int, Meta(ge=64)] = 1024
    """The most processes and threads that a sandbox may have."""
    scratch: Bytes = Bytes(20 * 2**30)
    ray_worker_idle: Seconds = Seconds(600)
    """How long a worker of a private Ray stays while it has no task, actor or object."""
    on_single_use_nodes: bool = True
    """Whether a kernel with `isolation="node"` gets a sandbox too. Without one it can read Ray's token."""

    def __post_init__(self) -> None:
        for network in self.block:
            ipaddress.ip_network(network)


class Quota(Section, frozen=True):
    kernels: Count | None = None
    resources: Amounts = msgspec.field(default_factory=Amounts)
    checkpoints: Bytes | None = None


class Profile(Section, frozen=True, omit_defaults=True):  # an actor of release 0.1 would refuse ray="private"
    description: str = ""
    resources: Amounts = msgspec.field(default_factory=Amounts)
    max: Amounts = msgspec.field(default_factory=Amounts)
    label_selector: dict[str, str] = {}
    runtime_env: dict[str, Any] = {}
    preload: tuple[str, ...] = ()
    isolation: Isolation | None = None
    kernel_name: str | None = None
    idle_timeout: Seconds | None = None
    mounts: tuple[Mount, ...] = ()
    network: Network | None = None
    packages: str | tuple[str, ...] = ()
    checkpoints: bool | None = None
    shared_actor: bool | None = None
    ray: bool | Literal["private"] = "private"
    """The Ray that a sandboxed kernel gets: one of its own, none, or with `true` control of the whole cluster."""
    ray_workers: Annotated[int, Meta(ge=0, le=1000)] = 0
    """How many kernels of this profile one private Ray may have as its workers."""

    def __post_init__(self) -> None:
        if self.ray_workers and (self.ray != "private" or self.isolation == "process" or self.kernel_name):
            raise ValueError('ray_workers needs a sandboxed Python kernel with ray = "private"')

    @property
    def holds_token(self) -> bool:
        return self.ray is True


class Users(Section, frozen=True):
    """The settings for users who have only a credential, and not Ray's token."""

    isolation: Isolation = "sandbox"
    profiles: tuple[str, ...] | None = None
    """The profiles open to every user, default first. If unset, all that no group lists and that isolate no less."""
    max_kernels: Count = 50
    """The most kernels in one namespace. Unlike a quota it counts hibernated ones, which take up the head's disk."""


class Group(Section, frozen=True):
    profiles: tuple[str, ...] = ()
    quota: Quota | None = None
    """The quota that each member gets."""


class Config(Section, frozen=True):
    version: Literal[1] = 1
    state_dir: str | None = None
    scratch_dir: str | None = None
    isolation: Isolation = "process"
    shared_actor: bool = False
    """Whether one actor supervises many kernels, of any namespace, unless a request or a profile says otherwise."""
    pass_env: tuple[str, ...] = ()
    """Patterns of the nodes' own variables that kernels get, beyond the built-in list."""
    park_after: Seconds = Seconds(60)
    park_gpus_after: Seconds = Seconds(1800)
    idle_timeout: Seconds = Seconds(7200)
    max_lifetime: Seconds | None = None
    stop_after: Seconds = Seconds(900)
    """An embedded cluster stops itself after this long with no kernels."""
    relay: Relay = Relay()
    pool: Pool = Pool()
    journal: Journal = Journal()
    hibernation: Hibernation = Hibernation()
    checkpoints: Checkpoints = Checkpoints()
    usage: Kept = Kept()
    audit: Kept = Kept()
    preemption: Preemption = Preemption()
    sandbox: Sandbox = Sandbox()
    quotas: dict[str, Quota] = {}
    """The quota of each namespace. `default` applies to those that are not named."""
    profiles: dict[str, Profile] = {}
    users: Users = Users()
    groups: dict[str, Group] = {}

    def quota(self, request: Request) -> Quota:
        """Return the namespace's own quota, else that of the user's first group that has one, else the default."""
        joined = request.grant.groups if request.grant else ()
        of_groups = (group.quota for name, group in self.groups.items() if name in joined and group.quota)
        return self.quotas.get(request.namespace) or next(of_groups, None) or self.quotas.get("default") or Quota()


def decode_value(kind: type, value: object) -> object:
    """Decode a Seconds, Bytes or Amounts value. This is msgspec's `dec_hook`."""
    if kind is Seconds:
        return Seconds(parse_duration(value, "the value"))
    if kind is Bytes:
        return Bytes(min(parse_size(value, "the value"), MAX_AMOUNT))
    if kind is Amounts:
        return Amounts(parse_resources(value))
    raise NotImplementedError(kind)


def encode_value(value: object) -> object:
    plain: Any
    for plain in (float, int, dict):
        if isinstance(value, plain):
            return plain(value)
    raise NotImplementedError(type(value))


def as_written(config: Config) -> dict[str, Any]:
    """Return the config as a file would hold it: `parse` gives the same config back."""

    def write(value: object) -> object:
        if isinstance(value, Amounts):
            return {name: exact_size(n) if name == "memory" else n if n % 1 else int(n) for name, n in value.items()}
        if isinstance(value, Seconds | Bytes):
            return exact_duration(value) if isinstance(value, Seconds) else exact_size(value)
        if isinstance(value, Struct | dict):
            table = value if isinstance(value, dict) else msgspec.structs.asdict(value)
            return {key: write(item) for key, item in table.items() if item is not None}
        return list(map(write, value)) if isinstance(value, tuple | list) else value

    return write(config)  # type: ignore[return-value]


def parse(data: dict[str, Any], source: str = "The config") -> Config:
    data = _unquote_ray(data)
    _check_words(data, inspect.type_info(Config), source, "")
    # msgspec's paths leave out the keys of maps, so those are checked one by one first.
    for section, kind in (("quotas", Quota), ("profiles", Profile), ("groups", Group)):
        if isinstance(entries := data.get(section), dict):
            for name, entry in entries.items():
                if kind is not Group:  # those names are JupyterHub's
                    check_name(name, f"{source}: in [{section}], the name")
                _convert(entry, kind, source, f"{section}.{name}")
    config: Config = _convert(data, Config, source, "")
    for name, profile in config.profiles.items():
        for resource, most in profile.max.items():
            if profile.resources.get(resource, 0) > most:
                raise _mistake(source, f"profiles.{name}", f"its {resource} is above its own max. Raise max")
    lists = {"users": config.users.profiles or (), **{f"groups.{n}": g.profiles for n, g in config.groups.items()}}
    for place, names in lists.items():
        if unknown := [name for name in names if name not in config.profiles]:
            raise _mistake(source, f"{place}.profiles", f"there is no profile {unknown[0]!r}. Define it")
    if not 0 < config.preemption.max_pause <= 30:
        raise _mistake(source, "preemption.max_pause", "it must be above 0 and at most 30s")
    if (address := config.relay.advertise) and not re.fullmatch(HOST_AND_PORT, address, re.A):
        raise _mistake(source, "relay.advertise", f"write it as host:port, not {address!r}")
    return config


def _unquote_ray(data: dict[str, Any]) -> dict[str, Any]:
    """Read `ray = "true"` as any other quoted boolean is read. msgspec would look for it among the key's words."""
    data = copy.deepcopy(data)
    for profile in data["profiles"].values() if isinstance(data.get("profiles"), dict) else ():
        with contextlib.suppress(msgspec.ValidationError, KeyError, TypeError):
            profile["ray"] = msgspec.convert(profile["ray"], bool, strict=False)
    return data


def load(path: Path) -> Config:
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{path} is not valid TOML: {error}.") from None
    return parse(data, str(path))


def _check_words(data: object, kind: inspect.Type, source: str, place: str) -> None:
    """Refuse unknown keys and unknown choices. A value of the wrong type is left to `_convert`."""
    if isinstance(kind, inspect.UnionType):
        for option in kind.types:
            _check_words(data, option, source, place)
    elif isinstance(kind, inspect.LiteralType):
        if isinstance(data, str) and data not in map(str, kind.values):
            raise _mistake(source, place, f"this must be {' or '.join(map(repr, kind.values))}, not {data!r}")
    elif isinstance(kind, inspect.DictType) and isinstance(data, dict):
        for key, value in data.items():
            _check_words(value, kind.value_type, source, f"{place}.{key}")
    elif isinstance(kind, inspect.StructType) and isinstance(data, dict):
        known = {field.name: field.type for field in kind.fields}
        for key, value in data.items():
            if key not in known:
                raise _mistake(source, place, f"unknown key `{key}`. Known here: {', '.join(known)}")
            _check_words(value, known[key], source, f"{place}.{key}")


def _convert(data: object, kind: type[Struct], source: str, place: str) -> Any:
    try:
        # Not strict: sizes and durations are quoted, so people and templates quote other numbers too.
        return msgspec.convert(data, kind, strict=False, dec_hook=decode_value)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        raise _mistake(source, place + path.rstrip("`"), problem.rstrip(".")) from None


def _mistake(source: str, place: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"{source}, at {place.strip('.') or 'the top level'}: {problem}.")
