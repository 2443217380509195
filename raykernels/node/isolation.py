"""Which isolation this node can give."""

from __future__ import annotations


def available() -> dict[str, str | None]:
    """Each level, with None if it can be given here, else the reason."""
    return {"process": None, "sandbox": "not built yet", "node": "not built yet"}
