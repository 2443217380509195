"""Whether a sandbox has used more CPU time than it was granted."""

from __future__ import annotations

CREDIT, DEBT = 2, 1
"""For how many seconds of its grant a kernel may save up, and may be held to account."""


class CpuAccount:
    """A token bucket. A kernel yields to all other work while it is overdrawn, so on busy cores it averages its grant.

    On idle cores yielding costs it nothing, and the debt is capped so that it does not pay for them later.
    """

    def __init__(self) -> None:
        self._balance: float | None = None
        self._charged_at = 0.0

    @property
    def is_overdrawn(self) -> bool:
        return self._balance is not None and self._balance < 0

    def charge(self, cores: float, granted: float, now: float) -> None:
        """Note the cores that were used on average since the last call."""
        # Measuring is coarse, and a kernel that uses just its grant must never be held back.
        earned = (1.05 * granted + 0.02 - cores) * (now - self._charged_at)
        most = CREDIT * max(granted, 1)
        self._balance = most if self._balance is None else min(max(self._balance + earned, -DEBT * granted), most)
        self._charged_at = now
