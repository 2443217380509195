"""Reasons that both the controller and a supervisor may have to give a user."""

from __future__ import annotations

from collections.abc import Mapping

from ..units import format_duration

_MOST_NAMED = 50


def silent_owner(grace: float) -> str:
    return f"its owner was silent for longer than its grace of {format_duration(grace)}"


def too_old(max_lifetime: float) -> str:
    return f"it reached the cluster's max_lifetime of {format_duration(max_lifetime)}"


def variables(skipped: Mapping[str, str], most: int | None = None) -> str:
    """List the variables, or the first `most` of them, each with why it cannot be kept."""
    named = [f"{name} ({why})" for name, why in list(skipped.items())[:most]]
    more = len(skipped) - len(named)
    return "; ".join([*named, f"and {more} more"] if more else named)


def shortfalls(skipped: Mapping[str, str], doubts: Mapping[str, str]) -> str:
    """Say what a hibernation or a move lost and what it left in doubt, in sentences that each follow a space."""
    lost = f" It lost {variables(skipped, _MOST_NAMED)}." if skipped else ""
    return lost + (f" These may differ: {variables(doubts, _MOST_NAMED)}." if doubts else "")


def not_loaded(skipped: Mapping[str, str], doubts: Mapping[str, str]) -> str:
    """Say which variables a snapshot did not bring back, and how to try loading them again."""
    retry = " To load a variable again, mend the cause and run `%raykernel retry`."
    lost = f" These did not come back: {variables(skipped, _MOST_NAMED)}.{retry}" if skipped else ""
    return lost + shortfalls({}, doubts)


DELETE_OR_FORCE = "Delete those, or go on with force=True."


def as_flags(text: str) -> str:
    """Rewrite the arguments that an error's advice names as the flags of a command or a magic."""
    return text.replace("force=True", "--force")
