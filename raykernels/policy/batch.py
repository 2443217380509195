"""Which batch work makes room for a kernel."""

from __future__ import annotations

from ..config import Preemption


def describe(settings: Preemption) -> str:
    return "Preemption is on." if settings.enabled else "Preemption is off."
