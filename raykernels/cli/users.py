"""The commands `token`, `login` and `gateway`."""

from __future__ import annotations

import datetime
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import msgspec
import zmq
from msgspec.structs import replace

from .. import tables
from ..client.discovery import access, clusters, relay
from ..client.discovery.clusters import Endpoint
from ..errors import InvalidRequest, RayKernelsError
from ..model import KernelInfo, check_name
from ..net.connection import Keys
from ..units import format_resources, parse_duration, parse_size
from ..wire.operating import DeleteNamespace, StartedWith
from ..wire.ops import ListKernels, ListProfiles, StopKernel
from ..wire.users import Credential, Issue, ListCredentials, Revoke, WhoAmI
from .common import cluster_option, json_option, print_json

relay_option = click.option(
    "--relay",
    "relays",
    multiple=True,
    metavar="HOST:PORT",
    callback=lambda context, option, given: tuple(map(access.check_relay, given)),
    help="The relay's address as users reach it.  [default: as it is reached from here]",
)


def _shown(credential: Credential) -> dict[str, Any]:
    return {name: value for name, value in msgspec.to_builtins(credential).items() if name not in ("version", "key")}


def _whose(credential: Credential) -> str:
    return f"the namespace {credential.namespace!r}" if credential.namespace else "a gateway"


def _date(moment: float | None) -> str:
    return f"{datetime.datetime.fromtimestamp(moment):%Y-%m-%d %H:%M}" if moment else "never"


@click.group()
def token() -> None:
    """Issue, list and revoke credentials, for people who are not to hold Ray's token."""


@token.command()
@click.argument("called", metavar="[NAMESPACE]", required=False)
@click.option("--namespace", help="The same as NAMESPACE.")
@click.option("--profile", "profiles", multiple=True, help="Allow only this profile. May be repeated.")
@click.option("--group", "groups", multiple=True, help="Give it the profiles and quota of this group in the config.")
@click.option("--expires", metavar="DURATION", help="How long it lasts.  [default: until it is revoked]")
@click.option("--label", default="", help="A note for `token ls`.")
@click.option("--gateway", "for_gateway", is_flag=True, help="For `raykernels gateway`, in place of a namespace.")
@relay_option
@cluster_option
@json_option
def create(
    called: str | None,
    namespace: str | None,
    profiles: tuple[str, ...],
    groups: tuple[str, ...],
    expires: str | None,
    label: str,
    for_gateway: bool,
    relays: tuple[str, ...],
    cluster: str | None,
    as_json: bool,
) -> None:
    """Print a new token, bound to NAMESPACE. It cannot be shown again."""
    if [called is not None, namespace is not None, for_gateway].count(True) != 1:
        raise InvalidRequest("Name one namespace, as in `raykernels token create alice`, or give --gateway.")
    if for_gateway and (profiles or groups):
        raise InvalidRequest("A gateway's token has no profiles or groups: the config gives those to its users.")
    namespace = None if for_gateway else check_name(namespace or called, "The namespace")
    lifetime = None if expires is None else parse_duration(expires, "--expires")
    endpoint = clusters.find(cluster)
    known = relay.ask(endpoint, ListProfiles()) if profiles else {}
    if unknown := [name for name in profiles if name not in known]:
        raise InvalidRequest(f"The cluster has no profile {unknown[0]!r}. It has: {', '.join(known) or 'none'}.")
    public, secret = (key.decode() for key in zmq.curve_keypair())  # the secret half never reaches the cluster
    wanted = Credential(key=public, namespace=namespace, profiles=profiles or None, groups=groups, label=label)
    issued = relay.ask(endpoint, Issue(wanted, lifetime))
    assert endpoint.access
    text = access.to_token(relays or endpoint.access.relays, Keys(endpoint.access.keys.relay, secret), namespace)
    if as_json:
        return print_json({**_shown(issued), "token": text})
    use = "Keep it in a file for `raykernels gateway --token-file`" if for_gateway else "Give it to `raykernels login`"
    click.echo(f"Issued {issued.id}, for {_whose(issued)}. {use}:", err=True)
    click.echo(text)


