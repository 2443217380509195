"""The kernel's own packages: made ready at its claim, described to its supervisor, and given to its Ray tasks."""

from __future__ import annotations

import atexit
import functools
import json
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ...errors import InvalidRequest
from ...packages import installed, layers
from ...packages.overlay import LINK_TO_BASE, Overlay
from ...packages.runtime_envs import over_service_env
from ...units import format_names
from ...wire.packages import Installed
from .. import protocol
from ..environment import BUILT, source_folders
from ..protocol import Claim, Failed, Progress
from .notices import warn

FAILURES = (OSError, InvalidRequest, layers.WheelsNeeded)


_given_to_tasks: dict[str, str] | None = None
"""What `%pip` had installed when the tasks last got it, or the user was last told that they would not."""


def prepare(claim: Claim, pipe: socket.socket, home: Path) -> Overlay:
    """Build what the claim needs, and report progress on `pipe`. This runs in the kernel's sandbox, if it has one.

    A build may be killed while its files hold credentials. So they go in the kernel's `home`, which the nanny removes.
    """
    if "TMPDIR" not in claim.ours:  # a sandbox has its own already
        tempfile.tempdir = str(home / "tmp")
    for folder in source_folders(claim):  # Python would remember that it is missing, though the mirror soon brings it
        os.makedirs(folder, exist_ok=True)
    builder = layers.Builder(
        Path(claim.scratch),
        claim.packages,
        {**os.environ, **claim.theirs} if claim.packages or claim.arriving else {},
        lambda text, warning=False: protocol.send(pipe, Progress(text, warning)),
        Path(claim.wheels) if claim.wheels else None,
    )
    before = builder.installed_by_pip(claim.replaced) if claim.replaced else {}
    overlay = builder.overlay(claim.kernel_id, claim.frozen, arriving=claim.arriving)
    now = installed.versions([*overlay.sites, *installed.node_sites()]) if before else {}
    if lost := sorted(f"{name} {version}" for name, version in before.items() - now.items()):
        text = (
            f"The kernel has other packages now, and so lacks what %pip had installed: {format_names(lost, 10)}. "
            "Add what you need to packages, or install it again."
        )
        protocol.send(pipe, Progress(text, warning=True))
    return overlay


def failure(error: Exception, claim: Claim) -> Failed:
    """Return the answer to a claim for which one of FAILURES was raised."""
    if isinstance(error, OSError):
        return Failed(f"The kernel cannot use {error.filename or claim.scratch}: {error.strerror or error}.")
    return Failed(str(error), needs_wheels=isinstance(error, layers.WheelsNeeded))


def current() -> Overlay:
    """Return the overlay that this interpreter runs in."""
    return Overlay(Path(sys.prefix), Path(os.environ[BUILT]) if os.environ.get(BUILT) else None)


def missing(claim: Claim, overlay: Overlay) -> dict[str, str]:
    """Return the versions that `%pip` had installed before the kernel moved, and that it now lacks."""
    if not (claim.frozen and claim.frozen.added):
        return {}
    found = installed.versions([overlay.site])
    return {name: added.version for name, added in claim.frozen.added.items() if found.get(name) != added.version}


def install(kernel: Any, overlay: Overlay) -> None:
    """Have the kernel answer its supervisor's requests about packages."""

    def answer(stream: Any, ident: Any, request: dict[str, Any], work: Callable[..., object]) -> None:
        try:
            reply = {"status": "ok", "result": msgspec.to_builtins(work(overlay, **request["content"]))}
        except BaseException as error:  # The supervisor is waiting, also after an interrupt.
            reply = {"status": "error", "evalue": f"{type(error).__name__}: {error}"}
        kernel.session.send(stream, "raykernels_packages_reply", reply, request, ident)

    kernel.shell_handlers[protocol.LIST_PACKAGES] = functools.partial(answer, work=_list)
    kernel.shell_handlers[protocol.FREEZE_PACKAGES] = functools.partial(answer, work=_freeze)


def _list(overlay: Overlay) -> Installed:
    system = os.uname()
    markers = {
        "sys_platform": sys.platform,
        "os_name": os.name,
        "platform_system": system.sysname,
        "platform_machine": system.machine,
        "python_version": ".".join(map(str, sys.version_info[:2])),
        "python_full_version": ".".join(map(str, sys.version_info[:3])),
    }
    return Installed(installed.versions([*overlay.sites, *installed.node_sites()]), markers)


def _freeze(overlay: Overlay, path: str) -> object:
    """Describe the kernel's packages. If `%pip` installed any, write their wheels to `path`."""
    frozen = layers.freeze(overlay)
    if frozen.added:
        with open(path, "wb") as file:
            layers.write_wheels(overlay, file)
    return frozen


def for_ray_tasks(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """Return the runtime_env of `ray.init()`, with what gives its workers the packages of this interpreter."""
    overlay, modules = current(), runtime_env.get("py_modules", [])
    if not (overlay.site / LINK_TO_BASE).exists():  # the kernel has started a Python of another environment
        return runtime_env
    now = installed.versions([overlay.site])
    _watch_for_installs(now)
    if not (now or overlay.built or "conda" in runtime_env) or not isinstance(modules, list):
        return runtime_env
    from ...packages import workers

    folder = Path(tempfile.mkdtemp(prefix="raykernels-packages-"), "sitecustomize")
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    if left_out := workers.stage(folder, Path(os.environ["RAYKERNELS_SCRATCH"]), overlay):
        warn(
            f"Other nodes will fetch {format_names(left_out, 10)} without your credentials, since Ray would store "
            "them. If the index needs them, put them in the nodes' own pip or uv settings."
        )
    # The workers need raykernels to build the layers, and the service's environment may be what brings it.
    service = json.loads(os.environ.get("RAYKERNELS_SERVICE_ENV") or "{}")
    return over_service_env(service, {**runtime_env, "py_modules": [str(folder), *modules]})


def _watch_for_installs(now: dict[str, str]) -> None:
    global _given_to_tasks
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and _given_to_tasks is None:
        shell.events.register("post_run_cell", _warn_of_later_installs)
    _given_to_tasks = now


def _warn_of_later_installs(result: object) -> None:
    global _given_to_tasks
    assert _given_to_tasks is not None
    now = installed.versions([current().site])
    changed = sorted({name for name, _ in now.items() ^ _given_to_tasks.items()})
    if changed and sys.modules["ray"].is_initialized():
        _given_to_tasks = now
        warn(
            f"Ray tasks have the packages of the time of ray.init(), and {format_names(changed, 10)} changed since. "
            "Run ray.shutdown() and ray.init() to give them the new ones."
        )
