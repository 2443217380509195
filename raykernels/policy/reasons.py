"""Words that both the controller and a kernel's actor may have to say."""

from __future__ import annotations

from collections.abc import Mapping

from ..units import format_duration


def silent_owner(grace: float) -> str:
    return f"its owner was silent for longer than its grace of {format_duration(grace)}"


def too_old(max_lifetime: float) -> str:
    return f"it reached the cluster's max_lifetime of {format_duration(max_lifetime)}"


def actor_failure(error: Exception) -> str:
    """From Ray's report, which for a killed process is a page of guesses."""
    if "unexpectedly exits" in str(error):
        return "its process crashed or was killed, perhaps by the system for lack of memory"
    if "temporarily unavailable" in str(error):
        return "it stopped answering"
    return str(error).strip().splitlines()[-1][:300].rstrip(".")


def variables(skipped: Mapping[str, str], most: int | None = None) -> str:
    """Each one, with why it cannot be kept."""
    named = [f"{name} ({why})" for name, why in list(skipped.items())[:most]]
    more = len(skipped) - len(named)
    return "; ".join([*named, f"and {more} more"] if more else named)
