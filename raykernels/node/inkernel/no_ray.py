"""The hook that `ray.init()` calls first, in a sandbox that has no access to Ray."""

from __future__ import annotations

import os
from typing import NoReturn

from ...errors import AccessDenied

HOOK = f"{__name__}.hook"
_HOOK_OF_0_1 = "raykernels.node.sandbox.no_ray.hook"


def applies() -> bool:
    """Whether this process is in such a sandbox."""
    return os.environ.get("RAY_RUNTIME_ENV_HOOK") in (HOOK, _HOOK_OF_0_1)


def hook(runtime_env: object) -> NoReturn:
    raise AccessDenied(
        "ray.init() cannot join the cluster from a sandboxed kernel: Ray's token would let it into every other "
        "kernel. Use a profile with `ray = true`, which the cluster's operator can offer to a trusted team."
    )