@token.command()
@click.option("--namespace", help="Only those of this namespace.")
@cluster_option
@json_option
def ls(namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """List credentials."""
    everyone = relay.ask(clusters.find(cluster), ListCredentials())
    chosen = [each for each in everyone if namespace in (None, each.namespace)]
    if as_json:
        return print_json(list(map(_shown, chosen)))
    rows = [
        (
            each.id,
            each.namespace or "(a gateway)",
            ", ".join(each.profiles or ["(the config's)"]),
            ", ".join(each.groups),
            _date(each.created),
            "revoked" if each.revoked else _date(each.expires),
            each.label,
        )
        for each in chosen
    ]
    headers = ["id", "namespace", "profiles", "groups", "created", "expires", "label"]
    click.echo(tables.table_text("", headers, rows) if rows else "No credentials. `token create` issues one.")


def _kernels_of(endpoint: Endpoint, revoked: list[Credential], namespace: str | None) -> list[KernelInfo]:
    """Return all kernels of a user who has no credential left, and of another just those that these ones started."""
    still_in = {each.namespace for each in relay.ask(endpoint, ListCredentials()) if not each.revoked}
    users = {namespace, *(each.namespace for each in revoked)}
    started = relay.ask(endpoint, StartedWith([each.id for each in revoked])) if users & still_in - {None} else []
    ids = {info.id for info in started}
    return [info for info in relay.ask(endpoint, ListKernels()) if info.namespace in users - still_in or info.id in ids]


@token.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--namespace", help="Revoke every credential of this namespace.")
@click.option("--stop-kernels", is_flag=True, help="End their kernels too, hibernated ones included.")
@click.option(
    "--delete-data",
    is_flag=True,
    help="With --namespace: also end its kernels, and delete their outputs, its checkpoints and its scratch for good.",
)
@cluster_option
@json_option
def revoke(
    ids: tuple[str, ...],
    namespace: str | None,
    stop_kernels: bool,
    delete_data: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Revoke credentials, close their connections, and name the kernels that they leave behind."""
    if bool(ids) == bool(namespace):
        raise InvalidRequest("Give ids from `raykernels token ls`, or --namespace.")
    if delete_data and not namespace:
        raise InvalidRequest("Data belongs to a namespace and not to a credential, so --delete-data needs --namespace.")
    namespace = namespace and check_name(namespace, "The namespace")
    ends_kernels = stop_kernels or delete_data
    endpoint = clusters.find(cluster)
    known = {each.id: each for each in relay.ask(endpoint, ListCredentials())}
    chosen = ids or [each.id for each in known.values() if each.namespace == namespace]
    if missing := [name for name in ids if name not in known] or (
        [] if chosen or ends_kernels else [f"of {namespace}"]
    ):
        named = "that is a token, not its id" if access.is_token(missing[0]) else missing[0][:80]
        raise InvalidRequest(f"There is no such credential ({named}), so none was revoked. See `raykernels token ls`.")
    revoked: dict[str, Credential] = {}
    for name in chosen:
        if name not in revoked:
            revoked.update((each.id, each) for each in relay.ask(endpoint, Revoke(name)))

    def say(text: str) -> None:
        click.echo(text, err=as_json)

    if as_json:
        print_json(list(map(_shown, revoked.values())))
    else:
        lines = [f"Revoked {each.id}, for {_whose(each)}." for each in revoked.values()]
        say("\n".join(lines) or f"The namespace {namespace!r} has no credential.")
    kernels = _kernels_of(endpoint, list(revoked.values()), namespace)
    for info in kernels:
        name, size = f"{info.namespace}/{info.name}", format_resources(info.resources)
        if ends_kernels:
            relay.ask(endpoint, StopKernel(info.id, "its user's credential was revoked"))
            say(f"Stopped the kernel {name}, which had {size}.")
        else:
            until = "after its grace" if info.owner else "only when it is stopped"
            say(f"The kernel {name} is left: it is {info.state}, with {size}, and ends {until}.")
    if kernels and not ends_kernels:
        again = "`raykernels token revoke --namespace NAME --stop-kernels`"
        say(f"End one with `raykernels stop KERNEL --namespace NAME`, or all of a user's with {again}.")
    if delete_data and namespace:
        deleted = relay.ask(endpoint, DeleteNamespace(namespace))
        say(
            f"Deleted what {namespace!r} had stored. Kernels' records: {deleted.kernels}. Checkpoints: "
            f"{deleted.checkpoints}. Nodes cleared of its scratch: {deleted.nodes}."
        )
        if deleted.problems:
            raise RayKernelsError(f"{' '.join(deleted.problems)} Run this again, or delete that folder by hand.")


def _read_token(file: Path) -> access.Access:
    try:
        with file.open("rb") as stream:
            return access.from_token(stream.read(access.MAX_TOKEN + 1).decode("utf-8-sig", "replace"))
    except OSError as error:
        raise InvalidRequest(f"Cannot read {file}: {error.strerror}.") from None


@click.command()
@click.argument("text", metavar="[TOKEN]", required=False)
@click.option("--name", default=access.DEFAULT, show_default=True, help="Save the cluster under this name.")
@click.option("--relay", "address", metavar="HOST:PORT", help="The relay's address, if not the one in the token.")
@click.option("--force", is_flag=True, help="Replace an administrator's access that is saved under that name.")
@json_option
def login(text: str | None, name: str, address: str | None, force: bool, as_json: bool) -> None:
    """Check a token and save it.

    Without TOKEN it is asked for, or read from standard input, which keeps it out of the shell's history.
    """
    file = access.named(name)
    if not force and (old := access.load(file)) and old.ray:
        raise InvalidRequest(f"{name!r} is the administrator's access to {old.ray}. Use another --name, or --force.")
    if text in (None, "-"):
        typed = sys.stdin.isatty()
        text = click.prompt("Token", hide_input=True, err=True) if typed else sys.stdin.read(access.MAX_TOKEN + 1)
    given = access.from_token(text or "")
    given = replace(given, relays=(access.check_relay(address),)) if address else given
    credential = relay.ask(Endpoint("the token's cluster", given), WhoAmI())
    if credential is None:
        raise InvalidRequest("That is the administrator's key. Issue a token with `raykernels token create`.")
    access.save(file, replace(given, namespace=credential.namespace))
    if as_json:
        return print_json({**_shown(credential), "saved_as": name})
    click.echo(f"Logged in for {_whose(credential)}, and saved as the cluster {name!r}.")


@click.command()
@click.option("--auth", multiple=True, type=click.Choice(["token", "hub"]), help="Whose tokens to accept; one or both.")
@click.option("--ip", help="The address to listen on.  [default: 127.0.0.1, or the Hub service's]")
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 8888, or the Hub service's]")
@click.option("--base-url", help="The path to serve under.  [default: /, or the Hub service's]")
@click.option("--certfile", type=Path, help="Serve HTTPS with this certificate chain.")
@click.option("--keyfile", type=Path, help="Its key, if that is not in the same file.")
@click.option("--client-ca", type=Path, help="Also demand a client certificate that this authority signed.")
@click.option("--plain-http", is_flag=True, help="Allow HTTP beyond loopback: behind a TLS proxy, or a closed network.")
@click.option("--token-file", type=Path, help="The gateway's own token, from `token create --gateway`.")
@click.option("--rate", type=click.FloatRange(0.1, 1e6), default=20, show_default=True, help="Requests/s for a user.")
@click.option("--max-message", default="64Mi", show_default=True, metavar="SIZE", help="For a websocket message.")
@click.option("--hub-poll", default="30s", show_default=True, metavar="DURATION", help="Between checks with the Hub.")
@relay_option
@cluster_option
def gateway(token_file: Path | None, cluster: str | None, max_message: str, hub_poll: str, **given: Any) -> None:
    """Serve Jupyter's gateway protocol, and exchange JupyterHub's tokens for credentials.

    It never serves without authentication: give --auth, unless JupyterHub has started it.
    """
    if not find_spec("jupyter_server"):
        raise InvalidRequest("The gateway needs jupyter_server. Run `pip install 'raykernels[gateway]'`.")
    if token_file and cluster:
        raise InvalidRequest("--token-file names a cluster already. Leave out --cluster.")
    from ..gateway import app, settings

    given.update(max_message=parse_size(max_message, "--max-message"), poll=parse_duration(hub_poll, "--hub-poll"))
    chosen = settings.choose(os.environ, **given)
    app.run(Endpoint("the token's cluster", _read_token(token_file)) if token_file else clusters.find(cluster), chosen)
