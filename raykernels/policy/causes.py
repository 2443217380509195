"""Sorts the reasons for which kernels end into a few causes, for metrics and for `raykernels usage`.

It goes by the reason's text, since that is all that the actor of an older release reports.
"""

from __future__ import annotations

import re

_PATTERNS = {
    "memory": r"it used .* of memory|its node ran short of memory",
    "limit": r"it ran \d+ processes|its scratch and temporary files grew",
    "exit": r"its process exited with code 0|it stopped itself",
    "crash": r"its (nanny )?process (exited|was killed)",
    "node_lost": r"its node, .* left the cluster|its actor or its Ray cluster ended",
    "actor_lost": r"its actor (died|was killed|could not)",
    "drained": r"its node was drained",
    "owner_gone": r"its owner|the client that asked for it went away",
    "expired": r"it reached the cluster's max_lifetime|it was hibernated for",
    "stopped": r"the service was taken down|it was restarted while hibernated",
}
FAILURES = frozenset({"memory", "limit", "crash", "node_lost", "actor_lost", "drained", "other"})
"""The causes that count as a death: the kernel was running, and neither its user nor a rule meant it to end."""


def cause_of(reason: str, *, was_closed: bool, had_started: bool) -> str:
    if found := next((cause for cause, pattern in _PATTERNS.items() if re.match(pattern, reason)), None):
        return "stopped" if was_closed and found in FAILURES else found
    return "stopped" if was_closed else "other" if had_started else "start_failed"
