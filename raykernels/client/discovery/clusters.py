"""Finding the cluster, and putting the service on it or taking it off."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...cluster.bootstrap.orders import Order, Outcome
from ...config import Config
from ...errors import AccessDenied, ClusterUnreachable, InvalidRequest
from ...net.connection import whoami
from ...policy.versions import check_ray
from ..terminal import say
from . import access, booting
from .access import Access
from .booting import Embedded

_of_this_process: dict[object, Endpoint] = {}


@dataclass
class Endpoint:
    """A cluster, as far as we know it. What we know may be stale: `fetch` asks again, and starts what is missing."""

    title: str
    access: Access | None = None
    fetch: Callable[[], Access] | None = None
    ray: str | None = None
    file: Path | None = None
    embedded: bool = False
    in_process: bool = False
    by_actor_calls: bool = False

    def refresh(self) -> None:
        assert self.fetch
        self.access = self.fetch()
        if self.file:
            access.save(self.file, self.access)

    def look_again(self) -> None:
        """Ask Ray where the relay is now, without putting the service up. This blocks."""
        if self.ray and self.access and not self.embedded:
            outcome = booting.boot(Order(self.ray, only_find=True))
            if outcome.relay_endpoint:
                self.access = replace(_access(outcome, self.ray), state_dir=self.access.state_dir)

    @property
    def empty(self) -> bool:
        """Whether the cluster is known to have no kernels. Nothing is started to find out."""
        return self.embedded and self.access is None and not Embedded().has_hibernated_kernels()


def ray_is_initialised() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and hasattr(ray, "is_initialized") and ray.is_initialized())


def find(cluster: str | None = None) -> Endpoint:
    if cluster is not None:
        return _named(cluster)
    if ray_is_initialised():
        _refuse_a_sandbox()
        return _in_process()
    if cluster := os.environ.get("RAYKERNELS_CLUSTER") or os.environ.get("RAY_ADDRESS"):
        return _named(cluster)
    if gateway := os.environ.get("RAYKERNELS_GATEWAY"):
        return _of_hub(gateway)
    if access.named(access.DEFAULT).exists():
        return _named(access.DEFAULT)
    _refuse_a_sandbox()
    return _local() or _embedded()


def _refuse_a_sandbox() -> None:
    """Raise in a sandboxed kernel, where a private or embedded Ray would be mistaken for the kernel's own cluster."""
    if "RAY_RUNTIME_ENV_HOOK" not in os.environ:
        return
    from ...node.inkernel import no_ray

    if no_ray.applies():
        raise AccessDenied(
            "A sandboxed kernel cannot see or start other kernels. Do that from a terminal or a local kernel of your "
            "Jupyter server. `%raykernel status` describes this one."
        )


def _of_hub(gateway: str) -> Endpoint:
    from .hub import exchange

    key = (gateway, os.environ.get("JUPYTERHUB_API_TOKEN"))
    if key not in _of_this_process:
        _of_this_process[key] = Endpoint("the Hub's cluster", exchange(gateway), lambda: exchange(gateway))
    return _of_this_process[key]


def _local() -> Endpoint | None:
    if address := booting.local_ray(scan=False):
        return _at(address)
    if (embedded := _embedded()).access:
        return embedded
    return _at(address) if (address := booting.local_ray(scan=True)) else None


def _named(cluster: object) -> Endpoint:
    if not isinstance(cluster, str):
        raise InvalidRequest(f"cluster must be a saved cluster's name or a Ray address, not {cluster!r}.")
    if cluster in ("embedded", "local"):
        return _embedded()
    if cluster == "auto":
        if (endpoint := _local()) is None:
            raise ClusterUnreachable("No Ray is running on this machine. Start one with `ray start --head`.")
        return endpoint
    if cluster.lower().startswith(booting.URL) or re.fullmatch(r"[^/\s]+:8265(/.*)?", cluster):
        return _at(_dashboard_url(cluster))
    if re.fullmatch(r"ray://[^:/\s]+", cluster):
        cluster += ":10001"
    if re.fullmatch(r"(ray://)?(\[[0-9a-fA-F:]+\]|[^:/\s]+):\d+", cluster):
        return _at(cluster)
    if cluster in access.saved_names() and (saved := access.load(file := access.named(cluster))):
        fetch = _fetcher(saved.ray, saved) if saved.ray else None
        return Endpoint(f"the saved cluster {cluster!r}", saved, fetch, saved.ray, file)
    known = f"Saved: {', '.join(names)}." if (names := access.saved_names()) else "None is saved."
    raise ClusterUnreachable(
        f"{cluster!r} is neither a saved cluster nor a Ray address (http://HEAD:8265 or HEAD:6379). {known}"
    )


