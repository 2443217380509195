"""The hook that `ray.init()` calls first, in a sandbox that has no access to Ray."""

from __future__ import annotations

import os
from typing import NoReturn

from ...errors import AccessDenied
from ..protocol import PRIVATE_RAY_HOOK

HOOK = f"{__name__}.hook"
_HOOK_OF_0_1 = "raykernels.node.sandbox.no_ray.hook"


def applies() -> bool:
    """Whether this process is in a sandbox that has no access to the cluster, though it may have a private Ray."""
    return os.environ.get("RAY_RUNTIME_ENV_HOOK") in (HOOK, _HOOK_OF_0_1, PRIVATE_RAY_HOOK)


def hook(runtime_env: object) -> NoReturn:
    raise AccessDenied(
        'This kernel\'s profile allows no Ray. Use one with `ray = "private"`, which gives a kernel a Ray of its own, '
        "or ask the cluster's operator. `ray = true` lets a trusted team join the whole cluster."
    )
