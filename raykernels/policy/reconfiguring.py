"""What a new config changes, and whom that affects."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ..config import Config, Profile, Quota, as_written
from ..errors import AccessDenied
from ..model import Grant, Request, State
from ..units import format_amount, format_duration
from . import credentials
from .admission import EPSILON
from .registry import Record

_MAY_BE_SECRET = ("runtime_env", "packages")


def _flat(table: dict[str, Any], place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    for key, value in table.items():
        is_secret = len(place) == 2 and place[0] == "profiles" and key in _MAY_BE_SECRET
        if isinstance(value, dict) and not is_secret:
            yield from _flat(value, (*place, key))
        elif value not in ("", [], {}) or place == ("users",):  # there, an empty list differs from none
            yield (*place, key), value


def differences(old: Config, new: Config) -> list[str]:
    """Return a line for each setting that differs. The values of those that may hold a secret are left out."""
    with_added = replace(old, profiles={**dict.fromkeys(new.profiles, Profile()), **old.profiles})
    before, after = dict(_flat(as_written(with_added))), dict(_flat(as_written(new)))
    lines = []
    for section in ("profiles", "groups", "quotas"):
        had, has = getattr(old, section), getattr(new, section)
        lines += [f"{section}.{name}: added" for name in has if name not in had]
        lines += [f"{section}.{name}: removed" for name in had if name not in has]
    for place in {**before, **after}:
        was, now = before.get(place), after.get(place)
        is_gone = place[0] in ("profiles", "groups") and place[1] not in getattr(new, place[0])
        if was == now or is_gone:
            continue
        shown = ["unset" if value is None else json.dumps(value, ensure_ascii=False) for value in (was, now)]
        is_secret = len(place) == 3 and place[0] == "profiles" and place[2] in _MAY_BE_SECRET
        lines.append(f"{'.'.join(place)}: {'changed' if is_secret else ' -> '.join(shown)}")
    return lines


def effects(
    old: Config, new: Config, living: list[Record], users: Iterable[tuple[str, Grant]], now: float
) -> list[str]:
    """Return a sentence for each way in which the change affects a kernel or a namespace.

    `users` has the namespace and the grant of each credential.
    """
    found = [
        f"The kernel {record.info.namespace}/{record.info.name} ({record.state}) {effect}."
        for record in living
        for effect in _on_kernel(record, old, new, now)
    ]
    found += _on_quotas(old, new, living)
    for namespace, grant in users:
        had, has = (set(credentials.profiles(grant, config)) for config in (old, new))
        for verb, names in (("no longer", had - has), ("now", has - had)):
            found += [f"The user {namespace} may {verb} use the profile {name}." for name in sorted(names)]
    if old.relay != new.relay:
        found.append("The relay restarts. If its address changes, users who have a token need `login --relay`.")
    return list(dict.fromkeys(found))


def _may_enter(request: Request, config: Config) -> bool:
    try:
        if request.grant:
            credentials.check_entry(request, request.grant, config)
    except AccessDenied:
        return False
    return True


def _on_kernel(record: Record, old: Config, new: Config, now: float) -> Iterator[str]:
    request, name = record.request, record.request.profile or ""
    is_hibernated = record.state == State.hibernated
    if new.max_lifetime and now > record.info.created + new.max_lifetime:
        yield f"ends at once, since it is older than {format_duration(new.max_lifetime)}"
    elif is_hibernated and now > record.since + new.hibernation.keep:
        yield f"ends at once, since it has been hibernated for longer than {format_duration(new.hibernation.keep)}"
    elif name in old.profiles and name not in new.profiles:
        yield f"keeps the removed profile {name} until it ends, and cannot come back after a crash"
    elif _may_enter(request, old) and not _may_enter(request, new) and not record.profile:
        then = "it does not start" if record.state == State.pending else "they cannot connect to it again"
        yield f"has a profile or an isolation that its user may no longer have, so {then}"
    elif name in old.profiles and replace(old.profiles[name], description="") != replace(
        new.profiles[name], description=""
    ):
        yield f"has the changed profile {name}. It keeps the resources and the environment that it started with"
    if is_hibernated and new.quota(request) != old.quota(request):
        for excess in _excess({"kernels": 1, **request.resources}, new.quota(request)):
            yield f"cannot wake, since it needs {excess}"


def limits_of(quota: Quota) -> dict[str, float]:
    return {**({} if quota.kernels is None else {"kernels": quota.kernels}), **quota.resources}


def _excess(used: dict[str, float], quota: Quota) -> Iterator[str]:
    for name, limit in limits_of(quota).items():
        if (amount := used.get(name, 0)) > limit + EPSILON:
            yield f"{name}={format_amount(name, amount)}, and the quota is {format_amount(name, limit)}"


def _on_quotas(old: Config, new: Config, living: list[Record]) -> Iterator[str]:
    used: defaultdict[str, Counter[str]] = defaultdict(Counter)
    newest: dict[str, Request] = {}
    for record in living:
        if record.state != State.hibernated:
            used[record.info.namespace].update({"kernels": 1, **record.request.resources})
            newest[record.info.namespace] = record.request
    for namespace, request in newest.items():
        if new.quota(request) != old.quota(request):
            for excess in _excess(dict(used[namespace]), new.quota(request)):
                yield f"The namespace {namespace} has {excess}. Its kernels run on, and it gets no more."
