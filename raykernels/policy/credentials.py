"""What someone who holds only a credential may ask for."""

from __future__ import annotations

import contextlib
import hashlib
import re

from msgspec.structs import replace

from ..config import Config, Profile
from ..errors import AccessDenied, InvalidRequest, QuotaExceeded
from ..model import ISOLATIONS, Grant, Isolation, Request, Resources, check_name
from ..units import format_amount, format_resources
from . import admission

_ORDINARY = ("CPU", "GPU", "memory")


def namespace_for(user: str) -> str:
    """Return a JupyterHub user's namespace. It is their name if that is a valid one, and no two users share it."""
    with contextlib.suppress(InvalidRequest):
        if not re.search(r"\+[0-9a-f]{20}$", user):
            return check_name(user, "")
    plain = re.sub(r"\W", "_", user, flags=re.A)[:40] or "_"
    return f"{plain}+{hashlib.sha256(user.encode(errors='surrogatepass')).hexdigest()[:20]}"


def _weaker(one: Isolation | None, other: Isolation) -> bool:
    return one is not None and ISOLATIONS.index(one) < ISOLATIONS.index(other)


def _floor(config: Config, profile: Profile | None = None) -> Isolation:
    if profile and not profile.isolation and profile.resources.get(admission.ISOLATED):
        return "node"
    return (profile and profile.isolation) or max(config.users.isolation, config.isolation, key=ISOLATIONS.index)


def profiles(grant: Grant, config: Config) -> list[str]:
    """The profiles that a credential's user may use. The first is their default."""
    if grant.profiles is not None:
        return [name for name in grant.profiles if name in config.profiles]
    common = config.users.profiles
    if common is None:
        kept = {name for group in config.groups.values() for name in group.profiles}
        for name, each in config.profiles.items():
            if each.holds_token or _weaker(each.isolation, _floor(config)):
                kept.add(name)
        common = tuple(name for name in config.profiles if name not in kept)
    theirs = [name for title, group in config.groups.items() if title in grant.groups for name in group.profiles]
    return list(dict.fromkeys([*common, *theirs]))


def needs_profile(grant: Grant, config: Config) -> bool:
    """Whether a credential's user must name a profile. They need not if the cluster has none."""
    return bool(config.profiles) or grant.profiles is not None or config.users.profiles is not None


def _check_profile(name: str | None, grant: Grant, config: Config) -> None:
    allowed = profiles(grant, config)
    if name not in allowed and (name is not None or needs_profile(grant, config)):
        asked = f"the profile {name[:80]!r}" if name else "a kernel without a profile"
        offered = f"Use one of: {', '.join(allowed)}." if allowed else "It allows none; ask the cluster's operator."
        raise AccessDenied(f"This credential does not allow {asked}. {offered}")


def resolve(asked: Request, grant: Grant, config: Config) -> Request:
    """Complete a request as `admission.resolve` does, within what the credential allows."""
    for name in ("runtime_env", "preload", "label_selector"):
        if getattr(asked, name):
            raise AccessDenied(
                f"A user's credential does not allow a {name} of one's own. Use packages or %pip, or ask the "
                "cluster's operator for a profile that has it."
            )
    if asked.kernel_name is not None:
        check_name(asked.kernel_name, "The kernel_name")
    asked = replace(asked, profile=asked.profile or next(iter(profiles(grant, config)), None), grant=grant)
    _check_profile(asked.profile, grant, config)
    profile = admission.profile_of(asked, config)
    floor = _floor(config, profile)
    if _weaker(asked.isolation, floor):
        raise AccessDenied(f"This credential needs isolation={floor!r}, not {asked.isolation!r}. Leave it out.")
    if asked.isolation == "node" != floor:
        raise AccessDenied("This credential gets a whole node only from a profile that says so. Leave isolation out.")
    longest = config.idle_timeout if profile.idle_timeout is None else profile.idle_timeout
    if longest and asked.idle_timeout is not None and not 0 < asked.idle_timeout <= longest:
        raise AccessDenied(f"This credential may shorten idle_timeout, which is {longest:g}s, and not lengthen it.")
    request = admission.resolve(replace(asked, isolation=asked.isolation or floor), config)
    _check_resources(request, {}, config)
    return request


def resized(old: Request, changes: Resources, selector: dict[str, str] | None, grant: Grant, config: Config) -> Request:
    """Resize a request as `admission.resized` does, within what the credential allows."""
    _check_profile(old.profile, grant, config)
    if selector not in (None, old.label_selector):
        raise AccessDenied("A user's credential does not allow a label_selector of one's own. Leave it out.")
    request = admission.resized(replace(old, grant=grant), changes, None, config)
    _check_resources(request, old.resources, config)
    return request


def _check_resources(request: Request, had: Resources, config: Config) -> None:
    """Refuse more of a resource that the profile gives no `max` for. Otherwise every profile would offer GPUs."""
    if request.isolation == "node":  # it has all of its node, and can ask for nothing else
        return
    profile, quota = admission.profile_of(request, config), config.quota(request).resources
    given = {"CPU": 1.0, **profile.resources}
    for name, amount in request.resources.items():
        if name in profile.max or amount <= max(had.get(name, 0), given.get(name, 0)):
            continue
        if request.profile is None:
            if name not in _ORDINARY and name not in quota:
                raise AccessDenied(f"This credential does not allow the resource {name!r}. Ask the cluster's operator.")
        elif name != "memory" or name in given:
            raise QuotaExceeded(
                f"The profile {request.profile!r} allows {format_resources({name: given.get(name, 0)})} at most, and "
                f"the request is for {format_amount(name, amount)}. Ask for less, or use another profile."
            )
    # A kernel that reserves none of these is charged nothing, and uses them all the same.
    for name in ("CPU", "memory"):
        if name not in request.resources and given.get(name):
            raise QuotaExceeded(f"With this credential a kernel must reserve some {name}. Ask for it in resources.")


def check_entry(request: Request, grant: Grant, config: Config) -> None:
    """Raise unless the user may run code in this kernel of their namespace, which an administrator may have made."""
    if profile := config.profiles.get(request.profile or ""):
        _check_profile(request.profile, grant, config)
    floor = _floor(config, profile)
    if _weaker(request.isolation, floor):
        raise AccessDenied(
            f"The kernel {request.name!r} runs with isolation={request.isolation!r}, and this credential needs "
            f"{floor!r}. Start another."
        )
