"""The gateway's options, and the combinations in which it refuses to start."""

from __future__ import annotations

import ipaddress
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import InvalidRequest
from ..units import format_size
from ..wire.codec import MAX_MESSAGE


@dataclass(frozen=True)
class HubSettings:
    api: str
    service: str
    poll: float
    token: str = field(repr=False)


@dataclass(frozen=True)
class Settings:
    ip: str
    port: int
    base_url: str
    tls: ssl.SSLContext | None
    tokens: bool
    """Whether raykernels' own tokens are accepted."""
    hub: HubSettings | None
    relays: tuple[str, ...]
    rate: float
    max_message: int

    @property
    def url(self) -> str:
        host = f"[{self.ip}]" if ":" in self.ip else self.ip
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}{self.base_url}"


def choose(
    environ: Mapping[str, str],
    *,
    auth: tuple[str, ...],
    ip: str | None,
    port: int | None,
    base_url: str | None,
    certfile: Path | None,
    keyfile: Path | None,
    client_ca: Path | None,
    plain_http: bool,
    relays: tuple[str, ...],
    rate: float,
    max_message: int,
    poll: float,
) -> Settings:
    """Check the options and return the settings. Defaults come from the variables that JupyterHub gives a service."""
    auth = auth or (("hub",) if "JUPYTERHUB_SERVICE_NAME" in environ else ())
    if not auth:
        raise InvalidRequest(
            "The gateway does not start without authentication. Give --auth token, for tokens from "
            "`raykernels token create`, or run it as a JupyterHub service."
        )
    hub = _hub(environ, poll) if "hub" in auth else None
    service = urlsplit(environ.get("JUPYTERHUB_SERVICE_URL", "") if hub else "")
    ip = ip or service.hostname or "127.0.0.1"
    tls = _tls(certfile, keyfile, client_ca)
    if not (tls or plain_http or _is_loopback(ip)):
        raise InvalidRequest(
            f"On {ip} without TLS, tokens would cross the network in the clear. Give --certfile and --keyfile, or "
            "--plain-http if a proxy adds TLS or the network is closed."
        )
    if not 2**16 <= max_message <= MAX_MESSAGE:
        raise InvalidRequest(f"--max-message must be from {format_size(2**16)} to {format_size(MAX_MESSAGE)}.")
    path = (base_url or (environ.get("JUPYTERHUB_SERVICE_PREFIX", "") if hub else "")).strip("/")
    base_url = f"/{path}/" if path else "/"
    return Settings(ip, port or service.port or 8888, base_url, tls, "token" in auth, hub, relays, rate, max_message)


def _hub(environ: Mapping[str, str], poll: float) -> HubSettings:
    if missing := [name for name in ("JUPYTERHUB_API_URL", "JUPYTERHUB_API_TOKEN") if not environ.get(name)]:
        raise InvalidRequest(
            f"--auth hub needs {' and '.join(missing)}. Set that, or let JupyterHub start the gateway."
        )
    if poll < 0.1:
        raise InvalidRequest("--hub-poll must be 0.1s or more.")
    service = environ.get("JUPYTERHUB_SERVICE_NAME", "raykernels")
    return HubSettings(
        environ["JUPYTERHUB_API_URL"].rstrip("/"), service, poll, environ["JUPYTERHUB_API_TOKEN"].strip()
    )


def _is_loopback(ip: str) -> bool:
    try:
        return ipaddress.ip_address(ip).is_loopback
    except ValueError:
        return ip == "localhost"


def _tls(certfile: Path | None, keyfile: Path | None, client_ca: Path | None) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile or client_ca:
            raise InvalidRequest("--keyfile and --client-ca need --certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, keyfile, password="")  # never wait for someone to type one
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = ", ".join(str(file) for file in (certfile, keyfile, client_ca) if file)
        raise InvalidRequest(
            f"Cannot use {files} for TLS: {error.strerror}. Give PEM files, with no password."
        ) from None
    return context
