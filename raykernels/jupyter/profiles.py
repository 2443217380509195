"""A kernelspec manager that offers a Jupyter server's user the profiles that they may use, and no others."""

from __future__ import annotations

import asyncio
import concurrent.futures
import hashlib
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager

from ..client import loop
from ..client.discovery import clusters, relay
from ..errors import RayKernelsError
from ..net.tasks import limited
from ..wire.users import Kind, Offer
from . import kernelspec, options

ASK_EVERY = 10
ANSWER_WITHIN = 15
PLAIN = "ray"
"""The kernelspec of a cluster that has no profiles."""


class ProfileKernelSpecManager(KernelSpecManager):
    """Lists the server's own kernelspecs, and one for each of its user's profiles. The first of those is the default.

    An installed kernelspec takes the place of a profile's that has its name, and is hidden if it names a profile that
    the user may not use. The cluster is asked as the server starts, and after that in the background.
    """

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        self._folder = tempfile.TemporaryDirectory(prefix="raykernels-profiles-")
        self._ours = Path(self._folder.name, "share/jupyter/kernels")
        self.kernel_dirs = [*self.kernel_dirs, str(self._ours)]
        self._kinds: dict[str, Kind] | None = None
        """By the names of their kernelspecs. It is None until the cluster has answered."""
        self._chooses_default = not any(
            "default_kernel_name" in self.config.get(f"{kind}KernelManager", {})
            for kind in ("Multi", "AsyncMulti", "Mapping", "AsyncMapping")
        )
        self._asker = concurrent.futures.ThreadPoolExecutor(1, "raykernels-profiles")
        self._asked_at = time.monotonic()
        self._asking = self._asker.submit(self._ask)
        concurrent.futures.wait([self._asking], ANSWER_WITHIN)
        self._follow_cluster()

    def _ask(self) -> list[Kind] | None:
        try:
            return loop.run(limited(ANSWER_WITHIN, relay.call(clusters.find(), Offer())))
        except (RayKernelsError, asyncio.TimeoutError) as error:
            self.log.warning("raykernels could not list this user's profiles, and will try again: %s", error)
            return None

    def _follow_cluster(self) -> None:
        """Take in the cluster's last answer, and ask again if that is old."""
        if not self._asking.done():
            return
        if (answer := self._asking.result()) is not None:
            kinds = {_spec_name(kind.profile): kind for kind in answer}
            if list(kinds.items()) != list((self._kinds or {}).items()):
                self._install(kinds)
            self._kinds = kinds
        if time.monotonic() > self._asked_at + ASK_EVERY:
            self._asked_at = time.monotonic()
            self._asking = self._asker.submit(self._ask)

    def _install(self, kinds: dict[str, Kind]) -> None:
        """Write the kernelspecs. Those of profiles that have gone stay on the disk, for kernels that still run."""
        for name, kind in kinds.items():
            title = kind.description or kind.profile or "Python 3"
            spec = kernelspec.build(name, {"profile": kind.profile}, display_name=f"{title} (Ray)")
            spec["language"] = kernelspec.language_of(kind.kernel_name)
            spec["metadata"]["debugger"] = not kind.kernel_name
            kernelspec.write(self._ours / name, spec)
        if self._chooses_default and kinds:
            default = next(iter(kinds))
            if manager := getattr(self.parent, "kernel_manager", None):
                manager.default_kernel_name = default
            else:  # a server makes its kernel manager after this one
                self.config.MultiKernelManager.default_kernel_name = default

    def find_kernel_specs(self) -> dict[str, str]:
        self._follow_cluster()
        found = super().find_kernel_specs()
        return {name: folder for name, folder in found.items() if self._is_offered(name, Path(folder))}

    def _is_offered(self, name: str, folder: Path) -> bool:
        if self._kinds is None:
            return True
        if folder.parent == self._ours:
            return name in self._kinds
        try:
            argv = self.kernel_spec_class.from_resource_dir(str(folder)).argv
            values = options.parse_launch(argv) if "raykernels" in argv else {}
        except (RayKernelsError, OSError, ValueError):
            return True  # Jupyter says what is wrong with it
        allowed = {None, *(kind.profile for kind in self._kinds.values())}
        return bool(values.get("cluster")) or values.get("profile") in allowed


def _spec_name(profile: str | None) -> str:
    """Return the profile's name if Jupyter allows it for a kernelspec, and otherwise one that no other profile gets."""
    if profile is None or re.fullmatch(r"[a-z0-9][a-z0-9._-]*", profile):
        return profile or PLAIN
    plain = re.sub(r"[^a-z0-9]", "-", profile.lower()).strip("-")[:40] or "profile"
    return f"{plain}-{hashlib.sha256(profile.encode()).hexdigest()[:6]}"
