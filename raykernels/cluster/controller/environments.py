"""Which template a request needs."""

from __future__ import annotations

import glob
import hashlib
from typing import Any, NamedTuple

import msgspec

from ...config import Config
from ...model import Request
from ...node.environment import thread_variables
from ...policy.admission import variables_at_launch


class Environment(NamedTuple):
    runtime_env: dict[str, Any] = {}
    preload: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    """Variables that preloaded modules read as they are imported."""

    def key(self, build: str, config: Config) -> str:
        return hashlib.sha256(msgspec.json.encode([self, build, config.pass_env], order="sorted")).hexdigest()[:12]

    def arguments(self, config: Config) -> tuple[object, ...]:
        """The arguments of the template actor for this environment."""
        inherited = [*config.pass_env, *map(glob.escape, self.runtime_env.get("env_vars", {}))]
        return list(self.preload), inherited, self.variables, "working_dir" in self.runtime_env


def environment_of(request: Request) -> Environment:
    if request.preload and not request.has_packages:  # else its modules may be in packages that no template has
        return Environment(request.runtime_env, request.preload, thread_variables(request.resources.get("CPU", 0)))
    return Environment() if variables_at_launch(request) else Environment(request.runtime_env)