def _dashboard_url(text: str) -> str:
    """Return the URL of a dashboard's root. The one in a browser's address bar has a page's name after it."""
    root = r"(?:\[[0-9a-f:]+\]|[\w.-]+)(?::\d{1,5})?(?:/[!-~]*?)?"
    found = re.fullmatch(rf"(?:(https?)://)?({root})(?:[?#].*)?", text.strip(), re.A | re.I)
    if found is None:  # It is not quoted, since it may hold a password.
        raise InvalidRequest(
            "Write the dashboard's address as http://HEAD:8265 or https://HOST/PATH. A login goes in RAY_JOB_HEADERS."
        )
    return f"{(found[1] or 'http').lower()}://{found[2].rstrip('/')}"


def _access(outcome: Outcome, address: str | None = None) -> Access:
    assert outcome.relay_endpoint
    state_dir = outcome.config.state_dir if outcome.config and address else None
    return Access.of(outcome.relay_endpoint, address or outcome.relay_endpoint.cluster, state_dir)


def _order(address: str, known: Access | None = None, **fields: Any) -> Order:
    return Order(address, last_state_dir=known.state_dir if known else None, by=whoami(), **fields)


def _fetcher(address: str, known: Access | None = None) -> Callable[[], Access]:
    return lambda: _access(booting.boot(_order(address, known)), address)


def _at(address: str) -> Endpoint:
    file = access.remembered(address)
    known = access.load(file)
    return Endpoint(address, known, _fetcher(address, known), address, file)


def _embedded() -> Endpoint:
    def fetch() -> Access:
        if not Embedded().running():
            booting.check_embedded()
            say("Starting an embedded Ray on this machine. It stops when unused, or with `raykernels down`.")
        return _access(Embedded().start())

    known = _access(outcome) if (outcome := Embedded().running()) else None
    return Endpoint("the embedded cluster", known, fetch, known.ray if known else None, embedded=True)


def _in_process() -> Endpoint:
    check_ray(sys.modules["ray"].__version__, "This process")
    from ...cluster.bootstrap import driver

    address = driver.address()
    session = driver.session()

    def fetch() -> Access:
        relay_endpoint = driver.relay_endpoint() if ray_is_initialised() and driver.session() == session else None
        return Access.of(relay_endpoint, address) if relay_endpoint else _fetcher(address)()

    return _of_this_process.setdefault(session, Endpoint(address, None, fetch, address, in_process=True))


def up(endpoint: Endpoint, config: Config | None, *, save_as: str | None = None) -> Outcome:
    """Put the service up, or bring it in line with this release and `config`."""
    file = access.named(save_as) if save_as else endpoint.file
    if endpoint.embedded and endpoint.ray is None:
        outcome = Embedded().start(config, warm=True)
    else:
        saved = access.load(file) if file and save_as else None
        known = saved if saved and saved.ray == endpoint.ray else endpoint.access
        order = _order(_ray_of(endpoint), None if endpoint.embedded else known, config=config, upgrade=True, warm=True)
        outcome = booting.boot(order, embedded=endpoint.embedded)
    if endpoint.embedded:
        Embedded().remember(outcome, config)
    elif file:
        access.save(file, _access(outcome, endpoint.ray))
    return outcome


def rehearse(endpoint: Endpoint, config: Config | None) -> Outcome:
    """Say what `up` would change, and change nothing."""
    if endpoint.embedded and endpoint.ray is None:
        return Outcome(notes=["The embedded cluster is not running, and would start."])
    return booting.boot(Order(_ray_of(endpoint), config, dry_run=True), embedded=endpoint.embedded)


def down(endpoint: Endpoint, *, force: bool = False, hibernate: bool = False) -> Outcome:
    """Take the service down. With `hibernate` and no `force`, it stays up if a kernel has failed to be saved."""
    if endpoint.embedded and endpoint.ray is None:
        return Outcome(notes=["Nothing was running."])
    order = _order(_ray_of(endpoint), down=True, force=force, hibernate=hibernate)
    outcome = booting.boot(order, embedded=endpoint.embedded)
    if not force and any(kernel.outcome == "failed" for kernel in outcome.kernels):
        return outcome
    if endpoint.embedded:
        Embedded().wait_until_stopped()
    elif (default := access.load(file := access.named(access.DEFAULT))) and default.ray == endpoint.ray:
        file.unlink()  # `up` made it the default, and the next command should not put the service back
    return outcome


def _ray_of(endpoint: Endpoint) -> str:
    if endpoint.ray is None:
        raise InvalidRequest(f"No Ray address is known for {endpoint.title}. Its operator can do this, with --address.")
    return endpoint.ray
