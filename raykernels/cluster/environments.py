"""Which template a request needs, and the runtime_env that Ray is given for it."""

from __future__ import annotations

import glob
import hashlib
from typing import Any, NamedTuple

import msgspec
import ray

from ..config import Config
from ..errors import InvalidRequest
from ..model import Request
from ..node.environment import thread_variables
from ..policy.admission import merge_runtime_envs
from .private import core
from .store import Store


class Environment(NamedTuple):
    runtime_env: dict[str, Any] = {}
    preload: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    """Read by preloaded modules as they are imported."""

    def key(self, build: str, config: Config) -> str:
        return hashlib.sha256(msgspec.json.encode([self, build, config.pass_env], order="sorted")).hexdigest()[:12]

    def arguments(self, config: Config) -> tuple[object, ...]:
        """Of its TemplateActor."""
        inherited = [*config.pass_env, *map(glob.escape, self.runtime_env.get("env_vars", {}))]
        return list(self.preload), inherited, self.variables, "working_dir" in self.runtime_env


def environment_of(request: Request) -> Environment:
    if request.preload:
        return Environment(request.runtime_env, request.preload, thread_variables(request.resources.get("CPU", 0)))
    return Environment() if variables_at_launch(request) else Environment(request.runtime_env)


def variables_at_launch(request: Request) -> dict[str, str]:
    """A runtime_env that holds only variables needs no template of its own, which would take seconds to start."""
    plain = request.runtime_env.keys() == {"env_vars"} and not request.preload
    return dict(request.runtime_env["env_vars"]) if plain else {}


def compose(wanted: dict[str, Any]) -> dict[str, Any]:
    """`wanted` over the service's own environment, which may be what brings raykernels to the nodes."""
    ours = dict(ray.get_runtime_context().runtime_env)
    composed = merge_runtime_envs(ours, wanted)
    if "pip" in ours and "conda" in wanted:
        raise InvalidRequest("conda needs raykernels installed on the nodes, and here pip brings it. Use pip instead.")
    if "pip" in ours and (theirs := wanted.get("pip") or wanted.get("uv")):
        # Ray would pass our pip on to the actor in any case, and it refuses pip together with uv.
        composed.pop("uv", None)
        options = theirs if isinstance(theirs, dict) and "pip" in wanted else {}
        packages = theirs["packages"] if isinstance(theirs, dict) else theirs
        composed["pip"] = {**ours["pip"], **options, "packages": [*ours["pip"]["packages"], *packages]}
    try:
        ray.runtime_env.RuntimeEnv(**composed)
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        raise InvalidRequest(f"The runtime_env is not valid: {error}") from None
    return composed


def offer_packages(runtime_env: dict[str, Any], store: Store) -> None:
    """Give Ray the folders that a client has uploaded over the link."""
    for uri in [runtime_env.get("working_dir", ""), *runtime_env.get("py_modules", [])]:
        if uri.startswith("gcs://") and (file := store.blob(f"packages/{uri.removeprefix('gcs://')}")).exists():
            file.touch()
            core.offer_package(uri, file.read_bytes())
