"""Reasons that both the controller and a supervisor may have to give a user."""

from __future__ import annotations

from collections.abc import Mapping

from ..units import format_duration


def silent_owner(grace: float) -> str:
    return f"its owner was silent for longer than its grace of {format_duration(grace)}"


def too_old(max_lifetime: float) -> str:
    return f"it reached the cluster's max_lifetime of {format_duration(max_lifetime)}"


def variables(skipped: Mapping[str, str], most: int | None = None) -> str:
    """List the variables, or the first `most` of them, each with why it cannot be kept."""
    named = [f"{name} ({why})" for name, why in list(skipped.items())[:most]]
    more = len(skipped) - len(named)
    return "; ".join([*named, f"and {more} more"] if more else named)


DELETE_OR_FORCE = "Delete those, or go on with force=True."


def as_flags(text: str) -> str:
    """Spell an error's advice as a command or a magic takes it."""
    return text.replace("force=True", "--force")
